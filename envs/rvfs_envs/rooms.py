"""A row of rooms whose doors move from one episode to the next."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from rvfs_envs import _checks as check
from rvfs_envs._pytree import pytree, static
from rvfs_envs.walkers import MOVES

SIDE = 5


class RoomsState(NamedTuple):
    row: jax.Array  # [] int32
    column: jax.Array  # [] int32
    doors: jax.Array  # [rooms - 1] int32: the row of each wall's door


@pytree
class Rooms:
    """Rooms of 5 x 5 with a wall between neighbours. The last column pays 1 and ends the episode."""

    horizon: int = static()
    rooms: int = static()
    all_doors: bool = static()

    num_actions = len(MOVES)

    @property
    def columns(self) -> int:
        return self.rooms * (SIDE + 1) - 1

    @property
    def optimal_return(self) -> float | None:
        longest = self.columns - 1 + (self.rooms - 1) * (SIDE - 1)
        return 1.0 if self.horizon >= longest else None

    def init(self, key: jax.Array) -> RoomsState:
        doors = jax.random.randint(key, (self.rooms - 1,), 0, SIDE, jnp.int32)
        return RoomsState(jnp.zeros((), jnp.int32), jnp.zeros((), jnp.int32), doors)

    def step(self, key: jax.Array, state: RoomsState, action: jax.Array) -> tuple[RoomsState, jax.Array]:
        down, right = jnp.asarray(MOVES, jnp.int32)[action]
        row = jnp.clip(state.row + down, 0, SIDE - 1)
        column = jnp.clip(state.column + right, 0, self.columns - 1)
        done = self.is_terminal(state)
        stays = done | ((column % (SIDE + 1) == SIDE) & (row != self._door(state, column)))
        after = RoomsState(
            jnp.where(stays, state.row, row), jnp.where(stays, state.column, column), state.doors
        )
        return after, (self.is_terminal(after) & ~done).astype(jnp.float32)

    def observe(self, state: RoomsState) -> jax.Array:
        """One-hots of the row, the column and the door ahead, which is blank in the last room."""
        doors = state.doors if self.all_doors else self._door(state, state.column)
        parts = ((state.row, SIDE), (state.column, self.columns), (doors, SIDE))
        return jnp.concatenate([jax.nn.one_hot(x, size, dtype=jnp.float32).ravel() for x, size in parts])

    def is_terminal(self, state: RoomsState) -> jax.Array:
        return state.column == self.columns - 1

    def _door(self, state: RoomsState, column: jax.Array) -> jax.Array:
        return jnp.append(state.doors, -1)[column // (SIDE + 1)]


def rooms(horizon: int = 100, *, rooms: int = 6, all_doors: bool = False) -> Rooms:
    """A row of rooms, with doors drawn afresh for each episode and a reward at the far end."""
    sizes = check.integer("horizon", horizon), check.integer("rooms", rooms, 2, 2**12)
    return Rooms(*sizes, check.flag("all_doors", all_doors))
