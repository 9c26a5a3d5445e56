"""Nearest examples, in a few directions of the observation."""

from __future__ import annotations

import dataclasses

import jax
from jax import Array

from rvfs_jax.features import flatten, matmul
from rvfs_jax.policies.nearest import Nearest
from rvfs_jax.protocol import Observation


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Projected(Nearest):
    """`Nearest` on `flatten(observation) @ basis`. It is a pytree, so a new basis compiles nothing."""

    neighbours: int = dataclasses.field(default=4, metadata={"static": True})
    basis: Array  # [d, k]

    def features(self, observation: Observation) -> Array:
        return matmul(flatten(observation), self.basis)
