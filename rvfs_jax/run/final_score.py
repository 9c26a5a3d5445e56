"""The scores that follow training: the policy's, and those that stand beside it."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable
from typing import Any

import jax
from jax import Array

from rvfs_jax.driver import background, chance, settling
from rvfs_jax.driver.loop import Loop
from rvfs_jax.protocol import Simulator
from rvfs_jax.run import devices
from rvfs_jax.run.ending import Policies, Scores, outcome
from rvfs_jax.run.evaluation import plan_of, play_named
from rvfs_jax.run.job import Job
from rvfs_jax.scores import Score

_PLANNER_STEPS = 1_000_000
_PLANNER_EPISODES = range(8, 257)


def for_evaluation(env: Any) -> Any:
    """The environment to score on: its held-out form, if it has one."""
    return env.for_evaluation() if hasattr(env, "for_evaluation") else env


def optimal_return(env: Any) -> float | None:
    optimum = getattr(env, "optimal_return", None)
    return None if optimum is None else float(optimum)


def _ignore(message: str) -> None:
    """For a score whose warnings are not of the policy that is returned, or have been given."""


def scores(key: Array, job: Job, loop: Loop, policies: Policies, warn: Callable[[str], Any]) -> Scores:
    """After a signal they get a few seconds, and those that it cuts short are None.

    `key` is the run's. Its ledger folds in numbers from 1 up, so 0 gives episodes that it never saw.
    """
    found = Scores()
    if job.scores == "none":
        return found
    key = jax.random.fold_in(key, 0)
    now = loop.now
    held_out = job.held_out

    def play(sim: Simulator, players: list[Any], episodes: int | None, warn: Callable[[str], Any]) -> Score:
        """One player's score, or its gain over a second."""
        usual, steps = settling.after_training(sim)
        plan = plan_of(key, sim, episodes or usual, steps)._replace(by_scenario=held_out is not None)
        named = dict(zip(("policy", "baseline"), players, strict=False))
        work = functools.partial(play_named, key, sim, named, plan, job.stop, warn)
        played = background.wait_for(work, background.GRACE_SECONDS)
        return functools.reduce(settling.Played.less, played).score()

    with contextlib.suppress(background.InterruptedStepError):
        found = found._replace(policy=play(held_out or job.sim, [policies.policy], job.episodes, warn))
        learnt, _ = outcome(loop)
        if held_out is not None:
            found = found._replace(training=play(job.sim, [policies.policy], job.episodes, _ignore))
        if held_out is not None and learnt is not None and loop.baseline is not None:
            pair = [learnt.policy, loop.baseline]
            pair = pair if loop.sim.mesh is None else devices.to_one_device(pair)
            found = found._replace(training_gain=play(job.sim, pair, job.episodes, _ignore))
        if (
            job.sim.endless
            and now.stop is not None
            and chance.verdict(found.training or found.policy, now.random)
        ):
            # Training's runs are short, and random play may only come to grief later.
            now.random = play(job.sim, [chance.RandomPlay(job.sim)], None, _ignore)
        # A planner steps the simulator that it was trained on, whose states may not be those of `eval_env`.
        plans = job.scores == "both" and policies.planner is not None and not job.has_eval_env
        if plans and not devices.any_process(job.stop.is_set()):
            sim = held_out or job.sim
            if episodes := _planner_episodes(sim, policies.planner):
                found = found._replace(planner=play(sim, [policies.planner], episodes, warnings.warn))
    return found


def _planner_episodes(sim: Simulator, planner: Any) -> int:
    """0 if even a few would cost too many steps."""
    budget = settling.HOST_STEPS if sim.on_host else _PLANNER_STEPS
    per_step = 1 + getattr(planner, "steps_per_call", 0)
    episodes = min(budget // (sim.horizon * per_step), _PLANNER_EPISODES[-1])
    return episodes if episodes in _PLANNER_EPISODES and not sim.endless else 0
