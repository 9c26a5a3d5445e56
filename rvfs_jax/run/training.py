"""`train` and `train_seeds`."""

from __future__ import annotations

import concurrent.futures
import contextlib
import inspect
import numbers
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import jax
import numpy as np
from jax import Array

from rvfs_jax.auto import BuiltIn
from rvfs_jax.checks import check_count, check_key, checked_simulator, refuse_tracing
from rvfs_jax.driver.background import with_jax_settings
from rvfs_jax.learners.settings import RVFS
from rvfs_jax.protocol import Environment
from rvfs_jax.run import aims, caches, folder
from rvfs_jax.run.devices import asked_for, choose, default_memory, from_leader
from rvfs_jax.run.interrupts import stop_requests
from rvfs_jax.run.job import Job
from rvfs_jax.run.progress import Progress, reporter
from rvfs_jax.run.result import Result
from rvfs_jax.run.runner import Run
from rvfs_jax.stages import Learner

CHECKPOINT_SECONDS = 30.0
_MOST_THREADS = 8


def train(
    key: Array,
    env: Environment,
    algorithm: BuiltIn | Learner | None = None,
    *,
    max_steps: int | None = None,
    run_dir: str | os.PathLike[str] | None = None,
    resume: bool = False,
    progress: bool | Callable[[Progress], Any] = False,
    callback: Callable[..., Any] | None = None,
    devices: int | Sequence[Any] | None = None,
    memory: int | None = None,
    checkpoint_seconds: float = CHECKPOINT_SECONDS,
    baseline: Any = None,
    limits: Mapping[str, float] | None = None,
    eval_env: Environment | None = None,
) -> Result:
    """Learn a policy for `env`.

    A run that stops early, on Ctrl-C too, still returns its best policy; `status` and `message` say why.

    Args:
        key: the random key. The same key and settings give the same result.
        env: the environment.
        algorithm: `RVFS()` by default. It may be any `Learner`, such as `rvfs.learner` gives.
        max_steps: the most simulator steps; by default 50 million, or 10 million for a `host` environment.
        run_dir: a new or empty folder for the settings, metrics, checkpoints, policy and scores.
        resume: continue the run in `run_dir`, or start it if there is none. Of its settings only
            `max_steps` may change, and only upwards.
        progress: True logs a line every few seconds to the logger `rvfs_jax`, which goes to stderr unless
            logging is set up. A function is given a `Progress` after every step of the algorithm.
        callback: is given the metrics, as a dict, each time a policy has been scored. One that takes
            `(row, policy)` is given that policy too.
        devices: how many devices share the draws, or which; by default one, or all in a job of several
            processes.
        memory: the bytes that the run's arrays should stay within: 2 GiB, or more on an accelerator.
        checkpoint_seconds: the least time between checkpoints. 0 saves after every step.
        baseline: a rule `(observation, layer, legal=None)` or a trained policy, to start from. A tenth of the
            steps goes to a paired test, and unless that shows a gain the baseline itself is returned.
        limits: for some of the environment's `costs`, the most that the mean of its sum over an episode may
            be, or with no end its mean for a step. The result is the best policy that fresh episodes show to
            keep within them.
        eval_env: the simulator on which the test against `baseline` and `result.score` are played. Nothing is
            learnt from it.

    Raises:
        ValueError: for a bad environment, setting or folder, before any work.
        SimulatorError: for a non-finite reward or observation, when it is first seen. It is a `ValueError`,
            and its `policy` is the best one so far.
    """
    refuse_tracing("train", key, env, max_steps, *getattr(algorithm, "__dict__", {}).values())
    (result,) = run_all(
        [key],
        env,
        algorithm,
        paths=[None if run_dir is None else Path(run_dir)],
        max_steps=max_steps,
        resume=resume,
        progress=progress,
        callback=_with_index(callback, False),
        devices=devices,
        memory=memory,
        checkpoint_seconds=checkpoint_seconds,
        baseline=baseline,
        limits=limits,
        eval_env=eval_env,
    )
    return result


def train_seeds(
    keys: Array | Sequence[Array],
    env: Environment,
    algorithm: BuiltIn | Learner | None = None,
    *,
    max_steps: int | None = None,
    run_dir: str | os.PathLike[str] | None = None,
    resume: bool = False,
    progress: bool | Callable[[Progress], Any] = False,
    callback: Callable[..., Any] | None = None,
    devices: int | Sequence[Any] | None = None,
    memory: int | None = None,
    checkpoint_seconds: float = CHECKPOINT_SECONDS,
    baseline: Any = None,
    limits: Mapping[str, float] | None = None,
    eval_env: Environment | None = None,
) -> list[Result]:
    """`train` for each of `keys`, side by side in threads that share one compilation.

    Each result is the one that `train` gives for that key, and `max_steps` and `memory` hold for each.
    Run `i` is stored in `run_dir/seed-i`, and its metrics reach `callback` with `"run": i`. `callback`
    and `progress` are called from the threads, one call at a time.
    """
    refuse_tracing("train_seeds", keys, env, max_steps)
    if not (isinstance(keys, Sequence) or np.ndim(keys) > 0) or len(keys) == 0 or _is_one_key(keys):
        raise ValueError("keys must be one or more keys, such as jax.random.split(jax.random.key(0), 8).")
    return run_all(
        list(keys),
        env,
        algorithm,
        paths=seed_paths(run_dir, range(len(keys)), resume),
        parent=None if run_dir is None else Path(run_dir),
        max_steps=max_steps,
        resume=resume,
        progress=progress,
        callback=_with_index(callback, True),
        devices=devices,
        memory=memory,
        checkpoint_seconds=checkpoint_seconds,
        baseline=baseline,
        limits=limits,
        eval_env=eval_env,
    )


def _is_one_key(keys: Any) -> bool:
    return getattr(keys, "dtype", None) == np.uint32 and keys.ndim == 1


def _takes_policy(callback: Callable[..., Any]) -> bool:
    """Whether it needs a second argument. A parameter with a default keeps it."""
    try:
        signature = inspect.signature(callback)
    except ValueError:  # A built-in function, such as `print`, may have none.
        return False
    for arguments in (("row",), ("row", "policy")):
        with contextlib.suppress(TypeError):
            signature.bind(*arguments)
            return "policy" in arguments
    raise ValueError(f"callback must take (row) or (row, policy), not {signature}.")


def _with_index(callback: Any, wanted: bool) -> Callable[[int, dict[str, Any], Any], Any] | None:
    if callback is None:
        return None
    if not callable(callback):
        raise ValueError(f"callback must be a function of one dict, not {callback!r}.")
    takes_policy = _takes_policy(callback)

    def call(index: int, row: dict[str, Any], policy: Any) -> None:
        row = {"run": index, **row} if wanted else row
        callback(row, policy) if takes_policy else callback(row)

    return call


def seed_paths(
    parent: str | os.PathLike[str] | None, seeds: Sequence[int], resume: bool
) -> list[Path | None]:
    """A sub-folder of `parent` for each seed."""
    if parent is None:
        return [None] * len(seeds)

    _on_leader(lambda: folder.check_parent(Path(parent), resume))
    return [folder.seed_folder(Path(parent), seed) for seed in seeds]


def run_all(
    keys: Sequence[Array],
    env: Environment,
    algorithm: BuiltIn | Learner | None,
    *,
    paths: Sequence[Path | None],
    max_steps: int | None,
    resume: bool,
    progress: bool | Callable[[Progress], Any],
    callback: Callable[[int, dict[str, Any], Any], Any] | None,
    devices: int | Sequence[Any] | None,
    memory: int | None,
    checkpoint_seconds: float,
    parent: Path | None = None,
    scores: Literal["policy", "both"] | None = None,
    stop: threading.Event | None = None,
    episodes: int | None = None,
    commands: Sequence[dict[str, Any]] | None = None,
    baseline: Any = None,
    limits: Mapping[str, float] | None = None,
    eval_env: Environment | None = None,
) -> list[Result]:
    """What `train`, `train_seeds` and the command line share.

    `parent` holds `paths` as seeds. `scores` follow training: by default both with a folder, else none.
    `stop` is a caller's own flag, in place of signals. `commands` are stored with the runs, so that the
    command line can build their environment again.
    """
    for key in keys:
        check_key(key)
    sim = checked_simulator(keys[0], env)
    limits = aims.checked_limits(sim, limits)
    held_out = aims.checked_held_out(keys[0], sim, eval_env, limits)
    is_scored = env.horizon is None or limits is not None or eval_env is not None
    given = {"episodes": episodes, "devices": devices, "memory": memory}
    check_settings(env, max_steps, progress, checkpoint_seconds=checkpoint_seconds, **given)
    max_steps = None if max_steps is None else whole("max_steps", max_steps)
    stored = paths[0] is not None
    host = bool(getattr(env, "host", False))
    if resume and not stored:
        raise ValueError("resume needs the run's folder. Give run_dir (--out) too.")

    def begun(setting: str) -> int:
        """Defaults follow the hardware and the version, so a run that has begun keeps its own."""
        return _on_leader(lambda: folder.stored_setting(setting, [x for x in paths if x])) if resume else 0

    if devices is None and 1 < (count := begun("devices")) <= jax.device_count():
        devices = count
    chosen = choose(keys[0], devices, host)
    turn = threading.Lock()
    caches.make_room_for(sim)
    signals = stop_requests(sigterm=stored) if stop is None else contextlib.nullcontext(stop)
    with reporter(progress) as report, signals as stop:
        job = Job(
            env=env,
            sim=sim,
            algorithm=checked(algorithm),
            max_steps=max_steps,
            memory=checked_memory(memory) or begun("memory") or default_memory(),
            devices=chosen,
            resume=resume,
            checkpoint_seconds=checkpoint_seconds,
            scores=scores or ("both" if stored else "policy" if is_scored else "none"),
            episodes=episodes,
            progress=_in_turn(report, turn),
            callback=_in_turn(callback, turn),
            stop=stop,
            baseline=baseline,
            limits=limits,
            held_out=held_out,
            has_eval_env=eval_env is not None,
        )
        runs = [Run(job, i, key, paths[i], commands[i] if commands else None) for i, key in enumerate(keys)]
        if resume and parent is not None:
            records = {run.path: run.record() for run in runs if run.path is not None}
            _on_leader(lambda: folder.check_seeds(parent, records, host))
        # Collectives must come in one order on every device, and a host simulator has one state to restore.
        alone = (
            host or (held_out is not None and held_out.on_host) or len(chosen) > 1 or jax.process_count() > 1
        )
        threads = 1 if alone else min(len(runs), os.cpu_count() or 1, _MOST_THREADS)
        return [run() for run in runs] if threads == 1 else _side_by_side(runs, threads, stop)


def _on_leader(work: Callable[[], int | None]) -> int:
    """Only the leading process reads folders. The others get its number, or its refusal."""
    return int(from_leader(lambda: np.array([work() or 0], np.int64).view(np.uint8)).view(np.int64)[0])


def check_settings(
    env: Any,
    max_steps: Any,
    progress: Any,
    *,
    episodes: Any,
    devices: Any,
    memory: Any,
    checkpoint_seconds: Any,
) -> None:
    if max_steps is not None:
        whole("max_steps", max_steps)
    if episodes is not None:
        check_count("episodes", episodes, 10**9, least=2, usual=1000)
    if not isinstance(checkpoint_seconds, numbers.Real) or not float(checkpoint_seconds) >= 0:
        raise ValueError(f"checkpoint_seconds must be a number of at least 0, not {checkpoint_seconds!r}.")
    if not (isinstance(progress, bool) or callable(progress)):
        raise ValueError(f"progress must be True, False or a function, not {progress!r}.")
    checked_memory(memory)
    asked_for(devices, bool(getattr(env, "host", False)))


def checked_memory(memory: Any) -> int | None:
    if memory is not None:
        check_count("memory", memory := whole("memory", memory), 1 << 62, usual=2 << 30)
    return memory


def whole(name: str, value: Any) -> int:
    """A count, which may be written as a float such as 1e6."""
    value = int(value) if isinstance(value, float) and value.is_integer() else value
    check_count(name, value)
    return int(value)


def checked(algorithm: Any) -> BuiltIn | Learner:
    if algorithm is None:
        return RVFS()
    if isinstance(algorithm, type) or not isinstance(algorithm, BuiltIn | Learner):
        raise ValueError(
            f"algorithm must be an object such as RVFS() or Stream(), or a learner with iterations, init, "
            f"step and policy, not {algorithm!r}."
        )
    return algorithm


def _in_turn(function: Callable[..., Any] | None, turn: threading.Lock) -> Callable[..., Any] | None:
    if function is None:
        return None

    def locked(*args: Any) -> None:
        with turn:
            function(*args)

    return locked


def _side_by_side(runs: Sequence[Run], threads: int, stop: threading.Event) -> list[Result]:
    pool = concurrent.futures.ThreadPoolExecutor(threads, "rvfs-seed")
    try:
        futures = [pool.submit(with_jax_settings(run)) for run in runs]
        for future in concurrent.futures.as_completed(futures):
            if future.exception() is not None:
                stop.set()
                pool.shutdown(cancel_futures=True)  # The others save, and let go of their folders.
                future.result()
        return [future.result() for future in futures]
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
