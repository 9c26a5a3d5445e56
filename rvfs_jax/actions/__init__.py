"""The kinds of action: one choice, several parts, real numbers, or both. A new kind subclasses `Actions`."""

from __future__ import annotations

from typing import Any

import numpy as np

from rvfs_jax.actions.base import Actions, Bounds
from rvfs_jax.actions.choices import Choice, Parts
from rvfs_jax.actions.forms import Form
from rvfs_jax.actions.mixed import Mixed
from rvfs_jax.actions.real import Real

__all__ = ["Actions", "Bounds", "Choice", "Form", "Mixed", "Parts", "Real", "kind_of"]


def kind_of(num_actions: Any, shape: tuple[int, ...] | None = None, form: Form | None = None) -> Actions:
    """From an environment's `num_actions`, the `shape` of its bounds, or both."""
    reals = Real(sizes=(), shape=tuple(shape or ()))
    if num_actions is None:
        return reals
    sizes = tuple(int(size) for size in np.ravel(num_actions))
    choices = (Parts if np.ndim(num_actions) else Choice)(sizes, np.shape(num_actions))
    return choices if shape is None else Mixed.of(choices, reals, form)
