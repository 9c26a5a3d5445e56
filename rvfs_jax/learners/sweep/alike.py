"""Where the observation hides state, a pair's draws start from many states that look alike."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from rvfs_jax.protocol import State
from rvfs_jax.pytrees import dropping, select, take


class Alike(NamedTuple):
    """For each row of a pool, an even sample of the states that landed there, in `K` places."""

    states: State  # [U * K, ...]
    tickets: Array  # [U, K] int32: that of the state in each place, or 0 if it is empty

    @staticmethod
    def empty(one: State, rows: int, places: int) -> Alike:
        """`one` is read for its shapes."""
        states = jax.tree.map(lambda x: jnp.zeros((rows * places, *x.shape), x.dtype), one)
        return Alike(states, jnp.zeros((rows, places), jnp.int32))

    def cleared(self) -> Alike:
        return self._replace(tickets=jnp.zeros_like(self.tickets))

    def add(self, key: Array, states: State, rows: Array) -> Alike:
        """Each of `[B]` states draws a place in its row, and a ticket. The highest ticket keeps the place."""
        size = self.tickets.size
        room = self.tickets.shape[1]
        places, tickets = jax.random.randint(key, (2, len(rows)), 1, 1 << 30, jnp.int32)
        at = jnp.where(rows >= 0, rows * room + places % room, size)
        highest = dropping(self.tickets.ravel(), at).max(tickets, mode="drop")
        at = jnp.where(highest[at] == tickets, at, size)
        held = jax.tree.map(lambda all_, x: dropping(all_, at).set(x, mode="drop"), self.states, states)
        return Alike(held, highest.reshape(self.tickets.shape))

    def sources(self, states: State, rows: Array) -> State:
        """`[M, K, ...]`: the sample of each of `[M]` rows, repeated to fill. One with none has its state."""
        room = self.tickets.shape[1]
        filled = (self.tickets[rows] > 0) & (rows >= 0)[:, None]
        counts = filled.sum(1, keepdims=True)
        turns = jnp.arange(room) % jnp.maximum(counts, 1)
        places = jnp.take_along_axis(jnp.argsort(~filled, 1), turns, 1)
        own = jax.tree.map(lambda x: x[:, None], states)
        return select(counts[:, 0] > 0, take(self.states, rows[:, None] * room + places), own)
