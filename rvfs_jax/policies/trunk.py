"""The network of the stream, which serves every layer. Stored policies depend on all of this."""

from __future__ import annotations

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rvfs_jax.backend import traces_for_cpu
from rvfs_jax.features import fingerprint, scramble
from rvfs_jax.protocol import Observation

# The features of a grid: about this many that belong to a place, and this many that do not.
_PLACED = 512
_POOLED = 32

_FREQUENCY = 4.0
"""Of `smooth_noise`, in radians for a move of one deviation."""

Params = dict[str, Any]
"""`scales` for each leaf, the network's `weights`, the `units` of its values, and a temperature."""


def _strongest(patches: Array, filters: Array) -> tuple[Array, Array]:
    """Each filter's largest response, or 0, and which of at most 256 patches gave it.

    The patch's number rides in the lowest bits, since a CPU is many times slower at `argmax`.
    """
    bits = jax.lax.bitcast_convert_type(jnp.maximum(patches @ filters, 0).astype(jnp.float32), jnp.int32)
    best = (bits & 0x7FFFFF00 | jnp.arange(len(patches), dtype=jnp.int32)[:, None]).max(0)
    return jax.lax.bitcast_convert_type(best & ~255, jnp.float32), best & 255


@jax.custom_jvp
def _pool(patches: Array, filters: Array) -> Array:
    """`relu(patches @ filters).max(0)`, with a derivative that touches only the patches that won."""
    return _strongest(patches, filters)[0]


@_pool.defjvp
def _pool_change(inputs: tuple[Array, Array], changes: tuple[Array, Array]) -> tuple[Array, Array]:
    patches, filters = inputs
    largest, rows = _strongest(*inputs)
    change = changes[0][rows] * filters.T + patches[rows] * changes[1].T
    return largest, (largest > 0) * change.sum(1)


class _Filters(nn.Module):
    """The parameters of a dense layer: its kernel and its bias."""

    count: int

    @nn.compact
    def __call__(self, inputs: int) -> tuple[Array, Array]:
        kernel = self.param("kernel", nn.initializers.lecun_normal(), (inputs, self.count), jnp.float32)
        return kernel, self.param("bias", nn.initializers.zeros, (self.count,), jnp.float32)


class _Grid(nn.Module):
    """One convolution, read twice: by place, and as the largest response anywhere."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        kernel = min(3 if min(x.shape[:2]) >= 6 else 2, *x.shape[:2])
        rows, columns = (side - kernel + 1 for side in x.shape[:2])
        if x.shape[2] > 16:
            x = nn.Dense(8 if kernel == 3 and x.shape[2] <= 64 else 16, use_bias=False, name="cells")(x)
        inputs = kernel**2 * x.shape[2]
        placed = _Filters(int(np.clip(_PLACED // (rows * columns), 16, 128)), name="placed")(inputs)
        pooled = self.param("anywhere", nn.initializers.lecun_normal(), (inputs, _POOLED), jnp.float32)
        if traces_for_cpu():  # It is slow at a convolution's gradient inside a loop.
            shifts = [x[i : i + rows, j : j + columns] for i in range(kernel) for j in range(kernel)]
            patches = jnp.concatenate(shifts, -1).reshape(rows * columns, -1)
            responses = patches @ placed[0]
            anywhere = _pool(patches, pooled)
        else:
            filters = jnp.concatenate([placed[0], pooled], 1).reshape(kernel, kernel, x.shape[2], -1)
            both = jax.lax.conv_general_dilated(
                x[None].astype(filters.dtype),
                filters,
                (1, 1),
                "VALID",
                dimension_numbers=("NHWC", "HWIO", "NHWC"),
            ).reshape(rows * columns, -1)
            responses = both[:, :-_POOLED]
            anywhere = nn.relu(both[:, -_POOLED:]).max(0)
        return jnp.concatenate([nn.relu(responses + placed[1]).ravel(), anywhere])


def torso(inputs: list[Array], hidden: int, depth: int) -> Array:
    """Vectors and grids to `[hidden]` features. Call it inside a compact module, which gets its layers."""
    x = jnp.concatenate([x if x.ndim == 1 else _Grid(name=f"grid{i}")(x) for i, x in enumerate(inputs)])
    for index in range(depth):
        x = hidden_layer(x, hidden, index)
    return x


def hidden_layer(x: Array, hidden: int, index: int) -> Array:
    return nn.relu(nn.LayerNorm(name=f"norm{index}")(nn.Dense(hidden, name=f"hidden{index}")(x)))


def time_left(discount: Array, steps: Array) -> Array:
    """What a reward of 1 at each of this many steps would be worth."""
    steps = jnp.asarray(steps, jnp.float32)
    return jnp.where(discount < 1, (1 - discount**steps) / (1 - discount), steps)


def hashed_gumbel(observation: Observation, layer: Array, num_actions: int) -> Array:
    """Gumbel noise `[A]` that is a function of the observation and the layer.

    Where the observation hides some of the state, a greedy policy can circle for ever. With this added to
    its scores it acts as a random policy does, and still takes no key.
    """
    seed = scramble(fingerprint(observation)[0] + jnp.asarray(layer).astype(jnp.uint32))
    bits = scramble(seed + scramble(np.arange(1, num_actions + 1, dtype=np.uint32)))
    return -jnp.log(-jnp.log(((bits >> 9).astype(jnp.float32) + 0.5) / 2**23))


def smooth_noise(readings: Array, layer: Array, count: int) -> Array:
    """`[count]` numbers of mean 0 and variance 1 that are continuous in `readings [n]`, of about size 1.

    Each is a random Fourier feature, whose phase is drawn anew for each layer.
    """
    entries = np.arange(1, count * len(readings) + 1, dtype=np.uint32).reshape(count, -1)
    signs = np.where(scramble(entries) >> 31, 1, -1).astype(np.float32)
    frequencies = signs * (_FREQUENCY / len(readings) ** 0.5)
    seed = scramble(jnp.asarray(layer).astype(jnp.uint32) + 1)
    bits = scramble(seed + scramble(np.arange(1, count + 1, dtype=np.uint32)))
    phases = (bits >> 8).astype(jnp.float32) / 2**24
    return 2**0.5 * jnp.sin(frequencies @ jnp.nan_to_num(readings) + 2 * np.pi * phases)
