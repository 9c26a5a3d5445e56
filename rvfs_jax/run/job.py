"""What the runs of one call share."""

from __future__ import annotations

import dataclasses
import threading
from collections.abc import Callable, Sequence
from typing import Any, Literal

from rvfs_jax.protocol import Simulator
from rvfs_jax.run.progress import Progress

DEFAULT_MAX_STEPS = 50_000_000
DEFAULT_MAX_HOST_STEPS = 10_000_000

MOST_STEPS = 10**12
"""A larger budget is as good as none, and would overflow the stream's count of iterations."""


@dataclasses.dataclass(frozen=True)
class Job:
    env: Any
    sim: Simulator  # of `env`, as it was when the call began
    algorithm: Any  # built-in settings, or a `Learner`
    max_steps: int | None
    memory: int
    devices: Sequence[Any]
    resume: bool
    checkpoint_seconds: float
    scores: Literal["none", "policy", "both"]  # after training: of the policy, and of the planner too
    episodes: int | None  # of the policy's; None for the usual number
    progress: Callable[[Progress], Any] | None
    callback: Callable[[int, dict[str, Any], Any], Any] | None  # of the run's index, a row and its policy
    stop: threading.Event
    baseline: Any = None
    limits: dict[str, float] | None = None  # on costs
    held_out: Simulator | None = None
    has_eval_env: bool = False  # if not, a held-out simulator is from the environment's `for_evaluation`

    @property
    def on_host(self) -> bool:
        return bool(getattr(self.env, "host", False))

    @property
    def usual_steps(self) -> int:
        """The budget of a run that is given none."""
        return DEFAULT_MAX_HOST_STEPS if self.on_host else DEFAULT_MAX_STEPS
