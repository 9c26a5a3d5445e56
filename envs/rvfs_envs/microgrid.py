"""A battery, a generator and a capped link to the grid, under a price whose regime is hidden."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rvfs_envs import _checks as check
from rvfs_envs._pytree import pytree, static

CAPACITY = 6.0  # MWh
MOST_POWER = 2.0  # MW, into or out of the battery
LINK = 3.0  # MW
GENERATOR = 2.0  # MW

FUEL_COST = 100.0  # for each MWh, as are the next two
WEAR_COST = 6.0
UNSERVED_COST = 100.0
START_COST = 150.0

USUAL_LOADS = (9, 8, 8, 7, 6, 6, 6, 6, 6, 7, 8, 8, 9, 10, 10, 11, 12, 12, 12, 12, 12, 11, 10, 10)
"""For each hour of the day, in quarters of a MW."""

LOAD_SHOCKS = (-0.5, 0.0, 0.5, 1.5)
SHOCK_PROBABILITIES = (0.3, 0.35, 0.25, 0.1)

PERSISTENCE = 0.95
"""The probability that the regime is the same an hour later."""

_NEGLIGIBLE = 1e-3  # MWh

_COINS = 6
_REGIME_LEVELS = 2
"""A price's level is the heads among so many coins, plus this in the dear regime."""


def level_probabilities() -> np.ndarray:
    """`[regime, level]`."""
    heads = np.array([math.comb(_COINS, count) for count in range(_COINS + 1)]) / 2**_COINS
    return np.stack([np.pad(heads, (0, _REGIME_LEVELS)), np.pad(heads, (_REGIME_LEVELS, 0))])


class State(NamedTuple):
    hour: jax.Array  # int32
    charge: jax.Array
    running: jax.Array  # bool: the generator
    dear: jax.Array  # bool: the regime
    level: jax.Array  # int32: of the price
    shock: jax.Array  # to the load
    belief: jax.Array  # the probability of the dear regime, given the prices so far

    @property
    def price(self) -> jax.Array:
        return 55 + 20 * jnp.sin((self.hour % 24 - 12) * jnp.pi / 12) + 25.0 * (self.level - _COINS // 2)

    @property
    def load(self) -> jax.Array:
        return jnp.asarray(USUAL_LOADS, jnp.float32)[self.hour % 24] / 4 + self.shock


@pytree
class Microgrid:
    """The action is a choice, 1 to run the generator, and the power into the battery.

    Unless it is `mixed`, it is two real numbers: the power, and a switch that is on above 0.

    The observation is the charge, the generator, the price, the load, and the hour's sine and cosine. With
    `shows_belief` it ends with Bayes' filter of the regime, and a policy then needs no memory.
    """

    horizon: int | None = static()
    shows_belief: bool = static()
    mixed: bool = static()

    can_continue = True

    @property
    def num_actions(self) -> int | None:
        return 2 if self.mixed else None

    @property
    def action_bounds(self) -> tuple[np.ndarray, np.ndarray]:
        high = np.array([MOST_POWER] if self.mixed else [MOST_POWER, 1], np.float32)
        return -high, high

    @property
    def optimal_return(self) -> float | None:
        return -7916.0 if self.horizon == 48 else None  # by backward induction over beliefs

    def init(self, key: jax.Array) -> State:
        regime, rest = jax.random.split(key)
        empty = jnp.float32(0)
        state = State(
            hour=jnp.int32(0),
            charge=jnp.float32(CAPACITY / 2),
            running=jnp.array(False),
            dear=jax.random.bernoulli(regime),
            level=jnp.int32(0),
            shock=empty,
            belief=jnp.float32(0.5),
        )
        return _with_readings(rest, state)

    def step(self, key: jax.Array, state: State, action: Any) -> tuple[State, jax.Array]:
        state, reward, _ = self._operate(state, action)
        regime, rest = jax.random.split(key)
        state = state._replace(
            hour=state.hour + 1,
            dear=state.dear ^ jax.random.bernoulli(regime, 1 - PERSISTENCE),
            belief=PERSISTENCE * state.belief + (1 - PERSISTENCE) * (1 - state.belief),
        )
        return _with_readings(rest, state), reward

    def _operate(self, state: State, action: Any) -> tuple[State, jax.Array, jax.Array]:
        switch, power = action if self.mixed else (action[1], action[0])
        return operate(state, jnp.reshape(power, ()), jnp.asarray(switch) > 0)

    def costs(self, state: State, action: Any, next_state: State) -> dict[str, jax.Array]:
        """1 for an hour in which some load goes unserved."""
        *_, unserved = self._operate(state, action)
        return {"unserved": unserved > _NEGLIGIBLE}

    def observe(self, state: State) -> jax.Array:
        angle = state.hour % 24 * jnp.pi / 12
        readings = [state.charge, state.running, state.price, state.load, jnp.sin(angle), jnp.cos(angle)]
        return jnp.array([*readings, state.belief] if self.shows_belief else readings, jnp.float32)


def operate(state: State, power: jax.Array, running: jax.Array) -> tuple[State, jax.Array, jax.Array]:
    """One hour's state, reward and unserved load. The battery never charges at the load's expense."""
    generated = GENERATOR * running
    headroom = LINK + generated - state.load
    power = jnp.clip(jnp.minimum(power, jnp.maximum(headroom, 0)), -state.charge, CAPACITY - state.charge)
    unserved = jnp.maximum(power - headroom, 0)
    cost = state.price * (state.load + power - generated - unserved)
    cost += FUEL_COST * generated + START_COST * (running & ~state.running)
    cost += WEAR_COST * jnp.abs(power) + UNSERVED_COST * unserved
    charge = (state.charge + power).astype(jnp.float32)
    return state._replace(charge=charge, running=running), -cost.astype(jnp.float32), unserved


def _with_readings(key: jax.Array, state: State) -> State:
    """Draw the hour's price and load, and update the belief by that price."""
    pricing, loading = jax.random.split(key)
    level = jax.random.bernoulli(pricing, shape=(_COINS,)).sum(dtype=jnp.int32) + _REGIME_LEVELS * state.dear
    cheap, dear = jnp.asarray(level_probabilities(), jnp.float32)[:, level]
    shock = jax.random.choice(loading, jnp.float32(LOAD_SHOCKS), p=jnp.float32(SHOCK_PROBABILITIES))
    belief = state.belief * dear / (state.belief * dear + (1 - state.belief) * cheap)
    return state._replace(level=level.astype(jnp.int32), shock=shock, belief=belief)


def microgrid(horizon: int = 48, shows_belief: bool = False, mixed: bool = True) -> Microgrid:
    """Run a battery and a generator for two days, under prices whose regime must be inferred."""
    return Microgrid(
        check.integer("horizon", horizon),
        check.flag("shows_belief", shows_belief),
        check.flag("mixed", mixed),
    )
