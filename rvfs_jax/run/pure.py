"""`learner`: a run as pure functions."""

from __future__ import annotations

from typing import Any

import jax

from rvfs_jax.checks import check_count, checked_simulator
from rvfs_jax.learners import stream, sweep
from rvfs_jax.learners.settings import RVFS
from rvfs_jax.learners.stream.settings import Stream
from rvfs_jax.policies.intake import as_baseline
from rvfs_jax.protocol import Environment
from rvfs_jax.run.devices import default_memory
from rvfs_jax.run.job import MOST_STEPS
from rvfs_jax.run.training import checked_memory, whole
from rvfs_jax.stages import Budget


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
        algorithm = algorithm.stream()
    sweeps = isinstance(algorithm, RVFS) and algorithm.schedule == "sweep" and algorithm.values is not None
    if not (sweeps or isinstance(algorithm, Stream)):
        raise ValueError(
            'learner takes Stream(), which is RVFS(schedule="stream"), or RVFS(schedule="sweep", values=...) '
            "with a value class. All else makes choices on the host: run it with train."
        )
    if getattr(env, "host", False):
        raise ValueError("This simulator runs on the host, so no pure function can step it. Use train.")
    key = jax.random.key(0)  # for shapes alone
    max_steps = whole("max_steps", max_steps)
    memory = checked_memory(memory) or default_memory()
    check_count("max_steps", max_steps, MOST_STEPS, usual=10**6)
    sim = checked_simulator(key, env)
    if isinstance(algorithm, RVFS):
        if baseline is not None:
            raise ValueError("Only the stream starts from a baseline. Leave it out, or pass Stream().")
        budget = Budget(max_steps, 0, max_steps, is_given=True, memory=memory, episode_steps=sim.horizon)
        return algorithm.setup(key, sim.listed()).pure_learner(budget, algorithm.max_rounds)
    config = algorithm.configure(key, sim, max_steps, memory)
    if not config.iterations:
        raise ValueError(
            f"One iteration takes {config.batch} simulator steps. Raise max_steps from {max_steps}."
        )
    return algorithm.learner(sim, config, None if baseline is None else as_baseline(key, sim, baseline))
