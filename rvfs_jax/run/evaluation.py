"""Scoring a policy, alone or beside another."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rvfs_jax.callbacks import own_errors
from rvfs_jax.checks import check_count, check_key, checked_simulator, refuse_tracing
from rvfs_jax.driver import drift, settling
from rvfs_jax.policies.intake import bundled
from rvfs_jax.protocol import RUN_STEPS, Environment, Fault, Simulator, State, is_key
from rvfs_jax.scores import Score

EPISODES = 1000


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=5)


def evaluate(
    key: Array,
    env: Environment,
    policy: Any,
    episodes: int | None = None,
    *,
    steps: int | None = None,
    starts: State = None,
) -> Score:
    """The mean return of `policy` on fresh episodes, with its standard error, and the same of any `costs`.

    For a task with no end, an episode is one long run, and its return is its mean reward after the first
    quarter. Runs grow until that mean settles, and it warns if they do not.

    Args:
        key: the random key.
        env: the environment.
        policy: a trained policy, a mixture, a planner or any function `(obs, layer, legal=None)` that JAX
            can trace.
        episodes: by default 1,000, or 32 for a task with no end.
        steps: for a task with no end, how long each run lasts; by default from 20,000 to 320,000.
        starts: a batch of start states, to play once each in place of `episodes`. The error is then across
            those scenarios, and `returns` are in their order.
    """
    refuse_tracing("evaluate", key, env, policy, instead="rvfs.rollout")
    check_key(key)
    sim = checked_simulator(key, env)
    plan = plan_of(key, sim, episodes, steps, starts)
    (played,) = play_named(key, sim, {"policy": policy}, plan, threading.Event(), _warn)
    return played.score()


def compare(
    key: Array,
    env: Environment,
    a: Any,
    b: Any,
    episodes: int | None = None,
    *,
    steps: int | None = None,
    starts: State = None,
) -> Score:
    """The score of `a` less that of `b`, on common random numbers: the same starts and keys.

    `a` is shown better if the result's `interval` lies above 0. The arguments are those of `evaluate`.
    """
    refuse_tracing("compare", key, env, a, b, instead="rvfs.rollout")
    check_key(key)
    sim = checked_simulator(key, env)
    plan = plan_of(key, sim, episodes, steps, starts)
    first, second = play_named(key, sim, {"a": a, "b": b}, plan, threading.Event(), _warn)
    gain = first.less(second).score()
    gain.settled = first.is_settled and second.is_settled
    if _has_no_spread(first, second):
        warnings.warn(
            f"All {gain.episodes:,} pairs differ by the same amount, so the sample has no spread. If the "
            f"simulator is random, an outcome rarer than {min(3 / gain.episodes, 1):.2g} may be missing.",
            stacklevel=2,
        )
    return gain


def plan_of(key: Array, sim: Simulator, episodes: Any, steps: Any, starts: State = None) -> settling.Plan:
    """From a caller's arguments."""
    if starts is not None:
        if episodes is not None:
            raise ValueError("Each of starts is played once, so leave episodes out.")
        starts = _checked_starts(key, sim, starts)
        episodes = len(jax.tree.leaves(starts)[0])
    episodes = (settling.RUNS if sim.endless else EPISODES) if episodes is None else episodes
    check_count("episodes", episodes, 10**9, usual=1000)
    if steps is not None:
        if not sim.endless:
            raise ValueError(
                f"steps is for a task with no end, and this one's horizon is {sim.horizon}. Leave it out."
            )
        steps = int(steps) if isinstance(steps, float) and steps % 1 == 0 else steps
        check_count("steps", steps, 10**9, usual=RUN_STEPS)
        steps = int(steps)
    return settling.Plan(episodes, steps, starts)


def _checked_starts(key: Array, sim: Simulator, starts: State) -> State:
    """In the dtypes that `init` gives."""
    one = jax.eval_shape(Simulator.init, sim, key)
    leaves, structure = jax.tree.flatten(starts)
    wanted, wanted_structure = jax.tree.flatten(one)
    count = np.shape(leaves[0])[:1] if leaves else ()
    shapes = [count + leaf.shape for leaf in wanted]
    if structure != wanted_structure or count in ((), (0,)) or list(map(np.shape, leaves)) != shapes:  # type: ignore[operator]
        raise ValueError(
            f"starts must be states like those of init, {jax.tree.map(np.shape, one)}, with a leading axis "
            f"of one length on every array, not {jax.tree.map(np.shape, starts)!r:.300}. Build them with "
            "jax.vmap, or stack a list with jax.tree.map(lambda *x: jnp.stack(x), *states)."
        )
    cast = [x if is_key(like) else jnp.asarray(x, like.dtype) for x, like in zip(leaves, wanted, strict=True)]
    for (path, given), held in zip(jax.tree.leaves_with_path(starts), cast, strict=True):
        if jnp.issubdtype(held.dtype, jnp.integer) and not np.array_equal(given, held):
            raise ValueError(f"starts{jax.tree_util.keystr(path)} must be whole numbers, as in init's state.")
    return jax.tree.unflatten(structure, cast)


@own_errors()
def play_named(
    key: Array,
    sim: Simulator,
    policies: dict[str, Any],
    plan: settling.Plan,
    stop: threading.Event,
    warn: Callable[[str], Any],
) -> list[settling.Played]:
    """Each policy's episodes. Once `stop` is set, it makes do with the batches that it has played."""
    taken = {name: bundled(key, sim, policy, name) for name, policy in policies.items()}
    found = settling.play_all(key, sim, taken, plan, stop)
    for name, played in zip(policies, found, strict=True):
        Fault.check_blowups(played.blowups, len(played.returns) * played.steps)
        if played.blowups:
            warn(f"In a score, {Fault.blowups_text(played.blowups)}")
        if played.drifts or not played.is_settled:
            message = drift.WARNING if played.drifts else settling.WARNING
            warn(message.replace("this policy", f"policy {name}") if len(policies) > 1 else message)
    return found


def _has_no_spread(first: settling.Played, second: settling.Played) -> bool:
    """Whether every pair differs by one amount, but for rounding, and that is not 0."""
    differences = first.returns - second.returns
    rounding = 1e-6 * np.abs([first.returns, second.returns]).max()
    return bool(len(differences) > 1 and np.ptp(differences) <= rounding < abs(differences.mean()))
