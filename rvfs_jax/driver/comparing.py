"""Is one policy better than another? Both play the same fresh episodes, on common random numbers."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from rvfs_jax.driver.scoring import LEARNT, run_episodes
from rvfs_jax.kernels.rollout import Episodes
from rvfs_jax.ledger import Ledger
from rvfs_jax.protocol import Simulator
from rvfs_jax.pytrees import Bundle
from rvfs_jax.scores import UNSCORED, Score, leads, shown


def paired_episodes(
    ledger: Ledger,
    sim: Simulator,
    policies: Sequence[Any],
    batches: int,
    batch: int,
    phase: str = "score",
    names: Sequence[str] = (),
) -> list[list[Episodes]]:
    """Each policy's batches of episodes, on the same keys."""
    keys = [ledger.next_key() for _ in range(batches)]
    policies = [sim.replicated(Bundle(policy)).value for policy in policies]
    named = itertools.zip_longest(policies, names, fillvalue=LEARNT)
    return [
        [run_episodes(ledger, sim, policy, batch, phase, key, name) for key in keys] for policy, name in named
    ]


def paired_returns(
    ledger: Ledger, sim: Simulator, policies: Sequence[Any], batches: int, batch: int
) -> np.ndarray:
    """`[policies, episodes]` returns, for as many of the batches as the steps left pay for."""
    batch = sim.round_up(batch)
    affordable = max(ledger.remaining, 0) // (len(policies) * batch * sim.horizon)
    batches = min(batches, affordable)
    played = paired_episodes(ledger, sim, policies, batches, batch)
    returns = [[episodes.returns for episodes in some] for some in played]
    return np.array(returns, float).reshape(len(policies), batches * batch)


def best_of(
    ledger: Ledger, sim: Simulator, policies: Sequence[Any], batches: int, batch: int
) -> tuple[Any, Score]:
    """The first policy and its score, or the one that is shown to gain most over it."""
    returns = paired_returns(ledger, sim, policies, batches, batch)
    if not returns.size:
        return policies[0], UNSCORED
    with np.errstate(invalid="ignore"):  # Between infinite returns no gain is shown.
        gains = [Score.of(each - returns[0]) for each in returns]
    chosen = int(np.argmax([gain.mean if shown(gain) else 0 for gain in gains]))
    return policies[chosen], Score.of(returns[chosen])


def stays_best(
    ledger: Ledger,
    sim: Simulator,
    policies: tuple[Any, Any],
    scores: tuple[Score, Score],
    batches: int,
    batch: int,
    margin: float = 0.0,
) -> Score | None:
    """The earlier policy's score if it is kept, and else None. The later has seen more data.

    So the earlier must be shown better by `margin`. It was kept for its score, which may thus be too high,
    so a lead is tested again by a rematch.
    """
    if not leads(*scores, margin):
        return None
    earlier, later = paired_returns(ledger, sim, policies, batches, batch)
    if len(earlier) < 2:
        return scores[0]
    return Score.of(earlier) if shown(Score.of(earlier - later), margin) else None


def stays_unbettered(
    ledger: Ledger,
    sim: Simulator,
    policies: tuple[Any, Any],
    scores: tuple[Score, Score],
    batches: int,
    batch: int,
) -> Score | None:
    """As `stays_best`, for a policy that the caller already has. The later must earn more in a rematch."""
    if leads(*scores[::-1]) or scores[0] == scores[1]:
        return None
    earlier, later = paired_returns(ledger, sim, policies, batches, batch)
    gain = (later - earlier).mean() if len(later) else scores[1].mean - scores[0].mean
    return None if gain > 0 else scores[0]
