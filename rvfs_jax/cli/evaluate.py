"""`rvfs evaluate`."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import jax
import numpy as np
import tyro

from rvfs_jax.checks import check_count
from rvfs_jax.cli import options, output
from rvfs_jax.cli.options import Assignments, Count
from rvfs_jax.run.evaluation import evaluate
from rvfs_jax.run.files import to_json
from rvfs_jax.run.final_score import for_evaluation, optimal_return
from rvfs_jax.run.folder import BEST_POLICY, POLICY, StoredRun, read_runs
from rvfs_jax.run.planning import lookahead
from rvfs_jax.scores import Score, as_data

_PLANNED_STEPS = 2000


@dataclasses.dataclass(frozen=True)
class Options:
    """Score the policy of a stored run on fresh episodes."""

    folder: Annotated[tyro.conf.Positional[Path], tyro.conf.arg(metavar="DIR")]
    """A run folder, or a folder of seeds."""
    episodes: Count | None = None
    """How many episodes; by default 1000, or 32 runs of a task with no end."""
    steps: Count | None = None
    """With no end, how long each run lasts; by default until its mean settles, or 2000 with --lookahead."""
    lookahead: Count | None = None
    """Also score a planner that spends up to this many simulator steps on each decision."""
    seed: Count = 0
    """The random seed of the episodes."""
    best: bool = False
    """Score a mixture's best member."""
    env: str | None = None
    """The environment, for a run that was made from Python; by default the run's held-out one, or its own."""
    env_arg: Assignments = dataclasses.field(default_factory=list)
    """Arguments of the environment, over the run's own."""
    json: bool = False
    """Print the result as one JSON object."""


def _env(chosen: Options, run: StoredRun) -> Any:
    command = run.record["command"]
    given = options.assignments("--env-arg", chosen.env_arg)
    if chosen.env is not None:
        horizon = run.record["settings"]["horizon"]
        return for_evaluation(options.make_env(chosen.env, horizon, {"continuing": horizon is None} | given))
    if command is None:
        raise ValueError(f"{run.path} was trained from Python, so it names no environment. Give --env.")
    return options.own_eval_env(command, given) or for_evaluation(options.own_env(command, given))


def _score(chosen: Options, index: int, run: StoredRun, env: Any) -> dict[str, Any]:
    path = run.path / (BEST_POLICY if chosen.best and (run.path / BEST_POLICY).exists() else POLICY)
    if not path.exists():
        raise ValueError(f"{run.path} has no policy yet. Let the run finish, or continue it with --resume.")
    policy = options.load_policy(path, env)
    # A ledger folds in numbers from 1 up, so these are none of training's episodes, whatever the seed.
    key = options.make_key(chosen.seed, run.record["settings"]["key_kind"])
    key = jax.random.fold_in(key, np.uint32(2**32 - 1 - index))
    planned = dict[str, float]()
    # A planner's run costs its steps at every decision, so by default it is shorter.
    steps = chosen.steps or (_PLANNED_STEPS if chosen.lookahead and env.horizon is None else None)
    score = evaluate(key, env, policy, chosen.episodes, steps=steps)
    if chosen.lookahead is not None:  # on the same episodes
        planner = evaluate(key, env, lookahead(env, policy, chosen.lookahead), chosen.episodes, steps=steps)
        assert planner.returns is not None
        for name, one in (("lookahead", planner), ("gain", Score.of(planner.returns - score.returns))):
            planned |= {f"{name}_return_mean": one.mean, f"{name}_return_stderr": one.stderr}
        if Score.of(planner.returns - score.returns).interval[1] < 0:
            warnings.warn(
                "The planner does worse than the policy alone. Raise --lookahead, or do without.",
                stacklevel=1,
            )
    return {
        "return_mean": score.mean,
        "return_stderr": score.stderr,
        "episodes": score.episodes,
        **({"steps": score.steps, "settled": score.settled} if env.horizon is None else {}),
        **planned,
        **({"costs": as_data(score.costs)} if score.costs else {}),
        **({"limits": limits} if (limits := run.record["settings"].get("limits")) else {}),
        "optimal_return": optimal_return(env),
        **{name: (run.result or {}).get(name) for name in ("status", "simulator_steps")},
        "run_dir": run.path,
    }


def main(argv: Sequence[str]) -> int:
    chosen = options.parse(Options, "evaluate", argv)
    check_count("--episodes", 2 if chosen.episodes is None else chosen.episodes, least=2)
    for flag in ("steps", "lookahead"):
        if getattr(chosen, flag) is not None:
            check_count(f"--{flag}", getattr(chosen, flag))
    runs = read_runs(chosen.folder)
    with output.only_results_on_stdout():
        envs: dict[str, Any] = {}  # Seeds that share an environment share its compilation.
        scores = []
        for index, run in enumerate(runs):
            recipe = to_json(
                [{**(run.record["command"] or {}), "seed": None}, run.record["settings"]["horizon"]]
            )
            envs[recipe] = envs[recipe] if recipe in envs else _env(chosen, run)
            scores.append(_score(chosen, index, run, envs[recipe]))
    summary = scores[0]
    if runs[0].path != chosen.folder:
        summary = {**output.spread(scores), "optimal_return": summary["optimal_return"], "runs": scores}
    if chosen.json:
        print(to_json(summary))
    else:
        rows = [(run["run_dir"].name, output.returns_text(run)) for run in summary.get("runs", ())]
        rows += [("return", output.returns_text(summary))]
        for score in scores:
            rows += output.cost_rows(score, f", {score['run_dir'].name}" * (len(scores) > 1))
        for score in scores if chosen.lookahead else ():
            text = "{lookahead_return_mean:.6g} +/- {lookahead_return_stderr:.2g}, "
            text += "a gain of {gain_return_mean:.4g} +/- {gain_return_stderr:.2g}"
            rows += [("lookahead" + f", {score['run_dir'].name}" * (len(scores) > 1), text.format(**score))]
        output.print_rows(rows)
    return 0
