"""RVFS.bc: the settings, and which schedule they ask for."""

from __future__ import annotations

import dataclasses
from typing import Any, ClassVar, Literal

import jax

from rvfs_jax.algorithms.stream import Stream
from rvfs_jax.auto import Race
from rvfs_jax.checks import check_count
from rvfs_jax.compat import migration
from rvfs_jax.driver.base import Info, Ledger, Outcome, Status
from rvfs_jax.driver.plans import Settings
from rvfs_jax.driver.recursion import Recursive
from rvfs_jax.driver.sweep import Sweep
from rvfs_jax.policies.base import PolicyClass
from rvfs_jax.protocol import Simulator
from rvfs_jax.values.base import ValueClass

_SIZES = ("core_size", "num_samples", "num_regression", "num_test", "clone_episodes")


@dataclasses.dataclass(frozen=True)
class RVFS:
    """Recursive value function search, then behaviour cloning.

    A size left at None starts from what a pilot measures and grows when the tests ask for it.

    Args:
        values: the value class. None picks from `Nearest`, `Linear` and `Neural`, and says which.
        policies: the policy class. None takes the one that goes with the value class.
        schedule: "sweep" lists the states of each layer. "stream" searches and trains one actor, and suits
            simulators where no state is met twice. "recursive" is the paper's order, and costs far more
            steps. None chooses between the first two as the run goes, or takes the sweep if a class or a size
            is set.
        epsilon: the accuracy to aim for, as a share of the range of returns.
        core_size: the most states (in the recursion, pairs) that one layer's core set may hold. The
            stream has one core set for all layers.
        num_samples: `N_sim`, the draws for one backup.
        num_regression: `N_reg`, the next states of a core pair. A sweep may give a pair more.
        num_test: `N_test`, the episodes along which every action is tested.
        clone_episodes: `N_bc`, the episodes for cloning.
        stationary: say that nothing depends on the layer, so that draws are shared across layers. None
            reads the environment's own `stationary`.
        max_rounds: stop after this many scored rounds. With 1, no size grows.
        search: whether the stream may search. By default it decides how much to.
        sees: "observation" forbids the stream's search to read the simulator's state. Nothing else reads it.
        curve_points: how often the stream's policy is scored; by default 10 times in a budget.
    """

    values: ValueClass | None = None
    policies: PolicyClass | None = None
    schedule: Literal["sweep", "stream", "recursive"] | None = None
    epsilon: float = 0.02
    core_size: int | None = None
    num_samples: int | None = None
    num_regression: int | None = None
    num_test: int | None = None
    clone_episodes: int | None = None
    stationary: bool | None = None
    max_rounds: int | None = None
    search: bool | None = None
    sees: Literal["state", "observation"] | None = None
    curve_points: int | None = None

    takes_any_task: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if any(isinstance(value, jax.core.Tracer) for value in vars(self).values()):
            raise ValueError(
                "A setting of RVFS cannot be traced. To vmap over one, build rvfs.learner for each value and "
                "stack the learners, which are pytrees."
            )
        if self.schedule not in (None, "sweep", "stream", "recursive"):
            raise ValueError(
                f'schedule must be "sweep", "stream", "recursive" or None, not {self.schedule!r}.'
            )
        self._stream()  # It checks the settings that it takes.
        for name in (*_SIZES, "max_rounds"):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name), 1 << 30)
        for name, protocol, methods in (
            ("values", ValueClass, "features, fit, predict and width"),
            ("policies", PolicyClass, "features, fit and scores"),
        ):
            given = getattr(self, name)
            if given is not None and (isinstance(given, type) or not isinstance(given, protocol)):
                raise ValueError(
                    f"{name} must be an object with {methods}, such as rvfs.{name}.Linear(), not {given!r}."
                )
        if self.schedule == "stream" and (unused := [name for name in self._named() if name != "core_size"]):
            raise ValueError(
                f"{unused[0]} is a setting of the sweep. The stream has a network of its own and sizes its "
                f'work by max_steps, so leave {unused[0]} out or set schedule="sweep".'
            )

    def _named(self) -> list[str]:
        """The classes and sizes that the caller has set."""
        return [name for name in ("values", "policies", *_SIZES) if getattr(self, name) is not None]

    def _settings(self, sim: Simulator) -> Settings:
        stationary = (
            getattr(sim.env.value, "stationary", False) if self.stationary is None else self.stationary
        )
        sizes = {name: getattr(self, name) and int(getattr(self, name)) for name in _SIZES}
        return Settings(float(self.epsilon), stationary=bool(stationary), **sizes)

    def _stream(self) -> Stream:
        return Stream(
            search=self.search,
            sees=self.sees,
            core_size=self.core_size,
            epsilon=self.epsilon,
            curve_points=self.curve_points,
        )

    def _runner(self, sim: Simulator, state: Any = None) -> tuple[Any, Simulator]:
        """The schedule, and the simulator as it takes it."""
        stream = self._stream()
        sweep = Sweep(self.values, self.policies, self._settings(sim))
        if self.schedule in ("stream", "recursive"):
            return (stream, sim) if self.schedule == "stream" else (Recursive(sweep), sim.listed())
        # A run that began as a plain sweep, as all of format 1's defaults did, resumes as one.
        if self.schedule or self._named() or (state is not None and "turn" not in state):
            return sweep, sim.listed()
        return Race(sweep, stream), sim

    def _upgraded(self, state: Any, ledger: Ledger, sim: Simulator) -> Any:
        """Today's form of a state from a checkpoint of format 1."""
        sweep = Sweep(self.values, self.policies, self._settings(sim))
        if isinstance(state, dict):
            old = state.get("sweep")
            return {**state, "sweep": migration.search(old, sweep, ledger, sim)} if old else state
        if self.schedule == "recursive":
            return migration.recursion(state, sim)
        return migration.search(state, sweep, ledger, sim)

    def init(self, ledger: Ledger, sim: Simulator) -> Any:
        runner, sim = self._runner(sim)
        return runner.init(ledger, sim)

    def step(self, state: Any, ledger: Ledger, sim: Simulator, baseline: Any = None) -> tuple[Any, Info]:
        runner, sim = self._runner(sim, state)
        state, info = runner.step(state, ledger, sim, *[baseline] * isinstance(runner, Stream | Race))
        if self.max_rounds and info.round is not None:
            state["scored"] = state.get("scored", 0) + 1
            if state["scored"] >= self.max_rounds and info.status is None:
                message = f"It stopped at max_rounds={self.max_rounds}. To go on, raise it (--max-rounds)."
                info = info._replace(status=Status.ROUND_LIMIT, message=message)
        return state, info

    def outcome(self, state: Any, ledger: Ledger, sim: Simulator) -> Outcome:
        runner, sim = self._runner(sim, state)
        return runner.outcome(state, ledger, sim)
