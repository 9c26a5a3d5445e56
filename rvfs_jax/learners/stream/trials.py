"""Which head the policy follows, and whether it dithers: decided by the returns of whole episodes."""

from __future__ import annotations

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from rvfs_jax.policies.action_values import DISCOUNTED, UNDISCOUNTED

HEADS, DITHERS = (DISCOUNTED, DISCOUNTED, UNDISCOUNTED), (0.0, 0.5, 0.0)
"""The candidates."""

_ERRORS, _LEAST_EPISODES = 2.0, 5
"""What it takes to unseat the candidate in office: a lead in standard errors, over this many episodes."""


class Trials(NamedTuple):
    """The recent returns of each candidate."""

    episodes: Array  # [candidates] float32, the older ones counting for less
    mean: Array  # [candidates]
    variance: Array  # [candidates]
    favourite: Array  # [] int32: the choice when the returns do not decide
    chosen: Array  # [] int32

    @staticmethod
    def begin(horizon: int, discount: float) -> Trials:
        """A discount is a device for learning, which a horizon within its reach does not need."""
        zeros = jnp.zeros(len(HEADS), jnp.float32)
        favourite = HEADS.index(UNDISCOUNTED if horizon * (1 - discount) < 1.001 else DISCOUNTED)
        return Trials(zeros, zeros, zeros, jnp.int32(favourite), jnp.int32(favourite))

    def record(self, returns: Array, counted: Array, keep: Array) -> Trials:
        """Add the `returns [B]` that `counted [candidates, B]` marks, and weigh earlier ones by `keep`."""
        old = keep * self.episodes
        episodes = old + counted.sum(1, dtype=jnp.float32)
        total = jnp.maximum(episodes, 1e-9)
        mean = self.mean + (counted * (returns - self.mean[:, None])).sum(1) / total
        squares = (counted * (returns - mean[:, None]) ** 2).sum(1)
        variance = (old * (self.variance + (mean - self.mean) ** 2) + squares) / total
        # With these weights a mean is as sure as one of twice as many episodes.
        noise, enough = variance / (2 * total), episodes >= _LEAST_EPISODES
        lead = mean - mean[self.chosen] - _ERRORS * jnp.sqrt(noise + noise[self.chosen])
        ahead = enough & enough[self.chosen] & (lead > 0)
        stays = jnp.where(mean[self.chosen] >= mean[self.favourite], self.chosen, self.favourite)
        chosen = jnp.where(ahead.any(), jnp.where(ahead, mean, -jnp.inf).argmax(), stays)
        return Trials(episodes, mean, variance, self.favourite, chosen.astype(jnp.int32))

    @property
    def flat(self) -> Array:
        """Whether all episodes return the same, so that nothing but exploring can teach the policy more."""
        return (self.variance <= (1e-4 * self.mean) ** 2)[self.chosen]

    def choice(self) -> dict[str, Array]:
        """As the policy's parameters hold it."""
        heads, dithers = jnp.array(HEADS, jnp.int32), jnp.array(DITHERS, jnp.float32)
        return {"head": heads[self.chosen], "dither": dithers[self.chosen]}
