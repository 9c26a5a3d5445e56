"""Tiny simulators that hide state, and a rule that keeps some."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np


@dataclasses.dataclass(frozen=True)
class Recall:
    """Each step shows a fresh bit, and pays 1 for naming the one before. With no memory that is 1/2.

    `kind` is that of the action. With "masked", a third action would pay more.
    """

    kind: str = "choice"
    horizon: int | None = 6

    @property
    def num_actions(self):
        return {"choice": 2, "masked": 3, "parts": (2, 3)}.get(self.kind)

    @property
    def action_bounds(self):
        return (np.float32([2]), np.float32([6])) if self.kind == "real" else None

    @property
    def legal_actions(self):
        return (lambda state: jnp.array([True, True, False])) if self.kind == "masked" else None

    def init(self, key):
        return jax.random.bernoulli(key, shape=(2,)).at[1].set(False)

    def step(self, key, state, action):
        named = action[0] > 4 if self.kind == "real" else action.ravel()[0]
        return jnp.stack([jax.random.bernoulli(key), state[0]]), 1.0 * (named == state[1]) + 5 * (named == 2)

    def observe(self, state):
        return {"bit": state[0].astype(jnp.float32)}


class Echoing:
    """The best rule for `Recall`. Its carry begins as a whole number, and becomes a float."""

    def initial_carry(self):
        return {"last": 0}

    def step(self, carry, observation, layer, legal=None):
        return {"last": observation["bit"]}, jnp.int32(carry["last"])


@dataclasses.dataclass(frozen=True)
class Wearing:
    """A machine wears out unseen, and a gauge tells of it through noise. Action 1 replaces it."""

    shows_belief: bool = False

    horizon, num_actions = 30, 2
    WEAR, NOISE = 0.1, 0.3

    def init(self, key):
        return jnp.array(False), jnp.array(False), jnp.float32(0)

    def step(self, key, state, action):
        worn, _, belief = state
        wearing, reading = jax.random.split(key)
        reward = jnp.where(action == 1, -1.5, 1.0 - worn)
        worn = (action == 0) & (worn | jax.random.bernoulli(wearing, self.WEAR))
        alarm = worn ^ jax.random.bernoulli(reading, self.NOISE)
        prior = (action == 0) * (belief + self.WEAR * (1 - belief))
        likelihood = jnp.where(alarm, 1 - self.NOISE, self.NOISE)
        belief = prior * likelihood / (prior * likelihood + (1 - prior) * (1 - likelihood))
        return (worn, alarm, belief.astype(jnp.float32)), reward

    def observe(self, state):
        return jnp.float32([state[1], state[2] * self.shows_belief])

    def optimum(self):
        """By backward induction on a grid of beliefs."""
        beliefs = np.linspace(0, 1, 2001)
        prior = beliefs + self.WEAR * (1 - beliefs)
        value = np.zeros_like(beliefs)
        for _ in range(self.horizon):
            running = 1 - beliefs
            for likelihood in (self.NOISE, 1 - self.NOISE):
                chance = prior * likelihood + (1 - prior) * (1 - likelihood)
                running = running + chance * np.interp(prior * likelihood / chance, beliefs, value)
            value = np.maximum(running, value[0] - 1.5)
        return value[0]
