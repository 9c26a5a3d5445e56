"""A knapsack with fresh items in each episode."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from rvfs_envs import _checks as check
from rvfs_envs._pytree import pytree, static


class KnapsackState(NamedTuple):
    weights: jax.Array  # [items] float32
    values: jax.Array  # [items] float32
    packed: jax.Array  # [items] bool
    room: jax.Array  # [] float32


@pytree
class Knapsack:
    """An action packs an item that still fits, and pays its value. The episode ends when none does."""

    horizon: int = static()
    num_actions: int = static()
    room: float = static()

    @property
    def optimal_return(self) -> float | None:
        usual = (self.num_actions, self.room) == (10, 2.5) and self.horizon >= 10
        return 3.791 if usual else None  # by enumeration

    def init(self, key: jax.Array) -> KnapsackState:
        weights, values = jax.random.uniform(key, (2, self.num_actions), jnp.float32)
        return KnapsackState(weights, values, jnp.zeros(self.num_actions, bool), jnp.float32(self.room))

    def step(
        self, key: jax.Array, state: KnapsackState, action: jax.Array
    ) -> tuple[KnapsackState, jax.Array]:
        taken = (jnp.arange(self.num_actions) == action) & self.legal_actions(state)
        after = state._replace(packed=state.packed | taken, room=state.room - (taken * state.weights).sum())
        return after, (taken * state.values).sum()

    def observe(self, state: KnapsackState) -> dict[str, jax.Array]:
        return state._asdict()

    def legal_actions(self, state: KnapsackState) -> jax.Array:
        return ~state.packed & (state.weights <= state.room)

    def is_terminal(self, state: KnapsackState) -> jax.Array:
        return ~self.legal_actions(state).any()


def knapsack(horizon: int | None = None, *, items: int = 10, room: float = 2.5) -> Knapsack:
    """Pack items of random weight and value. The horizon is the number of items, unless given."""
    items = check.integer("items", items, 1, 4096)
    horizon = items if horizon is None else check.integer("horizon", horizon)
    return Knapsack(horizon, items, check.number("room", room))
