"""Real actions. A distribution is `[2, ...]`: a normal's mean and log-deviation, for bounds of -1 and 1."""

from __future__ import annotations

import dataclasses
import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rvfs_jax.actions.base import Actions, Bounds

_NEIGHBOURS = -0.4, -0.1, 0.1, 0.4
"""The moves of one entry."""

_WIDEST_LOG_DEVIATION = -0.5
"""Past this, noise earns no entropy bonus: the bounds would clip it, and it only weakens the mean."""

_OVERSHOOT = 1.25
"""A mean further out than this would give one action for ever, and never learn of another."""

_CLONE_DEVIATION = 0.25

_IMITATION_VARIANCE = 0.25
"""It is fixed, since the likelihood of a far action under a narrow actor would drown all else."""


@dataclasses.dataclass(frozen=True)
class Real(Actions):
    """An array within bounds. It has no mask."""

    dtype: ClassVar[Any] = jnp.float32
    real: ClassVar[bool] = True
    blank_name: ClassVar[str] = "middle"
    mode_name: ClassVar[str] = "mean"

    def __str__(self) -> str:
        return f"real actions of shape {self.shape}"

    @property
    def num_actions(self) -> None:
        return None

    @property
    def range_remedy(self) -> str:
        return "Clip it to action_bounds, and keep it finite."

    def unlistable(self, most: int) -> str:
        return "the actions are real numbers"

    @property
    def real_shape(self) -> tuple[int, ...]:
        return self.shape

    def masks(self, mask: Any) -> list[Any]:
        return []

    def as_mask(self, masks: list[Any]) -> None:
        return None

    def check_mask(self, mask: Any) -> None:
        raise ValueError("Real actions have no mask. Leave legal_actions out, and clip the action in step.")

    def joined(self, mask: Any) -> Array:
        return jnp.ones(self.flags, bool)

    def split(self, legal: Array) -> None:
        return None

    def read(self, action: Array, points: Array | None, by_value: bool) -> Array:
        return self._shaped(action).astype(self.dtype)

    def breach(self, action: Array, legal: Array, bounds: Bounds | None) -> Array:
        if bounds is None:
            return jnp.int32(0)
        low, high = bounds
        slack = 1e-6 * (high - low)
        return 2 * ~((action >= low - slack) & (action <= high + slack)).all()

    def uniform(self, key: Array, legal: Array, bounds: Bounds | None) -> Array:
        return self.action_of(jax.random.uniform(key, self.shape, jnp.float32, -1, 1), bounds)

    def neighbours(self, action: Array, legal: Array, bounds: Bounds | None) -> tuple[Array, Array]:
        moves = np.kron(np.eye(self.outputs), np.array(_NEIGHBOURS)[:, None]).astype(np.float32)
        others = self.action_of(self.sample_of(action, bounds) + moves.reshape(-1, *self.shape), bounds)
        return others, jnp.ones(len(others), bool)

    def action_of(self, sample: Array, bounds: Bounds | None) -> Array:
        low, high = _given(bounds)
        sample = jnp.nan_to_num(sample).clip(-1, 1)
        return (low * (1 - sample) / 2 + high * (1 + sample) / 2).clip(low, high)

    def sample_of(self, action: Array, bounds: Bounds | None) -> Array:
        low, high = _given(bounds)
        return 2 * (action - low) / jnp.where(high > low, high - low, 1) - 1

    def encoded(self, sample: Array) -> Array:
        return jnp.nan_to_num(sample).clip(-1, 1).ravel().astype(jnp.float32)

    @property
    def outputs(self) -> int:
        """The means."""
        return math.prod(self.shape)

    @property
    def deviations(self) -> int:
        return self.outputs

    @property
    def distribution_shape(self) -> tuple[int, ...]:
        return (2, *self.shape)

    def distribution(self, scores: Array, legal: Array) -> Array:
        if scores.size == 2 * self.outputs:
            return scores.reshape(self.distribution_shape)
        return jnp.broadcast_to(scores, self.distribution_shape)

    def noise(self, key: Array, *lead: int) -> Array:
        return jax.random.normal(key, (*lead, *self.shape), jnp.float32)

    def sample(self, distribution: Array, noise: Array) -> Array:
        return distribution[0] + jnp.exp(distribution[1]) * noise

    def log_prob(self, distribution: Array, sample: Array) -> Array:
        standardised = (sample - distribution[0]) * jnp.exp(-distribution[1])
        return (-(standardised**2) / 2 - distribution[1]).ravel()

    def entropy(self, distribution: Array) -> Array:
        return distribution[1].sum()

    def entropy_bonus(self, distributions: Array, entropy: Array) -> Array:
        return jnp.minimum(distributions[:, 1], _WIDEST_LOG_DEVIATION).sum() / len(distributions)

    def penalty(self, distributions: Array) -> Array:
        return (jnp.maximum(jnp.abs(distributions[:, 0]) - _OVERSHOOT, 0) ** 2).sum() / len(distributions)

    def cloning_loss(self, distributions: Array, labels: Array, legal: Array) -> Array:
        def one(distribution: Array, label: Array) -> Array:
            mean, log_deviation = distribution
            distance = (mean - label) ** 2 / _CLONE_DEVIATION**2
            return (distance + (log_deviation - jnp.log(_CLONE_DEVIATION)) ** 2).sum() / 2

        return jax.vmap(one)(distributions, labels)

    def imitation_loss(self, distributions: Array, samples: Array) -> Array:
        squares = (distributions[:, 0] - samples) ** 2
        return squares.reshape(len(samples), -1).sum(1) / (2 * _IMITATION_VARIANCE)


def _given(bounds: Bounds | None) -> Bounds:
    assert bounds is not None
    return bounds
