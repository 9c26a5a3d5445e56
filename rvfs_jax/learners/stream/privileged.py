"""A value that sees more than the policy does, for training alone (Pinto et al. 2018).

It corrects the actor's own value, and reads the actor's features too, since a value of the state alone is
biased for a policy that sees less or remembers (Baisero and Amato 2022).
"""

from __future__ import annotations

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from rvfs_jax import encoding
from rvfs_jax.policies import trunk
from rvfs_jax.policies.actor import Heads
from rvfs_jax.policies.trunk import Params
from rvfs_jax.protocol import Observation

SCALES = "privileged_scales"
_TORSO = "privileged"
HEADS = "privileged_heads"


class _Torso(nn.Module):
    hidden: int

    @nn.compact
    def __call__(self, inputs: list[Array]) -> Array:
        return trunk.torso(inputs, self.hidden, 2)


def _inputs(scales: list[encoding.Scales], privileged: Observation, features: Array) -> list[Array]:
    return [*map(encoding.encode, scales, jax.tree.leaves(privileged)), jax.lax.stop_gradient(features)]


def added(key: Array, params: Params, privileged: Observation, features: int, hidden: int) -> Params:
    """The actor's `params` with this value's, whose correction begins as 0."""
    scales = [encoding.blank_scales(leaf) for leaf in jax.tree.leaves(privileged)]
    torso = _Torso(hidden).init(key, _inputs(scales, privileged, jnp.zeros(features, jnp.float32)))
    heads = {"kernel": jnp.zeros(hidden, jnp.float32), "bias": jnp.float32(0)}
    return params | {SCALES: scales, "weights": params["weights"] | {_TORSO: torso["params"], HEADS: heads}}


def removed(params: Params) -> Params:
    """All that a policy holds."""
    weights = {name: x for name, x in params["weights"].items() if name not in (_TORSO, HEADS)}
    return {name: x for name, x in params.items() if name != SCALES} | {"weights": weights}


def follow(params: Params, privileged: Observation | None, rate: Array) -> Params:
    """Move the scales of its inputs by `rate` toward those of a batch."""
    if privileged is None:
        return params
    pairs = zip(params[SCALES], jax.tree.leaves(privileged), strict=True)
    return params | {SCALES: [encoding.measure(*pair, rate) for pair in pairs]}


def values(params: Params, privileged: Observation | None, heads: Heads) -> Array:
    """`[N]`. With no `privileged` observations they are the actor's own."""
    if privileged is None:
        return heads.value
    weights = params["weights"]
    last = weights[HEADS]

    def correction(privileged: Observation, features: Array) -> Array:
        inputs = _inputs(params[SCALES], privileged, features)
        x: Any = _Torso(len(last["kernel"])).apply({"params": weights[_TORSO]}, inputs)
        return x @ last["kernel"] + last["bias"]

    corrections = jax.vmap(correction)(privileged, heads.features)
    return jax.lax.stop_gradient(heads.value) + params["units"]["value"] * corrections
