"""One round of the sweep as a stage of a run: make it, judge it, and say what follows."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, TypedDict

import numpy as np
from jax import Array

from rvfs_jax.history import metrics, score_of
from rvfs_jax.learners.facts import Experiments, Facts
from rvfs_jax.learners.sweep import plans, rounds, verdict
from rvfs_jax.learners.sweep.classes import Recipe
from rvfs_jax.learners.sweep.config import Plan
from rvfs_jax.learners.sweep.course import Course, Summary
from rvfs_jax.learners.sweep.learner import Learner
from rvfs_jax.learners.sweep.setup import Fallback, Setup
from rvfs_jax.learners.sweep.verdict import Report
from rvfs_jax.ledger import Ledger, OutOfStepsError
from rvfs_jax.policies.base import Policy
from rvfs_jax.policies.planner import Planner
from rvfs_jax.pytrees import Bundle, PyTree, to_device
from rvfs_jax.scores import Score
from rvfs_jax.stages import NOMINAL_STEPS, Budget, Row, Scoring, Stage, Stop, Work

_SHARE = 1 / 4
"""Of the budget, the most for a sweep that shows no promise, if another learner can follow it."""

_LEAST_TO_FALL_BACK = 100_000
"""With fewer steps left, the next learner would not do better."""

_SOURCES = 48
"""The states of a round among which it looks for hidden state."""


class State(TypedDict):
    lasting: rounds.Lasting | None
    policy: PyTree  # None if the round ended before it had one


def first_round(
    setup: Setup, facts: Facts, budget: Budget, experiments: Experiments, fallback: Fallback | None
) -> Round:
    course = Course.begin(setup, facts, budget)
    recipe = setup.recipe(course.name, facts, budget)
    notes = [facts.note(None if setup.values else course.name)]
    if fallback is not None:
        notes.append("It chose the sweep: nothing showed that the states are too many to list.")
    plan = setup.first_plan(recipe, facts, budget.remaining)
    return Round(course, recipe, plan, budget, experiments, fallback, tuple(notes))


@dataclasses.dataclass(frozen=True)
class Round(Stage):
    course: Course
    recipe: Recipe
    plan: Plan
    budget: Budget
    experiments: Experiments
    fallback: Fallback | None
    notes: tuple[str, ...] = ()

    phase = "round"

    @property
    def config(self) -> dict[str, Any]:
        return {
            "version": 1,
            "schedule": "sweep",
            "values": self.recipe.name,
            **dataclasses.asdict(self.plan),
        }

    @property
    def continues(self) -> bool:  # type: ignore[override]
        return not self.plan.first

    @property
    def yields_to_risk(self) -> bool:  # type: ignore[override]
        return self.fallback is not None and not self.plan.exact

    @functools.cached_property
    def learner(self) -> Learner:
        learner = self.course.setup.learner(self.recipe, self.plan)
        watching = np.bool_(self.plan.exact and not self.course.overflowed)
        return dataclasses.replace(
            learner, config=dataclasses.replace(learner.config, stops_when_full=watching)
        )

    @property
    def scoring(self) -> Scoring:  # type: ignore[override]
        return Scoring(batch=self.learner.shapes.episodes)

    def init(self, key: Array) -> State:
        return State(lasting=None, policy=None)

    def policy(self, state: State) -> Policy | None:
        if state["policy"] is None:
            return None
        return Policy.of(self.course.setup.key, self.learner.sim, self.recipe.policies, state["policy"])

    def planner(self, state: State) -> Planner:
        assert state["lasting"] is not None
        usual = 1 if self.plan.deterministic else int(np.clip(self.plan.most, 8, 256))
        params = to_device(state["lasting"]["values"])
        draws = self.course.setup.settings.num_samples or usual
        return Planner(self.learner.sim.for_users(), Bundle(self.recipe.values), params, draws)

    # The round

    def step(self, key: Array, state: State) -> tuple[State, Work]:
        ledger = Ledger(key, self.budget.remaining)
        facts = self.course.facts
        unchanged = State(lasting=state["lasting"], policy=None)

        def work(ending: str, facts: Facts, details: dict[str, Any] | None = None, **more: Any) -> Work:
            found = {"ending": ending, "facts": facts._asdict(), "steps": ledger.steps, **(details or {})}
            return Work(
                ledger.by_phase,
                ledger.calls,
                rewards=ledger.rewards,
                blowups=ledger.blowups,
                details=found,
                layer=self.learner.sim.horizon - 1,
                **more,
            )

        try:
            bounds = facts.lowest, facts.highest
            made = rounds.make(
                ledger.next_key(), ledger, self.learner, state["lasting"], bounds, self.budget.memory
            )
            if made.found.crowded.any() and not self.plan.shared:
                facts = self.experiments.look_closer(ledger, self.learner.sim, facts._replace(exact=False))
                note = "Too few observations repeated for a table, so they count as noisy."
                return unchanged, work("corrected", facts, notes=(note,))
        except OutOfStepsError:
            return unchanged, work("starved", facts)
        if not len(made.returns):
            return unchanged, work("overflowed", facts)

        lowest = float(made.returns.min())
        highest = float(made.returns.max())
        facts = facts._replace(lowest=min(facts.lowest, lowest), highest=max(facts.highest, highest))
        report = self._report(made, facts, state["lasting"])
        details = self._measures(made, report, facts)
        scored = {"fresh_returns": made.returns, "core_pairs": max(made.core_sizes)}
        state = State(lasting=made.lasting, policy=made.state.policy)
        if not made.info.starved and (correction := self._correction(ledger, made, facts)):
            facts, note = correction
            details["issue"] = details["issue"] or "shortfall"
            return state, work("corrected", facts, details, provisional=True, notes=(note,), **scored)

        settings = self.course.setup.settings
        departures = plans.departures(self.plan, self.learner.shapes, settings, max(made.core_sizes))
        details["departures"] = new = [name for name in departures if name not in self.course.warned]
        return state, work(
            "cut short" if made.info.starved else "whole",
            facts,
            details,
            metrics=self._metrics(made, report, details["issue"]),
            margin=0.0 if details["issue"] else verdict.tolerance(facts, self.plan.epsilon, report.score) / 4,
            warnings=tuple(f"{name}={getattr(settings, name)} {departures[name]}" for name in new),
            **scored,
        )

    def _report(self, made: rounds.Made, facts: Facts, before: rounds.Lasting | None) -> Report:
        plan = self.plan
        course = self.course
        score = Score.of(made.returns)
        blind = not plan.exact and facts.moves and self.learner.sim.horizon > 1
        if blind:
            # Even a blind class's cover has one member, which joins those that earlier rounds left.
            was_blind = course.trial.last is not None and course.trial.last.issue == "blind"
            left = before["core"]["core/size"][1] if before and was_blind else 0
            sees = (
                course.classes[0].trusted
                if self.recipe.problem.pointwise
                else made.found.core_pairs[1] > 1 + left
            )
            proved = not course.is_first_class and score.mean > facts.random_return + facts.span / 2
            blind = not (sees or (proved and verdict.is_flawless(facts, plan.epsilon, score)))
        compared = self.learner.shapes.kept
        estimate = float(made.found.estimate[0]) + score.mean - float(made.returns[:compared].mean())
        return Report(plan, made.found, score, estimate, compared, blind)

    def _measures(self, made: rounds.Made, report: Report, facts: Facts) -> dict[str, Any]:
        """What `after` must know of a round that has a policy."""
        plan = self.plan
        issue = verdict.failed_test(facts, report)
        if not issue and made.info.starved:
            issue = "shortfall"
        return {
            "issue": issue,
            "estimate": report.estimate,
            "cost": int(made.info.simulator_steps),
            "starts": max(int(self.learner.config.starts), plan.num_test or 0),
            "draws": plans.draws_made(plan, self.learner.shapes) + int(made.info.audits),
            "plan": {
                "typical": int(
                    made.found.drawn_pairs.sum() / (1 if plan.shared else self.learner.sim.horizon)
                ),
                "held": max(made.core_sizes),
            },
        }

    def _correction(self, ledger: Ledger, made: rounds.Made, facts: Facts) -> tuple[Facts, str] | None:
        """If the round rested on a wrong picture of the simulator: the right one, and a note."""
        plan = self.plan
        if made.found.noisy.any():
            return facts.after_two_draws_differed(int(made.found.noisy.argmax()))
        if (plan.exact or (facts.whole and plan.direct)) and not facts.hidden:
            sources = rounds.sources(made, plan.shared, _SOURCES, ledger.next_rng())
            if self.experiments.hides_state(ledger, self.learner.sim, *sources):
                # That look-alikes turned up among so few states also shows that observations repeat.
                note = "Different states proved to look alike, so backups are averaged over them."
                return facts._replace(hidden=True, exact=True, fixed_start=False), note
        if plan.exact and plan.fixed_start and rounds.starts_held(made, plan.shared) > 1:
            return facts._replace(
                fixed_start=False
            ), "A rare start state turned up, so more episodes are played."
        return None

    def _metrics(self, made: rounds.Made, report: Report, issue: str) -> dict[str, Any]:
        return metrics(
            schedule="sweep",
            values=self.recipe.name,
            value_estimate=report.estimate,
            core_pairs=made.core_sizes,
            core_size=self.plan.states,
            core_capacity=self.plan.core_size,
            num_samples=self.plan.least,
            widths=made.found.widths.tolist(),
            shortfall=float(made.found.shortfall.sum()),
            failed=issue or None,
            failed_layers=verdict.failed_layers(made.found, issue),
        )

    @property
    def may_lack_memory(self) -> bool:  # type: ignore[override]
        return self.course.facts.hidden

    # What follows

    def after(self, rows: Sequence[Row], budget: Budget) -> Stage | Stop:
        row = rows[-1]
        ending = row["details"]["ending"]
        course = self._course_after(row, budget)
        random = row["random_score"] and Score(*row["random_score"])

        if converged := course.converged():
            found_nothing = not course.facts.span and not course.holds_every_state
            return (found_nothing and self._fall_back(budget, "the sweep found no reward")) or converged
        if ending in ("starved", "cut short") and not budget.raised(self.budget):
            return course.out_of_steps(budget)
        if course.overflowed and course.facts.hidden and not course.setup.settings.stationary:
            # Averaging over look-alikes takes tens of draws for each pair at each layer.
            reason = "the observation hides state, and a layer has too many to average each"
            if other := self._fall_back(budget, reason, least=_LEAST_TO_FALL_BACK // 10):
                return other

        # A table that may yet hold every state is not cut short, nor a sweep that only needs draws.
        may_hold_all = ending == "corrected" and not (course.facts.hidden or course.overflowed)
        if self.fallback is not None and not (may_hold_all or course.is_promising(random)):
            whole = budget.max_steps if budget.is_given else NOMINAL_STEPS
            share = min(int(_SHARE * whole) - course.spent, budget.remaining)
            if budget.remaining >= _LEAST_TO_FALL_BACK:
                within = self._next_round(course, ending, budget, share) if share > 0 else None
                if following := within or self._fall_back(budget, self._flaw(course)):
                    return following
        if following := self._next_round(course, ending, budget, budget.remaining):
            return following
        if not course.holds_every_state and (other := self._fall_back(budget, self._flaw(course))):
            return other
        return course.gave_up(budget) if course.class_is_spent(budget) else course.out_of_steps(budget)

    def _course_after(self, row: Row, budget: Budget) -> Course:
        found = row["details"]
        course = dataclasses.replace(
            self.course,
            facts=Facts(**found["facts"]),
            spent=self.course.spent + found["steps"],
            overflowed=self.course.overflowed or found["ending"] == "overflowed",
            warned=self.course.warned.union(found.get("departures", ())),
        )
        if row["episodes"]:
            summary = Summary(
                values=self.recipe.name,
                plan=dataclasses.replace(self.plan, **found["plan"]),
                score=score_of(row),
                estimate=found["estimate"],
                issue=found["issue"] or ("" if row["best"] else "beaten"),
                cost=found["cost"],
                starts=found["starts"],
                draws=found["draws"],
            )
            course = course.with_best(summary, row["best"], budget).with_round(summary)
        return course.again(budget) if found["ending"] == "corrected" else course

    def _next_round(self, course: Course, ending: str, budget: Budget, steps: int) -> Round | None:
        """One of about `steps` at most."""
        if course.trial.last is None:
            recipe = course.setup.recipe(course.name, course.facts, budget)
            plan = course.setup.first_plan(recipe, course.facts, steps)
        elif ending in ("starved", "overflowed"):
            plan = self.plan
        elif (chosen := course.next_round(budget, steps)) is not None:
            course, plan = chosen
        else:
            return None
        recipe = course.setup.recipe(course.name, course.facts, budget)
        return dataclasses.replace(self, course=course, recipe=recipe, plan=plan, budget=budget, notes=())

    def _fall_back(self, budget: Budget, reason: str, least: int = _LEAST_TO_FALL_BACK) -> Stage | None:
        return self.fallback(budget, reason) if self.fallback and budget.remaining >= least else None

    @staticmethod
    def _flaw(course: Course) -> str:
        if course.best is None:
            return "the sweep's core sets overflowed"
        return f"the sweep still failed its test `{course.best.issue}`"
