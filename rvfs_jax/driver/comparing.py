"""Is one policy better than another? Both play the same fresh episodes, on common random numbers."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from rvfs_jax.driver.scoring import LEARNT, costs_of, returns_of, run_episodes, score_of
from rvfs_jax.kernels.rollout import Episodes
from rvfs_jax.ledger import Ledger
from rvfs_jax.protocol import Simulator
from rvfs_jax.pytrees import Bundle
from rvfs_jax.scores import UNSCORED, Score, leads, shown


def fresh_keys(ledger: Ledger, count: int) -> list[Array]:
    return [ledger.next_key() for _ in range(count)]


def paired_episodes(
    ledger: Ledger,
    sim: Simulator,
    policies: Sequence[Any],
    keys: Sequence[Array],
    batch: int,
    phase: str = "score",
    names: Sequence[str] = (),
) -> list[list[Episodes]]:
    """For each policy, a batch of episodes on each key."""
    policies = [sim.replicated(Bundle(policy)).value for policy in policies]
    named = itertools.zip_longest(policies, names, fillvalue=LEARNT)
    return [
        [run_episodes(ledger, sim, policy, batch, phase, key, name) for key in keys] for policy, name in named
    ]


def _affordable(ledger: Ledger, sim: Simulator, policies: int, batches: int, batch: int) -> int:
    return min(batches, max(ledger.remaining, 0) // (policies * sim.round_up(batch) * sim.horizon))


def paired_returns(
    ledger: Ledger, sim: Simulator, policies: Sequence[Any], batches: int, batch: int
) -> np.ndarray:
    """`[policies, episodes]` returns, for as many of the batches as the steps left pay for."""
    keys = fresh_keys(ledger, _affordable(ledger, sim, len(policies), batches, batch))
    played = paired_episodes(ledger, sim, policies, keys, batch)
    returns = [[episodes.returns for episodes in some] for some in played]
    return np.array(returns, float).reshape(len(policies), len(keys) * sim.round_up(batch))


class Scored(NamedTuple):
    policy: Any
    score: Score = UNSCORED
    on_curve: Score = UNSCORED  # of the episodes that every point of the learning curve shares


def best_of(
    ledger: Ledger,
    sim: Simulator,
    policies: Sequence[Any],
    curve_key: Array,
    batches: int,
    batch: int,
    multipliers: Mapping[str, float] | None = None,
) -> Scored:
    """The first policy, or the one that is shown to gain most over it, with costs at those prices."""
    if not (batches := _affordable(ledger, sim, len(policies), batches, batch)):
        return Scored(policies[0])
    played = paired_episodes(ledger, sim, policies, [curve_key, *fresh_keys(ledger, batches - 1)], batch)
    prices = (multipliers or {}).items()
    merits = [returns_of(x) - sum(price * costs_of(x)[name] for name, price in prices) for x in played]
    with np.errstate(invalid="ignore"):  # Between infinite returns no gain is shown.
        gains = [Score.of(each - merits[0]) for each in merits]
    chosen = int(np.argmax([gain.mean if shown(gain) else 0 for gain in gains]))
    return Scored(policies[chosen], score_of(played[chosen]), on_curve=score_of(played[chosen][:1]))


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
