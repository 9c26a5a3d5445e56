"""The one rule that shares a budget: between the schedules, and among the sweep's classes."""

from __future__ import annotations

from collections.abc import Mapping

_FAVOUR = 8


def next_turn(accounts: Mapping[str, float], favourite: str | None) -> str:
    """The entrant with the least on its account, where the favourite's counts for an eighth.

    An account is the work that an entrant has had, and a handicap unless the pilot put it first. The
    favourite has the best return, and no flaw that more steps would not mend. There may be none.
    """
    return min(accounts, key=lambda name: accounts[name] / (_FAVOUR if name == favourite else 1))
