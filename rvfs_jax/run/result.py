"""What a run gives back."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Any

from rvfs_jax.scores import Score, as_data
from rvfs_jax.stages import Status


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Result:
    """The end of a run. After a resume, the steps, rounds and times are those of the whole run.

    Attributes:
        policy: executable, as `policy(obs, layer, legal=None)`; or SimGolf's mixture of such.
        best_policy: a mixture's best member, and otherwise `policy`.
        planner: `planner(key, state, layer)`, which needs the simulator; or None.
        status: why the run ended.
        message: the same in words, with the remedy if it ended early.
        simulator_steps: every step of training, padding included.
        steps_by_phase: the same, by phase.
        values: the name of the value class.
        notes: what was chosen for the caller, and why.
        warnings: what also went through `warnings.warn`.
        rounds: the metrics of each policy that was scored on the way.
        seconds: the wall time of training, compilation included.
        compile_seconds: the part spent tracing, lowering and compiling.
        seconds_by_phase: the rest.
        devices: how many did the work.
        score: of `policy` on fresh episodes after training; set with a `run_dir`, `limits` or `eval_env`,
            or with no end. It is played on the held-out simulator, if there is one.
        planner_score: likewise. Neither counts in `simulator_steps`.
        run_dir: the folder, if all of the result reached it.
        schedule: the one that gave the policy, if the algorithm is RVFS.
        memory_bytes: the most that the run's own arrays held between two steps.
        random_score: of uniformly random legal actions; None if the budget was too small.
        baseline_score: in the paired test, if there was a baseline and a budget to test it.
        gain: of the learnt policy over the baseline there, with its 95% `interval`.
        improved: whether that gain was shown, or the learnt policy alone keeps within the limits. If not,
            `policy` is the baseline.
        simulator_calls: the batched calls that came one after another, which set an accelerator's time.
        limits: those on costs that the run was given.
        within_limits: whether fresh episodes showed `policy` to keep within them; None if there are none.
        training_score: beside a held-out `score`, the same on the simulator that it was trained on.
    """

    policy: Any
    best_policy: Any
    planner: Any
    status: Status
    message: str
    simulator_steps: int
    steps_by_phase: dict[str, int]
    values: str
    notes: tuple[str, ...]
    warnings: tuple[str, ...]
    rounds: tuple[dict[str, Any], ...]
    seconds: float
    compile_seconds: float
    seconds_by_phase: dict[str, float]
    devices: int
    score: Score | None = None
    planner_score: Score | None = None
    run_dir: Path | None = None
    schedule: str | None = None
    memory_bytes: int = 0
    random_score: Score | None = None
    baseline_score: Score | None = None
    gain: Score | None = None
    improved: bool | None = None
    simulator_calls: int = 0
    limits: dict[str, float] | None = None
    within_limits: bool | None = None
    training_score: Score | None = None

    def summary(self) -> dict[str, Any]:
        """Everything but the policies and the rounds, as plain data."""
        scores = {
            f"{prefix}{name}": None if score is None else getattr(score, field)
            for prefix, score in (
                ("", self.score),
                ("planner_", self.planner_score),
                ("random_", self.random_score),
                *([("baseline_", self.baseline_score), ("gain_", self.gain)] * (self.improved is not None)),
                *([("training_", self.training_score)] if self.training_score else []),
            )
            for name, field in (
                ("return_mean", "mean"),
                ("return_stderr", "stderr"),
                ("episodes", "episodes"),
            )
        }
        costs = {
            f"{prefix}costs": as_data(score.costs)
            for prefix, score in (("", self.score), ("baseline_", self.baseline_score))
            if score is not None and score.costs
        }
        limits = {} if self.limits is None else {"limits": self.limits, "within_limits": self.within_limits}
        plain = (
            "simulator_steps",
            "simulator_calls",
            "seconds",
            "compile_seconds",
            "devices",
            "values",
            "schedule",
            "memory_bytes",
        )
        return {
            "status": str(self.status),
            "message": self.message,
            **scores,
            **costs,
            **limits,
            **(
                {}
                if self.improved is None
                else {"improved": self.improved, "gain_interval": self.gain and list(self.gain.interval)}
            ),
            **{name: getattr(self, name) for name in (*plain, "steps_by_phase", "seconds_by_phase")},
            "notes": list(self.notes),
            "warnings": list(self.warnings),
        }

    def __repr__(self) -> str:
        return (
            f"Result(status={str(self.status)!r}, simulator_steps={self.simulator_steps}, "
            f"policy={self.policy!r}, message={self.message!r})"
        )
