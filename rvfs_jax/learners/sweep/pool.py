"""The next states of one layer's draws."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from rvfs_jax.protocol import State
from rvfs_jax.pytrees import PyTree, dropping

# In place of a row: the draw ended its episode, or its next state is not held.
ENDED = -1
NO_ROOM = -2

_SLOTS_A_ROW = 4


class Seen(NamedTuple):
    """What a pool holds of each state."""

    features: Array  # [..., d]
    states: State | None  # None where the core set holds pairs
    names: Array | None  # [..., 2] uint32 fingerprints, or None where no observation repeats


class Pool(NamedTuple):
    """States in rows. With fingerprints, a hash table sees that equal observations get one row."""

    seen: Seen  # [U, ...]
    used: Array  # [U] bool
    size: Array  # [] int32: no row from here on is used
    slots: Array | None  # [4 U] int32: a row, or -1

    @staticmethod
    def empty(one: Seen, room: int) -> Pool:
        """`one` is read for its shapes."""
        seen = jax.tree.map(lambda x: jnp.zeros((room, *x.shape), x.dtype), one)
        slots = None if one.names is None else jnp.zeros(_SLOTS_A_ROW * room, jnp.int32)
        return Pool(seen, jnp.zeros(room, bool), jnp.int32(0), slots).cleared()

    def cleared(self) -> Pool:
        slots = None if self.slots is None else jnp.full_like(self.slots, -1)
        return Pool(self.seen, jnp.zeros_like(self.used), jnp.int32(0), slots)

    def add(self, seen: Seen, live: Array, places: Array) -> tuple[Pool, Array]:
        """Hold the live ones of `[B]` states, and give their rows: with no fingerprints, `places`."""
        if self.slots is None:
            pool = self
            rows = places
            new = live
            seen = seen._replace(names=None)
        else:
            pool, rows, new = self._find(seen.names, live)
        at = jnp.where(new, rows, len(self.used))
        held = jax.tree.map(lambda all_, x: dropping(all_, at).set(x, mode="drop"), pool.seen, seen)
        size = jnp.maximum(pool.size, jnp.where(new, rows + 1, 0).max())
        return Pool(held, dropping(pool.used, at).set(True, mode="drop"), size, pool.slots), jnp.where(
            live, rows, ENDED
        )

    def _find(self, names: PyTree, live: Array) -> tuple[Pool, Array, Array]:
        """Open addressing, for a whole batch at once: of those that want a free slot, one gets it."""
        assert self.slots is not None
        room = len(self.used)
        length = len(self.slots)
        tickets = -2 - jnp.arange(len(live), dtype=jnp.int32)

        def probe(carry: PyTree) -> PyTree:
            pending, place, rows, new, slots, known, size = carry
            free = pending & (slots[place] < 0)
            slots = dropping(slots, jnp.where(free, place, length)).min(tickets, mode="drop")
            won = free & (slots[place] == tickets)
            given = size + jnp.cumsum(won, dtype=jnp.int32) - 1
            fits = won & (given < room)
            slots = dropping(slots, jnp.where(won, place, length)).set(
                jnp.where(fits, given, -1), mode="drop"
            )
            known = dropping(known, jnp.where(fits, given, room)).set(names, mode="drop")
            there = slots[place]
            found = pending & (there >= 0) & (known[there] == names).all(1)
            return (
                pending & ~found & (there >= 0),
                (place + 1) % length,
                jnp.where(found, there, rows),
                new | fits,
                slots,
                known,
                size + fits.sum(dtype=jnp.int32),
            )

        first = live, (names[:, 0] % length).astype(jnp.int32), jnp.full_like(tickets, NO_ROOM)
        _, _, rows, new, slots, known, size = jax.lax.while_loop(
            lambda c: c[0].any(),
            probe,
            (*first, jnp.zeros_like(live), self.slots, self.seen.names, self.size),
        )
        return Pool(self.seen._replace(names=known), self.used, size, slots), rows, new
