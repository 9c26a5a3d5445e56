"""`rvfs check`."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Annotated

import jax
import tyro

from rvfs_jax.checks import check_env
from rvfs_jax.cli import options, output
from rvfs_jax.cli.options import Assignments, Count
from rvfs_jax.policies.base import observation_spec
from rvfs_jax.protocol import Simulator


@dataclasses.dataclass(frozen=True)
class Options:
    """Hold an environment to the protocol: shapes, purity, randomness after a reset, masks."""

    env: Annotated[tyro.conf.Positional[str], tyro.conf.arg(metavar="ENV")]
    """A name from `rvfs envs`, or file.py:Name."""
    horizon: Count | None = None
    """The steps in an episode; by default the environment's own."""
    continuing: bool = False
    """Check the task with no end."""
    env_arg: Assignments = dataclasses.field(default_factory=list)
    """Arguments of the environment."""


def main(argv: Sequence[str]) -> int:
    chosen = options.parse(Options, "check", argv)
    with output.only_results_on_stdout():
        args = options.assignments("--env-arg", chosen.env_arg)
        env = options.make_env(chosen.env, chosen.horizon, {"continuing": chosen.continuing} | args)
        check_env(env)
        spec = observation_spec(jax.random.key(0), Simulator.of(env))
    optional = ("is_terminal", "legal_actions", "observe_privileged", "stationary", "host")
    print(f"{chosen.env} passes every check.")
    output.print_rows(
        [
            ("horizon", str(env.horizon or "none: the task has no end")),
            ("actions", str((kind := Simulator.of(env).actions).num_actions or kind)),
            ("observation", ", ".join(f"{dtype}{list(shape)}" for shape, dtype in spec)),
            ("optional members", ", ".join(name for name in optional if getattr(env, name, None)) or "none"),
        ]
    )
    return 0
