"""RVFS in the paper's order. The call stack is a list, so it can be stored and cannot overflow."""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import Any, NamedTuple, TypedDict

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
from rvfs_jax.kernels.core_set import CoreSet
from rvfs_jax.learners import recursion as compiled
from rvfs_jax.learners.cloning import clone
from rvfs_jax.policies.base import Policy
from rvfs_jax.policies.planner import Planner
from rvfs_jax.protocol import Fault, Simulator, State
from rvfs_jax.pytrees import Bundle, PyTree, concatenate, pad, take, to_device
from rvfs_jax.values.base import PASS, Traits, passing_width

_AUDIT_STEPS, _MOST_AUDIT_DRAWS = 8000, 512
"""Before one draw a pair is trusted, each is drawn again: at least twice, and for this many steps."""

_RESIDUAL = 5
"""As in a sweep, a fit may miss a core pair by this many `epsilon`, beyond this many standard errors."""


class Counts(NamedTuple):
    """The paper's sample counts, at sizes that can be run."""

    capacity: int  # M
    samples: int  # N_sim
    regression: int  # N_reg, a multiple of N_test
    test: int  # N_test
    estimate: int  # N_est
    episodes: int  # N_bc


class Recursion(TypedDict):
    """The state of the recursive schedule."""

    pilot: Pilot | None
    notes: list[str]
    stack: list[int]  # the layers of the searches that are running or waiting, innermost last
    cores: list[dict[str, Any]]  # the fields of each layer's `CoreSet`; empty until the search begins
    params: PyTree  # [H, ...]
    widths: list[float]  # the widest of the last tests from each layer, in thresholds
    bounds: np.ndarray  # [H, 2]: the lowest and the highest return seen from each layer
    residual: float
    starved: bool  # the steps ran out, so what there is gets cloned
    policy: PyTree


def new_recursion(horizon: int) -> Recursion:
    return Recursion(
        pilot=None,
        notes=[],
        stack=[0],
        cores=[],
        params=None,
        widths=[0.0] * horizon,
        bounds=np.tile([math.inf, -math.inf], (horizon, 1)),
        residual=0.0,
        starved=False,
        policy=None,
    )


@functools.partial(jax.jit, static_argnames="episodes")
def _clone(key: Array, planner: Planner, policies: Bundle[Any], episodes: int) -> PyTree:
    return clone(key, planner.sim, planner, policies.value, episodes).params


_add = jax.jit(CoreSet.add)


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
        return Recurser(ledger, sim, recipe, counts, self.sweep.settings.epsilon)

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
    """Takes a `Recursion` through one test, and the fit that may follow it, at each `step`."""

    ledger: Ledger
    sim: Simulator
    recipe: Recipe
    counts: Counts
    epsilon: float

    def check_memory(self, exact: bool) -> None:
        n, sim, problem = self.counts, self.sim, self.recipe.problem
        rows = n.capacity * n.regression
        draws = max(n.test, n.episodes) * (sim.num_actions * n.samples + sim.horizon)
        fitted = 4 * problem.dimension * (rows if exact else min(rows, problem.dimension))
        layers = sim.horizon * (n.capacity * problem.state_bytes + fitted)
        plans.refuse_memory((rows + draws) * problem.draw_bytes + layers, problem)

    def _begin(self, state: Recursion, pilot: Pilot) -> None:
        self.check_memory(pilot["exact"])
        n, horizon = self.counts, self.sim.horizon
        start = jax.device_get(compiled.start_states(self.ledger.next_key(), self.sim, n.test)[0])
        empty = jax.device_get(CoreSet.empty(take(start, 0), n.capacity))._asdict()
        # One pair stands for the start law.
        state["cores"] = [{**empty, "size": np.int32(layer == 0)} for layer in range(horizon)]
        nothing = np.zeros((n.capacity, n.regression), np.float32)
        params = self._regress(0, start, nothing, nothing > 0)[0]
        state["params"] = jax.tree.map(lambda x: np.repeat(np.asarray(x)[None], horizon, 0), params)

    def _regress(self, layer: int, states: State, targets: np.ndarray, mask: np.ndarray) -> PyTree:
        data = np.int32(layer), pad(states, mask.size), targets, mask
        return compiled.regress(self.ledger.next_key(), self.sim, Bundle(self.recipe.values), *data)

    def planner(self, state: Recursion) -> Planner:
        values, params = Bundle(self.recipe.values), to_device(state["params"])
        return Planner(self.sim.for_users(), values, params, self.counts.samples)

    def _spend(self, phase: str, steps: int) -> None:
        """Pay for work, but keep back what cloning and scoring need."""
        n = self.counts
        self.ledger.reserve(
            steps + self.sim.horizon * (n.episodes * (1 + self.sim.num_actions * n.samples) + self._scored)
        )
        self.ledger.spend(phase, steps)

    @property
    def _scored(self) -> int:
        return self.sim.round_up(int(np.clip(self.ledger.max_steps // (8 * self.sim.horizon), 2, 256)))

    def _span(self, state: Recursion) -> float:
        """The range of returns. Each layer has its own, so that a constant in the rewards cancels."""
        assert state["pilot"] is not None
        return max(span(state["pilot"]), float(np.diff(state["bounds"]).max()))

    def _next_states(self, phase: str, state: Recursion, layer: int, pair: int) -> tuple[State, np.ndarray]:
        """`N_test` next states of one core pair, and which of them are live."""
        batch, core = self.counts.test, state["cores"][layer]
        if layer == 0:
            return jax.device_get(compiled.start_states(self.ledger.next_key(), self.sim, batch))
        self._spend(phase, batch)
        sources = take((core["states"], core["actions"]), np.full(batch, pair))
        states, live, faults = jax.device_get(
            compiled.next_states(self.ledger.next_key(), self.sim, *sources)
        )
        if faults.any():
            Fault.check(faults, layer - 1, self.sim.glimpse(take(core["states"], pair)))
        return states, live

    def _rollouts(
        self, phase: str, state: Recursion, planner: Planner, layer: int, states: State
    ) -> compiled.Rollouts:
        """Their widths are in thresholds."""
        self._spend(phase, self.counts.test * (self.sim.horizon - layer) * (1 + planner.steps_per_call))
        threshold, passing = self.epsilon * (self._span(state) or 1), passing_width(self.epsilon)
        if self.recipe.problem.pointwise:  # No core set is nearer to a draw than its noise.
            passing = max(passing, PASS)
        fitted = np.array([core["size"] > 0 for core in state["cores"]])
        where = states, np.int32(layer), fitted, np.float32(threshold / passing)
        found = jax.device_get(compiled.roll_out(self.ledger.next_key(), self.sim, planner, *where))
        for at, row in np.argwhere(found.faults)[:1]:
            Fault.check(found.faults[at, row], at, self.sim.glimpse(take(found.states, (at, row))))
        low, high = state["bounds"][layer]
        state["bounds"][layer] = min(low, found.returns.min()), max(high, found.returns.max())
        return found._replace(widths=found.widths / threshold)

    def test(self, state: Recursion, layer: int) -> int | None:
        """Test from every pair of this layer. Add the first that fails, and return its layer."""
        planner, cores = self.planner(state), state["cores"]
        for pair in range(int(cores[layer]["size"])):
            found = self._rollouts(
                "test", state, planner, layer, self._next_states("test", state, layer, pair)[0]
            )
            for episode in range(self.counts.test):
                for deeper in range(self.sim.horizon - 1, layer, -1):
                    widths = found.widths[deeper - 1, episode]
                    state["widths"][deeper - 1] = float(np.nan_to_num(widths.max(), nan=1e6, posinf=1e6))
                    if cores[deeper]["overflowed"] or (widths <= 1).all():
                        continue
                    action = np.argmin(widths <= 1, keepdims=True).astype(np.int32)
                    source = take(found.states, (deeper - 1, [episode]))
                    cores[deeper] = jax.device_get(_add(CoreSet(**cores[deeper]), source, action))._asdict()
                    if not cores[deeper]["overflowed"]:
                        return deeper
        return None

    def fit(self, state: Recursion, layer: int) -> None:
        """Regress the returns of planner rollouts on the next states of this layer's pairs."""
        n, planner, size = self.counts, self.planner(state), int(state["cores"][layer]["size"])
        if size == 0:
            return
        drawn, targets = [], np.zeros((n.capacity * n.regression // n.test, n.test), np.float32)
        mask = np.zeros(targets.shape, bool)
        for row in range(size * n.regression // n.test):
            states, mask[row] = self._next_states("fit", state, layer, row * n.test // n.regression)
            targets[row] = np.mean(
                [self._rollouts("fit", state, planner, layer, states).returns for _ in range(n.estimate)], 0
            )
            drawn.append(states)
        targets, mask = targets.reshape(n.capacity, -1), mask.reshape(n.capacity, -1)
        params, features, fitted = jax.device_get(self._regress(layer, concatenate(drawn), targets, mask))
        if (check := Traits.of(self.recipe.values).check) is not None:
            check(features[mask.ravel()], layer)
        for stacked, new in zip(jax.tree.leaves(state["params"]), jax.tree.leaves(params), strict=True):
            stacked[layer] = new
        errors = np.where(mask, targets - fitted.reshape(mask.shape), 0)
        beyond = np.abs(errors.mean(1)) - _RESIDUAL * errors.std(1) / n.regression**0.5
        state["residual"] = max(state["residual"], float(beyond.max()))

    def _audit(self, state: Recursion) -> int | None:
        """The first layer at which a pair gives two different draws, if any does."""
        sim, sizes = self.sim, [int(core["size"]) for core in state["cores"]]
        each = min(_AUDIT_STEPS, self.ledger.max_steps // 8) // (sum(sizes) * sim.num_actions)
        draws = int(np.clip(each, 2, _MOST_AUDIT_DRAWS))
        for layer, size in enumerate(sizes):
            for pair in range(size):
                states = self._next_states("test", state, layer, pair)[0]
                for row in range(self.counts.test if layer == 0 else 1):
                    self._spend("test", sim.num_actions * draws)
                    differs, fault = compiled.varies(self.ledger.next_key(), sim, take(states, row), draws)
                    if fault:
                        Fault.check(np.asarray(fault), layer, sim.glimpse(take(states, row)))
                    if differs:
                        return layer
        return None

    def step(self, state: Recursion) -> Info:
        pilot, stack = state["pilot"], state["stack"]
        assert pilot is not None
        if not state["cores"]:
            self._begin(state, pilot)
        if not stack or state["starved"]:
            return self._finish(state, pilot)
        layer = stack[-1]
        try:
            if (failed := self.test(state, layer)) is not None:
                # search(failed), then each layer above it down to layer + 1, then this search again
                stack.extend(range(layer + 1, failed + 1))
            elif len(stack) == 1 and pilot["deterministic"] and (noisy := self._audit(state)) is not None:
                pilot["deterministic"], pilot["rare"], state["cores"], state["residual"] = (
                    False,
                    True,
                    [],
                    0.0,
                )
                state["notes"].append(
                    f"A pair at layer {noisy} gave two different draws, so each now gets several."
                )
            else:
                self.fit(state, layer)
                stack.pop()
        except OutOfStepsError:
            state["starved"] = True
        return Info("search", layer, sum(int(core["size"]) for core in state["cores"]))

    def _finish(self, state: Recursion, pilot: Pilot) -> Info:
        planner, n, horizon = self.planner(state), self.counts, self.sim.horizon
        self.ledger.spend("clone", n.episodes * horizon * (1 + planner.steps_per_call))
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
        rounding = 1e-5 * np.abs(state["bounds"][0]).max()  # of float32, in the returns
        if any(core["overflowed"] for core in state["cores"]):
            status = Status.CORE_FULL
            message = f"A core set reached its capacity of {n.capacity} pairs. Raise core_size."
        elif blind or state["residual"] > _RESIDUAL * self.epsilon * self._span(state) + rounding:
            status = Status(Traits.of(self.recipe.values).misfit_status)
            message = "The class does not fit the returns, or tells no two states apart. Pass richer values."
        return Info("clone", horizon - 1, sum(pairs), record, status, message)

    def outcome(self, state: Recursion) -> Outcome:
        if state["policy"] is not None:
            policy = Policy.of(self.ledger.key, self.sim, self.recipe.policies, state["policy"])
            return Outcome(policy, self.planner(state), self.recipe.name)
        outcome = untrained(self.ledger, self.sim, self.recipe.name)
        return outcome._replace(planner=self.planner(state)) if state["cores"] else outcome
