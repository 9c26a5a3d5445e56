"""`rvfs train`."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import jax
import tyro

from rvfs_jax.checks import check_count
from rvfs_jax.cli import FAILED, INTERRUPTED, algorithms, config, options, output
from rvfs_jax.cli.options import Assignments, Count
from rvfs_jax.driver.verdicts import said_first
from rvfs_jax.run import training
from rvfs_jax.run.devices import is_leader
from rvfs_jax.run.files import to_json
from rvfs_jax.run.final_score import optimal_return
from rvfs_jax.stages import Status

MAX_SEEDS = 4096


@dataclasses.dataclass(frozen=True)
class Options:
    """Learn a policy for an environment, and score it on fresh episodes."""

    env: Annotated[tyro.conf.Positional[str | None], tyro.conf.arg(metavar="ENV")] = None
    """A name from `rvfs envs`, such as lock, gymnax:DeepSea-bsuite or file.py:Name."""
    horizon: Count | None = None
    """The steps in an episode; by default the environment's own."""
    continuing: bool = False
    """Run the task with no end, for the long-run mean reward of a step."""
    history: Count | None = None
    """Show the policy the last N observations and actions, which it then keeps itself."""
    baseline: str | None = None
    """A rule as file.py:name, or a run folder or policy file: start from it, and keep it unless beaten."""
    env_arg: Assignments = dataclasses.field(default_factory=list)
    """Arguments of the environment."""
    limit: Assignments = dataclasses.field(default_factory=list)
    """The most that the mean of a cost's sum over an episode may be."""
    eval_env: str | None = None
    """The held-out environment, for the test against --baseline and the final score."""
    eval_env_arg: Assignments = dataclasses.field(default_factory=list)
    """Its arguments. Without --eval-env, it is ENV with these changed."""
    seed: Count = 0
    """The random seed; with --seeds, the first one."""
    seeds: Count | None = None
    """Train this many seeds together, and report their spread."""
    max_steps: Count | None = None
    """The most simulator steps for each seed; by default 5e7, or 1e7 for a simulator on the host."""
    out: Path | None = None
    """A new folder for the settings, metrics, checkpoints and policy."""
    resume: bool = False
    """Continue the run in --out, or start it if nothing was saved yet."""
    json: bool = False
    """Print the result as one JSON object."""
    quiet: bool = False
    """Show no progress."""
    config: Path | None = None
    """A TOML file of these settings. Flags override it."""
    episodes: Count | None = None
    """The fresh episodes of the final score; by default 1000, or on the host at most 1e5 steps' worth."""
    devices: Count | None = None
    """How many devices share the draws; by default one, or all in a job of several processes."""
    distributed: bool = False
    """Join the other processes of a cluster job, such as one under SLURM."""
    coordinator: str | None = None
    """HOST:PORT of process 0, with --num-processes and --process-id, where no cluster supplies them."""
    num_processes: Count | None = None
    """How many processes the job has."""
    process_id: Count | None = None
    """This process's number, from 0."""
    memory_gib: float | None = None
    """What each seed's arrays should stay within; by default 2, or more on an accelerator."""
    checkpoint_seconds: float = training.CHECKPOINT_SECONDS
    """The least time between checkpoints."""
    key_kind: Literal["threefry2x32", "philox4x32"] | None = None
    """The random generator; by default philox4x32 on one CPU device if the environment takes it."""
    algorithm: Literal["rvfs", "stream", "exo", "simgolf"] = "rvfs"
    """A setting of the stream implies stream. exo and simgolf take their decoders from the environment."""
    values: Literal["linear", "nearest", "neural", "decoder"] | None = None
    """The value class of rvfs; by default a pilot chooses."""
    values_arg: Assignments = dataclasses.field(default_factory=list)
    """Arguments of the value class."""
    policies: Literal["linear", "nearest", "neural"] | None = None
    """The policy class of rvfs; by default the one that goes with the values."""


def parse(base: type[Options], command: str, argv: Sequence[str]) -> Any:
    """The options of `base`, and a flag for each setting of an algorithm."""
    cls: Any = dataclasses.make_dataclass(
        "Options",
        algorithms.flags(),
        bases=(base,),
        frozen=True,
        namespace={"__doc__": base.__doc__, "__module__": __name__},
    )
    chosen = options.parse(cls, command, argv)
    if chosen.config is not None:
        from_file = config.read(chosen.config, cls)
        words = {name: from_file.pop(name, []) + getattr(chosen, name) for name in config.ASSIGNMENTS}
        chosen = dataclasses.replace(options.parse(cls, command, argv, cls(**from_file)), **words)
    if chosen.env is None:
        raise ValueError(
            f"Name an environment before the flags, as in `rvfs {command} lock`. `rvfs envs` lists them."
        )
    check_count("--episodes", 2 if chosen.episodes is None else chosen.episodes, least=2)
    check_count("--seeds", 1 if chosen.seeds is None else chosen.seeds, MAX_SEEDS)
    if chosen.memory_gib is not None and not 0 < chosen.memory_gib <= 1e9:
        raise ValueError(f"--memory-gib must be above 0 and at most 1e9, such as 2, not {chosen.memory_gib}.")
    return chosen


def _env_args(chosen: Options) -> dict[str, Any]:
    return options.assignments("--env-arg", chosen.env_arg) | (
        {"continuing": True} if chosen.continuing else {}
    )


def baseline_of(chosen: Options, env: Any) -> Any:
    return None if chosen.baseline is None else options.make_baseline(chosen.baseline, env)


def limits_of(chosen: Options) -> dict[str, Any]:
    """A cost's name is the environment's own, so a hyphen in it stays."""
    words = [word for group in chosen.limit for word in group]
    for word in (word for word in words if "=" not in word):
        raise ValueError(f"--limit takes NAME=BOUND, not {word!r}. Put the environment's name before it.")
    return {name: options.literal(bound) for name, _, bound in (word.rpartition("=") for word in words)}


def env_of(chosen: Options) -> Any:
    assert chosen.env is not None
    return options.make_env(chosen.env, chosen.horizon, _env_args(chosen), chosen.history)


def algorithm_of(chosen: Options, env: Any) -> Any:
    return algorithms.build(chosen, env, options.assignments("--values-arg", chosen.values_arg))


def memory_of(chosen: Options) -> int | None:
    return None if chosen.memory_gib is None else math.ceil(chosen.memory_gib * 2**30)


def command_of(chosen: Options) -> dict[str, Any]:
    """What a run folder keeps, so that the environment can be built again."""
    assert chosen.env is not None
    args = _env_args(chosen)
    horizon = args.pop("horizon", chosen.horizon)
    texts = {name: repr(value) for name, value in args.items()}
    command = {"env": options.anchored(chosen.env), "env_args": texts, "horizon": horizon}
    if chosen.eval_env is not None or chosen.eval_env_arg:
        shared = {name: x for name, x in args.items() if chosen.eval_env is None or name == "continuing"}
        own = shared | options.assignments("--eval-env-arg", chosen.eval_env_arg)
        command["eval_env"] = options.anchored(chosen.eval_env or chosen.env)
        command["eval_env_args"] = {name: repr(value) for name, value in own.items()}
    if chosen.history is not None:
        command["history"] = chosen.history
    if chosen.baseline is not None:
        stored = Path(chosen.baseline)
        command["baseline"] = str(stored.resolve()) if stored.exists() else options.anchored(chosen.baseline)
    return command


def _join_cluster(chosen: Options) -> None:
    place = (chosen.coordinator, chosen.num_processes, chosen.process_id)
    if chosen.distributed or place != (None, None, None):
        try:
            # JAX would listen on every interface, and asks for no password.
            address = os.environ.get("JAX_COORDINATOR_BIND_ADDRESS", chosen.coordinator)
            jax.distributed.initialize(*place, coordinator_bind_address=address)
        except (ValueError, RuntimeError) as error:
            raise ValueError(
                f"The processes could not be joined ({str(error).strip().splitlines()[0]}). Run it "
                "under a scheduler that JAX knows, or give --coordinator, --num-processes and --process-id."
            ) from None


def main(argv: Sequence[str]) -> int:
    chosen = parse(Options, "train", argv)
    command = command_of(chosen)
    seeds = range(chosen.seed, chosen.seed + (chosen.seeds or 1))
    _join_cluster(chosen)
    with output.only_results_on_stdout(), contextlib.ExitStack() as stack:
        algorithm = algorithm_of(chosen, env := env_of(chosen))
        kind = chosen.key_kind or options.fastest_key_kind(env, chosen.devices)
        keys = [options.make_key(seed, kind) for seed in seeds]
        shown = is_leader() and not chosen.quiet
        started = time.perf_counter()
        results = training.run_all(
            keys,
            env,
            algorithm,
            paths=training.seed_paths(chosen.out, seeds, chosen.resume) if chosen.seeds else [chosen.out],
            max_steps=chosen.max_steps,
            resume=chosen.resume,
            progress=shown and stack.enter_context(output.display([f"seed {seed}" for seed in seeds])),
            callback=None,
            devices=chosen.devices,
            memory=memory_of(chosen),
            checkpoint_seconds=chosen.checkpoint_seconds,
            parent=chosen.out if chosen.seeds else None,
            scores="policy" if chosen.out is None else "both",
            episodes=chosen.episodes,
            commands=[{**command, "seed": seed} for seed in seeds],
            baseline=baseline_of(chosen, env),
            limits=limits_of(chosen),
            eval_env=options.own_eval_env(command),
        )
        seconds = time.perf_counter() - started
        shared = {
            "env": chosen.env,
            "horizon": env.horizon and int(env.horizon),
            "algorithm": chosen.algorithm,
            "optimal_return": optimal_return(env),
            "key_kind": str(jax.random.key_impl(keys[0])),
        }
    runs = [
        {**result.summary(), **shared, "seed": seed, "run_dir": result.run_dir}
        for seed, result in zip(seeds, results, strict=True)
    ]
    summary = {**_together(runs, seconds), **shared, "run_dir": chosen.out} if chosen.seeds else runs[0]
    if is_leader():
        print(to_json(summary)) if chosen.json else _print(summary)
    if chosen.out is not None and any(result.run_dir is None for result in results):
        print(f"rvfs: error: {chosen.out} lacks part of this run; see the warning above.", file=sys.stderr)
        return FAILED
    return INTERRUPTED if any(result.status == Status.INTERRUPTED for result in results) else 0


def _together(runs: list[dict[str, Any]], seconds: float) -> dict[str, Any]:
    """Several seeds as one result, which is `converged` only if they all are."""
    worst = min(
        runs,
        key=lambda run: (
            run["status"] != Status.INTERRUPTED,
            not said_first(run["warnings"]),
            run["status"] == Status.CONVERGED,
        ),
    )
    return {
        "status": worst["status"],
        "message": worst["message"],
        **output.spread(runs),
        "simulator_steps": sum(run["simulator_steps"] for run in runs),
        "simulator_calls": sum(run["simulator_calls"] for run in runs),
        "seconds": seconds,
        "compile_seconds": sum(run["compile_seconds"] for run in runs),
        "devices": worst["devices"],
        "runs": runs,
    }


def _print(summary: dict[str, Any]) -> None:
    rows = [
        (
            f"seed {run['seed']}",
            f"{run['return_mean']:.6g} +/- {run['return_stderr']:.2g}, "
            f"{run['simulator_steps']:,} steps, {run['status']}"
            + ", the baseline"
            * (run.get("improved") is False),
        )
        for run in summary.get("runs", ())
    ]
    verdicts = {run["seed"]: said_first(run["warnings"]) for run in summary.get("runs", [summary])}
    if poor := [seed for seed, said in verdicts.items() if said]:
        which = f"For {len(poor)} of {len(verdicts)} seeds, such as seed {poor[0]}: " * (len(verdicts) > 1)
        rows.insert(0, ("warning", f"{which}{verdicts[poor[0]]}"))
    message = summary["message"]
    for said in filter(None, verdicts.values()):
        message = message.removeprefix(said).strip()
    rows += [("status", ": ".join(filter(None, (summary["status"], message))))]
    rows += [("return", output.returns_text(summary))]
    for run in summary.get("runs", [summary]):
        rows += output.cost_rows(run, f", seed {run['seed']}" * ("runs" in summary))
    for label, prefix, run in (
        ("where trained", "training", summary),
        ("planner", "planner", summary),
        ("baseline", "baseline", summary.get("runs", [summary])[0]),
        (
            "random play" + ", where trained" * ("training_episodes" in summary),
            "random",
            summary.get("runs", [summary])[0],
        ),
    ):
        if run.get(f"{prefix}_episodes"):
            score = {name: run[f"{prefix}_{name}"] for name in ("return_mean", "return_stderr", "episodes")}
            rows += [(label, output.returns_text(score))]
    schedules = sorted({run["schedule"] for run in summary.get("runs", [summary])} - {None})
    rows += [("schedule", ", ".join(schedules))] if schedules else []
    rows += [("simulator steps", f"{summary['simulator_steps']:,}, in {summary['simulator_calls']:,} calls")]
    rows += [("seconds", f"{summary['seconds']:.1f}, with {summary['compile_seconds']:.1f} of compiling")]
    rows += [("devices", str(summary["devices"]))] if summary["devices"] > 1 else []
    rows += [("note", note) for note in summary.get("notes", ())]
    rows += [("run folder", str(summary["run_dir"]))] if summary["run_dir"] else []
    output.print_rows(rows)
