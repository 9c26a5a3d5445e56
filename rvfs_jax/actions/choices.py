"""Discrete actions. A distribution is `[flags]` log-probabilities, and the parts are drawn independently."""

from __future__ import annotations

import dataclasses
import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rvfs_jax.actions.base import Actions, Bounds

NEVER = -1e9
"""The log-probability of an illegal choice."""

_LABEL_SMOOTHING = 0.05
"""A clone of a rule takes other choices this often, so that it can still learn."""

_ROUNDING = 1e-5
"""Of the largest point: how far from one an action may lie."""


def _whole(action: Array) -> Array:
    number = action.astype(jnp.int32)
    return jnp.where(number == action, number, -1)


@dataclasses.dataclass(frozen=True)
class Parts(Actions):
    """A vector with one choice for each part."""

    dtype: ClassVar[Any] = jnp.int32
    blank_name: ClassVar[str] = "first legal"
    mode_name: ClassVar[str] = "likeliest"
    mask_name: ClassVar[str] = "a tuple of boolean vectors, of lengths"

    def __str__(self) -> str:
        return f"actions with parts of sizes {self.sizes}"

    @property
    def num_actions(self) -> int | tuple[int, ...]:
        return self.sizes

    @property
    def range_remedy(self) -> str:
        return f"Return whole numbers under {self.sizes}, or the simulator's own if they do not start at 0."

    def unlistable(self, most: int) -> str | None:
        many = math.prod(self.sizes) > most
        return f"the parts of an action make more than {most:,} joint actions" if many else None

    def masks(self, mask: Any) -> list[Any]:
        return list(mask) if np.iterable(mask) else [mask]

    def as_mask(self, masks: list[Any]) -> Any:
        return tuple(masks)

    def check_mask(self, mask: Any) -> None:
        masks = self.masks(mask) if isinstance(mask, tuple | list) else [mask]
        found = [(getattr(x, "shape", None), getattr(x, "dtype", None)) for x in masks]
        if found != [((size,), bool) for size in self.sizes]:
            raise ValueError(
                f"legal_actions must return {self.mask_name} {self.sizes}, True where legal, not {mask}. "
                "Give a flag for each choice, and no list of actions."
            )

    def joined(self, mask: Any) -> Array:
        if mask is None:
            return jnp.ones(self.flags, bool)
        masks = [jnp.asarray(x, bool) for x in self.masks(mask)]
        if (shapes := [x.shape for x in masks]) != [(size,) for size in self.sizes]:
            raise ValueError(self._misshapen(shapes))
        return jnp.concatenate(masks)

    def _misshapen(self, shapes: list[tuple[int, ...]]) -> str:
        given = "one flat mask" if shapes and not any(shapes) else f"of shapes {shapes}"
        return f"legal must be a tuple with a mask for each part, of lengths {self.sizes}, not {given}."

    def split(self, legal: Array) -> Any:
        return tuple(jnp.split(legal, self.offsets[1:].tolist()))

    def read(self, action: Array, points: Array | None, by_value: bool) -> Array:
        action = self._shaped(action)
        if points is None or not (by_value or action.dtype == points.dtype):
            return _whole(action)
        found = self.by_part(points == action[self.owners], False)
        return jnp.where(found.any(1), found.argmax(1), -1).astype(jnp.int32)

    def point(self, action: Array, points: Array | None) -> Array:
        if points is None:
            return action
        nowhere = jnp.nan if points.dtype == jnp.float32 else points.max() + 1
        found = points[action + self.offsets.reshape(self.shape)]
        return jnp.where(self.breach(action, self.joined(None), None), nowhere, found)

    def breach(self, action: Array, legal: Array, bounds: Bounds | None) -> Array:
        outside = ((action < 0) | (action >= np.reshape(self.sizes, self.shape))).any()
        return jnp.where(outside, 2, (self.chosen(action) & ~legal).any()).astype(jnp.int32)

    def uniform(self, key: Array, legal: Array, bounds: Bounds | None) -> Array:
        merits = self.by_part(legal + jax.random.uniform(key, legal.shape, jnp.float32), -1)
        return merits.argmax(1).astype(jnp.int32).reshape(self.shape)

    def neighbours(self, action: Array, legal: Array, bounds: Bounds | None) -> tuple[Array, Array]:
        changed = self.owners[:, None] == np.arange(len(self.sizes))
        choices = np.arange(self.flags, dtype=np.int32) - self.offsets[self.owners]
        others = jnp.where(changed, choices[:, None], action.ravel())
        return others.reshape(-1, *self.shape), legal & ~self.chosen(action)

    @property
    def outputs(self) -> int:
        return self.flags

    @property
    def distribution_shape(self) -> tuple[int, ...]:
        return (self.flags,)

    def distribution(self, scores: Array, legal: Array) -> Array:
        return self._normalised(jnp.where(legal, jnp.maximum(scores, NEVER / 2), NEVER))

    def _normalised(self, logits: Array) -> Array:
        return logits - jax.nn.logsumexp(self.by_part(logits, NEVER), 1)[self.owners]

    def flattened(self, distributions: Array, legal: Array, keep: Array) -> Array:
        return jnp.where(legal, distributions * keep, distributions)

    def noise(self, key: Array, *lead: int) -> Array:
        return jax.random.gumbel(key, (*lead, self.flags), jnp.float32)

    def sample(self, distribution: Array, noise: Array) -> Array:
        """The Gumbel-max trick."""
        return self.by_part(distribution + noise, -jnp.inf).argmax(1).astype(jnp.int32).reshape(self.shape)

    def log_prob(self, distribution: Array, sample: Array) -> Array:
        return self.by_part(distribution * self.chosen(sample), 0).sum(1)

    def entropy(self, distribution: Array) -> Array:
        return -(jnp.exp(distribution) * distribution).sum()

    def cloning_loss(self, distributions: Array, labels: Array, legal: Array) -> Array:
        """The cross-entropy, with label smoothing."""

        def one(distribution: Array, label: Array, legal: Array) -> Array:
            uniform = legal / self.by_part(legal, False).sum(1)[self.owners]
            target = (1 - _LABEL_SMOOTHING) * (self.chosen(label) & legal) + _LABEL_SMOOTHING * uniform
            return -(target * distribution).sum()

        return jax.vmap(one)(distributions, labels, legal)

    def imitation_loss(self, distributions: Array, samples: Array) -> Array:
        return -jax.vmap(self.log_prob)(distributions, samples).sum(1)


@dataclasses.dataclass(frozen=True)
class Choice(Parts):
    """One number. It is a single part, with no axis for the parts."""

    single: ClassVar[bool] = True
    mask_name: ClassVar[str] = "booleans of shape"

    def __str__(self) -> str:
        return f"{self.num_actions} actions"

    @property
    def num_actions(self) -> int:
        return self.sizes[0]

    @property
    def range_remedy(self) -> str:
        return f"Return one from 0 to {self.num_actions - 1}, as a whole number, or one of any action_points."

    def unlistable(self, most: int) -> None:
        return None

    def masks(self, mask: Any) -> list[Any]:
        return [mask]

    def as_mask(self, masks: list[Any]) -> Any:
        return masks[0]

    def _misshapen(self, shapes: list[tuple[int, ...]]) -> str:
        return f"legal must be a mask of shape {self.sizes}, not {shapes[0]}."

    def split(self, legal: Array) -> Array:
        return legal

    def read(self, action: Array, points: Array | None, by_value: bool) -> Array:
        """One whole number of another dtype is a place in the list, as `legal.argmax()` is."""
        if points is None or action.size != points[0].size:
            return _whole(self._shaped(action))
        points = points.reshape(len(points), -1)
        if points.dtype != jnp.float32:
            found = (points == action.ravel()).all(1)
            is_point = action.dtype == points.dtype or action.size > 1
        else:
            distances = jnp.abs(points - action.ravel())
            found = (distances <= _ROUNDING * jnp.abs(points).max(0)).all(1)
            found &= distances.sum(1) == distances.sum(1).min()
            is_point = jnp.issubdtype(action.dtype, jnp.floating) or action.size > 1
        if not is_point:
            return _whole(self._shaped(action))
        return jnp.where(found.any(), found.argmax(), -1).astype(jnp.int32)

    def read_mask(self, mask: Any) -> tuple[Array, Array]:
        legal = jnp.asarray(mask, bool)
        return legal, legal.any()

    def with_stand_in(self, legal: Array, masked: bool) -> Array:
        return legal | (~legal.any() & (jnp.arange(self.flags) == 0))

    def _normalised(self, logits: Array) -> Array:
        return jax.nn.log_softmax(logits)

    def flattened(self, distributions: Array, legal: Array, keep: Array) -> Array:
        """A search offers every legal choice, and masks the others itself."""
        return distributions * keep
