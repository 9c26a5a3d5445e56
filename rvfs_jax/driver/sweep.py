"""The sweep as an algorithm for the host loop: from each round's findings to the next plan, or a status."""

from __future__ import annotations

import dataclasses
import math
from typing import Any, TypedDict

import numpy as np

from rvfs_jax.driver import classes, comparing, hidden, plans, rounds, sharing, verdict
from rvfs_jax.driver.base import Info, Ledger, Outcome, Status, untrained
from rvfs_jax.driver.classes import Recipe
from rvfs_jax.driver.pilot import Pilot, describe, dimension, look_closer, run_pilot, span
from rvfs_jax.driver.plans import Settings
from rvfs_jax.driver.scoring import SHORTFALL, Score, metrics, run_episodes, shortfall
from rvfs_jax.driver.verdict import Report
from rvfs_jax.learners.sweep import Fitted, Learner, Plan, Table, configure
from rvfs_jax.learners.sweep.config import memory_needed
from rvfs_jax.policies.base import Policy, PolicyClass, observation_spec
from rvfs_jax.policies.planner import Planner
from rvfs_jax.protocol import Simulator
from rvfs_jax.pytrees import Bundle, PyTree, to_device
from rvfs_jax.values.base import Traits, ValueClass

_STALL_STEPS, _STALL_FACTOR = 4_000_000, 12
"""Without a budget from the caller, a run ends once it has spent this many steps, and this many times
what it had spent when its return last rose."""

_PATIENCE = 3
"""Rounds without a rise for a class whose sizes can grow no further; twice that with a budget."""

_HANDICAP = 1 / 4
"""Of a class's first round: what is on its account until it has made one."""

_PESSIMISM = 0.8
"""`Regression.caution`, for as long as it helps."""


class Attempt(TypedDict):
    """The rounds of one class."""

    name: str
    trusted: bool  # see `classes.Choice`
    plan: dict[str, Any] | None  # of its last round
    lasting: rounds.Lasting | None
    issue: str
    cost: int  # of its last round
    spent: int
    top: float  # its best return
    idle: int  # rounds at its largest size without a rise
    misfits: int  # rounds running in which the class did not fit and the return did not rise
    done: bool


class Best(TypedDict):
    """The round with the best return so far."""

    name: str
    score: list[Any]  # mean, standard error, episodes
    policy: PyTree
    values: PyTree
    num_samples: int  # for its planner
    shared: bool
    estimate: float
    issue: str
    draws: list[int]  # the start states that it saw, and the fewest draws of a pair


class Search(TypedDict):
    """A run of the sweep between two steps."""

    pilot: Pilot | None
    attempts: list[Attempt]
    active: int  # the attempt whose round is next
    plan: dict[str, Any] | None  # of that round
    key: Any  # likewise
    overflowed: bool  # a table's round has stopped for lack of room. The next goes on regardless.
    best: Best | None
    rose_at: int  # the ledger's steps when the return last rose beyond doubt
    notes: list[str]
    warnings: list[str]


def new_search() -> Search:
    return Search(
        pilot=None,
        attempts=[],
        active=0,
        plan=None,
        key=None,
        overflowed=False,
        best=None,
        rose_at=0,
        notes=[],
        warnings=[],
    )


def holds_every_state(state: Search) -> bool:
    """Whether its best round is a table that left nothing out."""
    pilot, best = state["pilot"], state["best"]
    return bool(
        pilot and best and pilot["exact"] and not pilot["hidden"] and best["issue"] not in ("full", "wide")
    )


def learner_for(ledger: Ledger, recipe: Recipe, plan: Plan) -> Learner:
    sim, config = recipe.problem.sim, configure(plan, recipe.problem)
    return (Table if config.shapes.keeps_states else Fitted)(
        sim, Bundle(recipe.values), Bundle(recipe.policies), config, spec=observation_spec(ledger.key, sim)
    )


@dataclasses.dataclass(frozen=True)
class Sweep:
    """See `RVFS`."""

    values: ValueClass | None
    policies: PolicyClass | None
    settings: Settings

    def recipe(self, name: str, pilot: Pilot | None, ledger: Ledger, sim: Simulator) -> Recipe:
        family = classes.default(name, pilot) if self.values is None else self.values
        return classes.recipe(ledger, sim, family, self.policies, pilot, self.settings.core_size)

    def init(self, ledger: Ledger, sim: Simulator) -> Search:
        recipe = self.recipe("Nearest", None, ledger, sim)
        plan = plans.usual_plan(recipe, self.settings, exact=False, whole=False, deterministic=False)
        fewest = max(min(16, plan.states), 0 if recipe.problem.pointwise else 4 * (plan.num_regression or 0))
        plan = dataclasses.replace(plan, states=fewest, clone_episodes=self.settings.clone_episodes or 16)
        plans.refuse_memory(memory_needed(plan, recipe.problem), recipe.problem)
        return new_search()

    def step(self, state: Search, ledger: Ledger, sim: Simulator) -> tuple[Search, Info]:
        if state["pilot"] is None:
            state["pilot"] = pilot = run_pilot(ledger, sim, dimension(ledger, sim))
            run = Searcher(self, state, ledger, sim, pilot)
            run.choose_classes()
            choice = f" It chose {state['attempts'][0]['name']}." if self.values is None else ""
            state["notes"].append(f"The pilot found that {describe(pilot)}.{choice}")
            return state, Info("pilot")
        return state, Searcher(self, state, ledger, sim, state["pilot"]).step()

    def plan_again(self, state: Search, ledger: Ledger, sim: Simulator) -> tuple[Status | None, str]:
        """Size the next round for the steps that another has left, or say why there is none."""
        if not any(attempt["plan"] for attempt in state["attempts"]):
            state["plan"] = None
            return None, ""
        assert state["pilot"] is not None
        return Searcher(self, state, ledger, sim, state["pilot"]).carry_on()

    def only_needs_draws(self, state: Search) -> bool:
        """Whether its best round has no flaw but what more draws would mend."""
        pilot, best = state["pilot"], state["best"]
        assert pilot is not None and best is not None
        flawless = verdict.is_flawless(pilot, self.settings.epsilon, Score(*best["score"]))
        return flawless or holds_every_state(state) or best["issue"] in ("", "shortfall", "beaten")

    def outcome(self, state: Search, ledger: Ledger, sim: Simulator) -> Outcome:
        best, notes = state["best"], list(state["notes"])
        if best is None:
            name = (
                state["attempts"][0]["name"]
                if state["attempts"]
                else self.recipe("Nearest", None, ledger, sim).name
            )
            return untrained(ledger, sim, name)._replace(notes=tuple(notes), schedule="sweep")
        recipe = self.recipe(best["name"], state["pilot"], ledger, sim)
        if len(tried := [attempt["name"] for attempt in state["attempts"] if attempt["plan"]]) > 1:
            notes.append(f"Of {', '.join(tried)}, the best return on fresh episodes came from {recipe.name}.")
        policy = Policy.of(ledger.key, sim, recipe.policies, best["policy"])
        hides = [hidden.WARNING] if state["pilot"] and state["pilot"]["hidden"] else []
        said = {"notes": tuple(notes), "warnings": (*hides, *state["warnings"])}
        return Outcome(policy, _planner(recipe, best), recipe.name, schedule="sweep", **said)  # type: ignore[arg-type]


def _planner(recipe: Recipe, best: Best) -> Planner:
    sim, params = recipe.problem.sim.for_users(), to_device(best["values"])
    return Planner(sim, Bundle(recipe.values), params, best["num_samples"])


@dataclasses.dataclass(frozen=True)
class Searcher:
    """The work of one step."""

    sweep: Sweep
    state: Search
    ledger: Ledger
    sim: Simulator
    pilot: Pilot

    def recipe(self, name: str) -> Recipe:
        return self.sweep.recipe(name, self.pilot, self.ledger, self.sim)

    def tolerance(self, score: Score) -> float:
        return verdict.tolerance(self.pilot, self.sweep.settings.epsilon, score)

    def choose_classes(self) -> None:
        named = None if self.sweep.values is None else type(self.sweep.values).__name__
        blank = {"plan": None, "lasting": None, "issue": "", "cost": 0, "spent": 0, "top": -math.inf}
        self.state["attempts"] = [
            Attempt(**choice._asdict(), **blank, idle=0, misfits=0, done=False)  # type: ignore[typeddict-item]
            for choice in classes.order(named, self.pilot, dimension(self.ledger, self.sim))
        ]

    def first_plan(self, attempt: Attempt, vast: bool = False) -> Plan:
        return plans.first_plan(
            self.recipe(attempt["name"]), self.pilot, self.sweep.settings, self.ledger, vast
        )

    def begin(self, attempt: Attempt, plan: Plan | None = None) -> tuple[None, str]:
        """Begin this class's next round, or with no plan its first."""
        self.state["active"] = [other is attempt for other in self.state["attempts"]].index(True)
        self.state["plan"] = dataclasses.asdict(plan or self.first_plan(attempt))
        self.state["key"] = self.ledger.next_key()
        return None, ""

    def step(self) -> Info:
        state, pilot = self.state, self.pilot
        if state["plan"] is None:
            self.begin(state["attempts"][0])
            return Info("plan")
        plan, attempt = Plan(**state["plan"]), state["attempts"][state["active"]]
        learner = learner_for(self.ledger, self.recipe(attempt["name"]), plan)
        watching = np.bool_(plan.exact and not state["overflowed"])
        learner = dataclasses.replace(
            learner, config=dataclasses.replace(learner.config, stops_when_full=watching)
        )
        last = None if plan.first else attempt["lasting"]
        now = rounds.make(state["key"], self.ledger, learner, last, (pilot["lowest"], pilot["highest"]))
        info = Info("round", self.sim.horizon - 1, max(now.core_sizes))
        if now.found.crowded.any() and not plan.shared:
            pilot["exact"], state["plan"] = False, None
            state["notes"].append("Too few observations repeated for a table, so they count as noisy.")
            look_closer(pilot, self.ledger, self.sim, dimension(self.ledger, self.sim))
            self.choose_classes()
        elif len(now.returns):
            return self.end_round(now, learner, plan, attempt, info)
        else:
            state["overflowed"] = True
        return info

    def end_round(
        self, now: rounds.Round, learner: Learner, plan: Plan, attempt: Attempt, info: Info
    ) -> Info:
        report, cut_short = self.report(now, plan, attempt, learner.shapes.kept), bool(now.info.starved)
        found, score = report.found, report.score
        if not cut_short and (surprise := self.correct_pilot(now, plan)):
            self.keep(now, learner, attempt, report, "shortfall")
            self.state["notes"].append(surprise)
            self.choose_classes()
            self.begin(self.state["attempts"][0])
            return info
        pessimism = self.pessimism(attempt, report)
        issue = verdict.failed_test(self.pilot, report) or "shortfall" * cut_short
        if plan.pessimism and not pessimism:
            issue = issue or "estimate"  # Low values agree with a poor policy too easily.
        if not (kept := self.keep(now, learner, attempt, report, issue)):
            issue = issue or "beaten"
        sizes = now.core_sizes
        typical = int(found.drawn_pairs.sum() / (1 if plan.shared else self.sim.horizon))
        self.update(attempt, report, issue, int(now.info.simulator_steps))
        plan = dataclasses.replace(plan, typical=typical, held=max(sizes), pessimism=pessimism)
        attempt["plan"], attempt["lasting"] = dataclasses.asdict(plan), now.lasting
        record = metrics(
            score,
            schedule="sweep",
            values=attempt["name"],
            best=kept,
            value_estimate=report.estimate,
            core_pairs=sizes,
            core_size=plan.states,
            core_capacity=plan.core_size,
            num_samples=plan.least,
            widths=found.widths.tolist(),
            shortfall=float(found.shortfall.sum()),
            failed=issue or None,
            failed_layers=verdict.failed_layers(found, issue),
        )
        self.own_up(plans.departures(plan, learner.shapes, self.sweep.settings, max(sizes)))
        status, message = self.out_of_steps() if cut_short else self.carry_on()
        if status not in (None, Status.CONVERGED):
            self.compare_planner()
        return info._replace(round=record, status=status, message=message)

    def own_up(self, departures: dict[str, str]) -> None:
        """Warn once of each count of the caller's that a round did not keep to."""
        for name, text in departures.items():
            if not any(said.startswith(f"{name}=") for said in self.state["warnings"]):
                self.state["warnings"].append(f"{name}={getattr(self.sweep.settings, name)} {text}")

    def correct_pilot(self, now: rounds.Round, plan: Plan) -> str | None:
        """If the round rested on a wrong picture of the simulator, mend that, and say how it was wrong."""
        pilot, ledger, found = self.pilot, self.ledger, now.found
        if found.noisy.any():
            pilot["deterministic"], pilot["rare"] = False, True
            return (
                f"A pair at layer {found.noisy.argmax()} gave two different draws, so each now gets several."
            )
        may_repeat = plan.exact or (pilot["whole"] and plan.direct)
        if may_repeat and not pilot["hidden"] and ledger.remaining > 8 * hidden.MOST_STEPS:
            sources = rounds.sources(now, plan.shared, ledger.next_rng())
            if hidden.hides_state(ledger, self.sim, *sources):
                # That look-alikes turned up among so few states also shows that observations repeat.
                pilot["hidden"], pilot["exact"], pilot["fixed_start"] = True, True, False
                return "Different states proved to look alike, so backups are averaged over them."
        if plan.exact and plan.fixed_start and rounds.starts_held(now, plan.shared) > 1:
            pilot["fixed_start"] = False
            return "A rare start state turned up, so more episodes are played."
        return None

    def report(self, now: rounds.Round, plan: Plan, attempt: Attempt, compared: int) -> Report:
        pilot, returns, found = self.pilot, now.returns, now.found
        pilot["lowest"] = min(pilot["lowest"], float(returns.min()))
        pilot["highest"] = max(pilot["highest"], float(returns.max()))
        score = Score.of(returns)
        blind = not plan.exact and pilot["moves"] and self.sim.horizon > 1
        if blind:
            # Even a blind class's cover has one member, which joins those that earlier rounds left.
            last = attempt["lasting"] if attempt["issue"] == "blind" and not plan.first else None
            sees = (
                attempt["trusted"]
                if self.recipe(attempt["name"]).problem.pointwise
                else found.core_pairs[1] > 1 + (last["core"]["core/size"][1] if last else 0)
            )
            proved = self.state["active"] > 0 and score.mean > pilot["random_return"] + span(pilot) / 2
            blind = not (sees or (proved and verdict.is_flawless(pilot, plan.epsilon, score)))
        estimate = float(found.estimate[0]) + score.mean - float(returns[:compared].mean())
        return Report(plan, found, score, estimate, compared, blind)

    def pessimism(self, attempt: Attempt, report: Report) -> float:
        """How far the next round's values should lean low between core states.

        Averaging over neighbours leaks value through walls. That shows as an estimate far above the
        return. Leaning low also slows the spread of true value, so it is kept only while the return holds.
        """
        plan, score = report.plan, report.score
        if plan.pessimism:
            return _PESSIMISM * (score.mean >= attempt["top"] - self.tolerance(score))
        interpolates = not plan.exact or (plan.deterministic and report.found.full.any())
        hopeful = report.estimate - score.mean > span(self.pilot) / 8 + 3 * score.stderr
        return _PESSIMISM * bool(interpolates and hopeful and self.recipe(attempt["name"]).problem.pointwise)

    def keep(self, now: rounds.Round, learner: Learner, attempt: Attempt, report: Report, issue: str) -> bool:
        """Keep this round's policy, unless an earlier one is better."""
        best, plan, score = self.state["best"], report.plan, report.score
        before, allowed = Score(*best["score"]) if best else Score(-math.inf, 0, 2), self.tolerance(score)
        if comparing.leads(score, before, allowed / 4):
            self.state["rose_at"] = self.ledger.steps
        if best:
            earlier = Policy.of(self.ledger.key, self.sim, self.recipe(best["name"]).policies, best["policy"])
            pair, margin = (earlier, learner.policy(now.state)), allowed / 4 * (not issue)
            batch = learner.shapes.episodes
            if comparing.stays_best(
                self.ledger, self.sim, best, pair, score, score.episodes // batch, batch, margin
            ):
                return False
        draws = self.sweep.settings.num_samples or (
            1 if plan.deterministic else int(np.clip(plan.most, 8, 256))
        )
        each = plans.draws_made(plan, learner.shapes)
        self.state["best"] = Best(
            name=attempt["name"],
            score=list(score),
            policy=now.state.policy,
            values=now.state.values,
            num_samples=draws,
            shared=plan.shared,
            estimate=report.estimate,
            issue=issue,
            draws=[max(int(learner.config.starts), plan.num_test or 0), each + int(now.info.audits)],
        )
        return True

    def update(self, attempt: Attempt, report: Report, issue: str, cost: int) -> None:
        """Bring a class's record up to date, and decide whether it gets another round."""
        plan, score, last = report.plan, report.score, attempt["plan"]
        stuck = last is not None and (last["states"], last["least"]) == (plan.states, plan.least)
        rose = score.mean > attempt["top"] + 2 * score.stderr + self.tolerance(score)
        misfit = (issue == "blind" and not rose) or (issue == "residual" and not (rose and last))
        attempt["idle"] = attempt["idle"] + 1 if stuck and not rose else 0
        attempt["misfits"] = attempt["misfits"] + 1 if misfit else 0
        attempt["issue"], attempt["top"] = issue, max(attempt["top"], score.mean)
        attempt["cost"], attempt["spent"] = cost, attempt["spent"] + cost
        patience = _PATIENCE * (1 + self.ledger.patient)
        # More draws cannot mend a class that is too poor, though a class that learns its features may gain.
        misfits = _PATIENCE if self.recipe(attempt["name"]).effort > 1 else 2
        attempt["done"] = not issue or attempt["idle"] >= patience or attempt["misfits"] >= misfits

    def carry_on(self) -> tuple[Status | None, str]:
        """Begin the next round, or say why there is none."""
        attempts, best, ledger = self.state["attempts"], self.state["best"], self.ledger
        assert best is not None
        if not best["issue"]:
            return Status.CONVERGED, verdict.passed(*best["draws"])
        stalled = (
            ledger.steps > max(_STALL_STEPS, _STALL_FACTOR * self.state["rose_at"]) and not ledger.patient
        )
        accounts, turns, running = {}, {}, False
        for attempt in attempts:
            name, effort = attempt["name"], self.recipe(attempt["name"]).effort
            if not attempt["plan"]:
                plan = self.first_plan(attempt)
                cost = 2 * self.sim.horizon * plan.states * self.sim.num_actions * plan.least
                if cost <= ledger.remaining:
                    accounts[name], turns[name] = _HANDICAP * cost * effort, (attempt, plan)
            elif not (attempt["done"] or stalled):
                running = True
                if (later := self.next_plan(attempt)) is not None:
                    accounts[name], turns[name] = attempt["spent"] * effort, (attempt, later)
        if accounts:
            favourite = None if best["issue"] in verdict.MISFITS else best["name"]
            return self.begin(*turns[sharing.next_turn(accounts, favourite)])
        return self.out_of_steps() if running else self.give_up(best)

    def next_plan(self, attempt: Attempt) -> Plan | None:
        assert attempt["plan"] is not None
        plan, problem = Plan(**attempt["plan"]), self.recipe(attempt["name"]).problem
        if (
            plan.shared
            and attempt["issue"] == "full"
            and (plan.states >= plan.core_size or not self.pilot["whole"])
        ):
            # No one table will hold every state. A core set for each layer follows those that matter there.
            return self.first_plan(attempt, vast=True)
        return plans.next_plan(
            plan, attempt["issue"], attempt["cost"], problem, self.sweep.settings, self.ledger
        )

    def give_up(self, best: Best) -> tuple[Status, str]:
        status, remedy = (
            Status.CORE_FULL if best["issue"] == "full" else Status.STALLED,
            verdict.REMEDIES[best["issue"]],
        )
        if best["issue"] in verdict.MISFITS:
            status = Status(Traits.of(self.recipe(best["name"]).values).misfit_status)
        if best["shared"] and best["issue"] != "full":
            remedy += (
                " Draws were shared across layers: if time matters, set stationary=False (--no-stationary)."
            )
        return status, f"The run did not converge, and its return has stopped rising. {remedy}"

    def out_of_steps(self) -> tuple[Status, str]:
        if self.state["best"] and not self.state["best"]["issue"]:
            return Status.CONVERGED, verdict.passed(*self.state["best"]["draws"])
        capped = (
            self.sweep.settings.core_size and self.state["best"] and self.state["best"]["issue"] == "full"
        )
        remedy = verdict.REMEDIES["full"] if capped else "Raise max_steps (--max-steps)."
        return Status.STEP_BUDGET, (
            f"The run did not converge: its next round would pass the budget of {self.ledger.max_steps:,} "
            f"simulator steps. {remedy}"
        )

    def compare_planner(self) -> None:
        """If the values promise far more than the policy gets, see whether the planner really gets it."""
        best, ledger, sim = self.state["best"], self.ledger, self.sim
        assert best is not None
        score = Score(*best["score"])
        if best["estimate"] - score.mean <= max(span(self.pilot) / 10, 3 * score.stderr):
            return
        planner, steps = (
            _planner(self.recipe(best["name"]), best),
            min(ledger.remaining, max(ledger.steps // 10, 20_000)),
        )
        episodes = (
            min(steps // (sim.horizon * (1 + planner.steps_per_call)), 64)
            // sim.num_devices
            * sim.num_devices
        )
        if episodes >= 8:
            planned = Score.of(run_episodes(ledger, sim, planner, episodes).returns)
            others = [said for said in self.state["warnings"] if not said.startswith(SHORTFALL)]
            self.state["warnings"] = list(filter(None, [*others, shortfall(score, planned)]))
