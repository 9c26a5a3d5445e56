"""Choices together with real numbers. Inside the library an action is one float32 vector, the choices first.

The real numbers are drawn given the choices, so that each choice finds the setting that suits it. A
distribution is one vector: the choices' log-probabilities `[flags]`, what each choice adds to the real mean
`[flags, R]`, and the log-deviations `[R]`.
"""

from __future__ import annotations

import dataclasses
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rvfs_jax.actions import forms
from rvfs_jax.actions.base import Actions, Bounds
from rvfs_jax.actions.choices import NEVER, Parts
from rvfs_jax.actions.real import Real

_ENTROPY_WEIGHT = 5.0
_BARRIER_WEIGHT = 2.0
"""Of the choices' terms, beside the entropy of the real numbers."""


class _Split(NamedTuple):
    choice: Array
    real: Array


@dataclasses.dataclass(frozen=True)
class Mixed(Actions):
    """Masks are those of `choices`, and bounds those of `reals`."""

    choices: Parts
    reals: Real
    form: forms.Form  # in which callers give and get an action

    dtype: ClassVar[Any] = jnp.float32
    real: ClassVar[bool] = True
    blank_name: ClassVar[str] = "first legal, middle"
    mode_name: ClassVar[str] = "likeliest"

    @staticmethod
    def of(choices: Parts, reals: Real, form: forms.Form | None = None) -> Mixed:
        shape = (len(choices.sizes) + reals.outputs,)
        return Mixed(choices.sizes, shape, choices, reals, form or forms.pair(choices.shape, reals.shape))

    def __str__(self) -> str:
        return f"{self.choices} with {self.reals}"

    @property
    def num_actions(self) -> int | tuple[int, ...]:
        return self.choices.num_actions

    @property
    def range_remedy(self) -> str:
        return (
            f"Return {forms.text(self.form)}. A choice is a whole number under {self.num_actions}, or the "
            "simulator's own if they do not start at 0. A real number is finite and within action_bounds."
        )

    def unlistable(self, most: int) -> str:
        return "the actions have real numbers"

    @property
    def real_shape(self) -> tuple[int, ...]:
        return self.reals.shape

    def _split(self, action: Array) -> _Split:
        """`[..., n]` actions or samples."""
        parts = len(self.sizes)
        lead = action.shape[:-1]
        choice = action[..., :parts].astype(jnp.int32).reshape(lead + self.choices.shape)
        return _Split(choice, action[..., parts:].reshape(lead + self.reals.shape))

    def _join(self, choice: Array, real: Array) -> Array:
        lead = choice.shape[: choice.ndim - len(self.choices.shape)]
        sides = choice.reshape(*lead, len(self.sizes)), real.reshape(*lead, self.reals.outputs)
        return jnp.concatenate([x.astype(jnp.float32) for x in sides], -1)

    # Masks

    def masks(self, mask: Any) -> list[Any]:
        return self.choices.masks(mask)

    def as_mask(self, masks: list[Any]) -> Any:
        return self.choices.as_mask(masks)

    def check_mask(self, mask: Any) -> None:
        self.choices.check_mask(mask)

    def joined(self, mask: Any) -> Array:
        return self.choices.joined(mask)

    def split(self, legal: Array) -> Any:
        return self.choices.split(legal)

    def with_stand_in(self, legal: Array, masked: bool) -> Array:
        return self.choices.with_stand_in(legal, masked)

    # Actions

    def packed(self, action: Any) -> Array:
        return forms.packed(self.form, action)

    def packed_batch(self, actions: Any) -> Array:
        return jax.vmap(self.packed)(actions) if isinstance(actions, tuple | dict) else jnp.asarray(actions)

    def unpacked(self, action: Array) -> Any:
        return forms.unpacked(self.form, action)

    def read(self, action: Array, points: Array | None, by_value: bool) -> Array:
        is_fraction = (np.arange(len(action)) < len(self.sizes)) & (action != action.round())
        return jnp.where(is_fraction, -1, action)

    def point(self, action: Array, points: Array | None) -> Any:
        return self.unpacked(action)

    def breach(self, action: Array, legal: Array, bounds: Bounds | None) -> Array:
        choice, real = self._split(action)
        return jnp.maximum(self.choices.breach(choice, legal, None), self.reals.breach(real, legal, bounds))

    def uniform(self, key: Array, legal: Array, bounds: Bounds | None) -> Array:
        first, second = jax.random.split(key)
        return self._join(self.choices.uniform(first, legal, None), self.reals.uniform(second, legal, bounds))

    def neighbours(self, action: Array, legal: Array, bounds: Bounds | None) -> tuple[Array, Array]:
        choice, real = self._split(action)
        choices, allowed = self.choices.neighbours(choice, legal, None)
        reals, within = self.reals.neighbours(real, legal, bounds)
        others = (
            jax.vmap(self._join, (0, None))(choices, real),
            jax.vmap(self._join, (None, 0))(choice, reals),
        )
        return jnp.concatenate(others), jnp.concatenate([allowed, within])

    def action_of(self, sample: Array, bounds: Bounds | None) -> Array:
        choice, real = self._split(sample)
        return self._join(choice, self.reals.action_of(real, bounds))

    def sample_of(self, action: Array, bounds: Bounds | None) -> Array:
        choice, real = self._split(action)
        return self._join(choice, self.reals.sample_of(real, bounds))

    @property
    def encoded_size(self) -> int:
        return self.flags + self.reals.outputs

    def encoded(self, sample: Array) -> Array:
        choice, real = self._split(sample)
        return jnp.concatenate([self.choices.encoded(choice), self.reals.encoded(real)])

    # An actor's distribution

    @property
    def outputs(self) -> int:
        """The choices' scores, a mean that all of them share, and each one's offset from that."""
        return self.flags + (1 + self.flags) * self.reals.outputs

    @property
    def deviations(self) -> int:
        return self.reals.outputs

    @property
    def distribution_shape(self) -> tuple[int, ...]:
        return (self.flags + (self.flags + 1) * self.reals.outputs,)

    def distribution(self, scores: Array, legal: Array) -> Array:
        scores = jnp.broadcast_to(scores, self.outputs + self.deviations)
        means = scores[self.flags : self.outputs].reshape(1 + self.flags, -1)
        table = means[0] / len(self.sizes) + means[1:]
        choosing = self.choices.distribution(scores[: self.flags], legal)
        return jnp.concatenate([choosing, table.ravel(), scores[self.outputs :]])

    def _of_choices(self, distribution: Array) -> Array:
        return distribution[..., : self.flags]

    def _of_reals(self, distribution: Array, choice: Array) -> Array:
        table = distribution[self.flags : -self.deviations].reshape(self.flags, -1)
        mean = (self.choices.encoded(choice)[:, None] * table).sum(0)
        return jnp.stack([mean, distribution[-self.deviations :]]).reshape(self.reals.distribution_shape)

    def _of_likeliest(self, distribution: Array) -> Array:
        choice = self.choices.sample(self._of_choices(distribution), jnp.float32(0))
        return self._of_reals(distribution, choice)

    def flattened(self, distributions: Array, legal: Array, keep: Array) -> Array:
        choosing = self._of_choices(distributions)
        choosing = jnp.where(legal, choosing * keep, choosing)
        return jnp.concatenate([choosing, distributions[:, self.flags :] * keep], 1)

    def noise(self, key: Array, *lead: int) -> Array:
        first, second = jax.random.split(key)
        normal = self.reals.noise(second, *lead).reshape(*lead, self.deviations)
        return jnp.concatenate([self.choices.noise(first, *lead), normal], -1)

    def sample(self, distribution: Array, noise: Array) -> Array:
        choice = self.choices.sample(self._of_choices(distribution), noise[: self.flags])
        normal = noise[self.flags :].reshape(self.reals.shape)
        return self._join(choice, self.reals.sample(self._of_reals(distribution, choice), normal))

    def log_prob(self, distribution: Array, sample: Array) -> Array:
        choice, real = self._split(sample)
        choosing = self.choices.log_prob(self._of_choices(distribution), choice)
        return jnp.concatenate([choosing, self.reals.log_prob(self._of_reals(distribution, choice), real)])

    def entropy(self, distribution: Array) -> Array:
        return self.choices.entropy(self._of_choices(distribution)) + distribution[-self.deviations :].sum()

    # Its terms in the actor's loss

    def entropy_bonus(self, distributions: Array, entropy: Array) -> Array:
        """With a log barrier, since a choice looks poor until its own real numbers have been learnt."""
        log_probs = self._of_choices(distributions)
        choosing = jax.vmap(self.choices.entropy)(log_probs).mean()
        barrier = len(self.sizes) * log_probs.mean(1, where=log_probs > NEVER / 2).mean()
        reals = self.reals.entropy_bonus(jax.vmap(self._of_likeliest)(distributions), entropy)
        return _ENTROPY_WEIGHT * choosing + _BARRIER_WEIGHT * barrier + reals

    def penalty(self, distributions: Array) -> Array:
        return self.reals.penalty(jax.vmap(self._of_likeliest)(distributions))

    def cloning_loss(self, distributions: Array, labels: Array, legal: Array) -> Array:
        choice, real = self._split(labels)
        choosing = self.choices.cloning_loss(self._of_choices(distributions), choice, legal)
        return choosing + self.reals.cloning_loss(
            jax.vmap(self._of_reals)(distributions, choice), real, legal
        )

    def imitation_loss(self, distributions: Array, samples: Array) -> Array:
        choice, real = self._split(samples)
        choosing = self.choices.imitation_loss(self._of_choices(distributions), choice)
        return choosing + self.reals.imitation_loss(jax.vmap(self._of_reals)(distributions, choice), real)
