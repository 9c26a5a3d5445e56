"""The stream's actor and its value, as one network."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from rvfs_jax import encoding
from rvfs_jax.policies import trunk
from rvfs_jax.policies.trunk import Params
from rvfs_jax.protocol import Observation


@dataclasses.dataclass(frozen=True)
class Actor:
    """A value `V(x, h)` and a distribution `pi(. | x, h)`. The fields are part of the format."""

    horizon: int
    num_actions: int
    hidden: int = 128

    def _trunk(self) -> trunk.Trunk:
        return trunk.Trunk(self.hidden, 1 + self.num_actions)

    def _inputs(self, params: Params, observation: Observation, layer: Array) -> list[Array]:
        ranks = map(encoding.ranks, params["knots"], params["scales"], jax.tree.leaves(observation))
        return [*trunk.inputs(params["scales"], observation, layer, self.horizon), *ranks]

    def init(self, key: Array, observation: Observation, discount: ArrayLike) -> Params:
        """Parameters under which play is uniform and every value is 0. `observation` gives the shapes."""
        leaves = jax.tree.leaves(observation)
        params = {
            "scales": [encoding.blank_scales(leaf) for leaf in leaves],
            "knots": [encoding.blank_knots(leaf) for leaf in leaves],
            "units": dict.fromkeys(("mean", "slope", "value"), jnp.float32(0)),
            "discount": jnp.float32(discount),
            "dither": jnp.float32(1),
        }
        return params | {
            "weights": self._trunk().init(key, self._inputs(params, observation, jnp.int32(0)))["params"]
        }

    def heads(
        self, params: Params, observation: Observation, layer: Array, legal: Array
    ) -> tuple[Array, Array]:
        """The value, and the logarithms `[A]` of the actor's chances: about -1e9 for an illegal action."""
        raw: Any = self._trunk().apply(
            {"params": params["weights"]}, self._inputs(params, observation, layer)
        )
        units, left = params["units"], trunk.time_left(params["discount"], self.horizon - layer)
        value = units["mean"] + units["slope"] * left + units["value"] * raw[0]
        return value, jax.nn.log_softmax(jnp.where(legal, raw[1:], -1e9))

    def value(self, params: Params, observation: Observation, layer: Array, legal: Array) -> Array:
        return self.heads(params, observation, layer, legal)[0]

    def discount(self, params: Params) -> Array:
        return params["discount"]

    def scores_at(self, params: Params, observation: Observation, layer: Array, legal: Array) -> Array:
        logits = self.heads(params, observation, layer, legal)[1]
        return logits + params["dither"] * trunk.dither(observation, layer, self.num_actions)

    def describe(self, params: Params) -> str:
        if (dither := float(params["dither"])) > 0:
            return f"The policy draws from its actor at a temperature of {dither:.2g}, by a fixed dither."
        return "The policy takes its actor's likeliest action."
