"""DeepSea, from bsuite (Osband et al. 2020)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rvfs_envs import _checks as check
from rvfs_envs._pytree import pytree, static
from rvfs_envs.tabular import Tabular

TOTAL_COST = 0.01


class DeepSeaState(NamedTuple):
    column: jax.Array  # [] int32
    row: jax.Array  # [] int32


@pytree
class DeepSea:
    """An N x N grid, one row down at each step. Only N moves to the right reach the reward."""

    right: jax.Array  # [N, N] int32: the action that means right in each cell
    stochastic: bool = static()

    @property
    def horizon(self) -> int:
        return len(self.right)

    @property
    def num_actions(self) -> int:
        return 2

    @property
    def optimal_return(self) -> float:
        if not self.stochastic:
            return 1 - TOTAL_COST
        # Go right until a move fails, and left from then on, since the reward is out of reach.
        on_course = (1 - 1 / self.horizon) ** np.arange(self.horizon)
        return float(on_course[-1] - TOTAL_COST * on_course.mean())

    def init(self, key: jax.Array) -> DeepSeaState:
        return DeepSeaState(jnp.zeros((), jnp.int32), jnp.zeros((), jnp.int32))

    def step(self, key: jax.Array, state: DeepSeaState, action: jax.Array) -> tuple[DeepSeaState, jax.Array]:
        size, (column, row) = self.horizon, state
        right = action == self.right[row, column]
        reward = right * ((column == size - 1) - jnp.float32(TOTAL_COST / size))
        advance = jnp.ones((), jnp.int32)
        if self.stochastic:
            slip, noise = jax.random.normal(key, (2,), jnp.float32)
            advance = (jax.scipy.special.ndtr(slip) > 1 / size).astype(jnp.int32)
            reward += noise * ((row == size - 1) & ((column == 0) | (column == size - 1)))
        column = jnp.clip(column + jnp.where(right, advance, -1), 0, size - 1)
        return DeepSeaState(column, row + 1), reward

    def observe(self, state: DeepSeaState) -> jax.Array:
        """A one-hot image `[N, N]`, blank after the last step."""
        cells = jnp.arange(self.horizon, dtype=jnp.int32)
        return ((cells[:, None] == state.row) & (cells == state.column)).astype(jnp.float32)

    def model(self) -> Tabular:
        """The MDP whose state is the column."""
        size = self.horizon
        check.fits("The model's transition table", (size, size, 2, size), "size")
        right = np.asarray(self.right)[..., None] == np.arange(2)
        here, column, fail = np.eye(size), np.arange(size), self.stochastic / size
        to_right = (1 - fail) * here[np.minimum(column + 1, size - 1)] + fail * here
        to_left = here[np.maximum(column - 1, 0)]
        transitions = np.where(right[..., None], to_right[:, None], to_left[:, None])
        return Tabular(transitions, right * ((column == size - 1) - TOTAL_COST / size)[:, None])


def deep_sea(
    horizon: int | None = None, *, size: int | None = None, stochastic: bool = False, seed: int = 0
) -> DeepSea:
    """bsuite's DeepSea, seen as a one-hot image. The size is the horizon: give either (10 if neither)."""
    given = {check.integer(name, n) for name, n in (("horizon", horizon), ("size", size)) if n is not None}
    if len(given) > 1:
        raise ValueError(f"deep-sea's horizon is its size, got {horizon} and {size}. Give just one of them.")
    size = given.pop() if given else 10
    check.flag("stochastic", stochastic)
    check.fits("The grid", (size, size), "size")
    right = np.random.default_rng(check.task_seed(seed)).integers(2, size=(size, size), dtype=np.int32)
    return DeepSea(jnp.asarray(right), stochastic)
