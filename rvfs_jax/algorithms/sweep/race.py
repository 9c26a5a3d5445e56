"""Spending draws on the actions whose order is still in doubt."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

import numpy as np

from rvfs_jax.kernels.batches import GROUPS, group_sizes

Sampler = Callable[[np.ndarray, int, int, np.ndarray], np.ndarray]
"""`(wanted [M, A], first, draws, baseline [M])` to the sums `[M, A, GROUPS]` of that many fresh backups."""

_OUT = 3.0
"""An action this many standard errors behind the leader gets no more draws."""


@dataclasses.dataclass
class Tally:
    """Backups of `M` states, summed in groups."""

    legal: np.ndarray  # [M, A] bool
    sums: np.ndarray  # [M, A, GROUPS] float64
    counts: np.ndarray  # [M, A, GROUPS]
    level: int = 0  # the draws of each action that is still in the race

    @staticmethod
    def empty(legal: np.ndarray) -> Tally:
        return Tally(legal, np.zeros((*legal.shape, GROUPS)), np.zeros((*legal.shape, GROUPS)))

    def add(self, wanted: np.ndarray, sums: np.ndarray, draws: int) -> None:
        self.sums += sums
        self.counts += wanted[..., None] * group_sizes(self.level, draws)
        self.level += draws

    def means(self) -> np.ndarray:
        """`[M, A]`, `-inf` where illegal."""
        return np.where(self.legal, self.sums.sum(2) / np.maximum(self.counts.sum(2), 1), -np.inf)

    def best(self) -> np.ndarray:
        """`[M]`: the largest mean, 0 for a state with no legal action."""
        return np.where(self.legal.any(1), self.means().max(1), 0)

    def _by_group(self) -> np.ndarray:
        return (self.sums / np.maximum(self.counts, 1))[..., : max(1, min(self.level, GROUPS))]

    def errors(self, actions: np.ndarray) -> np.ndarray:
        """`[M]`: the standard error of the mean of each state's action."""
        return _stderr(self._by_group()[np.arange(len(actions)), actions])

    def gaps(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """How far each action is behind `actions [M]`, and the standard error of that: both `[M, A]`."""
        rows, groups = np.arange(len(actions)), self._by_group()
        means = np.where(self.legal, self.means(), 0)
        gaps = np.where(self.legal, means[rows, actions, None] - means, np.inf)
        return gaps, _stderr(groups[rows, actions, None] - groups) * self.legal

    def loss(self, actions: np.ndarray) -> np.ndarray:
        """`[M]`: what taking `actions` is expected to lose against the best rival, given the errors."""
        gaps, errors = self.gaps(actions)
        softness = errors / 1.7 + 1e-300  # A logistic law of this scale is close to the normal one.
        with np.errstate(over="ignore"):
            return (np.maximum(-gaps, 0) + softness * np.log1p(np.exp(-np.abs(gaps) / softness))).max(1)


def _stderr(groups: np.ndarray) -> np.ndarray:
    count = groups.shape[-1]
    return groups.std(-1, ddof=1) / np.sqrt(count) if count > 1 else np.zeros(groups.shape[:-1])


def race(tally: Tally, sampler: Sampler, least: int, most: int, tolerance: float) -> Tally:
    """Give every action `least` draws, then double those of the contenders, up to `most`.

    A state leaves the race once its expected loss is within `tolerance`.
    """
    running, level = tally.legal, least
    while running.any():
        if level > tally.level:
            draws = level - tally.level
            tally.add(running, sampler(running, tally.level, draws, tally.best()), draws)
        level = 1 << tally.level.bit_length()
        if level > most:
            break
        leaders = tally.means().argmax(1)
        gaps, errors = tally.gaps(leaders)
        running = running & (gaps <= _OUT * errors)
        running &= ((running & (errors > 0)).any(1) & (tally.loss(leaders) > tolerance))[:, None]
    return tally


def contenders(tally: Tally) -> np.ndarray:
    """`[A]`: few actions, chosen greedily, among which every state has one that may be its best."""
    gaps, errors = tally.gaps(tally.means().argmax(1))
    lost = np.where(tally.legal, gaps, 0).max(1)  # Choose first for the states where it matters most.
    indifferent = (lost < lost.max() / 2) & (
        lost < 8 * errors.mean(1)
    )  # Its gaps are small, and may be noise.
    fine = tally.legal & ((gaps <= errors) | indifferent[:, None])
    chosen, unmet = np.zeros(fine.shape[1], bool), fine.any(1)
    while unmet.any():
        action = (fine[unmet] * (lost[unmet, None] + 1e-300)).sum(0).argmax()
        chosen[action] = True
        unmet &= ~fine[:, action]
    return chosen
