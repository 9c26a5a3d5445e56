"""The core set: the states of the latest paths, to imitate and to start from.

Where the task has no end, it holds the worst states that walkers have lately met, which are the rare ones.
"""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from rvfs_jax.kernels.returns import lambda_returns
from rvfs_jax.kernels.search import Path
from rvfs_jax.protocol import State
from rvfs_jax.pytrees import put, repeat, take


class Hints(NamedTuple):
    """`[N]` steps of paths."""

    state: State
    layer: Array  # int32
    action: Array
    worth: Array  # float32: the path's discounted return from here on, less its luck


class Core(NamedTuple):
    """A ring, in which the newest steps take the place of the oldest. Free slots repeat a real state."""

    hints: Hints  # [capacity]
    next: Array  # [] int32
    size: Array  # [] int32

    @staticmethod
    def empty(state: State, action: Array, capacity: int) -> Core:
        blank = Hints(state, jnp.int32(0), action, jnp.float32(0))
        return Core(repeat(blank, capacity), jnp.int32(0), jnp.int32(0))

    def add(self, path: Path, discount: Array, wanted: Array) -> Core:
        """Add a path from layer 0 if it is `wanted`, or as much of its end as there is room for."""
        capacity, layers = len(self.hints.layer), jnp.arange(len(path.live), dtype=jnp.int32)
        length = path.live.sum(dtype=jnp.int32)
        gains = path.rewards - path.luck + (layers == length - 1) * discount * path.rest
        hints = Hints(
            path.states, layers, path.actions, lambda_returns(gains, jnp.zeros_like(gains), discount)
        )
        count = wanted * jnp.minimum(length, capacity)
        place = layers - (length - count)
        slots = jnp.where(path.live & (place >= 0), (self.next + place) % capacity, capacity)
        hints = jax.tree.map(lambda old, new: old.at[slots].set(new, mode="drop"), self.hints, hints)
        return Core(hints, (self.next + count) % capacity, jnp.minimum(self.size + count, capacity))

    def keep(self, state: State) -> Core:
        """Add one state, only to start from."""
        capacity, hints = (
            len(self.hints.layer),
            self.hints._replace(state=put(self.hints.state, self.next, state)),
        )
        return Core(hints, (self.next + 1) % capacity, jnp.minimum(self.size + 1, capacity))

    def sample(self, key: Array, count: int) -> Hints:
        # `randint` draws twice to remove a bias of `size / 2^32`, and both draws must be compiled.
        return take(
            self.hints, jax.random.bits(key, (count,), jnp.uint32) % self.size.clip(1).astype(jnp.uint32)
        )
