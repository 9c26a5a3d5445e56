"""Any observation as inputs to a network: vectors and grids, on a scale that the run has measured.

Stored policies depend on all of this.
"""

from __future__ import annotations

import math

import jax
import jax.numpy as jnp
from jax import Array

Scales = dict[str, Array]
"""By entry of a vector or channel of a grid: `mean`, `variance` and `span` of late, `low` and `high` ever."""

_LEAST_SIDE, _MOST_SIDE = 4, 16
"""A leaf with a shorter side is a vector. One with a longer side is an image, and is cut into patches."""

_MOST_IN_A_TABLE = 256
"""A float matrix up to this size is a table, whose columns may have units of their own."""

_SYMBOLS = 16
"""The kinds of cell that a grid of integers can tell apart exactly."""


def arrange(leaf: Array) -> Array:
    """One leaf as a vector `[n]`, or as a grid `[rows, columns, channels]` if two of its axes are space."""
    sides = [min(pair) for pair in zip(leaf.shape, leaf.shape[1:], strict=False)]
    table = leaf.ndim == 2 and leaf.size <= _MOST_IN_A_TABLE and jnp.issubdtype(leaf.dtype, jnp.floating)
    if max(sides, default=0) < _LEAST_SIDE or table:
        return leaf.ravel()
    first = sides.index(max(sides))
    leaf = jnp.moveaxis(leaf, (first, first + 1), (0, 1))
    return leaf.reshape(*leaf.shape[:2], -1)


def blank_scales(leaf: Array) -> Scales:
    zeros = jnp.zeros(arrange(leaf).shape[-1], jnp.float32)
    return {"mean": zeros, "variance": zeros, "span": zeros, "low": zeros + jnp.inf, "high": zeros - jnp.inf}


def measure(scales: Scales, leaves: Array, rate: Array) -> Scales:
    """Move the mean and variance by `rate` toward those of a batch of leaves, and widen the range."""
    x = jax.vmap(arrange)(leaves).astype(jnp.float32)
    x = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    mean, low, high = x.mean(0), x.min(0), x.max(0)
    span = jnp.where(high > low, scales["span"] + rate * (high - low - scales["span"]), scales["span"])
    shift = mean - scales["mean"]
    variance = (1 - rate) * scales["variance"] + rate * ((x - mean) ** 2).mean(0)
    return {
        "mean": scales["mean"] + rate * shift,
        "variance": variance + (rate * (1 - rate) * shift) * shift,
        "span": jnp.maximum(span, high - low),
        "low": jnp.minimum(scales["low"], low),
        "high": jnp.maximum(scales["high"], high),
    }


def encode(scales: Scales, leaf: Array) -> Array:
    """One leaf as a float vector or grid. Integers of a small range come as one-hots too."""
    leaf = arrange(leaf)
    span = scales["high"] - scales["low"]
    # Divided by its deviation alone, an entry that is nearly always 0 would drown the others.
    unit = jnp.maximum(jnp.sqrt(scales["variance"]), scales["span"] / 4)
    x = (
        (leaf.astype(jnp.float32) - scales["mean"]) / jnp.where((span > 0) & (unit > 0), unit, jnp.inf)
    ).clip(-8, 8)
    symbols = _SYMBOLS if leaf.ndim == 3 else min(max(128 // max(leaf.size, 1), 8), 128)
    if jnp.issubdtype(leaf.dtype, jnp.integer) and leaf.size * symbols <= 1 << 16:
        hot = jax.nn.one_hot(leaf.astype(jnp.int32) % symbols, symbols, dtype=jnp.float32)
        hot *= (2.0 if leaf.ndim == 3 else 0.5) * (span < symbols)[:, None]
        x = jnp.concatenate([x, hot.reshape(*leaf.shape[:-1], -1)], -1)
    return _patches(x) if x.ndim == 3 else x


def _patches(x: Array) -> Array:
    down, across = (-(-side // _MOST_SIDE) for side in x.shape[:2])
    x = jnp.pad(x, ((0, -x.shape[0] % down), (0, -x.shape[1] % across), (0, 0)))
    rows, columns = x.shape[0] // down, x.shape[1] // across
    return x.reshape(rows, down, columns, -1).swapaxes(1, 2).reshape(rows, columns, -1)


def encode_layer(layer: Array, horizon: int) -> Array:
    """The share of the horizon gone, as a line and as hats, and a spike at the last few layers."""
    layer = jnp.asarray(layer, jnp.float32)
    gone = layer / horizon
    hats = jnp.maximum(1 - jnp.abs(7 * gone - jnp.arange(8, dtype=jnp.float32)), 0)
    return jnp.concatenate([jnp.stack([2 * gone - 1, 2 / jnp.maximum(horizon - layer, 1)]), hats])
