"""The width test: how little is known about the states that the walkers reach."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from rvfs_jax.features import flatten
from rvfs_jax.kernels.visits import Cells, Visits
from rvfs_jax.protocol import Observation

_DRIFTS = 32
"""A coordinate is noise once it has changed this often, and always alike for both of two actions."""


def coordinates(observations: Observation) -> Array:
    """`[B, d]`: what the width reads of a batch."""
    return jax.vmap(lambda x: flatten(x, sketch=True))(observations)


class Survey(NamedTuple):
    """Counts of visits, and which coordinates of the observation are worth counting."""

    visits: Visits
    origin: Array  # [d]: the first observation
    reach: Array  # [d]: the furthest from it that each coordinate has been
    moved: Array  # [d] bool: two actions on one key have given it different values
    drifts: Array  # [d] int32: the steps in which it changed, whatever the action

    @staticmethod
    def around(origin: Array) -> Survey:
        zeros = jnp.zeros(len(origin), jnp.int32)
        return Survey(Visits.empty(len(origin)), origin, jnp.zeros_like(origin), zeros > 0, zeros)

    @property
    def read(self) -> Array:
        return (self.reach > 0) & (self.moved | (self.drifts < _DRIFTS))

    def compare(self, before: Array, after: Array, rival: Array, paired: Array) -> Survey:
        """Learn from `[B, d]` coordinates before a step, and after each of two actions on the same key."""
        moved = self.moved | (paired[:, None] & (after != rival)).any(0)
        drifts = self.drifts + (paired[:, None] & (after != before)).sum(0, dtype=jnp.int32)
        return self._replace(moved=moved, drifts=jnp.minimum(drifts, _DRIFTS))

    def visit(self, reached: Array, time: Array) -> tuple[Survey, Cells, Array]:
        """Count `[B, d]` coordinates, met at a share `time [B]` of the horizon. Gives their widths."""
        offsets = reached - self.origin
        survey = self._replace(reach=jnp.maximum(self.reach, jnp.abs(offsets).max(0)))
        # A power of two, so that levels keep their meaning while the reach creeps outwards.
        unit = jnp.exp2(jnp.floor(jnp.log2(jnp.where(survey.reach > 0, survey.reach, 1))) - 3)
        cells = Visits.cells(jnp.floor(offsets / unit), time, survey.read)
        survey = survey._replace(visits=survey.visits.add(cells))
        return survey, cells, survey.width(cells)

    def width(self, cells: Cells) -> Array:
        return self.visits.width(cells, self.read)
