"""The core set: the states that walkers are reset to.

Two thirds of it hold the widest states met, and the rest those whose returns were the largest surprises.
The first kind finds rewards. The second carries them back toward the start.
"""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from rvfs_jax.features import scramble
from rvfs_jax.kernels.visits import Cells
from rvfs_jax.learners.stream.survey import Survey
from rvfs_jax.protocol import State
from rvfs_jax.pytrees import T, take

_QUOTA, _WEAR = 16, 8
"""The wide states that one start may hold, and the resets after which they count half.

Without both, the core set shrinks onto a few starts, and the network learns those by heart.
"""

_RETESTED, _LINEAGES = 128, 4096


class Places(NamedTuple):
    """States that an episode can go on from."""

    state: State
    layer: Array  # int32
    lineage: Array  # int32: names the fresh start that led here


def _put(table: T, slots: Array, rows: T) -> T:
    return jax.tree.map(lambda all_, new: all_.at[slots].set(new, mode="drop"), table, rows)


def _sample(key: Array, weights: Array, count: int) -> Array:
    total = jnp.cumsum(weights)
    marks = total[-1] * (1 - jax.random.uniform(key, (count,), jnp.float32))
    return jnp.searchsorted(total, marks).clip(0, len(weights) - 1).astype(jnp.int32)


class Core(NamedTuple):
    """The wide states come first. A slot of priority 0 is empty, and holds a fresh start."""

    places: Places  # [size]
    priority: Array  # [size] float32: a width, or the size of a surprise
    cells: Cells  # [wide]
    resets: Array  # [lineages] int32

    @staticmethod
    def empty(starts: Places, cells: Cells, size: int) -> Core:
        rows = jnp.arange(size) % len(starts.layer)
        blank = jnp.zeros(size, jnp.float32)
        return Core(
            take(starts, rows), blank, take(cells, rows[: 2 * size // 3]), jnp.zeros(_LINEAGES, jnp.int32)
        )

    @property
    def wide(self) -> int:
        return len(self.cells.stage)

    @property
    def used(self) -> Array:
        return self.priority > 0

    @property
    def size(self) -> Array:
        return self.used.sum(dtype=jnp.int32)

    def _freshness(self, lineage: Array) -> Array:
        return 1 / (1 + (self.resets[lineage % _LINEAGES].astype(jnp.float32) / _WEAR) ** 2)

    def widest(self, key: Array, survey: Survey, count: int) -> tuple[Core, Places]:
        """Test the widest again, since visits have narrowed them, and draw with probability `1 / rank`."""
        freshness = self._freshness(self.places.lineage[: self.wide])
        slots = jax.lax.top_k(self.priority[: self.wide] * freshness, min(_RETESTED, self.wide))[1]
        widths = survey.width(take(self.cells, slots)) * self.used[slots]
        ranked = slots[jnp.argsort(-widths * freshness[slots])]
        drawn = ranked[
            _sample(key, self.used[ranked] / jnp.arange(1, len(ranked) + 1, dtype=jnp.float32), count)
        ]
        return self._replace(priority=self.priority.at[slots].set(widths)), take(self.places, drawn)

    def surprising(self, key: Array, count: int) -> Places:
        weights = self.priority[self.wide :] * self._freshness(self.places.lineage[self.wide :])
        return take(self.places, self.wide + _sample(key, weights, count))

    def worn(self, lineage: Array, fresh: Array, restored: Array) -> Core:
        """Count the `restored` starts against their lineages. A `fresh` one begins a lineage."""
        slots = lineage % _LINEAGES
        resets = self.resets.at[slots].add(restored.astype(jnp.int32))
        return self._replace(resets=resets.at[jnp.where(fresh, slots, _LINEAGES)].set(0, mode="drop"))

    def admit_wide(self, places: Places, cells: Cells, widths: Array) -> Core:
        """Each state competes for one slot, which follows from its lineage and its observation."""
        name = places.lineage * _QUOTA + cells.tiles[:, -1] % _QUOTA
        slots = (jnp.asarray(scramble(name.astype(jnp.uint32))) % self.wide).astype(jnp.int32)
        bids = widths * self._freshness(places.lineage)
        held = self.priority[: self.wide] * self._freshness(self.places.lineage[: self.wide])
        wins = (bids > held[slots]) & (bids == held.at[slots].max(bids)[slots])
        rows = jnp.arange(len(slots), dtype=jnp.int32)
        wins &= rows == jnp.full(self.wide, -1, jnp.int32).at[slots].max(jnp.where(wins, rows, -1))[slots]
        core = self._admit(jnp.where(wins, slots, len(self.priority)), places, widths)
        return core._replace(cells=_put(self.cells, jnp.where(wins, slots, self.wide), cells))

    def admit_surprising(
        self, key: Array, places: Places, errors: Array, count: int, iteration: Array
    ) -> Core:
        """`count` states, drawn by their squared errors, take the place of the oldest."""
        room = len(self.priority) - self.wide
        count = min(count, room)
        rows = _sample(key, errors**2, count)
        slots = self.wide + (iteration % room * count + jnp.arange(count)) % room
        return self._admit(slots, take(places, rows), jnp.abs(errors[rows]))

    def _admit(self, slots: Array, places: Places, priority: Array) -> Core:
        places, priority = _put((self.places, self.priority), slots, (places, priority))
        return self._replace(places=places, priority=priority)
