"""Judging a finished round: which test it fails, and whether its policy is the best so far."""

from __future__ import annotations

import dataclasses
import math

from rvfs_jax.algorithms.base import Ledger
from rvfs_jax.algorithms.pilot import Pilot
from rvfs_jax.algorithms.scoring import Score
from rvfs_jax.algorithms.sweep.plan import Recipe, Settings
from rvfs_jax.algorithms.sweep.state import Best, Round, Search, Track
from rvfs_jax.protocol import Simulator
from rvfs_jax.pytrees import stack

REMEDIES = {
    "full": "The core set could not hold every state that failed the test. Raise core_size, and memory too.",
    "wide": "Width tests still fail along the policy's episodes. Raise core_size or num_samples.",
    "blind": "The class tells no states apart, though actions lead to different ones. Pass richer values.",
    "residual": "The class cannot fit the backups on its own core set. Pass richer values.",
    "estimate": (
        "The values disagree with the policy's return. The class may be too poor, or the observation "
        "may hide part of the state."
    ),
    "shortfall": "Some actions may be better than the policy's. Set a larger max_steps, or raise epsilon.",
    "beaten": "The round that passed its tests did worse than an earlier one. Set a larger max_steps.",
}


def stopped_rising(remedy: str) -> str:
    return f"The run did not converge, and its return has stopped rising. {remedy}"


_CAUTION = 0.8


@dataclasses.dataclass(frozen=True)
class Judge:
    """The tests that a round must pass."""

    ledger: Ledger
    sim: Simulator
    pilot: Pilot
    settings: Settings
    recipes: dict[str, Recipe]

    def tolerance(self, score: Score) -> float:
        """`epsilon` of the range of returns, taken narrowly: a few dreadful episodes must not loosen it."""
        spread = score.stderr * math.sqrt(score.episodes)
        gain = min(score.mean - self.pilot.random_return, abs(score.mean) + spread)
        return self.settings.epsilon * max(gain, spread / 4, self.pilot.span / 100, 1e-5 * abs(score.mean))

    def _is_flawless(self, score: Score) -> bool:
        return self.pilot.span > 0 and score.mean >= self.pilot.highest - self.tolerance(score)

    def issue(self, search: Search, sweep: Round, track: Track, score: Score) -> str:
        """The first test that a round fails."""
        plan, pilot, recipe = sweep.plan, self.pilot, self.recipes[sweep.plan.recipe]
        tolerance, flawless = self.tolerance(score), self._is_flawless(score)
        if sweep.full:
            return "full"
        # Extrapolation can overflow over many layers.
        if not math.isfinite(sweep.estimate + sweep.shortfall):
            return "estimate"
        # A random simulator has rare outcomes without end, so a few failures in a hundred are let through.
        if sweep.failures > (0 if plan.deterministic else 0.03 * sweep.tests):
            return "wide"
        if not plan.exact and pilot.moves and self.sim.horizon > 1:
            sees = (
                track.trusted
                if recipe.pointwise
                else sweep.layers[1].num_pairs > 1 + (sweep.witnesses is not None)
            )
            if not sees and not (
                flawless
                and score.mean > pilot.random_return + pilot.span / 2
                and track is not search.tracks[0]
            ):
                return "blind"
        if plan.caution and not self.caution(sweep, track, score):
            return "estimate"  # Low values agree with a poor policy too easily.
        if sweep.residual > 5 * self.settings.epsilon * max(pilot.span, abs(sweep.estimate), 1e-30):
            return "residual"
        if (sweep.clear_shortfall if flawless else sweep.shortfall) > tolerance:
            return "shortfall"
        # The estimate is compared on the kept episodes alone, and rests on so many draws a pair.
        assert sweep.visits is not None
        share = 1 / sweep.visits.live.shape[1] + (0 if plan.deterministic else 1 / plan.most)
        noise = math.sqrt(sweep.variance + score.stderr**2 * score.episodes * share)
        excess = sweep.estimate - score.mean
        return "estimate" if (excess if flawless else abs(excess)) > 2 * tolerance + 3 * noise else ""

    def keep(self, search: Search, sweep: Round, issue: str) -> bool:
        """Keep this round's policy unless an earlier one is better; a close call goes to the larger round."""
        assert sweep.returns is not None
        score, best = Score.of(sweep.returns), search.best
        if best is not None:
            lead, doubt = score.mean - best.score.mean, math.hypot(score.stderr, best.score.stderr)
            if lead > 2 * doubt + self.tolerance(score) / 4:
                search.rose_at = self.ledger.steps
            if not best.issue and issue:
                margin = -2 * doubt - 1e-12
            elif not issue:
                margin = 2.5 * doubt + self.tolerance(score) / 4
            else:
                margin = 1.5 * doubt if sweep.plan.exact and not sweep.full else 0.0
            if lead < -margin:
                return False
        else:
            search.rose_at = self.ledger.steps
        search.best = Best(
            sweep.plan, score, sweep.policy, stack(sweep.values), sweep.visits, sweep.estimate, issue
        )
        search.flawless = self._is_flawless(score)
        return True

    def caution(self, sweep: Round, track: Track, score: Score) -> float:
        """How far the next round's values should lean low between core states.

        Averaging over neighbours leaks value through walls. That shows as an estimate far above the
        return. Leaning low also slows the spread of true value, so it is kept only if it raised the return.
        """
        if sweep.plan.caution:
            helped = score.mean > track.top_without_caution + 2 * score.stderr + self.tolerance(score)
            return _CAUTION * helped
        interpolates = not sweep.plan.exact or (sweep.plan.deterministic and sweep.full)
        if not (interpolates and self.recipes[track.name].pointwise):
            return 0.0
        return _CAUTION * (sweep.estimate - score.mean > self.pilot.span / 8 + 3 * score.stderr)
