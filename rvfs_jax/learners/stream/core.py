"""Core sets. One holds the steps of paths to imitate, and one the far states to restart from."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from rvfs_jax.kernels.keys import hashed_bits
from rvfs_jax.learners.stream.carries import Carries
from rvfs_jax.protocol import State
from rvfs_jax.pytrees import repeat, select, take


class Entries(NamedTuple):
    """`[N]` states that the simulator has given."""

    state: State
    carries: Carries  # as they were there
    layer: Array  # int32
    action: Array  # the path's
    worth: Array  # the path's discounted return from here on, less its known luck


class Core(NamedTuple):
    """A ring, in which the newest entries take the place of the oldest. Free slots repeat a real state."""

    entries: Entries  # [capacity]
    next: Array  # [] int32
    size: Array  # [] int32

    @staticmethod
    def empty(state: State, carries: Carries, action: Array, capacity: int) -> Core:
        blank = Entries(state, carries, layer=jnp.int32(0), action=action, worth=jnp.float32(0))
        return Core(repeat(blank, capacity), next=jnp.int32(0), size=jnp.int32(0))

    def add(self, entries: Entries, wanted: Array) -> Core:
        """Add the `wanted [N]` entries, or the last of them that half of the ring can hold.

        They are written as one block, since a scatter of whole states is a loop over its rows on a CPU.
        """
        capacity = len(self.entries.layer)
        block = min(len(wanted), max(capacity // 2, 1))
        totals = jnp.cumsum(wanted, dtype=jnp.int32)
        count = jnp.minimum(totals[-1], block)
        places = jnp.arange(block, dtype=jnp.int32)
        new = take(entries, jnp.searchsorted(totals, totals[-1] - count + places + 1))
        old = jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, self.next, block), self.entries)
        # Fused with the write, this read of the ring would have XLA copy the whole of it.
        new = jax.lax.optimization_barrier(select(places < count, new, old))
        ring = jax.tree.map(
            lambda x, y: jax.lax.dynamic_update_slice_in_dim(x, y, self.next, 0), self.entries, new
        )
        end = self.next + count
        return Core(ring, next=jnp.where(end + block > capacity, 0, end), size=jnp.maximum(self.size, end))

    def _draw(self, key: Array, count: int) -> Array:
        return (hashed_bits(key, (count,)) % self.size.clip(1).astype(jnp.uint32)).astype(jnp.int32)

    def sample(self, key: Array, count: int) -> Entries:
        return take(self.entries, self._draw(key, count))

    def sequences(self, key: Array, count: int, length: int) -> tuple[Entries, Array]:
        """`[length, count]` entries that lie end to end, and flags for those that follow the one before.

        Each sequence begins where a path does, if that is within `length` of the entry that was drawn.
        """
        drawn = self._draw(key, count)
        first = (drawn - self.entries.layer[drawn] % length).clip(0)
        places = (first + jnp.arange(length, dtype=jnp.int32)[:, None]) % self.size.clip(1)
        entries = take(self.entries, places)
        follows = (entries.layer == jnp.roll(entries.layer, 1, 0) + 1) & (places != self.next)
        return entries, follows.at[0].set(False)
