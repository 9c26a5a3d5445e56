"""`rvfs scale`."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import sys
import typing
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import tyro

from rvfs_jax.cli import FAILED, INTERRUPTED, algorithms, config, options, output, train
from rvfs_jax.cli.options import Count
from rvfs_jax.run.files import to_json
from rvfs_jax.run.training import whole
from rvfs_jax.studies import folder, scaling

SEEDS = 3


@dataclasses.dataclass(frozen=True)
class Options(train.Options):
    """Train at each value of one setting, over seeds, and fit how the results scale."""

    over: Annotated[str | None, tyro.conf.arg(metavar="NAME=A,B,C")] = None
    """What to vary: max_steps, an algorithm's setting such as num_samples, horizon, history or env.NAME."""
    seeds: Count | None = None
    """The runs at each value; by default 3."""
    out: Path | None = None
    """A new folder for study.json, rows.csv, scaling.png and each run."""
    resume: bool = False
    """Continue the study in --out. It may be given more seeds and values."""


def _over(chosen: Options) -> tuple[str, list[Any]]:
    name, equals, texts = (chosen.over or "").partition("=")
    if not (name and equals and all(texts.split(","))):
        raise ValueError("Say what to vary with --over NAME=A,B,C, as in --over max_steps=2e4,2e5,2e6.")
    if any(text.strip().startswith(("(", "[", "{")) for text in texts.split(",")):
        raise ValueError(
            f"The values of {name} must be numbers, flags or words, not tuples or lists. Give the "
            "environment an argument of one number from which it builds them."
        )
    values = [options.literal(text.strip()) for text in texts.split(",")]
    if any(x in (math.inf, -math.inf) for x in values):
        raise ValueError(f"A value of {name} is infinite. Give a large finite number in its place.")
    # 2e4 is a count, and 2.0 is not.
    counts = [
        type(x) is float and x.is_integer() and "e" in t.lower()
        for x, t in zip(values, texts.split(","), strict=True)
    ]
    name = name.replace("-", "_")
    return name, scaling.checked_values(
        name, [int(x) if c else x for x, c in zip(values, counts, strict=True)]
    )


def _varied(chosen: Any, name: str, value: Any) -> Any:
    """The options of one point."""
    if name.startswith("env."):
        if name[4:] in options.assignments("--env-arg", chosen.env_arg):
            raise ValueError(f"{name} is both set and varied. Give it once.")
        return dataclasses.replace(chosen, env_arg=[*chosen.env_arg, [f"{name[4:]}={value!r}"]])
    known = ["max_steps", "horizon", "history", *algorithms.settings_of(chosen.algorithm)]
    if name not in known:
        raise scaling.unknown_name(name, known)
    if getattr(chosen, name) is not None:
        raise ValueError(f"{name} is both set and varied. Give it once.")
    hint = typing.get_type_hints(type(chosen))[name]
    return dataclasses.replace(chosen, **{name: config.typed(f"A value of {name}", value, hint)})


def main(argv: Sequence[str]) -> int:
    chosen = train.parse(Options, "scale", argv)
    if chosen.distributed or chosen.coordinator:
        raise ValueError(
            "A study runs in one process. Start one for each set of values, each with its --out."
        )
    name, values = _over(chosen)
    varied = [_varied(chosen, name, value) for value in values]
    seeds = range(chosen.seed, chosen.seed + (chosen.seeds or SEEDS))
    with output.only_results_on_stdout(), contextlib.ExitStack() as stack:
        points: list[scaling.Point] = []
        for value, one in zip(values, varied, strict=True):
            command = train.command_of(one)
            # Points that share an environment share its compilations.
            is_shared = bool(points) and command == points[0].command
            env = points[0].env if is_shared else train.env_of(one)
            eval_env = points[0].eval_env if is_shared else options.own_eval_env(command)
            steps = None if one.max_steps is None else whole("max_steps", one.max_steps)
            points.append(scaling.Point(value, env, train.algorithm_of(one, env), steps, command, eval_env))
        kinds = {chosen.key_kind or options.fastest_key_kind(point.env, chosen.devices) for point in points}
        kind = kinds.pop() if len(kinds) == 1 else None
        labels = [f"{name}={value}, seed {seed}" for value in values for seed in seeds]
        labels = [f"[{index}/{len(labels)}] {label}" for index, label in enumerate(labels, 1)]
        study = scaling.run_study(
            name,
            points,
            {seed: options.make_key(seed, kind) for seed in seeds},
            path=chosen.out,
            resume=chosen.resume,
            progress=not chosen.quiet and stack.enter_context(output.display(labels)),
            callback=None,
            episodes=chosen.episodes,
            devices=chosen.devices,
            memory=train.memory_of(chosen),
            checkpoint_seconds=chosen.checkpoint_seconds,
            baseline=train.baseline_of(chosen, points[0].env),
            limits=train.limits_of(chosen),
        )
    print(to_json(study.summary()) if chosen.json else study)
    if chosen.out is not None:
        files = [chosen.out / file for file in (folder.RECORD, folder.TABLE, folder.PLOT)]
        print("Wrote", ", ".join(str(file) for file in files if file.exists()), file=sys.stderr)
    elif not chosen.quiet:
        print("With --out DIR, a study also gives a plot and CSV, and can be resumed.", file=sys.stderr)
    if study.rows and all(row["status"] == "failed" for row in study.rows):
        print(f"rvfs: error: every run failed, the first with {study.rows[0]['message']}", file=sys.stderr)
        return FAILED
    if chosen.out is not None and study.run_dir is None:
        return FAILED
    return 0 if study.complete else INTERRUPTED
