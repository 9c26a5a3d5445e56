"""Tasks that need memory, beside those of `rvfs_envs`."""

from typing import Any

import jax
import jax.numpy as jnp

import rvfs_envs


class Blinkered:
    """A simulator that shows only some entries of its observation."""

    def __init__(self, env: Any, shown: list[int]) -> None:
        self.env = env
        self.shown = shown

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("env"), name)

    def observe(self, state: Any) -> jax.Array:
        return self.env.observe(state)[jnp.array(self.shown)]


def cartpole(horizon: int = 200) -> Blinkered:
    """The cart's place and the pole's angle, with no velocities."""
    return Blinkered(rvfs_envs.make("gymnax:CartPole-v1", horizon), [0, 2])


def pendulum(bins: int | None = None) -> Blinkered:
    """The cosine and sine of its angle."""
    return Blinkered(rvfs_envs.make("gymnax:Pendulum-v1", bins=bins), [0, 1])


class Repeat:
    """Name the suit of the first card of a shuffled deck, or of the one dealt `lag` steps ago.

    These are the rules of POPGym's RepeatFirstEasy and RepeatPreviousEasy (Morad et al. 2023), whose
    best return is 1.
    """

    horizon = 51
    num_actions = 4

    def __init__(self, lag: int | None = None) -> None:
        self.lag = lag

    def init(self, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        return jax.random.permutation(key, jnp.arange(52, dtype=jnp.int8) % 4), jnp.int32(0)

    def step(self, key: jax.Array, state: Any, action: jax.Array) -> tuple[Any, jax.Array]:
        deck, dealt = state
        asked = 0 if self.lag is None else dealt - self.lag
        reward = jnp.where(action == deck[asked], 1.0, -1.0) * (asked >= 0) / (self.horizon - (self.lag or 0))
        return (deck, dealt + 1), reward

    def observe(self, state: Any) -> jax.Array:
        deck, dealt = state
        return jax.nn.one_hot(deck[dealt], 4)
