"""The warnings that come before all else that is said of a run."""

from __future__ import annotations

from collections.abc import Sequence

from rvfs_jax.driver import chance, constraints

_FIRST = constraints.NONE_KEPT, constraints.BROKEN_HELD_OUT, chance.WORSE, chance.NO_BETTER


def said_first(warnings: Sequence[str]) -> str | None:
    return next((text for text in warnings if text.startswith(_FIRST)), None)
