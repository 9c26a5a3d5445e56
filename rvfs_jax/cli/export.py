"""`rvfs export`."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import jax
import numpy as np
import tyro

from rvfs_jax.cli import options, output
from rvfs_jax.policies.inputs import arranged_by_name
from rvfs_jax.run.exporting import export
from rvfs_jax.run.folder import POLICY, read_runs


@dataclasses.dataclass(frozen=True)
class Options:
    """Write the policy of a stored run as a file that runs without this package."""

    folder: Annotated[tyro.conf.Positional[Path], tyro.conf.arg(metavar="DIR")]
    """A run folder."""
    out: Annotated[Path, tyro.conf.arg(metavar="FILE")]
    """The file to write: ONNX if it ends in .onnx, and otherwise a program for JAX."""
    batch: bool = False
    """Give every input and output a leading axis of any size."""


def _blank_observation(policy: Any) -> Any:
    """For a run that was made from Python, and so names no environment."""
    single = getattr(policy, "members", policy)
    return arranged_by_name([np.zeros(*leaf) for leaf in single.own_spec], single.own_names)


def main(argv: Sequence[str]) -> int:
    chosen = options.parse(Options, "export", argv)
    run, *others = read_runs(chosen.folder)
    if others:
        raise ValueError(f"{chosen.folder} holds several seeds. Name one, such as {run.path}.")
    if not (run.path / POLICY).exists():
        raise ValueError(f"{run.path} has no policy yet. Let the run finish, or continue it with --resume.")
    if (
        chosen.out.exists()
        and chosen.out.suffix != ".onnx"
        and run.path.resolve() in chosen.out.resolve().parents
    ):
        raise ValueError(f"{chosen.out} may be one of the run's own files. Give --out a new name.")
    with output.only_results_on_stdout():
        env = run.record["command"] and options.own_env(run.record["command"])
        policy = options.load_policy(run.path, env)
        observation = _blank_observation(policy) if env is None else env.observe(env.init(jax.random.key(0)))
        export(chosen.out, policy, observation, batch=chosen.batch)
    print(f"Wrote {chosen.out}")
    return 0
