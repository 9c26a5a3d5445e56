"""The network of action values that the stream trained before it had an actor. Its files still act."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array

from rvfs_jax.kernels.backup import greedy
from rvfs_jax.policies import trunk
from rvfs_jax.policies.trunk import Params
from rvfs_jax.protocol import Observation


@dataclasses.dataclass(frozen=True)
class ActionValues:
    """`Q(x, h, a) = V(x, h) + A(x, h, a)`, for each of three heads. The fields are part of the format."""

    horizon: int
    num_actions: int
    hidden: int = 128
    discounts: tuple[float, ...] = (0.99, 1.0, 0.97)

    def _head(
        self, params: Params, observation: Observation, layer: Array, legal: Array
    ) -> tuple[Array, Array]:
        """The value and the advantages `[A]` of the head that the policy follows."""
        network, head = trunk.Trunk(self.hidden, len(self.discounts) * (1 + self.num_actions)), params["head"]
        inputs = trunk.inputs(params["scales"], observation, layer, self.horizon)
        outputs: Any = network.apply({"params": params["weights"]}, inputs)
        raw, units = (
            outputs.reshape(len(self.discounts), -1)[head],
            {k: x[head] for k, x in params["units"].items()},
        )
        left = trunk.time_left(self.discount(params), self.horizon - layer)
        value = units["mean"] + units["slope"] * left + units["value"] * raw[0]
        return value, units["advantage"] * (raw[1:] - jnp.mean(raw[1:], where=legal))

    def value(self, params: Params, observation: Observation, layer: Array, legal: Array) -> Array:
        value, advantages = self._head(params, observation, layer, legal)
        return value + advantages[greedy(advantages, legal)]

    def discount(self, params: Params) -> Array:
        return jnp.asarray(self.discounts, jnp.float32)[params["head"]]

    def scores_at(self, params: Params, observation: Observation, layer: Array, legal: Array) -> Array:
        advantages = self._head(params, observation, layer, legal)[1]
        spread = jnp.sqrt(jnp.mean(advantages**2, where=legal))
        contrast = jnp.where(spread > 0, advantages / spread, 0)
        return contrast + params["dither"] * trunk.dither(observation, layer, self.num_actions)

    def describe(self, params: Params) -> str:
        return "The policy is the one from before the upgrade, since no later one has scored higher."
