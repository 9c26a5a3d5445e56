"""When to exercise a put option (Longstaff and Schwartz 2001, the first row of their table)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from rvfs_envs import _checks as check
from rvfs_envs._pytree import pytree, static

PRICE, STRIKE, RATE, VOLATILITY = 36.0, 40.0, 0.06, 0.2


class PutState(NamedTuple):
    price: jax.Array  # [] float32
    date: jax.Array  # [] int32, from 1
    exercised: jax.Array  # [] bool


@pytree
class Put:
    """`horizon` dates, evenly spread over a year. Action 1 exercises, and pays the discounted payoff."""

    horizon: int = static()

    num_actions = 2

    @property
    def optimal_return(self) -> float | None:
        return 4.478 if self.horizon == 50 else None  # by backward induction

    def init(self, key: jax.Array) -> PutState:
        return PutState(self._move(key, jnp.float32(PRICE)), jnp.ones((), jnp.int32), jnp.zeros((), bool))

    def step(self, key: jax.Array, state: PutState, action: jax.Array) -> tuple[PutState, jax.Array]:
        discount = jnp.exp(state.date.astype(jnp.float32) * (-RATE / self.horizon))
        reward = discount * jnp.maximum(STRIKE - state.price, 0) * ((action == 1) & ~state.exercised)
        after = PutState(self._move(key, state.price), state.date + 1, action == 1)
        return jax.tree.map(lambda old, new: jnp.where(state.exercised, old, new), state, after), reward

    def observe(self, state: PutState) -> jax.Array:
        return state.price

    def is_terminal(self, state: PutState) -> jax.Array:
        return state.exercised

    def _move(self, key: jax.Array, price: jax.Array) -> jax.Array:
        drift, spread = (RATE - VOLATILITY**2 / 2) / self.horizon, VOLATILITY / self.horizon**0.5
        return price * jnp.exp(drift + spread * jax.random.normal(key, (), jnp.float32))


def put(horizon: int = 50) -> Put:
    """Hold or exercise a put option, on a price that follows geometric Brownian motion."""
    return Put(check.integer("horizon", horizon))
