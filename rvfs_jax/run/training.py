"""`train` and `train_seeds`."""

from __future__ import annotations

import concurrent.futures
import contextlib
import numbers
import os
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax import Array

from rvfs_jax.adaptation.base import Algorithm
from rvfs_jax.algorithms.rvfs import RVFS
from rvfs_jax.checks import check_count, check_key, check_shapes
from rvfs_jax.protocol import Environment
from rvfs_jax.run import folder
from rvfs_jax.run.devices import choose, from_leader
from rvfs_jax.run.interrupts import stop_requests
from rvfs_jax.run.loop import Job, Run
from rvfs_jax.run.progress import Progress, reporter
from rvfs_jax.run.result import Result

DEFAULT_MEMORY = 2 << 30
CHECKPOINT_SECONDS = 30.0
EPISODES = 1000
_MOST_THREADS = 8


def train(
    key: Array,
    env: Environment,
    algorithm: Algorithm | None = None,
    *,
    max_steps: int | None = None,
    run_dir: str | os.PathLike[str] | None = None,
    resume: bool = False,
    progress: bool | Callable[[Progress], Any] = False,
    callback: Callable[[dict[str, Any]], Any] | None = None,
    devices: int | Sequence[Any] | None = None,
    memory: int = DEFAULT_MEMORY,
    checkpoint_seconds: float = CHECKPOINT_SECONDS,
) -> Result:
    """Learn a policy for `env`.

    A run that stops early, on Ctrl-C too, still returns its best policy; `status` and `message` say why.

    Args:
        key: the random key. The same key and settings give the same result.
        env: the environment.
        algorithm: `RVFS()` by default.
        max_steps: the most simulator steps; by default 50 million, or 10 million for a `host` environment.
        run_dir: a new or empty folder for the settings, metrics, checkpoints, policy and scores.
        resume: continue the run in `run_dir`, or start it if there is none. Of its settings only
            `max_steps` may change, and only upwards.
        progress: True logs a line every few seconds to the logger `rvfs_jax`, which goes to stderr unless
            logging is set up. A function is given a `Progress` after every step of the algorithm.
        callback: is given the metrics, as a dict, each time a policy has been scored.
        devices: how many devices share the draws, or which; by default all that JAX sees.
        memory: the bytes that the run's arrays should stay within.
        checkpoint_seconds: the least time between checkpoints. 0 saves after every step.

    Raises:
        ValueError: for a bad environment, setting or folder, before any work.
        SimulatorError: for a non-finite reward or observation, when it is first seen. It is a `ValueError`,
            and its `policy` is the best one so far.
    """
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
    )
    return result


def train_seeds(
    keys: Array | Sequence[Array],
    env: Environment,
    algorithm: Algorithm | None = None,
    *,
    max_steps: int | None = None,
    run_dir: str | os.PathLike[str] | None = None,
    resume: bool = False,
    progress: bool | Callable[[Progress], Any] = False,
    callback: Callable[[dict[str, Any]], Any] | None = None,
    devices: int | Sequence[Any] | None = None,
    memory: int = DEFAULT_MEMORY,
    checkpoint_seconds: float = CHECKPOINT_SECONDS,
) -> list[Result]:
    """`train` for each of `keys`, side by side in threads that share one compilation.

    Each result is the one that `train` gives for that key, and `max_steps` and `memory` hold for each.
    Run `i` is stored in `run_dir/seed-i`, and its metrics reach `callback` with `"run": i`. `callback`
    and `progress` are called from the threads, one call at a time.
    """
    if not (isinstance(keys, Sequence) or np.ndim(keys) > 0) or len(keys) == 0 or _is_one_key(keys):
        raise ValueError("keys must be one or more keys, such as jax.random.split(jax.random.key(0), 8).")
    return run_all(
        list(keys),
        env,
        algorithm,
        paths=seed_paths(run_dir, range(len(keys)), resume),
        max_steps=max_steps,
        resume=resume,
        progress=progress,
        callback=_with_index(callback, True),
        devices=devices,
        memory=memory,
        checkpoint_seconds=checkpoint_seconds,
    )


def _is_one_key(keys: Any) -> bool:
    return getattr(keys, "dtype", None) == np.uint32 and keys.ndim == 1


def _with_index(callback: Any, wanted: bool) -> Callable[[int, dict[str, Any]], Any] | None:
    if callback is None:
        return None
    if not callable(callback):
        raise ValueError(f"callback must be a function of one dict, not {callback!r}.")
    return lambda index, row: callback({"run": index, **row} if wanted else row)


def seed_paths(
    parent: str | os.PathLike[str] | None, seeds: Sequence[int], resume: bool
) -> list[Path | None]:
    """A sub-folder of `parent` for each seed."""
    if parent is None:
        return [None] * len(seeds)

    def check() -> np.ndarray:
        folder.check_parent(Path(parent), resume)
        return np.zeros(1, np.uint8)

    from_leader(check)
    return [folder.seed_folder(Path(parent), seed) for seed in seeds]


def run_all(
    keys: Sequence[Array],
    env: Environment,
    algorithm: Algorithm | None,
    *,
    paths: Sequence[Path | None],
    max_steps: int | None,
    resume: bool,
    progress: bool | Callable[[Progress], Any],
    callback: Callable[[int, dict[str, Any]], Any] | None,
    devices: int | Sequence[Any] | None,
    memory: int,
    checkpoint_seconds: float,
    episodes: int | None = None,
    commands: Sequence[dict[str, Any]] | None = None,
) -> list[Result]:
    """What `train`, `train_seeds` and the command line share.

    `episodes` asks for a score even without a folder. `commands` are stored with the runs, so that the
    command line can build their environment again.
    """
    for key in keys:
        check_key(key)
    check_shapes(keys[0], env)
    max_steps = None if max_steps is None else whole("max_steps", max_steps)
    if not isinstance(checkpoint_seconds, numbers.Real) or not checkpoint_seconds >= 0:
        raise ValueError(f"checkpoint_seconds must be a number of at least 0, not {checkpoint_seconds!r}.")
    if not (isinstance(progress, bool) or callable(progress)):
        raise ValueError(f"progress must be True, False or a function, not {progress!r}.")
    stored, host = paths[0] is not None, bool(getattr(env, "host", False))
    if resume and not stored:
        raise ValueError("resume needs the run's folder. Give run_dir (--out) too.")
    chosen, turn = choose(keys[0], devices, host), threading.Lock()
    with reporter(progress) as report, stop_requests(sigterm=stored) as stop:
        job = Job(
            env=env,
            algorithm=_checked(algorithm),
            max_steps=max_steps,
            memory=whole("memory", memory),
            devices=chosen,
            resume=resume,
            checkpoint_seconds=checkpoint_seconds,
            episodes=episodes or (EPISODES if stored else None),
            progress=_in_turn(report, turn),
            callback=_in_turn(callback, turn),
            stop=stop,
        )
        runs = [Run(job, i, key, paths[i], commands[i] if commands else None) for i, key in enumerate(keys)]
        # Collectives must come in one order on every device, and a host simulator has one state to restore.
        alone = host or len(chosen) > 1 or jax.process_count() > 1
        threads = 1 if alone else min(len(runs), os.cpu_count() or 1, _MOST_THREADS)
        return [run() for run in runs] if threads == 1 else _side_by_side(runs, threads, stop)


def whole(name: str, value: Any) -> int:
    """A count, which may be written as a float such as 1e6."""
    value = int(value) if isinstance(value, float) and value.is_integer() else value
    check_count(name, value)
    return int(value)


def _checked(algorithm: Any) -> Algorithm:
    if algorithm is None:
        return RVFS()
    if isinstance(algorithm, type) or not isinstance(algorithm, Algorithm):
        raise ValueError(
            f"algorithm must be an object such as RVFS() or RVFS(values=values.Linear()), not {algorithm!r}."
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
    # JAX keeps what `with jax.enable_x64()` and its like have set for each thread apart.
    names = ("enable_x64", "default_device", "default_matmul_precision", "threefry_partitionable")
    inherited = [(getattr(jax, name), getattr(jax.config, f"jax_{name}")) for name in names]

    def work(run: Run) -> Result:
        with contextlib.ExitStack() as stack:
            for setting, value in inherited:
                stack.enter_context(setting(value))
            return run()

    pool = concurrent.futures.ThreadPoolExecutor(threads, "rvfs-seed")
    try:
        futures = [pool.submit(work, run) for run in runs]
        for future in concurrent.futures.as_completed(futures):
            if future.exception() is not None:
                stop.set()
                pool.shutdown(cancel_futures=True)  # The others save, and let go of their folders.
                future.result()
        return [future.result() for future in futures]
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
