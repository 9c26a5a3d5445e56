"""Acting as the expert did at the nearest examples."""

from __future__ import annotations

import dataclasses

import jax.numpy as jnp
from jax import Array

from rvfs_jax import neighbours
from rvfs_jax.checks import check_count
from rvfs_jax.features import flatten
from rvfs_jax.policies.base import Examples
from rvfs_jax.protocol import Observation
from rvfs_jax.pytrees import PyTree


@dataclasses.dataclass(frozen=True)
class Nearest:
    """Takes the action of least regret, averaged by distance over the nearest examples.

    Args:
        neighbours: how many examples have a say.
    """

    neighbours: int = 4

    def __post_init__(self) -> None:
        check_count("neighbours", self.neighbours, 4096, usual=4)

    def features(self, observation: Observation) -> Array:
        return flatten(observation, sketch=True)

    def fit(self, key: Array, examples: Examples, previous: PyTree = None) -> PyTree:
        index = neighbours.build(examples.features, examples.known.any(1), examples.frame)
        values = {} if examples.values is None else {"values": examples.values}
        return {**index, "regrets": examples.regrets(), "known": examples.known, **values}

    def action_values(self, params: PyTree, features: Array) -> Array | None:
        """The same average of the examples' backups, if their values were given."""
        if "values" not in params:
            return None
        return self.scores(params | {"regrets": params["regrets"] - params["values"][:, None]}, features)

    def scores(self, params: PyTree, features: Array) -> Array:
        rows, distances = neighbours.nearest(params, features, self.neighbours)
        weights = neighbours.weights(params, distances, 1 / 32)[:, None] * params["known"][rows]
        total = weights.sum(0)
        return jnp.where(total > 0, -(weights * params["regrets"][rows]).sum(0) / total, -jnp.inf)
