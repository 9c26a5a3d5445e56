"""`scale`: train at each value of one setting, over seeds."""

from __future__ import annotations

import contextlib
import dataclasses
import difflib
import functools
import inspect
import math
import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from rvfs_jax.checks import check_count, check_key, check_shapes, refuse_tracing
from rvfs_jax.driver.baseline import checked as checked_baseline
from rvfs_jax.learners.settings import RVFS
from rvfs_jax.learners.stream.settings import Stream
from rvfs_jax.protocol import Simulator
from rvfs_jax.run import aims, identity, training
from rvfs_jax.run.interrupts import stop_requests
from rvfs_jax.run.progress import Progress, reporter
from rvfs_jax.stages import Status
from rvfs_jax.studies import exponents, measures
from rvfs_jax.studies.folder import RECORD, StudyFolder
from rvfs_jax.studies.measures import Row
from rvfs_jax.studies.result import Study

MAX_ROWS = 4096


class Point(NamedTuple):
    """One value, and the run that it stands for."""

    value: Any
    env: Any
    algorithm: Any
    max_steps: int | None
    command: dict[str, Any] | None = None
    eval_env: Any = None


def scale(
    key: Array,
    env: Any,
    algorithm: Any = None,
    *,
    over: Mapping[str, Iterable[Any]],
    seeds: int = 3,
    max_steps: int | None = None,
    run_dir: str | os.PathLike[str] | None = None,
    resume: bool = False,
    progress: bool | Callable[[Progress], Any] = False,
    callback: Callable[[Row], Any] | None = None,
    episodes: int | None = None,
    devices: int | Sequence[Any] | None = None,
    memory: int | None = None,
    checkpoint_seconds: float = training.CHECKPOINT_SECONDS,
    baseline: Any = None,
    limits: Mapping[str, float] | None = None,
    eval_env: Any = None,
) -> Study:
    """Train at each value of one setting, score each policy on fresh episodes, and fit exponents.

    A run that raises becomes a row with the status `failed`, and the others go on.

    Args:
        key: seed `i` trains on `fold_in(key, i)`, at every value.
        env: the environment; or, to vary one of its arguments, a function or class that takes it.
        algorithm: `RVFS()` by default.
        over: `{name: values}`. `name` is `max_steps`, a setting of the algorithm, `horizon` or `env.NAME`.
        seeds: the runs at each value.
        run_dir: a new or empty folder for the rows, the plot and each run.
        resume: continue the study in `run_dir`. It may be given more seeds and values.
        progress: as for `train`. `Progress.run` is the index of the row.
        callback: is given each new row.
        episodes: of each score; by default 1,000.
        max_steps, devices, memory, checkpoint_seconds, baseline, limits, eval_env: as for `train`.

    Raises:
        ValueError: for a bad name or value, before anything runs.
    """
    refuse_tracing("scale", key, env)
    check_key(key)
    check_count("seeds", seeds, MAX_ROWS)
    if not (isinstance(over, Mapping) and len(over) == 1):
        raise ValueError(
            f"over takes one name and its values, as in {{'max_steps': [1e4, 1e5]}}, not {over!r}."
        )
    ((name, values),) = over.items()
    algorithm = training.checked(algorithm)
    points = [_point(name, value, env, algorithm, max_steps) for value in checked_values(name, values)]
    points = [point._replace(eval_env=eval_env) for point in points]
    return run_study(
        name,
        points,
        {seed: jax.random.fold_in(key, seed) for seed in range(seeds)},
        path=None if run_dir is None else Path(run_dir),
        resume=resume,
        progress=progress,
        callback=callback,
        episodes=episodes,
        devices=devices,
        memory=memory,
        checkpoint_seconds=checkpoint_seconds,
        baseline=baseline,
        limits=limits,
    )


def checked_values(name: str, values: Any) -> list[Any]:
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise ValueError(f"The values of {name} must be a list, not {values!r}.")
    values = [x.item() if isinstance(x, np.generic | jax.Array) else x for x in values]
    if not values or not all(isinstance(x, bool | int | float | str | None) for x in values):
        raise ValueError(f"The values of {name} must be one or more numbers, flags or words, not {values!r}.")
    if len(set(values)) < len(values):
        raise ValueError(f"The values of {name} hold one twice: {values}. Give each once, and raise seeds.")
    return values


def unknown_name(name: Any, known: Sequence[str]) -> ValueError:
    nearest = "".join(f" Did you mean {x}?" for x in difflib.get_close_matches(str(name), known, 1))
    return ValueError(f"A study cannot vary {name!r}.{nearest} It can vary {', '.join(known)} and env.NAME.")


def _point(name: str, value: Any, env: Any, algorithm: Any, max_steps: int | None) -> Point:
    builds = inspect.isclass(env) or (callable(env) and not hasattr(env, "step"))
    count = int(value) if isinstance(value, float) and value.is_integer() else value
    if name == "horizon" or str(name).startswith("env."):
        if not builds:
            raise ValueError(f"To vary {name}, give as env a function or class that takes it as an argument.")
        value = count if name == "horizon" else value
        try:
            return Point(value, env(**{name.removeprefix("env."): value}), algorithm, max_steps)
        except TypeError as error:
            raise ValueError(f"The environment cannot be built with {name}={value!r}: {error}.") from error
    if name == "max_steps":
        if max_steps is not None:
            raise ValueError("max_steps is both set and varied. Give it once.")
        return Point(count, env, algorithm, training.whole(name, value))
    fields = {f.name: str(f.type) for f in dataclasses.fields(algorithm) if f.init}
    if name not in fields and algorithm in (RVFS(), RVFS(schedule="stream")) and name in vars(Stream()):
        return _point(name, value, env, Stream(), max_steps)
    if name not in fields:
        raise unknown_name(name, ["max_steps", *fields, "horizon"])
    value = count if "int" in fields[name] else value
    return Point(value, env, dataclasses.replace(algorithm, **{name: value}), max_steps)


def run_study(
    name: str,
    points: Sequence[Point],
    keys: Mapping[int, Array],
    *,
    path: Path | None,
    resume: bool,
    progress: bool | Callable[[Progress], Any],
    callback: Callable[[Row], Any] | None,
    baseline: Any = None,
    limits: Mapping[str, float] | None = None,
    **settings: Any,
) -> Study:
    """What `scale` and the command share. `settings` go to every run."""
    check_count("The number of values times the seeds", len(points) * len(keys), MAX_ROWS)
    if resume and path is None:
        raise ValueError("resume needs the study's folder. Give run_dir (--out) too.")
    if jax.process_count() > 1:
        raise ValueError(
            "A study runs in one process. Start one for each set of values, each with its folder."
        )
    first = next(iter(keys.values()))
    # JSON and a logarithmic axis have no place for an infinity, so it goes by its name.
    named = [isinstance(x.value, float) and not math.isfinite(x.value) for x in points]
    points = [x._replace(value=str(x.value)) if word else x for x, word in zip(points, named, strict=True)]
    for point in points:
        check_shapes(first, point.env)
        training.check_settings(point.env, point.max_steps, progress, **settings)
        sim = Simulator.of(point.env)
        limits = aims.checked_limits(sim, limits)
        aims.checked_held_out(first, sim, point.eval_env, limits)
        if baseline is not None:
            checked_baseline(first, sim, baseline)
    settings |= {"baseline": baseline, "limits": limits}
    rows: list[Row] = []

    def study_of(some: Sequence[Row]) -> Study:
        fits = exponents.fit_all(some, type(points[0].algorithm).__name__, name)
        return Study(name, tuple(some), fits, len(rows) == len(points) * len(keys), path)

    with contextlib.ExitStack() as stack:
        folder = None
        done = {}
        if path is not None:
            records = {str(point.value): _record(point, keys, settings) for point in points}
            folder = StudyFolder(path, name, records, resume, bool(getattr(points[0].env, "host", False)))
            stack.callback(folder.close)
            done = {(str(row["value"]), row["seed"]): row for row in folder.rows if folder.holds(row)}
            folder.save(study_of(folder.rows))
            if RECORD in folder.unwritten:
                raise ValueError(f"{path} cannot be written. Free some room, or choose another folder.")
        report = stack.enter_context(reporter(progress))
        stop = stack.enter_context(stop_requests(path is not None))
        for index, (point, seed) in enumerate((point, seed) for point in points for seed in keys):
            row = done.get((str(point.value), seed))
            if row is None and not stop.is_set():
                shown = functools.partial(_report_as, index, report) if report else False
                place = folder.run_dir(point.value, seed) if folder else None
                row = _run(name, point, seed, keys[seed], place, progress=shown, stop=stop, **settings)
                if row is not None and callback is not None:
                    callback(dict(row))
            if row is not None:
                rows.append(row)
                if folder is not None:
                    folder.save(study_of(folder.add(row)))
        if folder is not None:
            folder.plot(study_of(folder.rows))
    whole = folder is None or (
        not folder.unwritten and all(row["status"] == "failed" or folder.holds(row) for row in rows)
    )
    if not whole:
        warnings.warn(
            f"{path} lacks part of this study, since a write failed. The study returned is whole. Free "
            "some room and resume, which writes the rest.",
            stacklevel=3,
        )
    return dataclasses.replace(study_of(rows), run_dir=path if whole else None)


def _report_as(index: int, report: Callable[[Progress], Any], progress: Progress) -> None:
    report(progress._replace(run=index))


def _record(point: Point, keys: Mapping[int, Array], settings: dict[str, Any]) -> dict[str, Any]:
    """All that a value's rows depend on. The first seed and its key stand for the others."""
    seed, key = next(iter(keys.items()))
    given = {name: settings[name] for name in ("episodes", "memory", "baseline")}
    sim = Simulator.of(point.env)
    held_out = None if point.eval_env is None else Simulator.of(point.eval_env)
    given |= identity.of_aims(key, sim, settings["limits"], held_out)
    return {
        "settings": identity.settings(key, sim, point.algorithm, max_steps=point.max_steps, **given),
        "versions": identity.versions(),
        "command": point.command and {**point.command, "seed": seed},
    }


def _run(name: str, point: Point, seed: int, key: Array, path: Path | None, **settings: Any) -> Row | None:
    """None if it was interrupted. Its warnings go in the row."""
    try:
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            (result,) = training.run_all(
                [key],
                point.env,
                point.algorithm,
                paths=[path],
                max_steps=point.max_steps,
                resume=path is not None,
                callback=None,
                commands=point.command and [{**point.command, "seed": seed}],  # type: ignore[arg-type]
                scores="policy",
                eval_env=point.eval_env,
                **settings,
            )
        if result.status == Status.INTERRUPTED or settings["stop"].is_set():  # Its score may be cut short.
            return None
        row = measures.row(point.value, seed, point.env, result)
        if name == "num_samples":
            row["backup_error"] = measures.backup_error(jax.random.fold_in(key, np.uint32(2**32 - 1)), result)
    except Exception as error:
        return measures.failed(point.value, seed, error)
    return row
