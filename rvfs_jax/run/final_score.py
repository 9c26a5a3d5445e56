"""The scores that follow training: the policy's, and the planner's beside it."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable
from typing import Any

import jax
from jax import Array

from rvfs_jax.driver import settling
from rvfs_jax.protocol import Simulator
from rvfs_jax.run.evaluation import plan_of, score_until
from rvfs_jax.scores import Score

_PLANNER_STEPS = 1_000_000
_PLANNER_EPISODES = range(8, 257)


def for_evaluation(env: Any) -> Any:
    """The environment to score on: its held-out form, if it has one."""
    return env.for_evaluation() if hasattr(env, "for_evaluation") else env


def optimal_return(env: Any) -> float | None:
    optimum = getattr(env, "optimal_return", None)
    return None if optimum is None else float(optimum)


def score_policy(
    key: Array,
    sim: Simulator,
    policy: Any,
    episodes: int | None,
    warn: Callable[[str], Any],
    by_scenario: bool,
    stop: threading.Event,
) -> Score:
    """`key` is the run's. Its ledger folds in numbers from 1 up, so 0 gives episodes that it never saw."""
    usual, steps = settling.after_training(sim)
    plan = plan_of(key, sim, episodes or usual, steps)._replace(by_scenario=by_scenario)
    return score_until(jax.random.fold_in(key, 0), sim, policy, plan, stop, warn)


def score_planner(key: Array, sim: Simulator, planner: Any, stop: threading.Event) -> Score | None:
    """A few episodes of the planner, or None if even those would cost too many steps."""
    budget = settling.HOST_STEPS if sim.on_host else _PLANNER_STEPS
    per_step = 1 + getattr(planner, "steps_per_call", 0)
    episodes = min(budget // (sim.horizon * per_step), _PLANNER_EPISODES[-1])
    if sim.endless or episodes not in _PLANNER_EPISODES:
        return None
    return score_policy(key, sim, planner, episodes, warnings.warn, False, stop)
