"""Running the recursion: its counts, its memory and its steps, then cloning and the verdict."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import jax
import numpy as np
from jax import Array

from rvfs_jax.driver import plans
from rvfs_jax.driver.base import Info, Ledger, Outcome, OutOfStepsError, Status, untrained
from rvfs_jax.driver.classes import Recipe
from rvfs_jax.driver.pilot import Pilot, describe, dimension, run_pilot, span
from rvfs_jax.driver.plans import Settings
from rvfs_jax.driver.scoring import Score, metrics, run_episodes
from rvfs_jax.driver.sweep import Sweep
from rvfs_jax.learners.cloning import clone
from rvfs_jax.learners.recursion.learner import Counts, Learner, Recursion, new_recursion
from rvfs_jax.policies.base import Policy
from rvfs_jax.policies.planner import Planner
from rvfs_jax.protocol import Simulator
from rvfs_jax.pytrees import Bundle, PyTree
from rvfs_jax.values.base import Traits

_AUDIT_STEPS = 8000
"""Before one draw a pair is trusted, each is drawn again: at least twice, and for this many steps."""


@functools.partial(jax.jit, static_argnames="episodes")
def _clone(key: Array, planner: Planner, policies: Bundle[Any], episodes: int) -> PyTree:
    return clone(key, planner.sim, planner, policies.value, episodes).params


def _counts(settings: Settings, recipe: Recipe, pilot: Pilot | None) -> Counts:
    features, episodes = recipe.problem.dimension, recipe.episodes
    if pilot is None or pilot["deterministic"]:
        test = 1 if pilot is None or pilot["fixed_start"] else 16
        usual = Counts(256, 1, test, test, 1, 1 if test == 1 else episodes)
    elif pilot["exact"]:
        usual = Counts(32, 32, 32, 16, 2, episodes)
    else:
        # A mean of n noisy draws is itself about sqrt(d / n) radii wide, which has to pass the test.
        usual = Counts(min(features + 4, 32), max(features, 8), max(4 * features, 32), 16, 1, episodes)
    test = recipe.problem.sim.round_up(settings.num_test or usual.test)
    regression = -(-(settings.num_regression or usual.regression) // test) * test
    sizes = (settings.core_size or usual.capacity, settings.num_samples or usual.samples, regression, test)
    return Counts(*sizes, usual.estimate, settings.clone_episodes or usual.episodes)


@dataclasses.dataclass(frozen=True)
class Recursive:
    """The pilot, then the recursion, as an algorithm for the host loop. It takes a sweep's settings."""

    sweep: Sweep

    def _recurser(self, pilot: Pilot | None, ledger: Ledger, sim: Simulator) -> Recurser:
        # It regresses on single draws: a table where observations repeat, else linear functions.
        recipe = self.sweep.recipe(
            "Nearest" if pilot is None or pilot["exact"] else "Linear", pilot, ledger, sim
        )
        counts = _counts(self.sweep.settings, recipe, pilot)
        affordable = ledger.max_steps // (4 * sim.horizon * (1 + sim.num_actions * counts.samples))
        counts = counts._replace(episodes=int(np.clip(affordable, 1, counts.episodes)))
        return Recurser(ledger, sim, recipe, counts, self.sweep.settings.epsilon, pilot)

    def init(self, ledger: Ledger, sim: Simulator) -> Recursion:
        self._recurser(None, ledger, sim).check_memory(exact=True)
        return new_recursion(sim.horizon)

    def step(self, state: Recursion, ledger: Ledger, sim: Simulator) -> tuple[Recursion, Info]:
        if state["pilot"] is not None:
            return state, self._recurser(state["pilot"], ledger, sim).step(state)
        state["pilot"] = pilot = run_pilot(ledger, sim, dimension(ledger, sim))
        name = self._recurser(pilot, ledger, sim).recipe.name
        choice = f" It chose {name}." if self.sweep.values is None else ""
        state["notes"].append(f"The pilot found that {describe(pilot)}.{choice}")
        return state, Info("pilot")

    def outcome(self, state: Recursion, ledger: Ledger, sim: Simulator) -> Outcome:
        recurser, settings = self._recurser(state["pilot"], ledger, sim), self.sweep.settings
        outcome, n = recurser.outcome(state), recurser.counts
        changed = [
            f"{name}={getattr(settings, name)} became {used:,}, {reason}."
            for name, used, reason in (
                ("clone_episodes", n.episodes, "which is what max_steps pays for"),
                ("num_regression", n.regression, "a multiple of num_test"),
                ("num_test", n.test, "a multiple of the devices"),
            )
            if getattr(settings, name) not in (None, used)
        ]
        return outcome._replace(
            notes=tuple(state["notes"]), warnings=(*outcome.warnings, *changed), schedule="recursive"
        )


@dataclasses.dataclass(frozen=True)
class Recurser:
    """The work of one step."""

    ledger: Ledger
    sim: Simulator
    recipe: Recipe
    counts: Counts
    epsilon: float
    pilot: Pilot | None

    def check_memory(self, exact: bool) -> None:
        n, sim, problem = self.counts, self.sim, self.recipe.problem
        rows = n.capacity * n.regression
        draws = max(n.test, n.episodes) * (sim.num_actions * n.samples + sim.horizon)
        fitted = 4 * problem.dimension * (rows if exact else min(rows, problem.dimension))
        layers = sim.horizon * (n.capacity * problem.state_bytes + fitted)
        plans.refuse_memory((rows + draws) * problem.draw_bytes + layers, problem)

    @property
    def learner(self) -> Learner:
        known = self.recipe.values, self.counts, self.epsilon, span(self.pilot) if self.pilot else 0.0
        return Learner(self.sim, *known, self.ledger.next_key, self._spend)

    def _spend(self, phase: str, steps: int, calls: int) -> None:
        """Pay for work, but keep back what cloning and scoring need."""
        n = self.counts
        self.ledger.reserve(
            steps + self.sim.horizon * (n.episodes * (1 + self.sim.num_actions * n.samples) + self._scored)
        )
        self.ledger.spend(phase, steps, calls)

    @property
    def _scored(self) -> int:
        return self.sim.round_up(int(np.clip(self.ledger.max_steps // (8 * self.sim.horizon), 2, 256)))

    def step(self, state: Recursion) -> Info:
        pilot, stack, learner = self.pilot, state["stack"], self.learner
        assert pilot is not None
        if not state["cores"]:
            self.check_memory(pilot["exact"])
            learner.init(state)
        if not stack or state["starved"]:
            return self._finish(state, pilot)
        layer = stack[-1]
        try:
            learner.step(state)
            audit = min(_AUDIT_STEPS, self.ledger.max_steps // 8)
            if not stack and pilot["deterministic"] and (noisy := learner.audit(state, audit)) is not None:
                pilot["deterministic"], pilot["rare"] = False, True
                state.update({"stack": [0], "cores": [], "residual": 0.0})
                state["notes"].append(
                    f"A pair at layer {noisy} gave two different draws, so each now gets several."
                )
        except OutOfStepsError:
            state["starved"] = True
        return Info("search", layer, sum(int(core["size"]) for core in state["cores"]))

    def _finish(self, state: Recursion, pilot: Pilot) -> Info:
        planner, n, horizon = self.learner.planner(state), self.counts, self.sim.horizon
        self.ledger.spend("clone", n.episodes * horizon * (1 + planner.steps_per_call), 2 * horizon)
        state["policy"] = jax.device_get(
            _clone(self.ledger.next_key(), planner, Bundle(self.recipe.policies), n.episodes)
        )
        score = Score.of(
            run_episodes(self.ledger, self.sim, self.outcome(state).policy, self._scored).returns
        )
        pairs = [int(core["size"]) for core in state["cores"]]
        known = {
            "core_pairs": pairs,
            "core_size": n.capacity,
            "core_capacity": n.capacity,
            "widths": state["widths"],
        }
        record = metrics(
            score, schedule="recursive", values=self.recipe.name, best=True, num_samples=n.samples, **known
        )
        blind = not pilot["exact"] and pilot["moves"] and horizon > 1 and pairs[1] <= 1
        if state["starved"]:
            raise OutOfStepsError
        status, message = Status.CONVERGED, "The outermost search returned with every test passed."
        if any(core["overflowed"] for core in state["cores"]):
            status = Status.CORE_FULL
            message = f"A core set reached its capacity of {n.capacity} pairs. Raise core_size."
        elif blind or self.learner.misfits(state):
            status = Status(Traits.of(self.recipe.values).misfit_status)
            message = "The class does not fit the returns, or tells no two states apart. Pass richer values."
        return Info("clone", horizon - 1, sum(pairs), record, status, message)

    def outcome(self, state: Recursion) -> Outcome:
        if state["policy"] is not None:
            policy = Policy.of(self.ledger.key, self.sim, self.recipe.policies, state["policy"])
            return Outcome(policy, self.learner.planner(state), self.recipe.name)
        outcome = untrained(self.ledger, self.sim, self.recipe.name)
        return outcome._replace(planner=self.learner.planner(state)) if state["cores"] else outcome
