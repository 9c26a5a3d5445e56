"""Is one policy better than another? Both play the same fresh episodes, so that their luck cancels."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from rvfs_jax.driver.base import Ledger
from rvfs_jax.driver.scoring import Score, run_episodes
from rvfs_jax.kernels.rollout import Episodes
from rvfs_jax.protocol import Simulator


def shown(gain: Score, margin: float = 0.0) -> bool:
    """The one test: the 95% interval of a gain lies above `margin`. With no gain, it errs 1 in 40."""
    return gain.interval[0] > margin


def _unpaired(score: Score, other: Score) -> Score:
    errors = math.hypot(score.stderr, other.stderr)
    return Score(score.mean - other.mean, errors, score.episodes + other.episodes - 1)


def leads(score: Score, other: Score, margin: float = 0.0) -> bool:
    """The same test, on scores that are at hand and share no luck."""
    return shown(_unpaired(score, other), margin)


def close(score: Score, other: Score) -> bool:
    """Whether it is worth playing more episodes to tell which leads: the gap is within twice the interval."""
    gap = _unpaired(score, other)
    return abs(gap.mean) < 2 * (gap.interval[1] - gap.mean)


def same_luck(
    ledger: Ledger, sim: Simulator, policies: Sequence[Any], batches: int, batch: int, phase: str = "score"
) -> list[list[Episodes]]:
    """Each policy's batches of episodes, on the same keys."""
    keys = [ledger.next_key() for _ in range(batches)]
    return [[run_episodes(ledger, sim, x, batch, phase=phase, key=key) for key in keys] for x in policies]


def side_by_side(
    ledger: Ledger, sim: Simulator, policies: Sequence[Any], batches: int, batch: int
) -> np.ndarray:
    """`[policies, episodes]` returns, for as many of the batches as the steps left pay for."""
    batches = min(batches, ledger.remaining // (len(policies) * sim.round_up(batch) * sim.horizon))
    returns = [[x.returns for x in some] for some in same_luck(ledger, sim, policies, batches, batch)]
    return np.array(returns, float).reshape(len(policies), batches * sim.round_up(batch))


def stays_best(
    ledger: Ledger,
    sim: Simulator,
    best: dict[str, Any] | Any,
    pair: tuple[Any, Any],
    later: Score,
    batches: int,
    batch: int,
    margin: float = 0.0,
) -> bool:
    """Whether the earlier of a `pair` is kept. The later has seen more data, so it must be shown worse.

    `best["score"]` is the earlier one's. It may have been lucky, so a lead is tested again, and mends it.
    """
    if not leads(Score(*best["score"]), later, margin):
        return False
    earlier, again = side_by_side(ledger, sim, sim.replicated(pair), batches, batch)
    if len(earlier) < 2:
        return True
    best["score"] = list(Score.of(earlier))
    return shown(Score.of(earlier - again), margin)
