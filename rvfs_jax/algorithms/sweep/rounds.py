"""Running rounds, and deciding what to try next."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from rvfs_jax.algorithms.base import Info, Ledger, OutOfStepsError, Status
from rvfs_jax.algorithms.pilot import Pilot
from rvfs_jax.algorithms.scoring import Score, run_episodes, shortfall
from rvfs_jax.algorithms.sweep import backward, forward, verify
from rvfs_jax.algorithms.sweep.bench import Bench
from rvfs_jax.algorithms.sweep.judge import REMEDIES, Judge, stopped_rising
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
from rvfs_jax.algorithms.sweep.state import Best, Round, Search, Track
from rvfs_jax.policies.planner import Planner
from rvfs_jax.protocol import Simulator
from rvfs_jax.pytrees import Bundle, to_device
from rvfs_jax.values.base import PASS

_STALL_STEPS, _STALL_FACTOR = 4_000_000, 12
"""Without a budget from the caller, a run ends once it has spent this many steps, and this many times
what it had spent when its return last rose."""

_PATIENCE = 3
"""Rounds without a rise for a recipe whose sizes can grow no further; twice that with a budget."""

_MISFITS = ("blind", "residual", "estimate")


@dataclasses.dataclass(frozen=True)
class Sweeper:
    """Takes a `Search` one layer of one pass further at each `step`."""

    ledger: Ledger
    sim: Simulator
    pilot: Pilot
    settings: Settings
    recipes: dict[str, Recipe]
    footprints: dict[str, Footprint]

    @property
    def judge(self) -> Judge:
        return Judge(self.ledger, self.sim, self.pilot, self.settings, self.recipes)

    def step(self, search: Search) -> Info:
        if search.round is None:
            self._begin(search, self._first(search.tracks[0]))
        sweep = search.round
        assert sweep is not None
        phase, layer, horizon = sweep.phase, sweep.at, self.sim.horizon
        bench = self._bench(sweep.plan)
        if phase == "start":
            forward.start(bench, sweep)
            sweep.phase = "forward"
            return Info("forward", 0, sweep.layers[0].num_pairs)
        if phase == "score":
            verify.score(bench, sweep)
            assert sweep.returns is not None
            self.pilot.lowest = min(self.pilot.lowest, float(sweep.returns.min()))
            self.pilot.highest = max(self.pilot.highest, float(sweep.returns.max()))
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
            return self._end_round(search, sweep, cut_short=True)
        info = Info("verify" if phase == "audit" else phase, layer, sweep.layer(layer).num_pairs)
        if sweep.noisy:
            self._heed_noise(search, sweep, layer)
            return info
        if sweep.full and sweep.draws > 2000 and sweep.novel > 0.1 * sweep.draws:
            self.pilot.exact, search.round = False, None
            search.notes.append("Too few observations repeated for a table, so they count as noisy.")
            search.tracks = []
            return info
        sweep.at += -1 if phase == "backward" else 1
        if 0 <= sweep.at < (len(sweep.layers) if phase == "audit" else horizon):
            return info
        if phase == "forward":
            sweep.phase, sweep.at = "backward", horizon - 1
            none: list[Any] = [None] * horizon
            sweep.values, sweep.policies, sweep.contenders, sweep.losses = (list(none) for _ in range(4))
        elif phase == "backward" and not bench.recipe.direct:
            sweep.phase, sweep.at, sweep.plan = "clone", 0, backward.plan_cloning(bench, sweep)
        elif phase in ("backward", "clone"):
            sweep.phase, sweep.cloning = "score", None
        elif phase == "verify" and sweep.plan.deterministic and not sweep.full:
            sweep.phase, sweep.at = "audit", 0
        else:
            return self._end_round(search, sweep)
        return info

    def _bench(self, plan: Plan) -> Bench:
        recipe, bytes_ = self.recipes[plan.recipe], self.footprints[plan.recipe]
        shapes = sizes(plan, recipe, self.settings, self.ledger, self.sim, bytes_, self.pilot.fixed_start)
        radius = np.float32(self.settings.epsilon * (self.pilot.span or 1.0) / PASS)
        return Bench(
            self.ledger,
            self.sim,
            recipe,
            plan,
            shapes,
            radius,
            widest_chunk(self.ledger, self.sim, bytes_, plan.sites),
        )

    def _first(self, track: Track, vast: bool = False) -> Plan:
        recipe, bytes_ = self.recipes[track.name], self.footprints[track.name]
        return first_plan(recipe, self.pilot, self.settings, self.ledger, self.sim, bytes_, vast)

    def _begin(self, search: Search, plan: Plan) -> None:
        best = search.best
        tolerance = 0.0 if best is None else self.judge.tolerance(best.score) / (8 * self.sim.horizon)
        search.round = Round(plan, self.ledger.steps, None if best is None else best.visits, tolerance)

    def _heed_noise(self, search: Search, sweep: Round, layer: int) -> None:
        """Start again with several draws a pair."""
        if sweep.returns is not None:
            self.judge.keep(search, sweep, "shortfall")
        self.pilot.deterministic, self.pilot.rare = False, True
        search.notes.append(f"A pair at layer {layer} gave two different draws, so each now gets several.")
        track = next(t for t in search.tracks if t.name == sweep.plan.recipe)
        self._begin(search, self._first(track))

    def _end_round(self, search: Search, sweep: Round, cut_short: bool = False) -> Info:
        assert sweep.returns is not None
        score, track = Score.of(sweep.returns), next(t for t in search.tracks if t.name == sweep.plan.recipe)
        issue = self.judge.issue(search, sweep, track, score) or ("shortfall" if cut_short else "")
        if not self.judge.keep(search, sweep, issue) and not issue:
            issue = "beaten"
        pairs = [sweep.layer(h).num_pairs for h in range(self.sim.horizon)]
        typical = int(np.mean([layer.legal.sum() for layer in sweep.layers]))
        stuck = track.plan is not None and (track.plan.limit, track.plan.least) == (
            sweep.plan.limit,
            sweep.plan.least,
        )
        rose = score.mean > track.top + 2 * score.stderr + self.judge.tolerance(score)
        track.idle = track.idle + 1 if stuck and not rose else 0
        misfit = (issue == "blind" and not rose) or (issue == "residual" and not (rose and track.plan))
        track.misfits = track.misfits + 1 if misfit else 0
        caution = self.judge.caution(sweep, track, score)
        track.plan, track.issue = dataclasses.replace(sweep.plan, typical=typical, caution=caution), issue
        track.top = max(track.top, score.mean)
        if not sweep.plan.caution:
            track.top_without_caution = max(track.top_without_caution, score.mean)
        track.cost = self.ledger.steps - sweep.began
        track.spent += track.cost
        track.done = not issue or track.idle >= _PATIENCE * (1 + self.ledger.patient)
        # More draws cannot mend a class that is too poor, though a class that learns its features may gain.
        track.done |= track.misfits >= (_PATIENCE if self.recipes[track.name].effort > 1 else 2)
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
        if status not in (None, Status.CONVERGED):
            self._compare_planner(search)
        return Info("verify", self.sim.horizon - 1, pairs[-1], record, status, message)

    def planner(self, best: Best) -> Planner:
        draws = self.settings.num_samples or (
            1 if best.plan.deterministic else min(max(best.plan.most, 8), 256)
        )
        return Planner(
            self.sim.for_users(), Bundle(self.recipes[best.plan.recipe].values), to_device(best.values), draws
        )

    def _compare_planner(self, search: Search) -> None:
        """If the values promise far more than the policy gets, see whether the planner really gets it."""
        best = search.best
        assert best is not None
        margin = max(self.pilot.span / 10, 3 * best.score.stderr)
        if best.estimate - best.score.mean <= margin:
            return
        planner, steps = self.planner(best), min(self.ledger.remaining, max(self.ledger.steps // 10, 20_000))
        episodes = min(steps // (self.sim.horizon * (1 + planner.steps_per_call)), 64) // self.sim.num_devices
        if episodes * self.sim.num_devices >= 8:
            score = Score.of(
                run_episodes(self.ledger, self.sim, planner, episodes * self.sim.num_devices).returns
            )
            search.warnings = tuple(filter(None, [shortfall(best.score, score)]))

    def _carry_on(self, search: Search) -> tuple[Status | None, str]:
        """Begin the next round, or say why there is none."""
        best = search.best
        assert best is not None
        leader = next(t for t in search.tracks if t.name == best.plan.recipe)
        untried = [t for t in search.tracks if t.plan is None and not t.done]
        converged = (Status.CONVERGED, "Every test passed along fresh episodes of the policy.")
        if not best.issue:
            rivals = [] if search.flawless and leader.trusted else [t for t in untried if t.eager]
            plans = [self._first(t) for t in rivals]
            if not plans or self.ledger.remaining < 2 * self.ledger.steps:
                return converged
            self._begin(search, plans[0])
            return None, ""
        stalled = (
            self.ledger.steps > max(_STALL_STEPS, _STALL_FACTOR * search.rose_at) and not self.ledger.patient
        )
        running = [t for t in search.tracks if t.plan is not None and not t.done]
        for track in untried:
            # A new class gets its turn when nothing else helps, or once it is cheap beside the work so far.
            plan = self._first(track)
            cost = 2 * self.sim.horizon * plan.limit * self.sim.num_actions * plan.least
            work = sum(t.spent * self.recipes[t.name].effort for t in search.tracks)
            cheap = work >= cost * self.recipes[track.name].effort * (1 if track.eager else 2)
            if (stalled or not running or best.issue == "blind" or cheap) and cost <= self.ledger.remaining:
                self._begin(search, plan)
                return None, ""
        if stalled or not running:
            return self._give_up(best)
        for track in sorted(
            running, key=lambda t: t.spent * self.recipes[t.name].effort * (1 if t is leader else 8)
        ):
            if (larger := self._next(track)) is not None:
                self._begin(search, larger)
                return None, ""
        return self._out_of_steps(search)

    def _next(self, track: Track) -> Plan | None:
        """The largest sensible plan for this recipe that the steps and the memory allow."""
        plan, recipe = track.plan, self.recipes[track.name]
        assert plan is not None
        step = 4 if plan.limit < 1024 else 2
        if plan.shared and track.issue == "full" and (plan.limit >= recipe.max_sites or not self.pilot.whole):
            # No pool will hold every state. A core set for each layer follows the states that matter there.
            return self._first(track, vast=True)
        if track.issue == "full":
            # While states are left out, steps do more good on states than on draws.
            options = [(step, 1), (2, 1)]
            if plan.exact and not self.settings.num_samples:
                least = min(plan.least, max(plan.least // 8, 16 if plan.shared else 8))
                track = dataclasses.replace(track, cost=track.cost * least // plan.least)
                plan = dataclasses.replace(plan, least=least, most=min(plan.most, 4 * least))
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
        if best.issue in _MISFITS:
            status = Status(getattr(self.recipes[best.plan.recipe].values, "misfit_status", Status.POOR_FIT))
        remedy = REMEDIES[best.issue]
        if best.plan.shared and best.issue != "full":
            remedy += (
                " Draws were shared across layers: if time matters, set stationary=False (--no-stationary)."
            )
        return status, stopped_rising(remedy)

    def _out_of_steps(self, search: Search) -> tuple[Status, str]:
        if search.best is not None and not search.best.issue:
            return Status.CONVERGED, "Every test passed along fresh episodes of the policy."
        return Status.STEP_BUDGET, (
            f"The run did not converge: its next round would pass the budget of {self.ledger.max_steps:,} "
            "simulator steps. Raise max_steps (--max-steps)."
        )
