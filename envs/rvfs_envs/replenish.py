"""Several products that share the cost of an order."""

import jax
import jax.numpy as jnp

from rvfs_envs import _checks as check
from rvfs_envs._pytree import pytree, static

SHELF, MOST_ORDERED = 10, 5
TRIALS, CHANCE = 4, 0.4
ORDER_COST, HOLDING_COST, SHORTAGE_COST = 8.0, 0.5, 6.0


@pytree
class Replenish:
    """The state and the observation are each product's stock. An action has a part for each: its order."""

    horizon: int | None = static()
    products: int = static()

    stationary = can_continue = True

    @property
    def num_actions(self) -> tuple[int, ...]:
        return (MOST_ORDERED + 1,) * self.products

    @property
    def optimal_return(self) -> float | None:
        return -395.8 if (self.horizon, self.products) == (50, 3) else None  # by backward induction

    def init(self, key: jax.Array) -> jax.Array:
        return jnp.zeros(self.products, jnp.int32)

    def step(self, key: jax.Array, state: jax.Array, action: jax.Array) -> tuple[jax.Array, jax.Array]:
        stock = jnp.minimum(state + jnp.asarray(action, jnp.int32), SHELF)
        demand = (jax.random.uniform(key, (self.products, TRIALS), jnp.float32) < CHANCE).sum(
            1, dtype=jnp.int32
        )
        left, short = jnp.maximum(stock - demand, 0), jnp.maximum(demand - stock, 0)
        cost = ORDER_COST * (stock > state).any() + HOLDING_COST * left.sum() + SHORTAGE_COST * short.sum()
        return left, -cost.astype(jnp.float32)

    def observe(self, state: jax.Array) -> jax.Array:
        return state

    def legal_actions(self, state: jax.Array) -> tuple[jax.Array, ...]:
        return tuple(state[:, None] + jnp.arange(MOST_ORDERED + 1) <= SHELF)


def replenish(horizon: int = 50, *, products: int = 3) -> Replenish:
    """Restock several products, where any order has a fixed cost. The action has a part for each."""
    return Replenish(check.integer("horizon", horizon), check.integer("products", products, 1, 512))
