"""A cue to keep through a long corridor (Bakker 2002)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from rvfs_envs import _checks as check
from rvfs_envs._pytree import pytree, static

BACK, FORWARD, LEFT, RIGHT = range(4)

_ENTRANCE = -1


class State(NamedTuple):
    place: jax.Array  # int32: the entrance, or from 0 to `corridor`, which is the junction
    cue: jax.Array  # int32: the arm that pays
    done: jax.Array


@pytree
class TMaze:
    """The observation is the cue, as -1 or 1 at the entrance and else 0, and whether this is the junction.

    Any action leads in from the entrance, and none leads back to it. So a policy cannot keep the cue in the
    time at which it arrives, and with no memory its best return is 1/2.
    """

    horizon: int = static()
    corridor: int = static()

    num_actions = 4
    stationary = True

    @property
    def optimal_return(self) -> float:
        return float(self.horizon >= self.corridor + 2)

    def init(self, key: jax.Array) -> State:
        cue = jax.random.randint(key, (), LEFT, RIGHT + 1, jnp.int32)
        return State(place=jnp.int32(_ENTRANCE), cue=cue, done=jnp.array(False))

    def step(self, key: jax.Array, state: State, action: jax.Array) -> tuple[State, jax.Array]:
        move = jnp.int32(action == FORWARD) - jnp.int32(action == BACK)
        place = jnp.where(state.place == _ENTRANCE, 0, jnp.clip(state.place + move, 0, self.corridor))
        turns = (state.place == self.corridor) & (action >= LEFT) & ~state.done
        return state._replace(place=place, done=state.done | turns), jnp.float32(
            turns & (action == state.cue)
        )

    def observe(self, state: State) -> jax.Array:
        cue = jnp.where(state.cue == LEFT, -1, 1) * (state.place == _ENTRANCE)
        return jnp.stack([cue, state.place == self.corridor]).astype(jnp.float32)

    def is_terminal(self, state: State) -> jax.Array:
        return state.done


def t_maze(horizon: int | None = None, corridor: int = 100) -> TMaze:
    """A cue at the first step says which arm pays, after a corridor in which each move may go back."""
    corridor = check.integer("corridor", corridor)
    return TMaze(
        corridor + corridor // 2 + 2 if horizon is None else check.integer("horizon", horizon), corridor
    )
