"""The scores that follow training: the policy's, and the planner's beside it."""

from __future__ import annotations

import threading
from typing import Any

import jax
from jax import Array

from rvfs_jax.adaptation.scoring import Score
from rvfs_jax.policies.planner import Planner
from rvfs_jax.run.evaluation import score_until

EPISODES = 1000
_PLANNER_STEPS, _HOST_STEPS = 1_000_000, 100_000
_PLANNER_EPISODES = range(8, 257)


def for_evaluation(env: Any) -> Any:
    """The environment to score on: its held-out form, if it has one."""
    return env.for_evaluation() if hasattr(env, "for_evaluation") else env


def optimal_return(env: Any) -> float | None:
    optimum = getattr(env, "optimal_return", None)
    return None if optimum is None else float(optimum)


def score_policy(key: Array, env: Any, policy: Any, episodes: int | None, stop: threading.Event) -> Score:
    """`key` is the run's. Its ledger folds in numbers from 1 up, so 0 gives episodes that it never saw."""
    usual = max(min(_HOST_STEPS // env.horizon, EPISODES), 16) if getattr(env, "host", False) else EPISODES
    return score_until(jax.random.fold_in(key, 0), for_evaluation(env), policy, episodes or usual, stop)


def score_planner(key: Array, env: Any, planner: Planner, stop: threading.Event) -> Score | None:
    """A few episodes of the planner, or None if even those would cost too many steps."""
    budget = _HOST_STEPS if getattr(env, "host", False) else _PLANNER_STEPS
    episodes = min(budget // (planner.sim.horizon * (1 + planner.steps_per_call)), _PLANNER_EPISODES[-1])
    return score_policy(key, env, planner, episodes, stop) if episodes in _PLANNER_EPISODES else None
