"""Draws that the forward pass keeps, so that the backward pass need not make them again."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import numpy as np

from rvfs_jax.kernels.batches import GROUPS, Draws
from rvfs_jax.pytrees import PyTree, concatenate, nbytes, storable, take


def as_ids(prints: Any) -> np.ndarray:
    """Fingerprints `[N, 2]` as one 64-bit number each."""
    return np.ascontiguousarray(prints).view(np.uint64)[:, 0]


def locate(known: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """The position in `known` of each id, or -1."""
    if not len(known):
        return np.full(len(ids), -1)
    order = np.argsort(known, kind="stable")
    found = order[np.searchsorted(known, ids, sorter=order) % len(known)]
    return np.where(known[found] == ids, found, -1)


@storable
@dataclasses.dataclass
class Archive:
    """A sparse model of some pairs: the next states that each led to, how often, and its rewards.

    A cell is `pair * GROUPS + group`. Where observations repeat, each next state is held once, so the
    size does not grow with the number of draws.
    """

    rewards: np.ndarray  # [pairs * GROUPS]: summed by cell
    cells: np.ndarray  # [T]
    rows: np.ndarray  # [T]: a row of `features`
    counts: np.ndarray  # [T]: the live draws from that cell to that row
    draws: int  # for each pair
    features: Any = None  # [U, d]
    states: PyTree = None  # [U, ...], until the next layer's core set is chosen
    ids: np.ndarray | None = None  # [U] fingerprints

    @staticmethod
    def empty(pairs: int, draws: int) -> Archive:
        none = np.zeros(0, np.int64)
        return Archive(np.zeros(pairs * GROUPS), none, none, np.zeros(0), draws)

    @property
    def nbytes(self) -> int:
        return nbytes((self.rewards, self.cells, self.rows, self.counts, self.features))

    def add(self, draws: Draws, pairs: np.ndarray, each: int, first: int = 0) -> None:
        """Take in `each` draws for each of `pairs`. They are numbered from `first`."""
        real = len(pairs) * each
        cells = (pairs[:, None].astype(np.int64) * GROUPS + (first + np.arange(each)) % GROUPS).ravel()
        self.rewards += np.bincount(cells, np.asarray(draws.rewards)[:real], len(self.rewards))
        live = np.flatnonzero(np.asarray(draws.live)[:real])
        if draws.prints is None:  # One batch of states that never repeat, left where it is.
            self.features, self.cells, self.rows, self.counts = (
                draws.features,
                cells[live],
                live,
                np.ones(len(live)),
            )
            return
        codes = np.concatenate([self.cells << 32 | self.rows, cells[live] << 32 | self.admit(draws, live)])
        codes, inverse = np.unique(codes, return_inverse=True)
        self.counts = np.bincount(inverse, np.concatenate([self.counts, np.ones(len(live))]), len(codes))
        self.cells, self.rows = codes >> 32, codes & 0xFFFFFFFF

    def admit(self, draws: Draws, which: np.ndarray) -> np.ndarray:
        """Hold the states at `which` that are not held yet, and return the row of each."""
        ids = as_ids(draws.prints)[which]
        distinct, first = np.unique(ids, return_index=True)
        new = which[np.sort(first if self.ids is None else first[~np.isin(distinct, self.ids)])]
        fresh = take((*jax.device_get((draws.features, draws.states)), as_ids(draws.prints)), new)
        held = (self.features, self.states, self.ids)
        self.features, self.states, self.ids = fresh if self.ids is None else concatenate([held, fresh])
        assert self.ids is not None
        return locate(self.ids, ids)

    def sums(self, values: np.ndarray | None) -> np.ndarray:
        """`[pairs, GROUPS]`: the sums of `r + V(x')`, from `V` on each row of `features`, or None for 0."""
        if values is None:
            return self.rewards.reshape(-1, GROUPS)
        ahead = np.bincount(self.cells, self.counts * values[self.rows], len(self.rewards))
        return (self.rewards + ahead).reshape(-1, GROUPS)
