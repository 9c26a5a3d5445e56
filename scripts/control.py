"""Two small control tasks with a sparse reward, as in `rvfs train scripts/control.py:car --max-steps 3e5`."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np


@dataclasses.dataclass(frozen=True)
class Car:
    """The continuous mountain car, with Gymnasium's constants and 300 steps. The flag pays 100."""

    cost: float = 0.1  # of the square of the force

    horizon = 300
    action_bounds = (np.float32([-1]), np.float32([1]))

    def init(self, key: jax.Array) -> jax.Array:
        return jnp.append(jax.random.uniform(key, (1,), jnp.float32, -0.6, -0.4), 0)

    def step(self, key: jax.Array, state: jax.Array, action: jax.Array) -> tuple[jax.Array, jax.Array]:
        force = action[0]
        speed = (state[1] + 0.0015 * force - 0.0025 * jnp.cos(3 * state[0])).clip(-0.07, 0.07)
        place = (state[0] + speed).clip(-1.2, 0.6)
        after = jnp.stack([place, jnp.where(place > -1.2, speed, jnp.maximum(speed, 0))])
        return after, 100 * self.is_terminal(after) - self.cost * force**2

    def observe(self, state: jax.Array) -> jax.Array:
        return state

    def is_terminal(self, state: jax.Array) -> jax.Array:
        return (state[0] >= 0.45) & (state[1] >= 0)


@dataclasses.dataclass(frozen=True)
class Maze:
    """A point mass in an S-shaped corridor of 5 x 5 unit cells, for 100 steps. The far corner pays 1."""

    cost: float = 0.0  # of the square of the force

    horizon = 100
    action_bounds = (np.float32([-1, -1]), np.float32([1, 1]))

    def init(self, key: jax.Array) -> jax.Array:
        return jnp.append(jax.random.uniform(key, (2,), jnp.float32, 0.3, 0.7), jnp.zeros(2, jnp.float32))

    @staticmethod
    def _is_wall(x: jax.Array, y: jax.Array) -> jax.Array:
        outside = (jnp.minimum(x, y) < 0) | (jnp.maximum(x, y) >= 5)
        return outside | ((jnp.floor(y) == 1) & (x < 4)) | ((jnp.floor(y) == 3) & (x >= 1))

    def step(self, key: jax.Array, state: jax.Array, action: jax.Array) -> tuple[jax.Array, jax.Array]:
        x, y = state[:2]
        dx, dy = 0.8 * state[2:] + 0.08 * action + 0.005 * jax.random.normal(key, (2,), jnp.float32)
        dx = jnp.where(self._is_wall(x + dx, y), 0, dx)
        dy = jnp.where(self._is_wall(x + dx, y + dy), 0, dy)
        after = jnp.stack([x + dx, y + dy, dx, dy])
        return after, self.is_terminal(after) - self.cost * (action**2).sum()

    def observe(self, state: jax.Array) -> jax.Array:
        return state

    def is_terminal(self, state: jax.Array) -> jax.Array:
        return state[:2].min() >= 4


car, maze, maze_with_cost = Car(), Maze(), Maze(cost=1e-3)
