"""The last few observations and actions. `rvfs_envs.with_history` and its policies both keep them so.

A window is `{"now": observation, "earlier": ..., "actions": ...}`. Each leaf of `earlier` holds the
observations before this one along its last axis, and `actions` those that led to each, the newest first.
Stored policies depend on all of this.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from rvfs_jax.actions import Actions
from rvfs_jax.pytrees import PyTree

Window = dict[str, Any]

Past = tuple[list[Array], Array]
"""What is kept between two steps: the leaves of `earlier`, and `actions`. It begins as zeros."""


def is_window(observation: PyTree) -> bool:
    return isinstance(observation, dict) and observation.keys() == {"now", "earlier", "actions"}


def _frame(leaf: Array) -> Array:
    """A matrix of whole numbers is a grid, whose frames become its channels."""
    is_grid = leaf.ndim == 2 and not jnp.issubdtype(leaf.dtype, jnp.floating)
    return leaf[..., None] if is_grid or not leaf.ndim else leaf


def blank(leaves: Sequence[Any], kind: Actions, length: int) -> Past:
    """`leaves` are those of one observation, read for their shapes and dtypes."""
    frames = [_frame(jnp.zeros(leaf.shape, leaf.dtype)) for leaf in leaves] if length > 1 else []
    earlier = [jnp.tile(frame, length - 1) for frame in frames]
    return earlier, jnp.zeros(length * (kind.encoded_size + 1), jnp.float32)


def view(past: Past, observation: PyTree) -> Window:
    """At an episode's first step, the earlier observations repeat the present one."""
    earlier, actions = past
    leaves, structure = jax.tree.flatten(observation)
    has_begun = actions[0] > 0
    filled = [
        jnp.where(has_begun, kept, jnp.tile(frame, kept.shape[-1] // frame.shape[-1]))
        for kept, frame in zip(earlier, map(_frame, leaves), strict=False)
    ]
    return {
        "now": observation,
        "earlier": jax.tree.unflatten(structure, filled) if filled else None,
        "actions": actions,
    }


def _pushed(newest: Array, kept: Array) -> Array:
    return jnp.concatenate([newest, kept[..., : -newest.shape[-1]]], -1)


def _record(kind: Actions, sample: Array) -> Array:
    return jnp.concatenate([jnp.ones(1, jnp.float32), kind.encoded(sample)])


def after(window: Window, kind: Actions, sample: Array) -> Past:
    """Once the action of this `sample` has been taken."""
    frames = map(_frame, jax.tree.leaves(window["now"]))
    earlier = list(map(_pushed, frames, jax.tree.leaves(window["earlier"])))
    return earlier, _pushed(_record(kind, sample), window["actions"])


def overruled(past: Past, kind: Actions, sample: Array) -> Past:
    """With another action in place of the newest."""
    earlier, actions = past
    return earlier, actions.at[: kind.encoded_size + 1].set(_record(kind, sample))
