"""What the driver and a learner know of each other. A run is a chain of stages, and each is a learner."""

from __future__ import annotations

import enum
import sys
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple, Protocol, runtime_checkable

import jax
import numpy as np
from jax import Array
from jax.tree_util import Partial

from rvfs_jax.ledger import Rewards
from rvfs_jax.pytrees import Bundle, PyTree

Row = dict[str, Any]
"""The metrics of one policy that was scored."""


@runtime_checkable
class Learner(Protocol):
    """A run as pure functions. `train` takes any such object in place of an algorithm.

    `train(key, ...)` starts from `init(fold_in(key, 1))`, and gives step `i` the key
    `fold_in(fold_in(key, 2), i)`. The manual's page on learners has the optional members: `compiled`,
    `after`, `adopt`, `config` and `planner`.
    """

    @property
    def iterations(self) -> int:
        """How often to call `step`."""

    def init(self, key: Array) -> PyTree:
        """The first state: a pytree of arrays."""

    def step(self, key: Array, state: PyTree) -> tuple[PyTree, Any]:
        """The next state, and a dict or a named tuple of arrays that has `simulator_steps`."""

    def policy(self, state: PyTree) -> Any:
        """A `Policy`; or `jax.tree_util.Partial(function, *arrays)`, of `(obs, layer, legal)`."""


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


class Stop(NamedTuple):
    """What a learner's `after` gives to end the run. The first four fields go to its `Result`."""

    status: Status
    message: str = ""
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    doubts_policy: bool = False  # the values promise far more, so the planner should be scored beside it


class Budget(NamedTuple):
    """The run's simulator steps and memory, as a learner begins.

    Attributes:
        remaining: the steps for learning and for scores.
        spent: the steps so far.
        max_steps: the run's.
        is_given: False if `max_steps` is only the default's cap.
        memory: the bytes that the run's arrays should stay within.
        episode_steps: the most that one scored episode takes.
    """

    remaining: int
    spent: int
    max_steps: int
    is_given: bool
    memory: int
    episode_steps: int

    def raised(self, earlier: Budget) -> bool:
        """Whether a resume has given the run more steps since."""
        return self.max_steps > earlier.max_steps

    @property
    def hindsight_steps(self) -> int:
        """For the last test of whether the policy lacks memory. A small budget has none."""
        steps = min(self.max_steps // 50, 30_000)
        return steps if steps >= 2000 else 0

    def ran_out(self) -> Stop:
        message = f"The budget of {self.max_steps:,} simulator steps ran out. Raise max_steps (--max-steps)."
        return Stop(Status.STEP_BUDGET, message)


NOMINAL_STEPS = 3_000_000
"""What a run plans for where the caller gives no budget."""

UNTIL_IT_ENDS = sys.maxsize
"""The `iterations` of a stage that says itself when it is over."""

UNTRAINED = "The run ended before it had learnt a policy: this one takes the {} action."


class Scoring(NamedTuple):
    """How a stage asks to be scored. It has left the steps for that."""

    batch: int  # episodes played at once; a point before the last gets one batch
    points: int = 1  # evenly spaced, with the last at the stage's end
    last_batches: int = 1
    last_policies: int = 1  # the most that `review` offers there
    rematch_batches: int = 1
    limit_episodes: int = 0  # for holding the last policy to the limits on costs

    def episodes_left(self, scored: int) -> int:
        """The most that the points after the first `scored` take, with a rematch at the last."""
        last = self.last_policies * self.last_batches + 2 * self.rematch_batches
        return self.batch * (self.points - 1 - scored + last) + self.limit_episodes


class Work(NamedTuple):
    """All that the driver reads of a call of `step`, or of a chunk of compiled calls."""

    steps_by_phase: dict[str, int]
    calls: int
    metrics: Mapping[str, Any] = MappingProxyType({})  # JSON for the row, if a score follows
    details: Mapping[str, Any] = MappingProxyType({})  # for `after` alone: JSON and NumPy arrays
    counts: Mapping[str, int] = MappingProxyType({})  # summed over the run
    fresh_returns: np.ndarray | None = None  # of the policy, in place of the driver's own episodes
    margin: float = 0.0  # by how much an earlier policy must be shown better, to be kept in place of this
    provisional: bool = False  # its policy may be kept, but it is no round of the run's history
    ends_stage: bool = False  # before its `iterations` are made
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    rewards: Rewards | None = None
    blowups: int = 0  # the episodes that ended in a NaN
    layer: int = 0  # for a progress line, as is the next
    core_pairs: int = 0


class Stage:
    """A `Learner` with every optional member filled in. The built-in algorithms subclass it."""

    iterations: int = 1
    compiled: bool = False  # if so, `step` is a `jax.tree_util.Partial`, which is called in chunks
    phase: str = "learner"
    scoring: Scoring | None = None  # None leaves it to the driver, which then also watches the budget
    continues: bool = False  # it begins with `adopt`, and not with `init`
    preliminary: bool = False  # it only gathers facts, so the next stage gets the keys of a first
    holds_code: bool = False  # no file could hold its policy or its planner, so the best state is kept
    yields_to_risk: bool = False  # the run may begin again from its best policy, knowing a rare loss
    may_lack_memory: bool = False  # if the run ends here, its policy is tested for that
    notes: tuple[str, ...] = ()  # what was chosen for the caller as it began

    @property
    def config(self) -> dict[str, Any]:
        """JSON that tells this stage from any other, with the `values` and `schedule` of its results.

        A resume builds the stages again from their rows, and starts afresh from the best policy if one now
        differs. So a change to a stage's state or details needs only a new `version` here.
        """
        raise NotImplementedError

    def init(self, key: Array) -> PyTree:
        """Unless `compiled`, a state is made of dicts, lists, tuples, scalars and arrays."""
        return None

    def state_shapes(self, key: Array) -> PyTree:
        """Of a `compiled` stage's state, for a resume."""
        return jax.eval_shape(self.init, key)

    def adopt(self, key: Array, state: PyTree) -> PyTree:
        """This stage's first state, from the last stage's."""
        return state

    def warm_start(self, key: Array, policy: Any) -> PyTree:
        """As `init`, going on from the best policy of an earlier version's run if it can."""
        return self.init(key)

    def step(self, key: Array, state: PyTree) -> tuple[PyTree, Any]:
        """Unless `compiled`, it leaves `state` as it was, so that a signal can drop the call."""
        raise NotImplementedError

    def digest(self, info: Any) -> Work:
        """From what `step` gave: if `compiled`, a dict of NumPy arrays that lead with the chunk's axis."""
        return info

    def policy(self, state: PyTree) -> Any:
        """None if there is none to score."""
        return None

    def review(self, key: Array, state: PyTree, work: Work, rows: Sequence[Row], last: bool) -> Review:
        """What to score now. `rows` are this stage's so far, and `work.counts` are the run's."""
        policy = self.policy(state)
        return Review([] if policy is None else [policy], work)

    def planner(self, state: PyTree) -> Any:
        return None

    def best_member(self, state: PyTree) -> int | None:
        """Of a policy that is a mixture."""
        return None

    def after(self, rows: Sequence[Row], budget: Budget) -> Stage | Stop:
        """The next stage. It depends on its arguments alone, and steps nothing.

        Beside its metrics, a row has `details`, and the run's `best_score` and `random_score` as lists.
        """
        raise NotImplementedError


class Review(NamedTuple):
    policies: list[Any]  # another than the first is taken only if it is shown better
    work: Work


def compiled_step(learner: Learner, revision: str = "") -> Partial:
    """A pure learner's `step` as a pytree, so that learners which differ only in arrays compile once."""
    return Partial(_step, Bundle(learner, revision))


def _step(learner: Bundle[Learner], key: Array, state: PyTree) -> tuple[PyTree, Any]:
    return learner.value.step(key, state)


def as_dict(info: Any) -> dict[str, Any]:
    """The `info` of a learner's `step`."""
    info = info._asdict() if hasattr(info, "_asdict") else info
    if not (isinstance(info, dict) and "simulator_steps" in info):
        raise ValueError("A learner's step must give (state, info), where info has simulator_steps.")
    return info
