"""How new a state is to one search, from counts of the values that its coordinates have taken."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rvfs_jax.features import scramble
from rvfs_jax.protocol import is_key
from rvfs_jax.pytrees import PyTree

_SINGLES, _HALVES, _SLOTS = 1024, 8, 1 << 18
"""Past the first number, coordinates are counted in groups. All counts share one hashed table."""

_LEVELS = 8
"""A real coordinate is counted in this many levels, or up to twice as many, each way from its start."""


class Coordinates(NamedTuple):
    whole: Array  # [..., n] uint32
    real: Array  # [..., m] float32

    @staticmethod
    def of(tree: PyTree) -> Coordinates:
        """All the entries of one state or observation. Its keys, if it holds any, say nothing about it."""
        leaves = [x.ravel() for x in jax.tree.leaves(tree) if not is_key(x)]
        real = [x.real.astype(jnp.float32) for x in leaves if jnp.issubdtype(x.dtype, jnp.inexact)]
        real = [jnp.where(jnp.isfinite(x), x, 0) for x in real]
        whole = [
            jax.lax.bitcast_convert_type(x, jnp.uint32).ravel()
            if x.dtype.itemsize == 8
            else x.astype(jnp.uint32)
            for x in leaves
            if not jnp.issubdtype(x.dtype, jnp.inexact)
        ]
        return Coordinates(
            jnp.concatenate(whole or [jnp.zeros(0 if real else 1, jnp.uint32)]),
            jnp.concatenate([*real, jnp.zeros(0, jnp.float32)]),
        )


def _bits(x: Array) -> Array:
    return jax.lax.bitcast_convert_type(jnp.where(x == 0, 0, x), jnp.uint32)


def _salts(count: int, kind: int) -> np.ndarray:
    """Each `kind` from 1 to 3 has its own, and the multiples of 4 are left to actions."""
    return np.asarray(scramble(np.arange(count, dtype=np.uint32) * np.uint32(4) + np.uint32(kind)))


class Novelty(NamedTuple):
    """The counts of one search."""

    start: Coordinates
    counted: Array  # [n + m] bool: it has differed between two draws on one key, so it is no clock or noise
    reach: Array  # [m] float32: the furthest that each real coordinate has been from the start
    counts: Array  # [slots] float32

    @staticmethod
    def around(start: Coordinates) -> Novelty:
        counted = jnp.zeros(len(start.whole) + len(start.real), bool)
        return Novelty(start, counted, jnp.zeros_like(start.real), jnp.zeros(_SLOTS, jnp.float32))

    def meet(self, met: Coordinates, other: Coordinates, wanted: Array) -> tuple[Novelty, Array, Array]:
        """Count those of `[B]` draws that `wanted` marks. `other` is one more draw on the same key.

        Gives each one's name, which is equal for draws that agree on all that counts, and how new it was.
        """
        differs = jnp.concatenate([met.whole != other.whole, met.real != other.real], 1)
        counted = self.counted | differs.any(0)
        offsets = met.real - self.start.real
        reach = jnp.maximum(self.reach, jnp.abs(offsets).max(0))
        # A power of two, so that levels keep their meaning while the reach creeps outwards.
        unit = jnp.exp2(jnp.floor(jnp.log2(jnp.where(reach > 0, reach, 1)))) / _LEVELS

        def tokens(real: Array) -> Array:
            """0 for a coordinate at its start, so that names stay as they were when it begins to count."""
            words = jnp.concatenate([met.whole - self.start.whole, _bits(real)], 1)
            return counted * scramble(scramble(words) * (_salts(len(counted), 1) | 1))

        names = tokens(offsets).sum(1, dtype=jnp.uint32)
        singles = tokens(jnp.round(offsets / unit) * unit)
        size = min(len(counted), _SINGLES)
        singles = jnp.pad(singles, ((0, 0), (0, -len(counted) % size)))
        singles = singles.reshape(len(names), -1, size).sum(1, dtype=jnp.uint32)
        chosen = _salts(_HALVES * size, 2).reshape(_HALVES, size) >> 31
        halves = (singles[:, None] * chosen).sum(2, dtype=jnp.uint32)
        slots = scramble(jnp.concatenate([halves, singles], 1) + _salts(_HALVES + size, 3)) % _SLOTS
        counts = self.counts[slots]
        newness = -jnp.log1p(counts[:, _HALVES:].min(1)) - jnp.log1p(counts[:, :_HALVES]).mean(1)
        added = self.counts.at[slots].add(wanted[:, None].astype(jnp.float32))
        return Novelty(self.start, counted, reach, added), names, newness

    def tries(self, names: Array, actions: Array) -> Array:
        """How often each action has been drawn from the state of each name."""
        return self.counts[_slot(names, actions)]

    def tried(self, names: Array, actions: Array, wanted: Array) -> Novelty:
        return self._replace(counts=self.counts.at[_slot(names, actions)].add(wanted.astype(jnp.float32)))


def _slot(names: Array, actions: Array) -> Array:
    return jnp.asarray(scramble(names + scramble(4 * actions.astype(jnp.uint32) + 4))) % _SLOTS
