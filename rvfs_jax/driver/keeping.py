"""Scoring a stage's new policy, and deciding whether it takes the place of the best one."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from rvfs_jax.driver import calibration, comparing, constraints
from rvfs_jax.driver.comparing import Scored
from rvfs_jax.driver.record import Best
from rvfs_jax.ledger import Ledger
from rvfs_jax.protocol import Simulator
from rvfs_jax.scores import Score, as_data, from_data, leads
from rvfs_jax.stages import Review, Scoring


class Outcome(NamedTuple):
    scored: Scored  # the new policy
    best: Best
    is_new: bool  # the best is that one


@dataclasses.dataclass(frozen=True)
class Contest:
    """One point of a run."""

    sim: Simulator
    plan: Scoring
    review: Review
    best: Best | None
    as_best: Callable[[Any, Score], Best]
    curve_key: Array  # of the episodes that all points share
    limits: constraints.CostLimits | None
    has_held_out: bool
    stage: int
    is_last: bool  # of its stage
    owed: int  # the steps that a rematch must leave for the rest of the stage

    def hold(self, ledger: Ledger) -> Outcome:
        plan = self.plan
        policies = [policy.acting_in(self.sim) for policy in self.review.policies]
        if (returns := self.review.work.fresh_returns) is None:
            scored = self._on_curve(ledger, policies, plan.last_batches if self.is_last else 1)
            rematch = plan.rematch_batches
        else:
            scored = Scored(policies[0], Score.of(returns), Score.of(returns))
            rematch = max(len(returns) // plan.batch, 1)
        if self.limits and self.is_last and (outcome := self._calibrated(ledger, scored, self.limits)):
            return outcome
        if self.best is not None and (stays := self._stays(ledger, self.best, scored, rematch)) is not None:
            return Outcome(scored, self.best._replace(score=Score(*stays)), is_new=False)
        return Outcome(scored, self.as_best(scored.policy, scored.score), is_new=True)

    def _on_curve(self, ledger: Ledger, policies: list[Any], batches: int) -> Scored:
        prices = self.review.work.metrics.get("multipliers") if self.limits else None
        return comparing.best_of(ledger, self.sim, policies, self.curve_key, batches, self.plan.batch, prices)

    def _calibrated(self, ledger: Ledger, scored: Scored, limits: constraints.CostLimits) -> Outcome | None:
        """None if the steps left pay for no test."""
        best = self.best
        earlier = best and calibration.Tested(best.policy, best.score, best.is_within)
        tested = calibration.calibrate(
            ledger, self.sim, scored.policy, earlier, limits, self.plan.limit_episodes, self.has_held_out
        )
        if tested is None:
            return None
        if best is None or tested.policy is not best.policy:
            best = self.as_best(tested.policy, tested.score)._replace(is_within=tested.is_within)
            return Outcome(self._on_curve(ledger, [tested.policy], 1), best, is_new=True)
        if tested is not earlier:
            costs = as_data(tested.score.costs)
            best = best._replace(score=Score(*tested.score), costs=costs, is_within=tested.is_within)
        return Outcome(scored, best, is_new=False)

    def _stays(self, ledger: Ledger, best: Best, scored: Scored, rematch: int) -> Score | None:
        """The best policy's score if it is kept, and else None."""
        policy, score, _ = scored
        margin = self.review.work.margin
        if self.limits and best.costs:
            if best.is_within or not score.episodes:
                return best.score
            old, new = (constraints.excess(x, self.limits) for x in (from_data(best.costs), score.costs))
            if old or new:
                return best.score if old < new else None
        is_protected = best.was_returned and not self.is_last
        if not best.score.episodes or (margin == np.inf and not is_protected):
            return None
        if not score.episodes:
            return best.score
        if is_protected or (not self.is_last and best.stage != self.stage):
            # A few episodes of a stage that is under way must not unseat what an earlier one has earned.
            return None if leads(score, best.score) else best.score
        ledger.max_steps -= self.owed
        match = ledger, self.sim, (best.policy, policy), (best.score, score), rematch, self.plan.batch
        return (
            comparing.stays_unbettered(*match) if best.was_returned else comparing.stays_best(*match, margin)
        )
