"""`rvfs evaluate`."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import jax
import numpy as np
import tyro

from rvfs_jax.checks import check_count
from rvfs_jax.cli import options, output
from rvfs_jax.cli.options import Assignments, Count
from rvfs_jax.run import storage
from rvfs_jax.run.evaluation import evaluate
from rvfs_jax.run.files import to_json
from rvfs_jax.run.final_score import EPISODES, for_evaluation, optimal_return
from rvfs_jax.run.folder import BEST_POLICY, POLICY, StoredRun, read_runs


@dataclasses.dataclass(frozen=True)
class Options:
    """Score the policy of a stored run on fresh episodes."""

    folder: Annotated[tyro.conf.Positional[Path], tyro.conf.arg(metavar="DIR")]
    """A run folder, or a folder of seeds."""
    episodes: Count = EPISODES
    """How many episodes."""
    seed: Count = 0
    """The random seed of the episodes."""
    best: bool = False
    """Score a mixture's best member."""
    env: str | None = None
    """The environment, for a run that was made from Python; by default the run's own."""
    env_arg: Assignments = dataclasses.field(default_factory=list)
    """Arguments of the environment, over the run's own."""
    json: bool = False
    """Print the result as one JSON object."""


def _env(chosen: Options, run: StoredRun) -> Any:
    command, given = run.record["command"], options.assignments("--env-arg", chosen.env_arg)
    if chosen.env is not None:
        return options.make_env(chosen.env, run.record["settings"]["horizon"], given)
    if command is None:
        raise ValueError(f"{run.path} was trained from Python, so it names no environment. Give --env.")
    stored = options.assignments(
        "env_args", [[f"{name}={text}" for name, text in command["env_args"].items()]]
    )
    return options.make_env(command["env"], command["horizon"], stored | given)


def _score(chosen: Options, index: int, run: StoredRun, env: Any) -> dict[str, Any]:
    path = run.path / (BEST_POLICY if chosen.best and (run.path / BEST_POLICY).exists() else POLICY)
    if not path.exists():
        raise ValueError(f"{run.path} has no policy yet. Let the run finish, or continue it with --resume.")
    policy = storage.load(path, like=env)  # The environment supplies the decoders, where there are any.
    # A ledger folds in numbers from 1 up, so these are none of training's episodes, whatever the seed.
    key = options.make_key(chosen.seed, run.record["settings"]["key_kind"])
    key = jax.random.fold_in(key, np.uint32(2**32 - 1 - index))
    score = evaluate(key, for_evaluation(env), policy, chosen.episodes)
    return {
        "return_mean": score.mean,
        "return_stderr": score.stderr,
        "episodes": score.episodes,
        "optimal_return": optimal_return(env),
        **{name: (run.result or {}).get(name) for name in ("status", "simulator_steps")},
        "run_dir": run.path,
    }


def main(argv: Sequence[str]) -> int:
    chosen = options.parse(Options, "evaluate", argv)
    check_count("--episodes", chosen.episodes, least=2)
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
        output.print_rows([*rows, ("return", output.returns_text(summary))])
    return 0
