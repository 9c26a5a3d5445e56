"""A far goal and a near decoy, on a grid where others wander about."""

import jax
import jax.numpy as jnp
import numpy as np

from rvfs_envs import _checks as check
from rvfs_envs._pytree import pytree, static

SIDE = 10
MOVES = ((-1, 0), (0, 1), (1, 0), (0, -1))  # up, right, down, left
GOAL, DECOY, DECOY_REWARD = (SIDE - 1, SIDE - 1), (0, 2), 0.1


@pytree
class Walkers:
    """The state and the observation are `[1 + others, 2]` rows and columns, the agent's first."""

    horizon: int = static()
    others: int = static()

    num_actions = len(MOVES)

    @property
    def optimal_return(self) -> float:
        return 1.0 if self.horizon >= sum(GOAL) else DECOY_REWARD * (self.horizon >= sum(DECOY))

    def init(self, key: jax.Array) -> jax.Array:
        return jax.random.randint(key, (1 + self.others, 2), 0, SIDE, jnp.int32).at[0].set(0)

    def step(self, key: jax.Array, state: jax.Array, action: jax.Array) -> tuple[jax.Array, jax.Array]:
        moves = jax.random.randint(key, (1 + self.others,), 0, len(MOVES), jnp.int32).at[0].set(action)
        after = jnp.clip(state + jnp.asarray(MOVES, jnp.int32)[moves], 0, SIDE - 1)
        reward = _at(after, GOAL) + jnp.float32(DECOY_REWARD) * _at(after, DECOY)
        done = self.is_terminal(state)
        return jnp.where(done, state, after), reward * ~done

    def observe(self, state: jax.Array) -> jax.Array:
        return state

    def is_terminal(self, state: jax.Array) -> jax.Array:
        return _at(state, GOAL) | _at(state, DECOY)


def _at(state: jax.Array, cell: tuple[int, int]) -> jax.Array:
    return (state[0] == np.asarray(cell, np.int32)).all()


def walkers(horizon: int = 22, *, others: int = 8) -> Walkers:
    """A grid with a far goal and a near decoy. Others walk at random, so that no state is met twice."""
    return Walkers(check.integer("horizon", horizon), check.integer("others", others, 0, 2**16))
