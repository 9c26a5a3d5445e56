"""Decoder classes for observations that mix a latent one-hot, a layer one-hot and some bits."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

from rvfs_envs import _checks as check
from rvfs_envs import _hadamard

MAX_DECODERS = 4096


@dataclasses.dataclass(frozen=True)
class Layout:
    """The entries of an observation before the Hadamard matrix: latent state, layer (0 to H), bits."""

    num_latents: int
    horizon: int
    bits: int

    @property
    def first_bit(self) -> int:
        return self.num_latents + self.horizon + 1

    @property
    def size(self) -> int:
        return self.first_bit + self.bits

    def emit(self, latent: jax.Array, layer: jax.Array, bits: jax.Array, noise: jax.Array) -> jax.Array:
        position = jnp.arange(self.first_bit, dtype=jnp.int32)
        one_hots = (position == latent) | (position == self.num_latents + layer)
        return _hadamard.transform(jnp.concatenate([one_hots, bits]) + noise)


@dataclasses.dataclass(frozen=True)
class Decoder:
    """A function from an observation to a label in `range(num_latents)`.

    It unmixes only the latent one-hot and one more entry, the switch, and looks its label up from the two.
    """

    kind: str  # "true", "merge", "mislabel", "confounded" or "exogenous"
    layout: Layout
    switch: int
    labels: tuple[tuple[int, ...], tuple[int, ...]]  # for each latent state, with the switch off and on

    def __call__(self, observation: jax.Array) -> jax.Array:
        size = _hadamard.padded_size(self.layout.size)
        rows = _hadamard.rows(np.append(np.arange(self.layout.num_latents), self.switch), size)
        entries = jnp.matmul(rows / size, observation)
        on = (entries[-1] > 0.5).astype(jnp.int32)
        return jnp.asarray(self.labels, jnp.int32)[on, jnp.argmax(entries[:-1])]


def checked_count(num_decoders: int) -> int:
    return check.integer("num_decoders", num_decoders, 2, MAX_DECODERS)


@functools.lru_cache(maxsize=16)
def decoder_class(layout: Layout, count: int) -> tuple[Decoder, ...]:
    """The true decoder, two thirds of the way along, among wrong ones of four kinds in turn.

    A relabelling alone would be as good as the truth, so every wrong one loses some distinction.
    """
    rng = np.random.default_rng(0)
    states = layout.num_latents
    true = tuple(range(states))

    def wrong(kind: str) -> Decoder:
        names = rng.permutation(states).tolist()
        a, b = rng.choice(states, 2, replace=False)
        merged, swapped = list(names), list(names)
        merged[a] = names[b]
        swapped[a], swapped[b] = names[b], names[a]
        bit = layout.first_bit + int(rng.integers(layout.bits))
        layer = states + int(rng.integers(1, max(layout.horizon, 2)))
        switch, off, on = {
            "merge": (0, merged, merged),
            "exogenous": (bit, [names[a]] * states, [names[b]] * states),
            "mislabel": (layer, names, merged),
            "confounded": (bit, names, swapped),
        }[kind]
        return Decoder(kind, layout, switch, (tuple(off), tuple(on)))

    kinds = ("exogenous", "merge", "confounded", "mislabel")
    members = [wrong(kinds[i % len(kinds)]) for i in range(count - 1)]
    members.insert(2 * count // 3, Decoder("true", layout, 0, (true, true)))
    return tuple(members)
