"""A continuous maze with noisy moves."""

import jax
import jax.numpy as jnp
import numpy as np

from rvfs_envs import _checks as check
from rvfs_envs._pytree import pytree, static

MOVES = ((0, 0), (0, 1), (1, 0), (0, -1), (-1, 0))  # stay, up, right, down, left
STRIDE = 0.08
WALLS = ((1 / 3, 0.0, 0.75), (2 / 3, 0.25, 1.0))  # height, left end, right end
START, START_SPREAD = (0.1, 0.15), 0.03
GOAL, GOAL_RADIUS = (0.9, 0.85), 0.1
IDLE_RETURN = 0.1


@pytree
class Maze:
    """The unit square, cut into an S by two walls. The state and the observation are the point (x, y).

    The goal pays 1 and ends the episode. Staying put pays 0.1 / H, so an episode reached the goal
    exactly when its return is above 0.5.
    """

    noise: jax.Array  # [] float32
    horizon: int = static()

    num_actions = len(MOVES)
    stationary = True
    optimal_return = None

    def init(self, key: jax.Array) -> jax.Array:
        offset = jax.random.uniform(key, (2,), jnp.float32, -START_SPREAD, START_SPREAD)
        return offset + np.asarray(START, np.float32)

    def step(self, key: jax.Array, state: jax.Array, action: jax.Array) -> tuple[jax.Array, jax.Array]:
        idle, done = action == 0, self.is_terminal(state)
        push = STRIDE * jnp.asarray(MOVES, jnp.float32)[action]
        target = jnp.clip(state + push + self.noise * jax.random.normal(key, (2,), jnp.float32), 0, 1)
        after = jnp.where(idle | done | _hits_wall(state, target), state, target)
        reward = jnp.where(idle, jnp.float32(IDLE_RETURN / self.horizon), self.is_terminal(after))
        return after, reward * ~done

    def observe(self, state: jax.Array) -> jax.Array:
        return state

    def is_terminal(self, state: jax.Array) -> jax.Array:
        return jnp.sum((state - np.asarray(GOAL, np.float32)) ** 2) < GOAL_RADIUS**2


def _hits_wall(start: jax.Array, end: jax.Array) -> jax.Array:
    height, left, right = np.asarray(WALLS, np.float32).T
    crosses = (start[1] < height) != (end[1] < height)
    share = (height - start[1]) / jnp.where(crosses, end[1] - start[1], 1)
    x = jnp.clip(start[0] + share * (end[0] - start[0]), 0, 1)
    return jnp.any(crosses & (left <= x) & (x <= right))


def maze(horizon: int = 60, *, noise: float = 0.015) -> Maze:
    """A continuous 2-D maze with noisy moves, a far goal, and a small reward for staying put."""
    horizon = check.integer("horizon", horizon)
    return Maze(jnp.asarray(check.number("noise", noise), jnp.float32), horizon)
