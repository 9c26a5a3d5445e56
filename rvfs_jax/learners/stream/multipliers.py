"""Limits on costs, by Lagrange multipliers that a PI controller sets (Stooke et al. 2020).

Each pair of environments has a `caution` `u` of its own, which the actor sees, and is paid

    r - sum_c multiplier_c exp(u_c) cost_c.

So one network learns the policies on both sides of a limit, and the driver picks `u` by fresh episodes.
"""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rvfs_jax.features import ratio
from rvfs_jax.learners.stream.pooling import Devices
from rvfs_jax.protocol import Simulator, State, Transition

_FIRST = -3.0
_LEAST = -6.0
_MOST = 6.0
"""Logarithms of a multiplier, in units of a reward's size for a cost's."""

_TRAVEL = 30.0
"""How far that logarithm would move in a run, at its first rate."""

_LARGEST_MOVE = 0.3
_LARGEST_ERROR = 3.0
_PROPORTIONAL_GAIN = 0.5
_FORGETTING = 0.1

_PATIENCE = 0.25
"""The share of a run for which costs are free while no reward has been seen."""


def cautions(envs: int, limits: int) -> np.ndarray:
    """`[envs, limits]` from -1 to 1, alike in each pair. Any first few rows cover that range evenly."""
    irrational = np.sqrt(np.arange(1, limits + 1) ** 2 + 4) / 2 + np.arange(1, limits + 1) / 2
    return (2 * ((0.5 + np.arange(envs)[:, None] // 2 * irrational) % 1) - 1).astype(np.float32)


class Prices(NamedTuple):
    """What the costs that have limits are charged at in one iteration."""

    names: tuple[str, ...]
    multipliers: Array  # [C]

    def charge(
        self, sim: Simulator, states: State, actions: Array, moved: Transition, caution: Array
    ) -> tuple[Array, Transition]:
        """The costs `[N, C]` of `[N]` draws, and those draws once they have been paid for."""
        given = jax.vmap(sim.costs)(states, actions, moved)
        costs = jnp.stack([given[name] for name in self.names], 1)
        costs = jnp.where(jnp.isfinite(costs), costs, 0)  # A score raises the error.
        return costs, moved._replace(
            reward=moved.reward - (self.multipliers * jnp.exp(caution) * costs).sum(1)
        )


class Multipliers(NamedTuple):
    """Each is `[C]`, and the same on every device."""

    integral: Array  # the logarithm of the multiplier, but for the proportional term
    error: Array  # the recent excess over the limit, in units of `error_size`
    error_size: (
        Array  # the usual count of episodes in an iteration, times the root mean square of their excess
    )
    reward_size: Array  # the largest so far
    cost_size: Array
    waited: Array  # the share of the run since an episode last ended

    @staticmethod
    def zeros(limits: int) -> Multipliers:
        return Multipliers(*(jnp.zeros(limits, jnp.float32) for _ in Multipliers._fields))

    @property
    def _unit(self) -> Array:
        return ratio(self.reward_size, self.cost_size)

    @property
    def values(self) -> Array:
        """0 until both a reward and the cost have been seen."""
        return jnp.where(self._unit > 0, jnp.exp(self.integral + _PROPORTIONAL_GAIN * self.error), 0)

    def sized(
        self, rewards: Array, costs: Array, mask: Array, progress: Array, devices: Devices
    ) -> Multipliers:
        """After `rewards [N]` and `costs [N, C]`, of which `mask` keeps some."""
        spread = devices.rms(rewards - devices.average(rewards, mask), mask)
        size = devices.rms(rewards, mask)
        reward_size = jnp.maximum(self.reward_size, jnp.where(spread > 1e-4 * size, spread, size))
        sized = self._replace(
            reward_size=jnp.where((reward_size == 0) & (progress > _PATIENCE), 1, reward_size),
            cost_size=jnp.maximum(self.cost_size, devices.rms(costs.T, mask)),
        )
        begins = (self._unit == 0) & (sized._unit > 0)
        return sized._replace(integral=jnp.where(begins, jnp.log(sized._unit) + _FIRST, self.integral))

    def steered(
        self, excess: Array, counted: Array, elapsed: Array, rate: Array, devices: Devices
    ) -> Multipliers:
        """After `[N, C]` amounts by which episodes passed their limits, of which some are `counted`.

        The excess is summed, since a mean for each iteration would weigh short episodes wrongly. Its unit
        includes the spread that the cautions make, so the loop's gain is alike however sharply costs answer.
        """
        count = devices.sum(counted.sum(dtype=jnp.float32))
        total = count * devices.average(excess.T, counted)
        spread = count * devices.rms(excess.T, counted)
        is_measured = (count > 0) & (self._unit > 0)
        size = jnp.where(
            self.error_size > 0, self.error_size + _FORGETTING * (spread - self.error_size), spread
        )
        error = ratio(total, size).clip(-_LARGEST_ERROR, _LARGEST_ERROR)
        waited = self.waited + elapsed
        move = rate * jnp.minimum(_TRAVEL * waited, _LARGEST_MOVE) * error
        centre = jnp.log(self._unit)
        steered = self._replace(
            integral=(self.integral + move).clip(centre + _LEAST, centre + _MOST),
            error=self.error + _FORGETTING * (error - self.error),
            error_size=size,
            waited=jnp.zeros_like(waited),
        )
        idle = self._replace(waited=waited)
        return Multipliers(*(jnp.where(is_measured, *pair) for pair in zip(steered, idle, strict=True)))
