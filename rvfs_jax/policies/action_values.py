"""The stream's network of action values, which serves every layer, and the policy that it gives."""

from __future__ import annotations

import dataclasses
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rvfs_jax import encoding
from rvfs_jax.features import fingerprint, scramble
from rvfs_jax.protocol import Observation

DISCOUNTED, UNDISCOUNTED, EXPLORING = range(3)
"""The heads. The last one predicts how wide the states ahead are, in place of their rewards."""

_PLACED, _POOLED = 512, 32
"""The features of a grid: about this many that belong to a place, and this many that do not."""

Params = dict[str, Any]
"""`scales` for each leaf, the network's `weights`, the `units` of the heads, and `head` and `dither`."""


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
    (patches, filters), (largest, rows) = inputs, _strongest(*inputs)
    change = changes[0][rows] * filters.T + patches[rows] * changes[1].T
    return largest, (largest > 0) * change.sum(1)


class _Grid(nn.Module):
    """One convolution, read twice: by place, and as the largest response anywhere."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        kernel = min(3 if min(x.shape[:2]) >= 6 else 2, *x.shape[:2])
        rows, columns = (side - kernel + 1 for side in x.shape[:2])
        if x.shape[2] > 16:
            x = nn.Dense(8 if kernel == 3 and x.shape[2] <= 64 else 16, use_bias=False, name="cells")(x)
        # As a product over patches: the CPU backend is slow at a convolution's gradient inside a loop.
        shifts = [x[i : i + rows, j : j + columns] for i in range(kernel) for j in range(kernel)]
        patches = jnp.concatenate(shifts, -1).reshape(rows * columns, -1)
        placed = nn.Dense(int(np.clip(_PLACED // len(patches), 16, 128)), name="placed")(patches)
        shape = patches.shape[1], _POOLED
        anywhere = _pool(patches, self.param("anywhere", nn.initializers.lecun_normal(), shape, jnp.float32))
        return jnp.concatenate([nn.relu(placed).ravel(), anywhere])


class _Network(nn.Module):
    hidden: int
    outputs: int

    @nn.compact
    def __call__(self, inputs: list[Array]) -> Array:
        x = jnp.concatenate([x if x.ndim == 1 else _Grid(name=f"grid{i}")(x) for i, x in enumerate(inputs)])
        for i in range(2):
            x = nn.relu(nn.LayerNorm(name=f"norm{i}")(nn.Dense(self.hidden, name=f"hidden{i}")(x)))
        return nn.Dense(self.outputs, kernel_init=nn.initializers.zeros, name="heads")(x)


def contrast(advantages: Array, legal: Array) -> Array:
    """Advantages `[..., A]` in units of their own spread over the legal actions."""
    spread = jnp.sqrt(jnp.mean(advantages**2, -1, where=legal, keepdims=True))
    return jnp.where(spread > 0, advantages / spread, 0)


@dataclasses.dataclass(frozen=True)
class ActionValues:
    """`Q(x, h, a) = V(x, h) + A(x, h, a)`, for each of three heads. The fields are part of the format."""

    horizon: int
    num_actions: int
    hidden: int = 128
    discounts: tuple[float, ...] = (0.99, 1.0, 0.97)

    def _network(self) -> _Network:
        return _Network(self.hidden, len(self.discounts) * (1 + self.num_actions))

    def _inputs(self, scales: list[encoding.Scales], observation: Observation, layer: Array) -> list[Array]:
        leaves = map(encoding.encode, scales, jax.tree.leaves(observation))
        return [*leaves, encoding.encode_layer(layer, self.horizon)]

    def init(self, key: Array, observation: Observation) -> Params:
        """Parameters under which every value is 0. `observation` is read for its shapes."""
        scales = [encoding.blank_scales(leaf) for leaf in jax.tree.leaves(observation)]
        zeros = jnp.zeros(len(self.discounts), jnp.float32)
        return {
            "scales": scales,
            "weights": self._network().init(key, self._inputs(scales, observation, jnp.int32(0)))["params"],
            "units": dict.fromkeys(("mean", "slope", "value", "advantage"), zeros),
            "head": jnp.int32(DISCOUNTED),
            "dither": jnp.float32(0),
        }

    def time_left(self, layer: Array) -> Array:
        """`[..., heads]`: what a reward of 1 at every layer from here on would be worth."""
        left = jnp.asarray(self.horizon - layer, jnp.float32)
        return jnp.stack([left if g == 1 else (1 - g**left) / (1 - g) for g in self.discounts], -1)

    def heads(
        self, params: Params, observation: Observation, layer: Array, legal: Array
    ) -> tuple[Array, Array]:
        """Values `[heads]`, and advantages `[heads, A]` whose mean over the legal actions is 0."""
        inputs, units = self._inputs(params["scales"], observation, layer), params["units"]
        outputs: Any = self._network().apply({"params": params["weights"]}, inputs)
        raw = outputs.reshape(len(self.discounts), -1)
        values = units["mean"] + units["slope"] * self.time_left(layer) + units["value"] * raw[:, 0]
        advantages = raw[:, 1:] - jnp.mean(raw[:, 1:], 1, where=legal, keepdims=True)
        return values, units["advantage"][:, None] * advantages

    def dithered(self, advantages: Array, legal: Array, dither: Array, name: Array, layer: Array) -> Array:
        """Scores `[A]`, plus noise that is a function of the observation's fingerprint and the layer.

        Where the observation hides some of the state, a greedy policy can circle for ever. This one cannot.
        """
        seed = scramble(name + jnp.asarray(layer).astype(jnp.uint32))
        bits = scramble(seed + scramble(np.arange(1, self.num_actions + 1, dtype=np.uint32)))
        uniform = ((bits >> 9).astype(jnp.float32) + 0.5) / 2**23
        return contrast(advantages, legal) - dither * jnp.log(-jnp.log(uniform))

    def scores_at(self, params: Params, observation: Observation, layer: Array, legal: Array | None) -> Array:
        legal = jnp.ones(self.num_actions, bool) if legal is None else legal
        advantages = self.heads(params, observation, layer, legal)[1][params["head"]]
        return self.dithered(advantages, legal, params["dither"], fingerprint(observation)[0], layer)

    def describe(self, params: Params) -> str:
        discount = self.discounts[int(params["head"])]
        values = "undiscounted values" if discount == 1 else f"values discounted by {discount}"
        dither = ", with a fixed dither to break loops" if params["dither"] > 0 else ""
        return f"The policy is greedy on {values}{dither}."
