"""A core set of fixed capacity."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from rvfs_jax.protocol import State, as_arrays
from rvfs_jax.pytrees import dropping


class CoreSet(NamedTuple):
    """The pairs `C = {(x_i, a_i) : i < size}`. Free slots repeat a real state, so all can be stepped.

    >>> import jax.numpy as jnp
    >>> core = CoreSet.empty(jnp.int32(0), capacity=10)
    >>> for _ in range(3):
    ...     core = core.add(jnp.arange(4, dtype=jnp.int32), jnp.zeros(4, jnp.int32))
    >>> int(core.size), bool(core.overflowed)
    (10, True)
    """

    states: State  # [capacity, ...]
    actions: Array  # [capacity] int32
    size: Array  # [] int32
    overflowed: Array  # [] bool: a pair was turned away for lack of room

    @staticmethod
    def empty(state: State, capacity: int) -> CoreSet:
        """A set with no pair, padded with `state`, which `init` or `step` must have returned."""
        if capacity < 1:
            raise ValueError(f"capacity must be at least 1, not {capacity}.")
        states = jax.tree.map(lambda x: jnp.broadcast_to(x, (capacity, *x.shape)), as_arrays(state))
        return CoreSet(states, jnp.zeros(capacity, jnp.int32), jnp.int32(0), jnp.array(False))

    @property
    def mask(self) -> Array:
        """`[capacity]` booleans, true for a real pair."""
        return jnp.arange(self.actions.shape[-1]) < self.size[..., None]

    def add(self, states: State, actions: Array, wanted: Array | None = None) -> CoreSet:
        """Append, in order and while there is room, those of the `[B]` pairs that `wanted` marks."""
        capacity = len(self.actions)
        wanted = jnp.ones(len(actions), bool) if wanted is None else wanted
        slots = jnp.where(wanted, self.size + jnp.cumsum(wanted) - 1, capacity)
        states, actions = jax.tree.map(
            lambda old, new: dropping(jnp.asarray(old), slots).set(new, mode="drop"),
            (self.states, self.actions),
            (states, jnp.asarray(actions, jnp.int32)),
        )
        total = self.size + wanted.sum(dtype=jnp.int32)
        return CoreSet(states, actions, jnp.minimum(total, capacity), self.overflowed | (total > capacity))
