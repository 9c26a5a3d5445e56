"""Running rounds, judging each, and deciding what to try next."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import numpy as np

from rvfs_jax.algorithms.base import Info, Ledger, OutOfStepsError, Status
from rvfs_jax.algorithms.pilot import Pilot
from rvfs_jax.algorithms.scoring import Score
from rvfs_jax.algorithms.sweep import backward, forward, verify
from rvfs_jax.algorithms.sweep.bench import Bench
from rvfs_jax.algorithms.sweep.plan import (
    Footprint,
    Plan,
    Recipe,
    Settings,
    first_plan,
    grown,
    memory_needed,
    sizes,
    widest_chunk,
)
from rvfs_jax.algorithms.sweep.state import Round, Visits
from rvfs_jax.protocol import Simulator
from rvfs_jax.pytrees import PyTree, stack, storable
from rvfs_jax.values.base import PASS

_STALL_STEPS, _STALL_FACTOR = 4_000_000, 12
"""Without a budget from the caller, a run ends once it has spent this many steps, and this many times
what it had spent when its return last rose."""

_PATIENCE = 4
"""Rounds without a rise for a recipe whose sizes can grow no further."""

_REMEDIES = {
    "full": "The core set could not hold every state that failed the test. Raise core_size, and memory if need be.",
    "wide": "Width tests still fail along the policy's episodes. Raise core_size or num_samples.",
    "blind": "The class tells none of the states apart, though actions lead to different ones. Pass richer values.",
    "residual": "The class cannot fit the backups on its own core set. Pass richer values.",
    "estimate": "The values disagree with the policy's return. The class may be too poor, or the observation may hide part of the state.",
    "shortfall": "Some actions may be better than the policy's. Set a larger max_steps, or raise epsilon.",
    "beaten": "The round that passed its tests did worse than an earlier one. Set a larger max_steps.",
}


@storable
@dataclasses.dataclass
class Best:
    """The round with the best return so far."""

    plan: Plan
    score: Score
    policy: PyTree
    values: PyTree
    visits: Visits | None
    estimate: float
    issue: str  # a key of `_REMEDIES`, or empty if it passed every test


@storable
@dataclasses.dataclass
class Track:
    """The rounds of one recipe."""

    name: str
    trusted: bool  # the pilot found that this class sees what actions do
    eager: bool  # it gets a round before any other is believed
    plan: Plan | None = None  # of its last round
    issue: str = ""
    cost: int = 0  # of its last round
    spent: int = 0
    top: float = -math.inf
    idle: int = 0  # rounds at its largest size without a rise
    done: bool = False


@storable
@dataclasses.dataclass
class Search:
    """The state of the sweep schedule."""

    pilot: Pilot
    tracks: list[Track]
    round: Round | None = None
    best: Best | None = None
    rose_at: int = 0  # the ledger's steps when the return last rose beyond doubt
    flawless: bool = False  # every episode of the best policy got the highest return ever seen
    notes: list[str] = dataclasses.field(default_factory=list)
    warnings: tuple[str, ...] = ()


@dataclasses.dataclass(frozen=True)
class Sweeper:
    """Takes a `Search` one layer of one pass further at each `step`."""

    ledger: Ledger
    sim: Simulator
    settings: Settings
    recipes: dict[str, Recipe]
    footprints: dict[str, Footprint]

    def step(self, search: Search) -> Info:
        if search.round is None:
            self._begin(search, self._first(search, search.tracks[0]))
        sweep = search.round
        assert sweep is not None
        phase, layer, horizon = sweep.phase, sweep.at, self.sim.horizon
        bench = self._bench(search, sweep.plan)
        if phase == "start":
            forward.start(bench, sweep)
            sweep.phase = "forward"
            return Info("forward", 0, sweep.layers[0].num_pairs)
        if phase == "score":
            verify.score(bench, sweep)
            assert sweep.returns is not None
            search.pilot.lowest = min(search.pilot.lowest, float(sweep.returns.min()))
            search.pilot.highest = max(search.pilot.highest, float(sweep.returns.max()))
            sweep.phase, sweep.at = "verify", 0
            return Info(phase)
        passes = {
            "forward": forward.forward,
            "backward": backward.backward,
            "clone": backward.clone,
            "verify": verify.verify,
            "audit": verify.audit,
        }
        try:
            passes[phase](bench, sweep, layer)
        except OutOfStepsError:
            if sweep.returns is None:
                raise
            return self._judge(search, sweep, cut_short=True)
        info = Info("verify" if phase == "audit" else phase, layer, sweep.layer(layer).num_pairs)
        if sweep.noisy:
            self._heed_noise(search, sweep, layer)
            return info
        sweep.at += -1 if phase == "backward" else 1
        if 0 <= sweep.at < (len(sweep.layers) if phase == "audit" else horizon):
            return info
        if phase == "forward":
            sweep.phase, sweep.at = "backward", horizon - 1
            none: list[Any] = [None] * horizon
            sweep.values, sweep.policies, sweep.contenders, sweep.losses = (list(none) for _ in range(4))
        elif phase == "backward" and not bench.recipe.direct:
            sweep.phase, sweep.at = "clone", 0
        elif phase in ("backward", "clone"):
            sweep.phase, sweep.cloning = "score", None
        elif phase == "verify" and sweep.plan.deterministic and not sweep.full:
            sweep.phase, sweep.at = "audit", 0
        else:
            return self._judge(search, sweep)
        return info

    def _bench(self, search: Search, plan: Plan) -> Bench:
        recipe, bytes_ = self.recipes[plan.recipe], self.footprints[plan.recipe]
        shapes = sizes(plan, recipe, self.settings, self.ledger, self.sim, bytes_, search.pilot.fixed_start)
        radius = np.float32(self.settings.epsilon * (search.pilot.span or 1.0) / PASS)
        return Bench(
            self.ledger,
            self.sim,
            recipe,
            plan,
            shapes,
            radius,
            widest_chunk(self.ledger, self.sim, bytes_, plan.sites),
        )

    def _first(self, search: Search, track: Track) -> Plan:
        return first_plan(
            self.recipes[track.name],
            search.pilot,
            self.settings,
            self.ledger,
            self.sim,
            self.footprints[track.name],
        )

    def _begin(self, search: Search, plan: Plan) -> None:
        best = search.best
        tolerance = 0.0 if best is None else self._tolerance(search, best.score) / (8 * self.sim.horizon)
        search.round = Round(plan, self.ledger.steps, None if best is None else best.visits, tolerance)

    def _heed_noise(self, search: Search, sweep: Round, layer: int) -> None:
        """Start again with several draws a pair."""
        if sweep.returns is not None:
            self._keep(search, sweep, "shortfall")
        search.pilot.deterministic = False
        search.notes.append(f"A pair at layer {layer} gave two different draws, so each now gets several.")
        track = next(t for t in search.tracks if t.name == sweep.plan.recipe)
        self._begin(search, self._first(search, track))

    def _tolerance(self, search: Search, score: Score) -> float:
        """`epsilon` of the range of returns, taken narrowly: a few dreadful episodes must not loosen it."""
        spread = score.stderr * math.sqrt(score.episodes)
        gain = min(score.mean - search.pilot.random_return, abs(score.mean) + spread)
        return self.settings.epsilon * max(gain, spread / 4, search.pilot.span / 100, 1e-5 * abs(score.mean))

    def _is_flawless(self, search: Search, score: Score) -> bool:
        return search.pilot.span > 0 and score.mean >= search.pilot.highest - self._tolerance(search, score)

    def _issue(self, search: Search, sweep: Round, track: Track, score: Score) -> str:
        """The first test that a round fails."""
        plan, pilot, recipe = sweep.plan, search.pilot, self.recipes[sweep.plan.recipe]
        tolerance, flawless = self._tolerance(search, score), self._is_flawless(search, score)
        if sweep.full:
            return "full"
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
        if sweep.residual > 5 * self.settings.epsilon * max(pilot.span, abs(sweep.estimate), 1e-30):
            return "residual"
        if (sweep.clear_shortfall if flawless else sweep.shortfall) > tolerance:
            return "shortfall"
        noise = math.sqrt(sweep.variance + score.stderr**2 * (1 + score.episodes / plan.most))
        excess = sweep.estimate - score.mean
        return "estimate" if (excess if flawless else abs(excess)) > 2 * tolerance + 3 * noise else ""

    def _keep(self, search: Search, sweep: Round, issue: str) -> bool:
        """Keep this round's policy unless an earlier one is better; a close call goes to the larger round."""
        assert sweep.returns is not None
        score, best = Score.of(sweep.returns), search.best
        if best is not None:
            lead, doubt = score.mean - best.score.mean, math.hypot(score.stderr, best.score.stderr)
            if lead > 2 * doubt + self._tolerance(search, score) / 4:
                search.rose_at = self.ledger.steps
            if not best.issue and issue:
                margin = -2 * doubt - 1e-12
            elif not issue:
                margin = 2.5 * doubt + self._tolerance(search, score) / 4
            else:
                margin = 1.5 * doubt if sweep.plan.exact and not sweep.full else 0.0
            if lead < -margin:
                return False
        else:
            search.rose_at = self.ledger.steps
        search.best = Best(
            sweep.plan, score, sweep.policy, stack(sweep.values), sweep.visits, sweep.estimate, issue
        )
        search.flawless = self._is_flawless(search, score)
        return True

    def _judge(self, search: Search, sweep: Round, cut_short: bool = False) -> Info:
        assert sweep.returns is not None
        score, track = Score.of(sweep.returns), next(t for t in search.tracks if t.name == sweep.plan.recipe)
        issue = self._issue(search, sweep, track, score) or ("shortfall" if cut_short else "")
        if not self._keep(search, sweep, issue) and not issue:
            issue = "beaten"
        pairs = [sweep.layer(h).num_pairs for h in range(self.sim.horizon)]
        typical = int(np.mean([layer.legal.sum() for layer in sweep.layers]))
        stuck = track.plan is not None and (track.plan.limit, track.plan.least) == (
            sweep.plan.limit,
            sweep.plan.least,
        )
        track.idle = track.idle + 1 if stuck and score.mean <= track.top + 2 * score.stderr else 0
        track.plan, track.issue, track.top = (
            dataclasses.replace(sweep.plan, typical=typical),
            issue,
            max(track.top, score.mean),
        )
        track.cost = self.ledger.steps - sweep.began
        track.spent += track.cost
        track.done = not issue or track.idle >= _PATIENCE
        search.round = None
        record = {
            "return_mean": score.mean,
            "return_stderr": score.stderr,
            "values": sweep.plan.recipe,
            "core_pairs": pairs,
            "widths": sweep.widths + [0.0] * (self.sim.horizon - len(sweep.widths)),
            "core_size": sweep.plan.limit,
            "num_samples": sweep.plan.least,
            "value_estimate": sweep.estimate,
            "shortfall": sweep.shortfall,
            "failed": issue or None,
        }
        status, message = self._out_of_steps(search) if cut_short else self._carry_on(search)
        return Info("verify", self.sim.horizon - 1, pairs[-1], record, status, message)

    def _carry_on(self, search: Search) -> tuple[Status | None, str]:
        """Begin the next round, or say why there is none."""
        best = search.best
        assert best is not None
        leader = next(t for t in search.tracks if t.name == best.plan.recipe)
        untried = [t for t in search.tracks if t.plan is None and not t.done]
        converged = (Status.CONVERGED, "Every test passed along fresh episodes of the policy.")
        if not best.issue:
            rivals = [] if search.flawless and leader.trusted else [t for t in untried if t.eager]
            plans = [self._first(search, t) for t in rivals]
            if not plans or self.ledger.remaining < 2 * self.ledger.steps:
                return converged
            self._begin(search, plans[0])
            return None, ""
        stalled = (
            self.ledger.steps > max(_STALL_STEPS, _STALL_FACTOR * search.rose_at) and not self.ledger.patient
        )
        running = [t for t in search.tracks if t.plan is not None and not t.done]
        # A new class gets its turn when the best one is blind, or has failed twice; the others trail the leader.
        ripe = not running or best.issue == "blind" or sum(t.plan.index + 1 for t in running if t.plan) >= 2
        if untried and ripe and self.ledger.remaining > leader.cost:
            self._begin(search, self._first(search, untried[0]))
            return None, ""
        if stalled or not running:
            return self._give_up(best)
        for track in sorted(running, key=lambda t: t.spent * (1 if t is leader else 4)):
            if (plan := self._next(track)) is not None:
                self._begin(search, plan)
                return None, ""
        return self._out_of_steps(search)

    def _next(self, track: Track) -> Plan | None:
        """The largest sensible plan for this recipe that the steps and the memory allow."""
        plan, recipe = track.plan, self.recipes[track.name]
        assert plan is not None
        step = 4 if plan.limit < 1024 else 2
        if track.issue == "full":
            options = [(step, 1), (2, 1)]
            plan = dataclasses.replace(plan, rationed=plan.limit >= 1024)
        elif plan.deterministic:
            options = [(2 if track.issue == "wide" else 1, 1)]
        elif plan.exact:
            options = [(1, 4), (1, 2)]
        else:
            options = [(step, 1)] if recipe.pointwise and plan.limit < 64 else [(2, 2)]
            options += [(2, 1), (1, 2)]
        for sites, draws in (*options, (1, 1)):
            bigger = grown(plan, recipe, self.settings, self.sim, sites, draws)
            cost = track.cost * bigger.limit / plan.limit * bigger.least / plan.least
            fits = memory_needed(bigger, recipe, self.sim, self.footprints[track.name]) <= self.ledger.memory
            if cost <= self.ledger.remaining and (fits or bigger.sites == plan.sites):
                return bigger
        return None

    def _give_up(self, best: Best) -> tuple[Status, str]:
        status = Status.CORE_FULL if best.issue == "full" else Status.STALLED
        if best.issue in ("blind", "residual", "estimate"):
            status = Status(getattr(self.recipes[best.plan.recipe].values, "misfit_status", Status.POOR_FIT))
        return status, f"The run did not converge, and its return has stopped rising. {_REMEDIES[best.issue]}"

    def _out_of_steps(self, search: Search) -> tuple[Status, str]:
        if search.best is not None and not search.best.issue:
            return Status.CONVERGED, "Every test passed along fresh episodes of the policy."
        return Status.STEP_BUDGET, (
            f"The run did not converge: its next round would pass the budget of {self.ledger.max_steps:,} "
            "simulator steps. Raise max_steps (--max-steps)."
        )
