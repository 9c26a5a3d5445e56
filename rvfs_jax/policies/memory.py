"""An actor's memory: a gated recurrent unit (Cho et al. 2014). Stored policies depend on all of this.

A carry is one vector: the unit's state, the last action, and a 1 once the episode has begun. It begins as 0.
"""

from __future__ import annotations

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rvfs_jax.actions import Actions
from rvfs_jax.policies.trunk import Params

_GATES = "reset", "keep", "candidate"

_LONGEST = 1000
"""The most steps for which a new unit keeps what it holds."""


def blank(width: int, kind: Actions) -> Array:
    return jnp.zeros(width + kind.outputs + 1, jnp.float32)


def carry_of(state: Array, kind: Actions, sample: Array) -> Array:
    """After a step that left the unit in `state`, and took the action of this `sample`."""
    return jnp.concatenate([state, kind.encoded(sample), jnp.ones(1, jnp.float32)])


def init(key: Array, inputs: int, width: int, horizon: int | None) -> Params:
    """Entries begin by keeping for times from one step to the horizon (Tallec and Ollivier 2018)."""
    weights = {}
    for name, (first, second) in zip(_GATES, jax.random.split(key, (len(_GATES), 2)), strict=True):
        weights[name] = {
            "input": nn.initializers.lecun_normal()(first, (inputs, width), jnp.float32),
            "state": nn.initializers.lecun_normal()(second, (width, width), jnp.float32),
            "bias": jnp.zeros(width, jnp.float32),
        }
    times = np.geomspace(0.5, 4 * min(horizon or _LONGEST, _LONGEST), width)
    weights["keep"]["bias"] = jnp.asarray(np.log(times), jnp.float32)
    return weights


def _joined(weights: Params, name: str) -> Array:
    return jnp.concatenate([weights[gate][name] for gate in _GATES], -1)


def _drive(weights: Params, inputs: Array, carry: Array) -> Array:
    """What the inputs add to each gate. A blank memory has nothing to keep, so it is written in full."""
    reset, keep, candidate = jnp.split(inputs @ _joined(weights, "input") + _joined(weights, "bias"), 3, -1)
    return jnp.concatenate([reset, jnp.where(carry[..., -1:] > 0, keep, -20), candidate], -1)


def _advance(matrix: Array, state: Array, drive: Array) -> Array:
    width = state.shape[-1]
    recalled = state @ matrix
    reset, keep = jnp.split(nn.sigmoid(drive[..., : 2 * width] + recalled[..., : 2 * width]), 2, -1)
    candidate = jnp.tanh(drive[..., 2 * width :] + reset * recalled[..., 2 * width :])
    return candidate + keep * (state - candidate)


def step(weights: Params, carry: Array, inputs: Array) -> Array:
    """The unit's state once it has read the inputs."""
    state = carry[: len(weights["keep"]["bias"])]
    return _advance(_joined(weights, "state"), state, _drive(weights, inputs, carry))


def unroll(weights: Params, carries: Array, inputs: Array, follows: Array) -> Array:
    """`step` along `[T, B]` sequences. A step that `follows` the one before takes its state from that one."""
    matrix = _joined(weights, "state")

    def one(state: Array, given: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        stored, drive, follows = given
        state = _advance(matrix, jnp.where(follows[:, None], state, stored), drive)
        return state, state

    stored = carries[..., : len(matrix)]
    return jax.lax.scan(one, stored[0], (stored, _drive(weights, inputs, carries), follows))[1]
