"""`learner`: a run as pure functions."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import numpy as np
from jax import Array

from rvfs_jax.algorithms.rvfs import RVFS
from rvfs_jax.algorithms.stream import Stream
from rvfs_jax.checks import check_count, check_shapes
from rvfs_jax.driver import plans
from rvfs_jax.driver.base import Ledger
from rvfs_jax.driver.sweep import Sweep, learner_for
from rvfs_jax.learners import stream, sweep
from rvfs_jax.learners.sweep.config import memory_needed, steps_of_a_round
from rvfs_jax.policies.base import as_policy, observation_spec
from rvfs_jax.protocol import Environment, Simulator
from rvfs_jax.run.devices import default_memory
from rvfs_jax.run.loop import MOST_STEPS
from rvfs_jax.run.training import checked_memory, whole


def learner(
    env: Environment,
    algorithm: RVFS | Stream,
    *,
    max_steps: int,
    memory: int | None = None,
    baseline: Any = None,
) -> stream.Learner | sweep.Learner:
    """A run as pure functions, for use inside your own `jit`, `vmap` and `scan`.

    `init(key)` gives a state, `step(key, state)` gives the next one and an `info`, and `policy(state)` the
    executable policy. Call `step` `iterations` times. Nothing is stored, and nothing is raised once the run
    is under way: a NaN from the simulator sets `info.fault`.

    Args:
        env: the environment. Its `step` must be JAX code.
        algorithm: `Stream()`, or `RVFS(schedule="sweep", values=...)`. There is no pilot,
            and no size grows.
        max_steps: the most simulator steps. The stream's learning rate falls to 0 over them.
        memory: the bytes that one seed's arrays should stay within; by default as for `train`.
        baseline: a rule or a policy for the stream to clone at first. No test follows: see `compare`.
    """
    if isinstance(algorithm, RVFS) and algorithm.schedule == "stream":
        if algorithm.max_rounds:
            raise ValueError(
                "The stream's learner scores no rounds, so leave max_rounds out and set max_steps."
            )
        algorithm = algorithm._stream()
    sweeps = isinstance(algorithm, RVFS) and algorithm.schedule == "sweep" and algorithm.values is not None
    if not (sweeps or isinstance(algorithm, Stream)):
        raise ValueError(
            'learner takes Stream(), which is RVFS(schedule="stream"), or RVFS(schedule="sweep", values=...) '
            "with a value class. All else makes choices on the host: run it with train."
        )
    if getattr(env, "host", False):
        raise ValueError("This simulator runs on the host, so no pure function can step it. Use train.")
    key, max_steps, memory = (
        jax.random.key(0),
        whole("max_steps", max_steps),
        checked_memory(memory) or default_memory(),
    )
    check_count("max_steps", max_steps, MOST_STEPS, usual=10**6)
    check_shapes(key, env)
    sim = Simulator.of(env)
    if isinstance(algorithm, RVFS):
        if baseline is not None:
            raise ValueError("Only the stream starts from a baseline. Leave it out, or pass Stream().")
        return _sweep(key, sim.listed(), algorithm, max_steps, memory)
    config = algorithm.configure(key, sim, max_steps, memory)
    if not config.iterations:
        raise ValueError(
            f"One iteration takes {config.batch} simulator steps. Raise max_steps from {max_steps}."
        )
    return algorithm.learner(sim, config, None if baseline is None else as_policy(key, sim, baseline))


def _sweep(key: Array, sim: Simulator, algorithm: RVFS, max_steps: int, memory: int) -> sweep.Learner:
    ledger, settings = Ledger(key, max_steps, memory), algorithm._settings(sim)
    recipe = Sweep(algorithm.values, algorithm.policies, settings).recipe("", None, ledger, sim)
    integers = all(np.dtype(dtype).kind in "biu" for _, dtype in observation_spec(key, sim))
    once = settings.num_samples == 1
    plan = plans.usual_plan(recipe, settings, exact=integers or once, whole=integers, deterministic=once)
    plan = dataclasses.replace(plan, states=settings.core_size or plan.states, first=False)
    plans.refuse_memory(memory_needed(plan, recipe.problem), recipe.problem)
    made = learner_for(ledger, recipe, plan)
    made = dataclasses.replace(
        made, config=dataclasses.replace(made.config, scoring=np.float32(0), audits=np.int32(0))
    )
    least, most = steps_of_a_round(made.config, sim)
    if max_steps < least:
        raise ValueError(
            f"One round takes {least:,} to {most:,} simulator steps. Raise max_steps from {max_steps:,}, "
            "or lower core_size or num_samples."
        )
    return dataclasses.replace(
        made,
        iterations=int(np.clip(max_steps // most, 1, algorithm.max_rounds or max_steps)),
        allowance=np.int32(min(most, max_steps, 1 << 30)),
    )
