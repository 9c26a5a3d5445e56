"""The criss-cross queueing network, with the rates of Dai and Gluzman (2022)."""

import jax
import jax.numpy as jnp
import numpy as np

from rvfs_envs import _checks as check
from rvfs_envs._pytree import pytree, static

FIRST_RATE, SECOND_RATE = 2.0, 1.0
OPTIMA = {0.6: -2.829, 0.9: -15.23}  # by relative value iteration


@pytree
class CrissCross:
    """The state and the observation are the jobs of classes 1, 2 and 3. A step costs their number.

    Server 1 takes class 1 (action 0), takes class 3 (action 1) or idles (action 2). A step is one event of
    the uniformised chain, in which the services of classes 1 and 3 each have a clock.
    """

    horizon: int | None = static()
    load: float = static()

    num_actions = 3
    stationary = True

    @property
    def optimal_return(self) -> float | None:
        return OPTIMA.get(self.load) if self.horizon is None else None

    def init(self, key: jax.Array) -> jax.Array:
        return jnp.zeros(3, jnp.int32)

    def step(self, key: jax.Array, state: jax.Array, action: jax.Array) -> tuple[jax.Array, jax.Array]:
        rates = np.array([self.load, self.load, FIRST_RATE, SECOND_RATE, FIRST_RATE])
        event = (jax.random.uniform(key, (), jnp.float32) >= (rates.cumsum() / rates.sum())[:-1]).sum()
        changes = jnp.array([[1, 0, 0], [0, 0, 1], [-1, 1, 0], [0, -1, 0], [0, 0, -1]], jnp.int32)
        after = state + changes[event]
        idle = ((event == 2) & (action != 0)) | ((event == 4) & (action != 1))
        return jnp.where(idle | (after < 0).any(), state, after), -state.sum().astype(jnp.float32)

    def observe(self, state: jax.Array) -> jax.Array:
        return state

    def legal_actions(self, state: jax.Array) -> jax.Array:
        return jnp.array([state[0] > 0, state[2] > 0, True])


def criss_cross(horizon: int | None = None, *, load: float = 0.6) -> CrissCross:
    """Schedule two servers and three queues, for ever. The return is minus the mean number of jobs."""
    return CrissCross(horizon and check.integer("horizon", horizon), check.number("load", load, 0.0, 1e3))
