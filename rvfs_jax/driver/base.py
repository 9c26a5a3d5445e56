"""What the host loop asks of an algorithm, and the ledger that all of them spend from."""

from __future__ import annotations

import dataclasses
import enum
from typing import Any, NamedTuple, Protocol, runtime_checkable

import jax
import numpy as np
from jax import Array

from rvfs_jax.policies.actor import Actor
from rvfs_jax.policies.base import Constant, Policy
from rvfs_jax.policies.planner import Planner
from rvfs_jax.protocol import Simulator
from rvfs_jax.pytrees import storable


class Status(enum.StrEnum):
    """Why a run ended."""

    CONVERGED = "converged"
    STEP_BUDGET = "step_budget"
    ROUND_LIMIT = "round_limit"
    CORE_FULL = "core_full"
    STALLED = "stalled"
    POOR_FIT = "poor_fit"
    NO_MEMBER_FITS = "no_member_fits"
    INTERRUPTED = "interrupted"


class OutOfStepsError(Exception):
    """The next piece of work would pass `max_steps`. The host loop ends the run with what there is."""


_fold_in = jax.jit(jax.random.fold_in)


@storable
@dataclasses.dataclass
class Ledger:
    """A run's randomness and its account of simulator steps."""

    key: Array
    max_steps: int
    memory: int  # bytes that the run's arrays should stay within
    patient: bool = False  # the caller chose `max_steps`, so a run that stalls goes on to spend it
    keys_used: int = 0
    by_phase: dict[str, int] = dataclasses.field(default_factory=dict)
    kept_back: int = 0  # for the test against a baseline, which no algorithm may spend
    random: list[Any] | None = None  # the score of random play, as the host loop last measured it
    calls: int = 0  # the batched calls of the simulator that came one after another

    @property
    def steps(self) -> int:
        return sum(self.by_phase.values())

    @property
    def remaining(self) -> int:
        return self.max_steps - self.kept_back - self.steps

    def next_key(self) -> Array:
        self.keys_used += 1
        return _fold_in(self.key, np.uint32(self.keys_used))

    def next_rng(self) -> np.random.Generator:
        """Randomness for choices made on the host."""
        return np.random.default_rng(np.asarray(jax.random.key_data(self.next_key())))

    def reserve(self, steps: int) -> None:
        """Raise `OutOfStepsError` unless this many steps are left."""
        if steps > self.remaining:
            raise OutOfStepsError

    def spend(self, phase: str, steps: int, calls: int) -> None:
        """Count steps, padding included. Call it before the work, or `reserve` the most first."""
        self.reserve(steps)
        self.by_phase[phase] = self.by_phase.get(phase, 0) + int(steps)
        self.calls += int(calls)


class Searches(NamedTuple):
    """Those of a run so far."""

    made: int = 0
    found: int = 0  # a path that beat the policy
    steps: int = 0

    def text(self, simulator_steps: int) -> str:
        share = self.steps / max(simulator_steps, 1)
        made = f"{self.made:,} search{'es' * (self.made != 1)}"
        return f"{made} ({self.found:,} found a path, {share:.0%} of the steps)"


class Info(NamedTuple):
    """What one `step` did.

    `round` is set when a policy has been scored. It is JSON, with at least `return_mean` and `return_stderr`
    from fresh episodes. `scoring.metrics` gives all that RVFS reports.
    """

    phase: str
    layer: int = 0
    core_pairs: int = 0
    round: dict[str, Any] | None = None
    status: Status | None = None  # set by the last step
    message: str = ""
    searches: Searches | None = None


class Outcome(NamedTuple):
    """The best that a run has so far."""

    policy: Any
    planner: Any  # one that needs the simulator, or None
    values: str  # the name of the class that gave it
    best_policy: Policy | None = None  # a mixture's best member
    notes: tuple[str, ...] = ()  # what was chosen for the user, and why
    warnings: tuple[str, ...] = ()
    schedule: str | None = None  # of RVFS


@runtime_checkable
class Algorithm(Protocol):
    """Settings, as a frozen dataclass, with the three functions of a run.

    A state holds only arrays, JSON scalars, lists, tuples, dicts with string keys and `storable` types,
    so it can be checkpointed between any two steps. `step` may update it in place, should take seconds
    at most, and must leave it fit for `outcome` if the ledger raises.

    It is given a simulator whose actions are listed, unless its class sets `takes_any_task`. Then `step`
    also takes `baseline`, a policy to start from.
    """

    def init(self, ledger: Ledger, sim: Simulator) -> Any:
        """Check the settings against the problem and the memory. Makes no simulator step."""

    def step(self, state: Any, ledger: Ledger, sim: Simulator) -> tuple[Any, Info]: ...

    def outcome(self, state: Any, ledger: Ledger, sim: Simulator) -> Outcome: ...


def untrained(ledger: Ledger, sim: Simulator, values: str) -> Outcome:
    """The outcome of a run that stopped before its first policy: the first legal action."""
    warning = "The run ended before it had learnt a policy: this one takes the first legal action."
    if sim.endless or not sim.actions.single:
        kind, seen = sim.actions, sim.observe(sim.init(ledger.key))
        actor = Actor(None if sim.endless else sim.horizon, kind.num_actions, 1, kind.shape * kind.real)
        policy = Policy.of(
            ledger.key, sim, actor, actor.init(ledger.key, seen, 1) | {"dither": np.float32(0)}
        )
        return Outcome(
            policy,
            None,
            values,
            warnings=(warning.replace("first legal", "middle") if kind.real else warning,),
        )
    policy = Policy.of(ledger.key, sim, Constant(), np.zeros((sim.horizon, sim.num_actions), np.float32))
    return Outcome(policy, Planner(sim.for_users(), None, None, 1), values, warnings=(warning,))
