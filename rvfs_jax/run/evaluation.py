"""Scoring a policy."""

from __future__ import annotations

import inspect
import threading
import warnings
from typing import Any

import jax
import numpy as np
from jax import Array

from rvfs_jax.adaptation.scoring import Score
from rvfs_jax.callbacks import own_errors
from rvfs_jax.checks import check_count, check_key, check_shapes, refuse_tracing
from rvfs_jax.kernels.rollout import play
from rvfs_jax.protocol import Environment, Simulator
from rvfs_jax.pytrees import Bundle

_BATCH_BYTES, _HOST_BATCH_STEPS = 1 << 28, 2048


def evaluate(key: Array, env: Environment, policy: Any, episodes: int = 1000) -> Score:
    """The mean return of `policy` on fresh episodes, with its standard error.

    `policy` is a trained policy, a mixture, a planner or any function `(obs, layer, legal=None)` that
    JAX can trace.
    """
    refuse_tracing("evaluate", key, env, policy, instead="rvfs.rollout")
    return score_until(key, env, policy, episodes, threading.Event())


@own_errors()
def score_until(key: Array, env: Environment, policy: Any, episodes: int, stop: threading.Event) -> Score:
    """`evaluate`, which once `stop` is set makes do with the batches that it has played."""
    check_key(key)
    check_count("episodes", episodes, 10**9, usual=1000)
    step_bytes = check_shapes(key, env)
    sim = Simulator.of(env)
    if not (callable(policy) or hasattr(policy, "for_episode")):
        raise ValueError(f"policy must be a function such as result.policy, not a {type(policy).__name__}.")
    if (
        getattr(policy, "horizon", sim.horizon) < sim.horizon
        or getattr(policy, "num_actions", sim.num_actions) != sim.num_actions
    ):
        raise ValueError(
            f"{policy!r} does not fit an environment of horizon {sim.horizon} with {sim.num_actions} "
            "actions. Evaluate it on the environment that it was trained on."
        )
    if inspect.isfunction(policy) and not getattr(policy, "uses_simulator", False):
        try:
            inspect.signature(policy).bind("obs", "layer", "legal")
        except TypeError:
            raise ValueError("policy must take (obs, layer, legal=None). Add what is missing.") from None
    draws = 1 + getattr(policy, "steps_per_call", 0)
    most = int(np.clip(_BATCH_BYTES // (draws * max(step_bytes, 4096)), 1, 4096))
    if getattr(env, "host", False):
        most = min(most, max(_HOST_BATCH_STEPS // (draws * sim.horizon), 2))
    batches = -(-episodes // most)
    returns, masked = [], False
    for index in range(batches):
        played = play(jax.random.fold_in(key, index), sim, Bundle(policy), -(-episodes // batches))
        if int(played.breach) == 2:
            raise ValueError(
                f"policy chose an action out of range. Return one from 0 to {sim.num_actions - 1}."
            )
        masked |= bool(played.breach)
        returns.append(played.totals())
        if sum(map(len, returns)) > 1 and jax.process_count() == 1 and stop.is_set():
            break
    if masked:
        warnings.warn("policy chose illegal actions, so its score may mislead. Obey `legal`.", stacklevel=2)
    return Score.of(np.concatenate(returns)[:episodes])
