"""The host loop."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
from jax import Array

from rvfs_jax.algorithms.base import Algorithm, Ledger, OutOfStepsError, Status
from rvfs_jax.checks import check_count, check_key, check_shapes, check_start
from rvfs_jax.policies.planner import Planner
from rvfs_jax.protocol import Environment, Simulator

DEFAULT_MAX_STEPS = 50_000_000
DEFAULT_MAX_HOST_STEPS = 10_000_000
DEFAULT_MEMORY = 2 << 30


@dataclasses.dataclass(frozen=True)
class Result:
    """What `train` returns."""

    policy: Any
    best_policy: Any
    planner: Planner | None
    status: Status
    message: str
    simulator_steps: int
    steps_by_phase: dict[str, int]
    values: str
    notes: tuple[str, ...]
    warnings: tuple[str, ...]
    rounds: tuple[dict[str, Any], ...]


def train(
    key: Array,
    env: Environment,
    algorithm: Algorithm | None = None,
    *,
    max_steps: int | None = None,
    callback: Any = None,
) -> Result:
    """Learn a policy for `env`."""
    check_key(key)
    check_shapes(key, env)
    if max_steps is not None:
        check_count("max_steps", max_steps)
    if algorithm is None:
        from rvfs_jax.algorithms.rvfs import RVFS

        algorithm = RVFS()
    sim = Simulator.of(env).for_training(key)
    default = DEFAULT_MAX_HOST_STEPS if getattr(env, "host", False) else DEFAULT_MAX_STEPS
    ledger = Ledger(
        jax.numpy.asarray(key), max_steps or default, DEFAULT_MEMORY, patient=max_steps is not None
    )
    state = algorithm.init(ledger, sim)
    check_start(key, sim)
    status, message, rounds = None, "", []
    while status is None:
        try:
            state, info = algorithm.step(state, ledger, sim)
        except OutOfStepsError:
            status, message = (
                Status.STEP_BUDGET,
                f"The budget of {ledger.max_steps:,} simulator steps ran out. Raise max_steps (--max-steps).",
            )
            break
        status, message = info.status, info.message
        if info.round is not None:
            rounds.append({"simulator_steps": ledger.steps, **info.round})
            if callback:
                callback(rounds[-1])
    out = algorithm.outcome(state, ledger, sim)
    return Result(
        out.policy,
        out.best_policy or out.policy,
        out.planner,
        status,
        message,
        ledger.steps,
        ledger.by_phase,
        out.values,
        out.notes,
        out.warnings,
        tuple(rounds),
    )
