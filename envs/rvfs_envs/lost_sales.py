"""Inventory control with lost sales and a lead time (Zipkin 2008)."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from rvfs_envs import _checks as check
from rvfs_envs._pytree import pytree, static

START = (8, 5, 5, 5)
MEAN_DEMAND, MOST_DEMAND = 5.0, 30  # A larger demand is rarer than float32 can draw.
HOLDING_COST, SHORTAGE_COST = 1, 9
MOST_ORDERED = 10


def demand_law() -> np.ndarray:
    """`[MOST_DEMAND + 1]` Poisson probabilities."""
    return np.array([MEAN_DEMAND**n / math.factorial(n) for n in range(MOST_DEMAND + 1)]) / math.exp(
        MEAN_DEMAND
    )


@pytree
class LostSales:
    """The state and the observation are the stock, then the three orders under way, oldest first."""

    horizon: int | None = static()

    num_actions = MOST_ORDERED + 1
    can_continue = True

    @property
    def optimal_return(self) -> float | None:
        return -6.780 if self.horizon == 100 else None  # by backward induction

    def init(self, key: jax.Array) -> jax.Array:
        return jnp.asarray(START, jnp.int32)

    def step(self, key: jax.Array, state: jax.Array, action: jax.Array) -> tuple[jax.Array, jax.Array]:
        below = np.cumsum(demand_law())[:-1].astype(np.float32)
        demand = (jax.random.uniform(key, (), jnp.float32) >= below).sum(dtype=jnp.int32)
        left, short = jnp.maximum(state[0] - demand, 0), jnp.maximum(demand - state[0], 0)
        after = jnp.stack([left + state[1], state[2], state[3], jnp.asarray(action, jnp.int32)])
        return after, -(HOLDING_COST * left + SHORTAGE_COST * short).astype(jnp.float32) / (self.horizon or 1)

    def observe(self, state: jax.Array) -> jax.Array:
        return state


def lost_sales(horizon: int = 100) -> LostSales:
    """Order stock four periods ahead of a random demand. The return is minus the mean cost."""
    return LostSales(check.integer("horizon", horizon))
