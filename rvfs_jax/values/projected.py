"""Nearest neighbours, in the few directions of the observation that actions move."""

from __future__ import annotations

import dataclasses

import jax
from jax import Array
from jax.typing import ArrayLike

from rvfs_jax.policies import projected
from rvfs_jax.protocol import Observation
from rvfs_jax.values.nearest import Nearest


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Projected(Nearest):
    """`Nearest` on `flatten(observation) @ basis`, for a basis that the pilot found."""

    neighbours: int = dataclasses.field(default=4, metadata={"static": True})
    basis: Array  # [d, k]

    def default_policies(self) -> projected.Projected:
        return projected.Projected(neighbours=self.neighbours, basis=self.basis)

    def features(self, observation: Observation, layer: ArrayLike = 0) -> Array:
        return self.default_policies().features(observation)
