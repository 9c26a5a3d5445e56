"""A mean return with its standard error, and the one test of a gain."""

from __future__ import annotations

import math
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import jax
import numpy as np
import scipy.special

_SKEWED = 0.2
"""A mean is this skewed when about 25 episodes make all its spread."""

_LEAST_FOR_SKEWNESS = 30


class _Score(NamedTuple):
    mean: float
    stderr: float
    episodes: int


class Score(_Score):
    """The `mean` return of fresh `episodes`, and its `stderr`. It unpacks as those three.

    `returns` holds each episode's, if the score came straight from them, and is otherwise None. With no end,
    `steps` is the length of the runs, and `settled` is False if they were too short for a long-run mean.
    `costs` has a `Score` for each of the environment's: of its sum over an episode, or with no end its mean.
    """

    returns: np.ndarray | None = None
    steps: int | None = None
    settled: bool = True
    costs: Mapping[str, Score] = MappingProxyType({})
    _interval: tuple[float, float] | None = None

    @staticmethod
    def of(returns: np.ndarray | jax.Array, costs: Mapping[str, np.ndarray] | None = None) -> Score:
        returns = np.asarray(returns, np.float64)
        spread = returns.std(ddof=1) if len(returns) > 1 else math.nan
        score = Score(float(returns.mean()), float(spread / math.sqrt(len(returns))), len(returns))
        score.returns = returns
        score.costs = {name: Score.of(each) for name, each in (costs or {}).items()}
        return score

    @property
    def interval(self) -> tuple[float, float]:
        """A 95% interval for the mean: Student's, unless a few episodes make most of the spread.

        It then takes the shape of Jeffreys' interval for a Poisson count of the same skewness.
        """
        if self._interval is not None:
            return self._interval
        half = float(scipy.special.stdtrit(self.episodes - 1, 0.975)) * self.stderr
        if not abs(skewness := self._skewness()) > _SKEWED:
            return self.mean - half, self.mean + half
        count = skewness**-2
        ends = (scipy.special.gammaincinv(count + 0.5, [0.025, 0.975]) - count) * skewness
        low, high = sorted(self.mean + half * ends / scipy.special.ndtri(0.975))
        return float(low), float(high)

    def _skewness(self) -> float:
        """Of the mean."""
        if self.returns is None or self.episodes < _LEAST_FOR_SKEWNESS or not 0 < self.stderr < math.inf:
            return 0.0
        return float((((self.returns - self.mean) / (self.stderr * self.episodes)) ** 3).sum())

    def within(self, low: float, high: float) -> Score:
        """This score, with an interval that knows more than its episodes show."""
        score = Score(*self)
        score.costs = self.costs
        score._interval = low, high
        return score


UNSCORED = Score(math.nan, math.nan, 0)
"""Of a policy that the steps left could not pay to play."""


def as_data(costs: Mapping[str, Score]) -> dict[str, dict[str, Any]]:
    """As JSON, for a row, a checkpoint or a result."""
    return {name: score._asdict() for name, score in costs.items()}


def from_data(costs: Mapping[str, Mapping[str, Any]] | None) -> dict[str, Score]:
    return {name: Score(**fields) for name, fields in (costs or {}).items()}


def pooled(first: Score, second: Score) -> Score:
    """The score of both sets of episodes together."""
    count = first.episodes + second.episodes
    mean = first.mean + (second.mean - first.mean) * second.episodes / count
    squares = sum(n * ((n - 1) * error**2 + (own - mean) ** 2) for own, error, n in (first, second))
    return Score(mean, math.sqrt(squares / (count - 1) / count), count)


def shown(gain: Score, margin: float = 0.0) -> bool:
    """The 95% interval of a gain lies above `margin`. With no gain, it errs 1 in 40."""
    return gain.interval[0] > margin


def _unpaired(score: Score, other: Score) -> Score:
    errors = math.hypot(score.stderr, other.stderr)
    return Score(score.mean - other.mean, errors, score.episodes + other.episodes - 1)


def leads(score: Score, other: Score, margin: float = 0.0) -> bool:
    """The same test, on scores that are at hand and independent."""
    return shown(_unpaired(score, other), margin)


def close(score: Score, other: Score) -> bool:
    """Whether it is worth playing more episodes to tell which leads: the gap is within twice the interval."""
    gap = _unpaired(score, other)
    return abs(gap.mean) < 2 * (gap.interval[1] - gap.mean)
