"""RVFS in the paper's order. The call stack is a list, so it can be stored and cannot overflow."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rvfs_jax.algorithms.base import Info, Ledger, Outcome, OutOfStepsError, Status, untrained
from rvfs_jax.algorithms.cloning import clone
from rvfs_jax.algorithms.pilot import Pilot
from rvfs_jax.algorithms.scoring import Score, run_episodes
from rvfs_jax.algorithms.sweep.plan import Footprint, Recipe, Settings
from rvfs_jax.kernels import batches
from rvfs_jax.kernels.core_set import CoreSet
from rvfs_jax.kernels.width import widths_of
from rvfs_jax.policies.base import Policy
from rvfs_jax.policies.planner import Planner
from rvfs_jax.protocol import Fault, Simulator, State
from rvfs_jax.pytrees import Bundle, PyTree, concatenate, pad, storable, take, to_device
from rvfs_jax.values.base import PASS, Regression


class Counts(NamedTuple):
    """The paper's sample counts, at sizes that can be run."""

    capacity: int  # M
    samples: int  # N_sim
    regression: int  # N_reg, a multiple of N_test
    test: int  # N_test
    estimate: int  # N_est
    episodes: int  # N_bc


@storable
@dataclasses.dataclass
class Recursion:
    """The state of the recursive schedule."""

    stack: list[int]  # the layers of the searches that are running or waiting, innermost last
    cores: list[CoreSet]
    params: PyTree  # [H, ...]
    widths: list[float]  # the widest of the last tests from each layer, in thresholds
    residual: float = 0.0
    span: float = 0.0  # of the returns seen
    starved: bool = False  # the steps ran out, so what there is gets cloned
    policy: PyTree = None


class _Rollouts(NamedTuple):
    returns: Array  # [B]
    states: State  # [H, B, ...]
    widths: Array  # [H, B, A]: into the next layer; infinite if that has no core pair yet
    faults: Array  # [H, B]


@jax.jit
def _roll(
    key: Array, sim: Simulator, planner: Planner, states: State, first: Array, fitted: Array, radius: Array
) -> _Rollouts:
    """Roll the planner out from `[B]` states at layer `first`, and take every action's width on the way."""
    assert planner.values is not None
    family, batch = planner.values.value, len(jax.tree.leaves(states)[0])

    def step(layer: Array, carry: tuple[State, _Rollouts]) -> tuple[State, _Rollouts]:
        states, out = carry
        deeper = jnp.minimum(layer + 1, sim.horizon - 1)

        def one(key: Array, state: State) -> tuple[State, Array, Array, Array]:
            planning, moving = jax.random.split(key)
            action, _, draws = planner.look(planning, sim.unpack(state), layer)
            widths = widths_of(draws, family, take(planner.params, deeper), radius, deeper - 1)
            widths = jnp.where(fitted[deeper], widths, jnp.inf).astype(jnp.float32)
            widths = jnp.where(sim.legal(state) & draws.live.any(1), widths, 0)
            moved = sim.step(moving, state, action)
            return moved.state, moved.reward, widths, jnp.maximum(moved.fault, draws.fault.max())

        moved, rewards, widths, faults = sim.map(
            one, jax.random.split(jax.random.fold_in(key, layer), batch), states
        )
        rows = jax.tree.map(lambda all_, x: all_.at[layer].set(x), tuple(out[1:]), (states, widths, faults))
        return moved, _Rollouts(out.returns + rewards, *rows)

    blank = _Rollouts(
        jnp.zeros(batch, jnp.float32),
        jax.tree.map(lambda x: jnp.broadcast_to(x, (sim.horizon, *x.shape)), states),
        jnp.zeros((sim.horizon, batch, sim.num_actions), jnp.float32),
        jnp.zeros((sim.horizon, batch), jnp.int32),
    )
    return jax.lax.fori_loop(first, jnp.int32(sim.horizon), step, (states, blank))[1]


@jax.jit
def _fit(
    key: Array, sim: Simulator, values: Bundle[Any], layer: Array, states: State, targets: Array, mask: Array
) -> tuple[PyTree, Array, Array]:
    """Least squares on `[pairs * draws]` states. Returns the parameters, features and fitted values."""
    family = values.value
    features = jax.vmap(lambda x: family.features(sim.observe(x), layer))(states)
    params = family.fit(key, Regression.of(features, targets, mask))
    return params, features, jax.vmap(lambda x: family.predict(params, x))(features)


@functools.partial(jax.jit, static_argnames="episodes")
def _clone(key: Array, planner: Planner, policies: Bundle[Any], episodes: int) -> PyTree:
    return clone(key, planner.sim, planner, policies.value, episodes).params


_add = jax.jit(CoreSet.add)


def _counts(settings: Settings, sim: Simulator, pilot: Pilot | None, dimension: int, episodes: int) -> Counts:
    if pilot is None or pilot.deterministic:
        test = 1 if pilot is None or pilot.fixed_start else 16
        usual = Counts(256, 1, test, test, 1, 1 if test == 1 else episodes)
    elif pilot.exact:
        usual = Counts(32, 32, 32, 16, 2, episodes)
    else:
        # A mean of n noisy draws is itself about sqrt(d / n) radii wide, which has to pass the test.
        usual = Counts(min(dimension + 4, 32), max(dimension, 8), max(4 * dimension, 32), 16, 1, episodes)
    test = sim.round_up(settings.num_test or usual.test)
    regression = -(-(settings.num_regression or usual.regression) // test) * test
    sizes = (settings.core_size or usual.capacity, settings.num_samples or usual.samples, regression, test)
    return Counts(*sizes, usual.estimate, settings.clone_episodes or usual.episodes)


def memory_needed(settings: Settings, sim: Simulator, bytes_: Footprint, pilot: Pilot | None = None) -> int:
    """Bytes for the recursion's arrays; before the pilot, the least that they can take."""
    n = _counts(settings, sim, pilot, bytes_.features // 4, 128)
    rows = n.capacity * n.regression
    draws = max(n.test, n.episodes) * (sim.num_actions * n.samples + sim.horizon)
    fitted = (
        min(rows, bytes_.features // 4) * bytes_.features
        if pilot and not pilot.exact
        else rows * bytes_.features
    )
    return (rows + draws) * sum(bytes_) + sim.horizon * (n.capacity * bytes_.state + fitted)


@dataclasses.dataclass(frozen=True)
class Recurser:
    """Takes a `Recursion` through one test, and the fit that may follow it, at each `step`."""

    ledger: Ledger
    sim: Simulator
    recipe: Recipe
    pilot: Pilot
    counts: Counts
    epsilon: float

    @staticmethod
    def of(
        ledger: Ledger, sim: Simulator, recipe: Recipe, settings: Settings, pilot: Pilot, bytes_: Footprint
    ) -> Recurser:
        counts = _counts(settings, sim, pilot, bytes_.features // 4, recipe.episodes)
        affordable = ledger.max_steps // (4 * sim.horizon * (1 + sim.num_actions * counts.samples))
        counts = counts._replace(episodes=int(np.clip(affordable, 1, counts.episodes)))
        return Recurser(ledger, sim, recipe, pilot, counts, settings.epsilon)

    def init(self) -> Recursion:
        n, horizon = self.counts, self.sim.horizon
        start = jax.device_get(batches.starts(self.ledger.next_key(), self.sim, n.test)[0])
        empty = jax.device_get(CoreSet.empty(take(start, 0), n.capacity))
        cores = [empty._replace(size=np.int32(1))] + [empty] * (
            horizon - 1
        )  # One pair stands for the start law.
        nothing = np.zeros((n.capacity, n.regression), np.float32)
        params = self._regress(0, start, nothing, nothing > 0)[0]
        params = jax.tree.map(lambda x: np.repeat(np.asarray(x)[None], horizon, 0), params)
        return Recursion([0], cores, params, [0.0] * horizon, span=self.pilot.span)

    def _regress(
        self, layer: int, states: State, targets: np.ndarray, mask: np.ndarray
    ) -> tuple[PyTree, Array, Array]:
        values = Bundle(self.recipe.values)
        return _fit(
            self.ledger.next_key(), self.sim, values, np.int32(layer), pad(states, mask.size), targets, mask
        )

    def planner(self, state: Recursion) -> Planner:
        return Planner(
            self.sim.for_users(), Bundle(self.recipe.values), to_device(state.params), self.counts.samples
        )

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

    def _next_states(self, phase: str, state: Recursion, layer: int, pair: int) -> tuple[State, np.ndarray]:
        """`N_test` next states of one core pair, and which of them are live."""
        batch, core = self.counts.test, state.cores[layer]
        if layer == 0:
            states, legal = batches.starts(self.ledger.next_key(), self.sim, batch)
        else:
            self._spend(phase, batch)
            sources = take((core.states, core.actions), np.full(batch, pair))
            states, legal, fault = batches.advance(self.ledger.next_key(), self.sim, *sources)
            Fault.check(fault, layer - 1)
        return jax.device_get(states), np.asarray(np.any(legal, 1))

    def _rollouts(
        self, phase: str, state: Recursion, planner: Planner, layer: int, states: State
    ) -> _Rollouts:
        self._spend(phase, self.counts.test * (self.sim.horizon - layer) * (1 + planner.steps_per_call))
        fitted, radius = (
            np.array([core.size > 0 for core in state.cores]),
            np.float32(self.epsilon * (state.span or 1) / PASS),
        )
        found = jax.device_get(
            _roll(self.ledger.next_key(), self.sim, planner, states, np.int32(layer), fitted, radius)
        )
        Fault.check_layers(found.faults)
        state.span = max(state.span, float(np.abs(found.returns).max()))
        return found._replace(widths=found.widths / (PASS * radius))

    def test(self, state: Recursion, layer: int) -> int | None:
        """Test from every pair of this layer. Add the first that fails, and return its layer."""
        planner = self.planner(state)
        for pair in range(int(state.cores[layer].size)):
            found = self._rollouts(
                "test", state, planner, layer, self._next_states("test", state, layer, pair)[0]
            )
            for episode in range(self.counts.test):
                for deeper in range(self.sim.horizon - 1, layer, -1):
                    widths, core = found.widths[deeper - 1, episode], state.cores[deeper]
                    state.widths[deeper - 1] = float(np.nan_to_num(widths.max(), nan=1e6, posinf=1e6))
                    if core.overflowed or (widths <= 1).all():
                        continue
                    action = np.argmin(widths <= 1, keepdims=True).astype(np.int32)
                    source = take(found.states, (deeper - 1, [episode]))
                    state.cores[deeper] = jax.device_get(_add(core, source, action))
                    if not state.cores[deeper].overflowed:
                        return deeper
        return None

    def fit(self, state: Recursion, layer: int) -> None:
        """Regress the returns of planner rollouts on the next states of this layer's pairs."""
        n, planner, size = self.counts, self.planner(state), int(state.cores[layer].size)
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
        if (check := getattr(self.recipe.values, "check", None)) is not None:
            check(features[mask.ravel()], layer)
        for stacked, new in zip(jax.tree.leaves(state.params), jax.tree.leaves(params), strict=True):
            stacked[layer] = new
        errors = np.where(mask, targets - fitted.reshape(mask.shape), 0)
        state.residual = max(
            state.residual, float((np.abs(errors.mean(1)) - 5 * errors.std(1) / n.regression**0.5).max())
        )

    def step(self, state: Recursion) -> Info:
        if not state.stack or state.starved:
            return self._finish(state)
        layer = state.stack[-1]
        try:
            failed = self.test(state, layer)
            if failed is None:
                self.fit(state, layer)
                state.stack.pop()
            else:  # search(failed), then each layer above it down to layer + 1, then this search again
                state.stack.extend(range(layer + 1, failed + 1))
        except OutOfStepsError:
            state.starved = True
        return Info("search", layer, sum(int(core.size) for core in state.cores))

    def _finish(self, state: Recursion) -> Info:
        planner, n, horizon = self.planner(state), self.counts, self.sim.horizon
        self.ledger.spend("clone", n.episodes * horizon * (1 + planner.steps_per_call))
        state.policy = jax.device_get(
            _clone(self.ledger.next_key(), planner, Bundle(self.recipe.policies), n.episodes)
        )
        score = Score.of(
            run_episodes(self.ledger, self.sim, self.outcome(state).policy, self._scored).returns
        )
        pairs = [int(core.size) for core in state.cores]
        record = {
            "return_mean": score.mean,
            "return_stderr": score.stderr,
            "values": self.recipe.name,
            "core_pairs": pairs,
            "widths": state.widths,
        }
        blind = not self.pilot.exact and self.pilot.moves and horizon > 1 and pairs[1] <= 1
        if state.starved:
            raise OutOfStepsError
        if any(core.overflowed for core in state.cores):
            ending = (
                Status.CORE_FULL,
                f"A core set reached its capacity of {n.capacity} pairs. Raise core_size.",
            )
        elif blind or state.residual > 5 * self.epsilon * state.span:
            status = Status(getattr(self.recipe.values, "misfit_status", Status.POOR_FIT))
            ending = (
                status,
                "The class does not fit the returns, or tells no two states apart. Pass richer values.",
            )
        else:
            ending = Status.CONVERGED, "The outermost search returned with every test passed."
        return Info("clone", horizon - 1, sum(pairs), record, *ending)

    def outcome(self, state: Recursion) -> Outcome:
        if state.policy is None:
            return untrained(self.ledger, self.sim, self.recipe.name)._replace(planner=self.planner(state))
        policy = Policy.of(self.ledger.key, self.sim, self.recipe.policies, state.policy)
        return Outcome(policy, self.planner(state), self.recipe.name)
