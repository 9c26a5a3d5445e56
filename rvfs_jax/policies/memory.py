"""An actor's memory: a gated recurrent unit (Cho et al. 2014). Stored policies depend on all of this.

A carry is one vector: the unit's state, the last action, and a 1 once the episode has begun. It begins as 0.
"""

from __future__ import annotations

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rvfs_jax.actions import Actions
from rvfs_jax.policies.trunk import Params

_GATES = "reset", "keep", "candidate"

_LONGEST = 1000
"""The longest horizon that a new unit is made for."""


def blank(width: int, kind: Actions) -> Array:
    return jnp.zeros(width + kind.encoded_size + 1, jnp.float32)


def carry_of(state: Array, kind: Actions, sample: Array) -> Array:
    """After a step that left the unit in `state`, and took the action of this `sample`."""
    return jnp.concatenate([state, kind.encoded(sample), jnp.ones(1, jnp.float32)])


def init(key: Array, inputs: int, width: int, horizon: int | None) -> Params:
    """Entries begin by keeping for times from a step to four horizons (Tallec and Ollivier 2018)."""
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


def _advance(state: Array, recalled: Array, drive: Array) -> Array:
    """`recalled` is what the state adds to each gate. Each entry of the result depends on its own alone."""
    width = state.shape[-1]
    reset, keep = jnp.split(nn.sigmoid(drive[..., : 2 * width] + recalled[..., : 2 * width]), 2, -1)
    candidate = jnp.tanh(drive[..., 2 * width :] + reset * recalled[..., 2 * width :])
    return candidate + keep * (state - candidate)


def step(weights: Params, carry: Array, inputs: Array) -> Array:
    """The unit's state once it has read the inputs."""
    state = carry[: len(weights["keep"]["bias"])]
    return _advance(state, state @ _joined(weights, "state"), _drive(weights, inputs, carry))


def unroll(weights: Params, carries: Array, inputs: Array, follows: Array) -> Array:
    """`step` along `[T, B]` sequences. A step that `follows` the one before takes its state from that one."""
    matrix = _joined(weights, "state")
    follows = jnp.asarray(follows).at[0].set(False)[..., None]
    return _recur(matrix, _drive(weights, inputs, carries), carries[..., : len(matrix)], follows)


@jax.custom_vjp
def _recur(matrix: Array, drives: Array, stored: Array, follows: Array) -> Array:
    def one(state: Array, given: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        drive, stored, follows = given
        state = jnp.where(follows, state, stored)
        state = _advance(state, state @ matrix, drive)
        return state, state

    return jax.lax.scan(one, stored[0], (drives, stored, follows))[1]


def _recur_forward(matrix: Array, drives: Array, stored: Array, follows: Array) -> tuple[Array, Any]:
    states = _recur(matrix, drives, stored, follows)
    return states, (matrix, drives, jnp.where(follows, jnp.roll(states, 1, 0), stored), follows)


def _recur_backward(kept: Any, gradients: Array) -> tuple[Array, Array, None, None]:
    """Backpropagation through time, with all but one product a step taken out of the loop."""
    matrix, drives, before, follows = kept
    _, pull_back = jax.vjp(_advance, before, before @ matrix, drives)
    by_state, by_recalled, by_drive = pull_back(jnp.ones_like(gradients))
    transposed = jax.lax.optimization_barrier(matrix.T)  # Or XLA would transpose it at every step.

    def one(later: Array, given: tuple[Array, ...]) -> tuple[Array, Array]:
        gradient, by_state, by_recalled, follows = given
        total = gradient + later
        earlier = total * by_state + (jnp.tile(total, len(_GATES)) * by_recalled) @ transposed
        return jnp.where(follows, earlier, 0), total

    given = gradients, by_state, by_recalled, follows
    totals = jnp.tile(jax.lax.scan(one, jnp.zeros_like(gradients[0]), given, reverse=True)[1], len(_GATES))
    by_matrix = jax.lax.collapse(before, 0, 2).T @ jax.lax.collapse(totals * by_recalled, 0, 2)
    return by_matrix, totals * by_drive, None, None


_recur.defvjp(_recur_forward, _recur_backward)
