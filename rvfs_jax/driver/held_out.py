"""The held-out simulator's points on the learning curve. No choice reads them, so no budget counts them."""

from __future__ import annotations

import threading
from typing import Any

import numpy as np
from jax import Array

from rvfs_jax.driver import settling
from rvfs_jax.ledger import fold_in
from rvfs_jax.protocol import Simulator
from rvfs_jax.pytrees import Bundle
from rvfs_jax.scores import Score, as_data, leads

_POINT_SHARE = 0.004
"""Of a run's steps."""

_LEAST_EPISODES = 16
_LEAST_RUNS = 2
_MOST_EPISODES = 1000

GAP = "The learnt policy does worse on the held-out simulator"
NO_GAP = "The learnt policy is not shown to do worse on the held-out simulator"


def point(key: Array, sim: Simulator, policy: Any, run_steps: int) -> dict[str, Any]:
    """The keys that it adds to a row. `key` is the run's, so all points share their episodes."""
    least = _LEAST_RUNS if sim.endless else _LEAST_EPISODES
    episodes = int(np.clip(_POINT_SHARE * run_steps / sim.horizon, least, _MOST_EPISODES))
    plan = settling.Plan(episodes, steps=sim.horizon, by_scenario=True)
    policies = {"policy": sim.replicated(Bundle(policy))}
    (played,) = settling.play_all(fold_in(key, 0), sim, policies, plan, threading.Event())
    score = played.score()
    costs = {"held_out_costs": as_data(score.costs)} if score.costs else {}
    return {"held_out_return_mean": score.mean, "held_out_return_stderr": score.stderr, **costs}


def gap_text(verb: str, training: Score, held_out: Score) -> str:
    """Between two returns, or two gains over a baseline, as the `verb` says."""
    figures = (
        f"it {verb} {held_out.mean:.4g} +/- {held_out.stderr:.2g} there and {training.mean:.4g} +/- "
        f"{training.stderr:.2g} where it trained, a gap of {training.mean - held_out.mean:.4g}."
    )
    if leads(training, held_out):
        return f"{GAP}: {figures} Train on more data, or on data more like that."
    return f"{NO_GAP}: {figures}"
