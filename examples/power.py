"""A site with a battery and a generator, which buys power at the prices of one day from a table."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

CAPACITY = 4.0  # MWh
LINK = 3.0  # MW, from the grid
GENERATOR = 2.0  # MW

FUEL_COST = 90.0  # for each MWh
WEAR_COST = 4.0


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Site:
    prices: jax.Array  # [days, 24]

    horizon = 24
    num_actions = 2  # the generator: off or on
    action_bounds = (np.float32([-1]), np.float32([1]))  # the power into the battery

    def start(self, day):
        return {"day": day, "hour": 0, "charge": 0.0, "load": 2.0}

    def init(self, key):
        return self.start(jax.random.randint(key, (), 0, len(self.prices)))

    def step(self, key, state, action):
        running, _ = action
        power = self._power(state, action)
        price = self.prices[state["day"], state["hour"]]
        bought = state["load"] + power - GENERATOR * running
        paid = price * bought + FUEL_COST * GENERATOR * running + WEAR_COST * jnp.abs(power)
        load = jnp.where(jax.random.bernoulli(key, 0.1), 3.5, 2.0)
        return state | {"hour": state["hour"] + 1, "charge": state["charge"] + power, "load": load}, -paid

    def costs(self, state, action, next_state):
        running, _ = action
        return {"unserved": state["load"] + self._power(state, action) > LINK + GENERATOR * running + 1e-3}

    def observe(self, state):
        price = self.prices[state["day"], jnp.minimum(state["hour"], 23)]
        return jnp.array([price, state["load"], state["charge"]])

    def _power(self, state, action):
        _, power = action
        return power[0].clip(-state["charge"], CAPACITY - state["charge"])


def rule(obs, layer, legal=None):
    """Charge while power is cheap, and sell while it is dear. Run the generator for a peak of either kind."""
    price, load, charge = obs
    sells = (price > 90) | (charge >= 24 - layer)
    power = jnp.where(sells, -1.0, jnp.where(price < 40, 1.0, 0.0))
    return (price > FUEL_COST) | (load > LINK), power[None]


def made_up_prices(days):
    """A daily swing, and noise that lasts a few hours."""
    noise = np.random.default_rng(0).normal(0, 10, (days, 24))
    for hour in range(1, 24):
        noise[:, hour] += 0.7 * noise[:, hour - 1]
    return 60 - 25 * np.sin(np.arange(24) * np.pi / 12) + noise
