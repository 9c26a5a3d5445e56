"""The compiled kernels, called with padding added, steps paid for and faults raised."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import jax
import numpy as np

from rvfs_jax.algorithms.base import Ledger
from rvfs_jax.algorithms.sweep.archive import Archive, as_ids
from rvfs_jax.algorithms.sweep.plan import Plan, Recipe, Sizes
from rvfs_jax.algorithms.sweep.race import Sampler, Tally
from rvfs_jax.algorithms.sweep.state import Layer
from rvfs_jax.kernels import batches
from rvfs_jax.kernels.batches import GROUPS, Draws
from rvfs_jax.protocol import Fault, Simulator, State
from rvfs_jax.pytrees import Bundle, PyTree, pad

_DRAWS_A_CALL = 1 << 22
"""Keeps one call short, its indices in int32 and its float32 sums accurate."""


def padded(array: np.ndarray, length: int, dtype: Any = None) -> np.ndarray:
    """`array` followed by zeros."""
    out = np.zeros((length, *array.shape[1:]), dtype or array.dtype)
    out[: len(array)] = array
    return out


@dataclasses.dataclass
class Bench:
    """Everything that the steps of one round share. It holds no state of its own."""

    ledger: Ledger
    sim: Simulator
    recipe: Recipe
    plan: Plan
    sizes: Sizes
    radius: np.float32  # eps_reg
    widest: int  # the largest chunk of draws

    @functools.cached_property
    def values(self) -> Bundle[Any]:
        return Bundle(self.recipe.values)

    @functools.cached_property
    def policies(self) -> Bundle[Any]:
        return Bundle(self.recipe.policies)

    def layer_of(self, states: State, pairs: np.ndarray | None = None, frame: PyTree = None) -> Layer:
        """Look at `[m <= M]` states. Each is its own pair unless `pairs` says otherwise."""
        count = len(jax.tree.leaves(states)[0])
        sites = jax.device_get(batches.inspect(self.sim, pad(states, self.plan.sites)))
        pairs = np.arange(count) if pairs is None else pairs
        return Layer(states, sites.legal[:count].copy(), as_ids(sites.prints)[:count].copy(), pairs, frame)

    def check(self, draws: Draws, rows: int, layer: int) -> None:
        """Let a class refuse features that it cannot work with."""
        check = getattr(self.recipe.values, "check", None)
        if check is not None and layer < self.sim.horizon:
            check(np.asarray(draws.features)[:rows][np.asarray(draws.live)[:rows]], layer)

    def expand(self, phase: str, layer: int, states: State, pairs: np.ndarray, common: bool = False) -> Draws:
        shape = self.sizes.shape
        self.ledger.spend(phase, -(-len(pairs) // shape.chunk) * shape.chunk * shape.draws)
        draws = batches.expand(
            self.ledger.next_key(),
            self.sim,
            self.values,
            np.int32(layer),
            pad(states, self.plan.sites),
            padded(pairs, shape.rows, np.int32),
            np.int32(len(pairs)),
            np.bool_(common),
            shape,
        )
        Fault.check(np.asarray(draws.faults), layer)
        self.check(draws, len(pairs) * shape.draws, layer + 1)
        return draws

    def advance(self, phase: str, layer: int, states: State, actions: np.ndarray) -> tuple[State, np.ndarray]:
        self.ledger.spend(phase, len(actions))
        moved = batches.advance(self.ledger.next_key(), self.sim, states, np.asarray(actions, np.int32))
        states, legal, fault = jax.device_get(moved)
        Fault.check(fault, layer)
        return states, legal

    def sampler(
        self, phase: str, layer: int, states: State, params: PyTree, room: int, chunk: int
    ) -> Sampler:
        """Fresh backups from `states`, padded to `room`, of the next layer's `params`."""
        states, actions = pad(states, room), self.sim.num_actions

        def sample(wanted: np.ndarray, first: int, draws: int, baseline: np.ndarray) -> np.ndarray:
            pairs = np.flatnonzero(wanted)
            sums, baseline = np.zeros((wanted.size, GROUPS)), baseline.astype(np.float32)
            stride = int(np.clip(_DRAWS_A_CALL // max(len(pairs), 1), 1, 1 << 14))
            for done in range(0, draws if len(pairs) else 0, stride):
                now = min(stride, draws - done)
                self.ledger.spend(phase, -(-len(pairs) * now // chunk) * chunk)
                part, fault = batches.sample(
                    self.ledger.next_key(),
                    self.sim,
                    self.values,
                    params,
                    np.int32(layer),
                    states,
                    padded(pairs, room * actions, np.int32),
                    np.int32(len(pairs)),
                    np.int32(first + done),
                    np.int32(now),
                    padded(baseline, room),
                    chunk,
                )
                Fault.check(np.asarray(fault), layer)
                sums += np.asarray(part)[: wanted.size]
            offsets = (wanted * baseline[:, None].astype(np.float64))[..., None] * batches.group_sizes(
                first, draws
            )
            return sums.reshape(*wanted.shape, GROUPS) + offsets

        return sample

    def predict(self, params: PyTree, features: Any, count: int) -> np.ndarray:
        """`V` on the first `count` rows, through buffers of one size."""
        shape = self.sizes.shape
        room = shape.rows if self.plan.exact else shape.rows * shape.draws
        parts = [np.zeros(0)]
        for start in range(0, count, room):
            rows = features if len(features) == room else padded(features[start : start + room], room)
            real = np.int32(min(room, count - start))
            parts.append(
                np.asarray(batches.predict(self.values, params, rows, real, self.sizes.block))[:real]
            )
        return np.concatenate(parts)

    def tally(self, layer: int, legal: np.ndarray, archive: Archive | None, params: PyTree) -> Tally:
        """The backups that kept draws give, if there are any."""
        tally = Tally.empty(legal)
        if archive is not None:
            ahead = layer + 1 < self.sim.horizon and len(archive.rows) > 0
            values = self.predict(params, archive.features, int(archive.rows.max()) + 1) if ahead else None
            tally.add(legal, archive.sums(values)[: legal.size].reshape(*legal.shape, GROUPS), archive.draws)
        return tally
