"""Returns on fresh episodes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from rvfs_jax.adaptation.base import Ledger
from rvfs_jax.kernels.rollout import Episodes, play
from rvfs_jax.protocol import Simulator
from rvfs_jax.pytrees import Bundle, storable

SHORTFALL = "The executable policy returns"


@storable
class Score(NamedTuple):
    """The mean return of fresh episodes, and its standard error."""

    mean: float
    stderr: float
    episodes: int

    @staticmethod
    def of(returns: np.ndarray | jax.Array) -> Score:
        returns = np.asarray(returns, np.float64)
        spread = returns.std(ddof=1) if len(returns) > 1 else math.nan
        return Score(float(returns.mean()), float(spread / math.sqrt(len(returns))), len(returns))


_METRICS = (
    *("schedule", "values", "best", "value_estimate", "core_pairs", "core_size", "core_capacity"),
    *("num_samples", "widths", "shortfall", "failed", "failed_layers"),
    *("searches", "paths", "search_steps"),
)


def metrics(score: Score, **known: Any) -> dict[str, Any]:
    """A round's record. Every schedule gives the same keys, with None for what it does not measure."""
    scored = {"return_mean": score.mean, "return_stderr": score.stderr, "episodes": score.episodes}
    return scored | dict.fromkeys(_METRICS) | known


def returned_round(rounds: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """The record of the round whose policy a run returns. Where records do not say, the last one."""
    return next((one for one in reversed(rounds) if one.get("best")), rounds[-1] if rounds else {})


def score_of(record: dict[str, Any]) -> Score:
    """That of a round, with NaN for what its record lacks."""
    mean, stderr = (record.get(name, math.nan) for name in ("return_mean", "return_stderr"))
    return Score(mean, stderr, record.get("episodes", 0))


def better(score: Score, other: Score, errors: float) -> bool:
    """Whether `score` leads by more than this many standard errors."""
    return score.mean - other.mean > errors * math.hypot(score.stderr, other.stderr)


def close(score: Score, other: Score, errors: float) -> bool:
    """Whether more episodes might change which one leads."""
    return abs(score.mean - other.mean) < errors * math.hypot(score.stderr, other.stderr)


def pooled(first: Score, second: Score) -> Score:
    """The score of both sets of episodes together."""
    count = first.episodes + second.episodes
    mean = first.mean + (second.mean - first.mean) * second.episodes / count
    squares = sum(n * ((n - 1) * error**2 + (own - mean) ** 2) for own, error, n in (first, second))
    return Score(mean, math.sqrt(squares / (count - 1) / count), count)


def run_episodes(
    ledger: Ledger,
    sim: Simulator,
    policy: Any,
    batch: int,
    kept: int = 0,
    phase: str = "score",
    key: jax.Array | None = None,
) -> Episodes:
    """One batch of episodes, paid for from the ledger and brought to the host, with returns in float64.

    Calls that are given one `key` play the same starts with the same luck.
    """
    batch = sim.round_up(batch)
    per_layer = batch * (1 + getattr(policy, "steps_per_call", 0))
    ledger.reserve(per_layer * sim.horizon)
    episodes = jax.device_get(
        play(ledger.next_key() if key is None else key, sim, Bundle(policy), batch, kept)
    )
    ledger.spend(phase, per_layer * int(episodes.layers))
    return episodes._replace(returns=episodes.totals())


def returns_on(
    keys: Sequence[jax.Array], ledger: Ledger, sim: Simulator, policy: Any, batch: int
) -> np.ndarray:
    """A batch of episodes for each key. Two policies' returns on the same keys differ by little luck."""
    return np.concatenate([run_episodes(ledger, sim, policy, batch, key=key).returns for key in keys])


def rescored(
    score: Score, ledger: Ledger, sim: Simulator, policy: Any, batches: int, batch: int, kept: int = 0
) -> Score:
    """A policy that won by its score may have been lucky. This adds batches of fresh episodes to that."""
    for _ in range(batches):
        score = pooled(score, Score.of(run_episodes(ledger, sim, policy, batch, kept).returns))
    return score


def shortfall(clone: Score, planner: Score) -> str | None:
    """A warning, if the clone is under the planner by a tenth of their size and by three standard errors."""
    noise, size = math.hypot(clone.stderr, planner.stderr), max(abs(clone.mean), abs(planner.mean))
    if not planner.mean - clone.mean > max(3 * noise, 0.1 * size):
        return None
    return (
        f"{SHORTFALL} {clone.mean:.4g}, well under the planner's {planner.mean:.4g}. "
        "The observation may hide state that resets reveal (add it to observe), the policy class may "
        "not fit (try another as policies), or cloning may need more steps (raise max_steps)."
    )
