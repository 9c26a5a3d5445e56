"""Statistics over the devices that share a run."""

from __future__ import annotations

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from rvfs_jax.features import ratio
from rvfs_jax.pytrees import T


@dataclasses.dataclass(frozen=True)
class Devices:
    """The mesh axes of the `shard_map` around the caller. With none, there is one device."""

    axes: tuple[str, ...] = ()

    @property
    def index(self) -> Array:
        return jax.lax.axis_index(self.axes) if self.axes else jnp.int32(0)

    def sum(self, tree: T) -> T:
        """Entry by entry, of each device's own value. So too `mean`, `max` and `min`."""
        return jax.lax.psum(tree, self.axes) if self.axes else tree

    def mean(self, tree: T) -> T:
        return jax.lax.pmean(tree, self.axes) if self.axes else tree

    def max(self, tree: T) -> T:
        return jax.lax.pmax(tree, self.axes) if self.axes else tree

    def min(self, tree: T) -> T:
        return jax.lax.pmin(tree, self.axes) if self.axes else tree

    def average(self, x: Array, mask: Array) -> Array:
        """The mean along the last axis of the entries that `mask [N]` keeps, or 0."""
        count = self.sum(mask.sum(dtype=jnp.float32))
        return self.sum(jnp.where(mask, ratio(x.astype(jnp.float32), count), 0).sum(-1))

    def rms(self, x: Array, mask: Array) -> Array:
        """The root mean square along the last axis, of what `mask` keeps, or 0. No scale overflows it."""
        x = jnp.where(mask, x, 0)
        largest = self.max(jnp.abs(x).max(-1))
        return largest * jnp.sqrt(self.average(ratio(x, largest[..., None]) ** 2, mask))
