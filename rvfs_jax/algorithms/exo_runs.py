"""One layer of each pass of RVFS-exo's sweep, for all of its independent runs at once."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from rvfs_jax.algorithms import exo_kernels as kernels
from rvfs_jax.algorithms.base import Ledger
from rvfs_jax.algorithms.exo_backups import cross_values, noise, rounded, unexplained
from rvfs_jax.algorithms.scoring import Score
from rvfs_jax.policies.base import Examples
from rvfs_jax.protocol import Fault, Simulator, State
from rvfs_jax.pytrees import PyTree, concatenate, pad, stack, storable, take
from rvfs_jax.values.base import PASS, Candidates
from rvfs_jax.values.decoder import Decoder

DRAWS = 8
"""The draws for each action in one call, and so the next states of a core pair."""
CHUNK = 16
"""The states of each run in one call."""


@storable
@dataclasses.dataclass
class ExoCore:
    """One run's core set at one layer, as the live next states of its pairs."""

    states: State  # [N, ...]
    codes: np.ndarray  # [N, D]
    pairs: int = 0
    explored: int = 0  # the forward pass has tested the actions of this many states
    halves: np.ndarray | None = None  # [N, A, 2]: their backups in the last backward pass
    legal: np.ndarray | None = None  # [N, A]
    trusted: np.ndarray | None = None  # [N, A]: legal, and the width passed

    def add(self, states: State, codes: np.ndarray) -> None:
        self.states, self.codes = concatenate([(self.states, self.codes), (states, codes)])


@storable
@dataclasses.dataclass
class ExoWalk:
    """The planners' episodes in a verify pass, and what has been found along them."""

    states: State  # [R, E, ...]
    codes: np.ndarray  # [R, E, D]
    live: np.ndarray  # [R, E]
    failed: np.ndarray  # [R] bool: a test failed
    bias: np.ndarray  # [R]: of the planner's maxima, summed over the layers
    variance: np.ndarray  # [R]: of its backups, likewise
    misfit: np.ndarray  # [R, H]
    widest: np.ndarray  # [R, H]: as a multiple of the threshold
    clones: list[PyTree]  # by layer, each [R, ...]


@storable
@dataclasses.dataclass
class ExoBest:
    """The best clone so far, with the planner that it came from."""

    policy: PyTree  # [H, ...]
    values: PyTree  # [H, ...]
    zeta: np.ndarray  # [H]
    bin_size: float
    num_samples: int
    score: Score


@storable
@dataclasses.dataclass
class ExoState:
    """All of RVFS-exo between two steps."""

    zeta: np.ndarray  # [R, H]
    spare: State  # [1, ...]: a real state, to pad a run that has none
    cores: list[list[ExoCore]]  # [H][R]
    values: list[PyTree]  # [H + 1], each [R, ...]; the last is 0
    worst: PyTree  # [R, ...]: the worst policy's values, one layer below the backward pass
    num_samples: int
    phase: str = "forward"
    layer: int = 0
    scale: float | None = None  # the range of returns; None until a backward pass has measured it
    measured: float = 0.0  # the same, from the latest backward pass
    suspect: bool = False  # the last sweep found a misfit
    walk: ExoWalk | None = None
    best: ExoBest | None = None


class _Look(NamedTuple):
    """The backups of one chunk of states, and the last draws behind them."""

    halves: np.ndarray  # [fits, R, B, A, 2] float64
    legal: np.ndarray  # [R, B, A]: false for padding
    draws: kernels.Draws  # `live` is false for padding


@dataclasses.dataclass(frozen=True)
class Runs:
    """The work of one `step`. If the ledger raises, it leaves `state` fit to take the step again."""

    state: ExoState
    ledger: Ledger
    sim: Simulator
    values: Decoder
    epsilon: float
    capacity: int
    episodes: int

    @property
    def count(self) -> int:
        return len(self.state.zeta)

    @property
    def tolerance(self) -> float:
        """`epsilon` in the units of the rewards."""
        return self.epsilon * (self.state.scale or 0.0)

    @property
    def bin_size(self) -> float:
        """Rounding can lose one bin at each layer."""
        return self.tolerance / self.sim.horizon

    def start(self) -> tuple[State, np.ndarray, np.ndarray]:
        shape = (self.count, self.episodes)
        states, codes, live = jax.device_get(
            kernels.start(self.ledger.next_key(), self.sim, self.values, shape)
        )
        self.values.check(codes[live], 0)
        return states, codes, live

    def fit(self, layer: int, targets: Sequence[np.ndarray] | None = None) -> PyTree:
        """Least squares on each run's core set. With no targets, every decoder still fits."""
        rows = max((self.capacity + 1) * DRAWS, self.episodes)
        codes = np.zeros((self.count, rows, len(self.values.decoders)), np.float32)
        goals, weights = np.zeros((2, self.count, rows), np.float32)
        for run, core in enumerate(self.state.cores[layer] if layer < self.sim.horizon else ()):
            size = len(core.codes)
            codes[run, :size], weights[run, :size] = core.codes, 1 / DRAWS
            goals[run, :size] = 0 if targets is None else targets[run]
        return jax.device_get(kernels.fit(self.ledger.key, self.values, codes, goals, weights))

    def _looks(self, batches: Sequence[State], fits: Sequence[PyTree], samples: int) -> Iterator[_Look]:
        """Draw every action from each run's states, a chunk at a time, and back up each of `fits`."""
        layer, size = self.state.layer, self.sim.round_up(CHUNK)
        lengths = np.array([len(jax.tree.leaves(batch)[0]) for batch in batches])
        for first in range(0, lengths.max(), size):
            real = first + np.arange(size) < lengths[:, None]
            parts = [
                take(batch, slice(first, first + size)) if length > first else self.state.spare
                for batch, length in zip(batches, lengths, strict=True)
            ]
            states, repeats = stack([pad(part, size) for part in parts]), -(-samples // DRAWS)
            halves = np.zeros((len(fits), self.count, size, self.sim.num_actions, 2))
            for _ in range(repeats):
                self.ledger.spend(self.state.phase, real.size * self.sim.num_actions * DRAWS)
                draws = jax.device_get(
                    kernels.draw(self.ledger.next_key(), self.sim, self.values, states, DRAWS)
                )
                Fault.check(draws.faults * real, layer)
                legal = draws.legal & real[..., None]
                draws = draws._replace(live=draws.live & legal[..., None] & (layer + 1 < self.sim.horizon))
                self.values.check(draws.codes[draws.live], layer + 1)
                for total, params in zip(halves, fits, strict=True):
                    total += np.asarray(
                        kernels.backups(self.values, params, draws.codes, draws.rewards, draws.live)
                    )
            yield _Look(halves / repeats, legal, draws)

    def _widths(self, params: PyTree, draws: kernels.Draws, radius: float) -> np.ndarray:
        """`[R, B, A]`, as multiples of the threshold."""
        if not (draws.live.any() and radius > 0):
            return np.zeros(draws.legal.shape)
        widths = kernels.widths(self.values, params, draws.codes, draws.live, np.float32(radius))
        return np.asarray(widths, np.float64) / (PASS * radius)

    def _grow(self, draws: kernels.Draws, failing: np.ndarray) -> bool:
        """Add pairs that cover the `[R, B, A]` failing ones to the next layer. False if none was added."""
        if not failing.any():
            return False
        cores = self.state.cores[self.state.layer + 1]
        states, codes, live = jax.tree.map(
            lambda x: x.reshape(self.count, -1 if x.size else failing[0].size, *x.shape[3:]),
            (draws.states, draws.codes, draws.live & failing[..., None]),
        )
        limits = np.array([min(CHUNK, self.capacity - core.pairs) for core in cores], np.int32)
        picked = jax.device_get(
            kernels.choose(self.ledger.key, self.values, Candidates(codes, live), CHUNK, limits)
        )
        for run, core in enumerate(cores):
            pairs = picked.chosen[run, : picked.size[run]]
            core.add(*take(take((states, codes), (run, pairs)), live[run, pairs]))
            core.pairs += len(pairs)
        return bool(picked.size.any())

    def forward(self) -> None:
        """Test every action of the core states that are new, and add pairs until all of them pass."""
        layer, cores = self.state.layer, self.state.cores[self.state.layer]
        if layer + 1 == self.sim.horizon:
            return
        fresh = [take(core.states, slice(core.explored, None)) for core in cores]
        for look in self._looks(fresh, (), DRAWS):
            self._add_witnesses(look.draws)
            while self._grow(look.draws, self._widths(self.fit(layer + 1), look.draws, 1.0) > 1):
                pass
        for core in cores:
            core.explored = len(core.codes)

    def _add_witnesses(self, draws: kernels.Draws) -> None:
        """Begin an empty core set with a stand-in pair for random actions.

        Without it, decoders that tell no states apart would never be shown two states that differ.
        """
        for run, core in enumerate(self.state.cores[self.state.layer + 1]):
            if not len(core.codes):
                drawn = self.ledger.next_rng().permutation(np.argwhere(draws.live[run]))[:DRAWS]
                core.add(*take((draws.states, draws.codes), (run, *drawn.T)))

    def backward(self) -> None:
        """Fit the rounded planner's values at this layer, and the worst policy's, whose gap is the range."""
        state, layer, cores = self.state, self.state.layer, self.state.cores[self.state.layer]
        last, ahead = layer + 1 == self.sim.horizon, state.values[layer + 1]
        fits, shape = (ahead, ahead if last else state.worst), (self.count, 0, self.sim.num_actions)
        parts = [(np.zeros((2, *shape, 2)), np.zeros(shape, bool), np.zeros(shape))]
        for look in self._looks([core.states for core in cores], fits, state.num_samples):
            parts.append((look.halves, look.legal, self._widths(ahead, look.draws, self.tolerance / PASS)))
        halves, legal, widths = (
            np.concatenate(x, axis) for x, axis in zip(zip(*parts, strict=True), (2, 1, 1), strict=True)
        )
        highs, lows, state.measured = [], [], 0.0 if last else state.measured
        for run, core in enumerate(cores):
            rows = slice(len(core.codes))
            (best, worst), known = halves[:, run, rows], legal[run, rows]
            core.halves, core.legal, core.trusted = best, known, known & (widths[run, rows] <= 1)
            highs.append(cross_values(best, known, self.bin_size, state.zeta[run, layer]))
            lows.append(-cross_values(-worst, known, 0, 0))
            if len(known):
                high = np.where(known, best.mean(2), -np.inf).max(1)
                span = float((high - np.where(known, worst.mean(2), np.inf).min(1)).mean())
                if span > 2e-6 * np.abs(high).max():  # Less than that is float32's rounding.
                    state.measured = max(state.measured, span)
        state.values[layer], state.worst = self.fit(layer, highs), self.fit(layer, lows)

    def begin_walk(self) -> ExoWalk:
        runs, layers = self.count, (self.count, self.sim.horizon)
        tallies = np.zeros(runs, bool), np.zeros(runs), np.zeros(runs), np.zeros(layers), np.zeros(layers)
        return ExoWalk(*self.start(), *tallies, clones=[])

    def verify(self, walk: ExoWalk) -> None:
        """Test every action at the planners' states, clone this layer, and take the planners' step."""
        state, layer, ahead = self.state, self.state.layer, self.state.values[self.state.layer + 1]
        shape = (self.count, 0, self.sim.num_actions)
        parts, grown = (
            [(np.zeros((*shape, 2)), np.zeros(shape, bool), np.zeros(shape))],
            np.zeros(self.count, bool),
        )
        batches = [take(walk.states, (run, live)) for run, live in enumerate(walk.live)]
        for look in self._looks(batches, (ahead,), state.num_samples):
            widths = self._widths(ahead, look.draws, self.tolerance / PASS)
            # These widths do not know of the pairs just added, so each run adds from one chunk only.
            self._grow(look.draws, (widths > 1) & ~grown[:, None, None])
            grown |= (widths > 1).any((1, 2))
            parts.append((look.halves[0], look.legal, widths))
        halves, legal, widths = (np.concatenate(part, 1) for part in zip(*parts, strict=True))
        self.ledger.reserve(walk.live.size)

        actions, examples = np.zeros(walk.live.shape, np.int32), []
        for run, (core, live) in enumerate(zip(state.cores[layer], walk.live, strict=True)):
            assert core.halves is not None and core.legal is not None and core.trusted is not None
            rows = slice(live.sum())
            if live.any():
                bias, variance = noise(halves[run, rows], legal[run, rows])
                walk.bias[run] += bias * live.mean()
                walk.variance[run] += variance * live.mean()
            codes = np.concatenate([walk.codes[run, live], core.codes[: len(core.halves)]])
            both = np.concatenate([halves[run, rows], core.halves])
            known = np.concatenate([legal[run, rows], core.legal])
            trusted = np.concatenate([legal[run, rows] & (widths[run, rows] <= 1), core.trusted])
            scores = rounded(both.mean(2), known, self.bin_size, state.zeta[run, layer])
            actions[run, live] = scores[rows].argmax(1)
            walk.misfit[run, layer] = unexplained(codes, both, trusted)
            walk.widest[run, layer] = widths[run].max(initial=0)
            examples.append(self._examples(codes, scores, known))
        walk.failed = walk.failed | grown
        walk.clones.append(jax.device_get(kernels.clone(self.ledger.key, self.values, stack(examples))))
        if layer + 1 < self.sim.horizon and walk.live.any():
            self._advance(walk, actions)

    def _examples(self, codes: np.ndarray, scores: np.ndarray, known: np.ndarray) -> Examples:
        spare = self.episodes + max((self.capacity + 1) * DRAWS, self.episodes) - len(codes)
        parts: PyTree = (codes, np.where(known, scores, 0).astype(np.float32), known)
        return Examples(*jax.tree.map(lambda part: np.pad(part, ((0, spare), (0, 0))), parts))

    def _advance(self, walk: ExoWalk, actions: np.ndarray) -> None:
        """The planners' move is a draw of its own, so that none of them picks its luck."""
        self.ledger.spend("verify", actions.size)
        moved = jax.device_get(
            kernels.move(self.ledger.next_key(), self.sim, self.values, walk.states, actions)
        )
        Fault.check(moved.fault, self.state.layer)
        self.values.check(moved.observation[moved.live], self.state.layer + 1)
        walk.states, walk.codes, walk.live = moved.state, moved.observation, moved.live
