"""The three kinds of action: one choice, several parts, or real numbers."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

Bounds = tuple[Array, Array]


@dataclasses.dataclass(frozen=True)
class Actions:
    """What an action looks like. Inside the library a mask is one vector, with the parts end to end."""

    sizes: tuple[int, ...]  # of each part; empty for real actions
    shape: tuple[int, ...]

    @staticmethod
    def of(num_actions: Any, shape: tuple[int, ...] = ()) -> Actions:
        """From an environment's `num_actions`; or, if that is None, the `shape` of its bounds."""
        if num_actions is None:
            return Actions((), tuple(shape))
        return Actions(tuple(int(size) for size in np.ravel(num_actions)), np.shape(num_actions))

    @property
    def real(self) -> bool:
        return not self.sizes

    @property
    def single(self) -> bool:
        return not (self.real or self.shape)

    @property
    def num_actions(self) -> int | tuple[int, ...] | None:
        """As an environment states it."""
        return self.sizes[0] if self.single else self.sizes or None

    @property
    def flags(self) -> int:
        """The length of a mask. Real actions have one flag, which is always true."""
        return sum(self.sizes) or 1

    @property
    def offsets(self) -> np.ndarray:
        """`[P]`: where each part begins in a mask."""
        return np.cumsum((0, *self.sizes[:-1]), dtype=np.int32)

    @property
    def owners(self) -> np.ndarray:
        """`[flags]`: the part that each flag belongs to."""
        return np.repeat(np.arange(len(self.sizes), dtype=np.int32), self.sizes)

    @property
    def dtype(self) -> Any:
        return jnp.float32 if self.real else jnp.int32

    def __str__(self) -> str:
        if self.real:
            return f"real actions of shape {self.shape}"
        return f"{self.sizes[0]} actions" if self.single else f"actions with parts of sizes {self.sizes}"

    def blank(self) -> Array:
        return jnp.zeros(self.shape, self.dtype)

    def by_part(self, flat: Array, padding: Any) -> Array:
        """`[flags]` as `[P, largest size]`."""
        if len(set(self.sizes)) == 1:
            return flat.reshape(len(self.sizes), -1)
        places = np.arange(max(self.sizes))
        inside = places < np.array(self.sizes)[:, None]
        return jnp.where(inside, flat[(self.offsets[:, None] + places) * inside], padding)

    def chosen(self, action: Array) -> Array:
        """`[flags]` booleans: the choices that make up an action."""
        return np.arange(self.flags) == (action.ravel() + self.offsets)[self.owners]

    def joined(self, mask: Any) -> Array:
        """A caller's mask, with None for all, as one vector."""
        if mask is None or self.real:
            return jnp.ones(self.flags, bool)
        masks = [jnp.asarray(x, bool) for x in ([mask] if self.single or not np.iterable(mask) else mask)]
        if (shapes := [x.shape for x in masks]) != [(size,) for size in self.sizes]:
            if self.single:
                raise ValueError(f"legal must be a mask of shape {self.sizes}, not {shapes[0]}.")
            raise ValueError(
                f"legal must be a tuple with a mask for each part, of lengths {self.sizes}, not "
                + ("one flat mask." if shapes and not any(shapes) else f"of shapes {shapes}.")
            )
        return jnp.concatenate(masks)

    def split(self, legal: Array) -> Any:
        """The reverse of `joined`. Real actions have no mask."""
        if self.real:
            return None
        return legal if self.single else tuple(jnp.split(legal, self.offsets[1:].tolist()))

    def listing(self) -> np.ndarray:
        """`[product of the sizes, P]`: every action, in row-major order."""
        return np.indices(self.sizes, np.int32).reshape(len(self.sizes), -1).T

    def listed_mask(self, legal: Array) -> Array:
        """A flag for each row of `listing`."""
        return legal[self.listing() + self.offsets].all(1)

    def breach(self, action: Array, legal: Array, bounds: Bounds | None) -> Array:
        """0 for a legal action, 1 for a masked one, and 2 for one that is out of range."""
        if bounds is not None:
            slack = 1e-6 * (bounds[1] - bounds[0])
            return 2 * ~((action >= bounds[0] - slack) & (action <= bounds[1] + slack)).all()
        outside = ((action < 0) | (action >= np.reshape(self.sizes, self.shape))).any()
        return jnp.where(outside, 2, (self.chosen(action) & ~legal).any()).astype(jnp.int32)

    def uniform(self, key: Array, legal: Array, bounds: Bounds | None) -> Array:
        """Each legal action with equal chance."""
        if bounds is not None:
            return within(jax.random.uniform(key, self.shape, jnp.float32, -1, 1), bounds)
        merits = self.by_part(legal + jax.random.uniform(key, legal.shape, jnp.float32), -1)
        return merits.argmax(1).astype(jnp.int32).reshape(self.shape)

    def near(self, action: Array, legal: Array, bounds: Bounds | None) -> tuple[Array, Array]:
        """The actions `[N, ...]` that differ from this one in one part, and which of them are legal."""
        if bounds is not None:
            moves = np.kron(np.eye(math.prod(self.shape)), [[-0.4], [-0.1], [0.1], [0.4]]).astype(np.float32)
            others = within(as_unit(action, bounds) + moves.reshape(-1, *self.shape), bounds)
            return others, jnp.ones(len(others), bool)
        changed = self.owners[:, None] == np.arange(len(self.sizes))
        choices = np.arange(self.flags, dtype=np.int32) - self.offsets[self.owners]
        others = jnp.where(changed, choices[:, None], action.ravel())
        return others.reshape(-1, *self.shape), legal & ~self.chosen(action)


def within(unit: Array, bounds: Bounds) -> Array:
    """The real action for numbers that are -1 at the lower bound and 1 at the upper."""
    return (bounds[0] * (1 - unit) / 2 + bounds[1] * (1 + unit) / 2).clip(*bounds)


def as_unit(action: Array, bounds: Bounds) -> Array:
    """The reverse of `within`."""
    return 2 * (action - bounds[0]) / jnp.where(bounds[1] > bounds[0], bounds[1] - bounds[0], 1) - 1
