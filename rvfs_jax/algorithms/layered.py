"""The schedules that fit one function for each layer: the sweep and the recursion."""

from __future__ import annotations

import dataclasses
import math

import jax

from rvfs_jax.algorithms import defaults, recursion
from rvfs_jax.algorithms.base import Info, Ledger, Outcome, untrained
from rvfs_jax.algorithms.pilot import Pilot, look_closer, run_pilot
from rvfs_jax.algorithms.sweep.plan import Footprint, Plan, Recipe, Settings, memory_needed
from rvfs_jax.algorithms.sweep.rounds import Sweeper
from rvfs_jax.algorithms.sweep.state import Search
from rvfs_jax.checks import TooLargeError
from rvfs_jax.features import fitted_to
from rvfs_jax.policies.base import Policy, PolicyClass, observation_spec
from rvfs_jax.protocol import Simulator
from rvfs_jax.pytrees import storable
from rvfs_jax.values.base import ValueClass


@storable
@dataclasses.dataclass
class RVFSState:
    """A run of RVFS between two steps."""

    footprints: dict[str, Footprint]
    shapes: list[list[int]]  # of the observation's leaves
    pilot: Pilot | None = None
    search: Search | None = None
    recursion: recursion.Recursion | None = None
    values: str = ""
    notes: list[str] = dataclasses.field(default_factory=list)

    @property
    def dimension(self) -> int:
        return sum(math.prod(shape) for shape in self.shapes)


@dataclasses.dataclass(frozen=True)
class Layered:
    """The pilot, then the sweep or the recursion, as an algorithm for the host loop. See `RVFS`."""

    values: ValueClass | None
    policies: PolicyClass | None
    schedule: str
    epsilon: float
    core_size: int | None
    num_samples: int | None
    num_regression: int | None
    num_test: int | None
    clone_episodes: int | None
    stationary: bool | None

    def _settings(self, sim: Simulator) -> Settings:
        stationary = (
            getattr(sim.env.value, "stationary", False) if self.stationary is None else self.stationary
        )
        sizes = (self.core_size, self.num_samples, self.num_regression, self.num_test, self.clone_episodes)
        return Settings(float(self.epsilon), *sizes, bool(stationary))

    def _recipes(self, state: RVFSState, sim: Simulator) -> dict[str, Recipe]:
        observation = [jax.ShapeDtypeStruct(shape, "float32") for shape in state.shapes]
        rules = fitted_to(self.policies, observation)
        return {
            name: defaults.recipe(
                name, family, rules, state.pilot, state.footprints[name], sim, self.core_size
            )
            for name, family in defaults.candidates(self.values, observation).items()
        }

    def init(self, ledger: Ledger, sim: Simulator) -> RVFSState:
        observation = [jax.ShapeDtypeStruct(*leaf) for leaf in observation_spec(ledger.key, sim)]
        families = defaults.candidates(self.values, observation)
        footprints = {name: defaults.footprint(ledger.key, sim, family) for name, family in families.items()}
        state = RVFSState(footprints, [list(leaf.shape) for leaf in observation])
        state.values, recipe = next(iter(self._recipes(state, sim).items()))
        bytes_ = state.footprints[state.values]
        sites = max(min(16, recipe.max_sites), 0 if recipe.pointwise else 4 * (self.num_regression or 0))
        smallest = Plan(state.values, False, False, False, sites, sites, 4, 4, self.clone_episodes or 16)
        needed = memory_needed(smallest, recipe, sim, bytes_)
        if self.schedule == "recursive":
            needed = max(needed, recursion.memory_needed(self._settings(sim), sim, bytes_))
        refuse_memory(needed, ledger, sim, bytes_)
        return state

    def step(self, state: RVFSState, ledger: Ledger, sim: Simulator) -> tuple[RVFSState, Info]:
        if (pilot := state.pilot) is None:
            return state, self._run_pilot(state, ledger, sim)
        if state.recursion is not None:
            return state, self._recurser(state, ledger, sim).step(state.recursion)
        assert state.search is not None
        if not state.search.tracks:
            look_closer(pilot, ledger, sim, state.dimension)
            state.search.tracks = defaults.tracks(list(state.footprints), pilot, state.dimension)
        return state, self._sweeper(state, ledger, sim).step(state.search)

    def _sweeper(self, state: RVFSState, ledger: Ledger, sim: Simulator) -> Sweeper:
        assert state.pilot is not None
        return Sweeper(
            ledger, sim, state.pilot, self._settings(sim), self._recipes(state, sim), state.footprints
        )

    def _recurser(self, state: RVFSState, ledger: Ledger, sim: Simulator) -> recursion.Recurser:
        assert state.pilot is not None
        recipe, bytes_ = self._recipes(state, sim)[state.values], state.footprints[state.values]
        return recursion.Recurser.of(ledger, sim, recipe, self._settings(sim), state.pilot, bytes_)

    def _run_pilot(self, state: RVFSState, ledger: Ledger, sim: Simulator) -> Info:
        dimension = state.dimension
        state.pilot = pilot = run_pilot(ledger, sim, dimension)
        if self.schedule == "recursive":
            state.values = defaults.recursion_class(pilot) if self.values is None else state.values
            bytes_ = state.footprints[state.values]
            refuse_memory(
                recursion.memory_needed(self._settings(sim), sim, bytes_, pilot), ledger, sim, bytes_
            )
            state.recursion = self._recurser(state, ledger, sim).init()
        else:
            state.search = Search(defaults.tracks(list(state.footprints), pilot, dimension))
            state.values = state.search.tracks[0].name
        choice = f" It chose {state.values}." if self.values is None else ""
        state.notes.append(f"The pilot found that {pilot.describe()}.{choice}")
        return Info("pilot")

    def outcome(self, state: RVFSState, ledger: Ledger, sim: Simulator) -> Outcome:
        return self._best(state, ledger, sim)._replace(schedule=self.schedule)

    def _best(self, state: RVFSState, ledger: Ledger, sim: Simulator) -> Outcome:
        if state.recursion is not None:
            return (
                self._recurser(state, ledger, sim).outcome(state.recursion)._replace(notes=tuple(state.notes))
            )
        if state.search is None or state.search.best is None:
            return untrained(ledger, sim, state.values)._replace(notes=tuple(state.notes))
        best, notes = state.search.best, state.notes + state.search.notes
        recipe = self._recipes(state, sim)[best.plan.recipe]
        tried = [track.name for track in state.search.tracks if track.plan is not None]
        if len(tried) > 1:
            notes.append(f"Of {', '.join(tried)}, the best return on fresh episodes came from {recipe.name}.")
        planner = self._sweeper(state, ledger, sim).planner(best)
        policy = Policy.of(ledger.key, sim, recipe.policies, best.policy)
        return Outcome(policy, planner, recipe.name, notes=tuple(notes), warnings=state.search.warnings)


def refuse_memory(needed: int, ledger: Ledger, sim: Simulator, bytes_: Footprint) -> None:
    if needed > ledger.memory:
        raise TooLargeError(
            f"This run needs at least {needed / 2**30:,.3g} GiB for {sim.horizon:,} layers and "
            f"{sim.num_actions:,} actions, with {bytes_.state:,} bytes a state, but memory allows "
            f"{ledger.memory:,} bytes. Raise memory (--memory-gib), "
            "or lower the horizon, the size of a state or the sample counts."
        )
