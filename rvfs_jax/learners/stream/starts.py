"""Fresh start states, drawn ahead of need, since one may take the time of many steps."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from rvfs_jax.kernels.keys import fork, forks
from rvfs_jax.protocol import Simulator, State, all_finite
from rvfs_jax.pytrees import repeat, take


class Starts(NamedTuple):
    """A ring of `[P]` starts. An iteration that uses more than `P` meets some of them twice."""

    state: State
    next: Array  # [] int32
    used: Array  # [] int32: the starts before `next` that have yet to be drawn anew
    fault: Array  # [] bool: some start has had an observation that is not finite

    @staticmethod
    def blank(state: State, capacity: int) -> Starts:
        """All are used, so the first `refill` draws them."""
        return Starts(repeat(state, capacity), jnp.int32(0), jnp.int32(capacity), jnp.array(False))

    @property
    def capacity(self) -> int:
        return len(jax.tree.leaves(self.state)[0])

    def refill(self, key: Array, sim: Simulator, batch: int) -> Starts:
        """Draw anew each whole `batch` that has been used. It must divide the capacity."""
        first = self.next - self.used

        def draw(index: Array, starts: Starts) -> Starts:
            states = jax.vmap(sim.init)(forks(fork(key, index), batch))
            finite = jax.vmap(lambda x: all_finite(sim.observe(x)))(states)
            states = take(states, jnp.where(finite, jnp.arange(batch), finite.argmax()))
            place = (first + index * batch) % self.capacity
            ring = jax.tree.map(
                lambda old, new: jax.lax.dynamic_update_slice_in_dim(old, new, place, 0), starts.state, states
            )
            return starts._replace(state=ring, fault=starts.fault | ~finite.all())

        batches = jnp.minimum(self.used, self.capacity) // batch
        return jax.lax.fori_loop(jnp.int32(0), batches, draw, self)._replace(used=self.used % batch)

    def hand_out(self, asks: Array, groups: ArrayLike) -> tuple[Starts, State]:
        """`[N]` states: a start for each row that `asks`, and the same one for neighbours in one group."""
        follows = jnp.roll(asks, 1) & (jnp.roll(groups, 1) == groups)
        turns = jnp.cumsum(asks & ~follows.at[0].set(False), dtype=jnp.int32)
        states = take(self.state, (self.next + turns - 1) % self.capacity)
        return self._replace(next=(self.next + turns[-1]) % self.capacity, used=self.used + turns[-1]), states
