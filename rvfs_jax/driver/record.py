"""All that the driver knows of a run, which is what a checkpoint holds."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple, TypedDict

from rvfs_jax.driver.baseline import Verdict
from rvfs_jax.driver.hazards import Hazard
from rvfs_jax.ledger import Ledger
from rvfs_jax.pytrees import PyTree
from rvfs_jax.scores import UNSCORED, Score
from rvfs_jax.stages import Row, Stop, Work


class Best(NamedTuple):
    """The policy that the run would return now."""

    policy: Any
    planner: Any = None
    score: Score = UNSCORED
    values: str = ""  # the name of the class that gave it
    schedule: str | None = None
    member: int | None = None  # a mixture's best
    stage: int | None = None  # its place in `Record.stages`; None if it is of an earlier version's learner
    state: PyTree = None  # that it came from, where no file could hold it
    compiled: bool = False  # that state is a compiled learner's
    was_returned: bool = False  # by a run that finished and has been resumed, so it stays until bettered
    costs: dict[str, Any] | None = None  # those of `score`: see `scores.as_data`
    is_within: bool = False  # a test has shown it to keep within the run's limits


class StageLog(TypedDict):
    """What builds a stage again, given the one before."""

    budget: list[Any]  # as it began
    config: dict[str, Any]
    preliminary: bool
    rows: list[Row]


@dataclasses.dataclass
class Record:
    """A run between two steps of its loop."""

    ledger: Ledger
    stages: list[StageLog] = dataclasses.field(default_factory=list)
    state: PyTree = None  # the learner's, which is never read here
    iteration: int = 0  # of the current stage
    work: Work | None = None  # its latest
    cost: int = 0  # the simulator steps of its most expensive iteration
    counts: dict[str, int] = dataclasses.field(default_factory=dict)
    rounds: list[Row] = dataclasses.field(default_factory=list)
    best: Best | None = None
    inherits: str | None = None  # the schedule of an earlier version's best policy, that it went on from
    random: Score | None = None  # of random play
    judged: int = 0  # the rounds that random play has been held against
    verdict: Verdict | None = None  # of the test against a baseline
    proven: tuple[Best, Verdict] | None = None  # what beat the baseline before a resume
    hazards: list[Hazard] = dataclasses.field(default_factory=list)
    risks: list[int] = dataclasses.field(default_factory=list)  # those of them that the learner is told of
    notes: list[str] = dataclasses.field(default_factory=list)
    warnings: list[str] = dataclasses.field(default_factory=list)
    stop: Stop | None = None  # set once the run has ended, which an interrupted one has not

    def reopen(self) -> None:
        """Let a run that has ended go on. What it gave back is not lost."""
        if self.stop is not None and self.best is not None:
            self.best = self.best._replace(was_returned=True)
            if self.verdict is not None and self.verdict["improved"]:
                self.proven = self.best, self.verdict
        self.stop = None

    def forget_stages(self) -> None:
        """Keep the steps, the history and the best policy, for a learner that has changed."""
        self.stages = []
        self.state = None
        self.iteration = 0
        self.work = None
        if self.proven is not None:
            self.proven = self.proven[0]._replace(stage=None, state=None), self.proven[1]
        if self.best is not None:
            self.best = self.best._replace(stage=None, state=None)
            self.inherits = self.best.schedule or self.best.values
