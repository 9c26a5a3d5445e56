"""Sending jobs to unrelated machines as they come."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from rvfs_envs import _checks as check
from rvfs_envs._pytree import pytree, static

SHORTEST, LONGEST, ALLOWED = 1.0, 10.0, 0.7


class DispatchState(NamedTuple):
    loads: jax.Array  # [machines] float32, less the largest
    times: jax.Array  # [machines] float32: of the job that waits
    allowed: jax.Array  # [machines] bool


@pytree
class Dispatch:
    """A step costs what it adds to the largest load, so the return is minus the largest load at the end."""

    horizon: int | None = static()
    num_actions: int = static()

    optimal_return = None
    can_continue = True

    def _with_job(self, key: jax.Array, loads: jax.Array) -> DispatchState:
        times, chances, sure = jax.random.uniform(key, (3, self.num_actions), jnp.float32)
        allowed = (chances < ALLOWED) | (sure == sure.max())
        return DispatchState(loads, SHORTEST + (LONGEST - SHORTEST) * times, allowed)

    def init(self, key: jax.Array) -> DispatchState:
        return self._with_job(key, jnp.zeros(self.num_actions, jnp.float32))

    def step(
        self, key: jax.Array, state: DispatchState, action: jax.Array
    ) -> tuple[DispatchState, jax.Array]:
        loads = state.loads + state.times * (jnp.arange(self.num_actions) == action)
        return self._with_job(key, loads - loads.max()), -loads.max()

    def observe(self, state: DispatchState) -> jax.Array:
        """`[machines, 3]`."""
        return jnp.stack([state.loads, state.times, state.allowed.astype(jnp.float32)], 1)

    def legal_actions(self, state: DispatchState) -> jax.Array:
        return state.allowed


def dispatch(horizon: int = 40, *, machines: int = 8) -> Dispatch:
    """Send each job to a machine, to keep the largest load small. The horizon is the number of jobs."""
    return Dispatch(check.integer("horizon", horizon), check.integer("machines", machines, 1, 4096))
