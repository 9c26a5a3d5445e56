"""What several commands take: counts, `NAME=VALUE` words, an environment and a seed."""

from __future__ import annotations

import ast
import itertools
import os
import typing
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, TypeVar

import jax
import tyro
from jax import Array

import rvfs_envs
from rvfs_envs.adapters.file import member_of
from rvfs_jax.checks import check_count, check_shapes
from rvfs_jax.cli.config import alternatives
from rvfs_jax.protocol import Simulator
from rvfs_jax.run import identity, storage
from rvfs_jax.run.folder import RECORD, read_json

T = TypeVar("T")


def _count(words: list[str]) -> int:
    if words[0].isdecimal():
        return int(words[0])
    if not (number := float(words[0])).is_integer():
        raise ValueError(f"{words[0]} is not a whole number")
    return int(number)


def _check_numbers(cls: type, argv: Sequence[str]) -> None:
    """Name a number that cannot be read. Tyro's own message would be about its parser."""
    hints = typing.get_type_hints(cls)
    words = [part for word in argv for part in (word.split("=", 1) if word.startswith("--") else [word])]
    for flag, text in itertools.pairwise(words):
        kinds = alternatives(hints.get(flag[2:].replace("-", "_"))) if flag.startswith("--") else []
        if kinds in ([int], [float]):
            try:
                _count([text]) if kinds == [int] else float(text)
            except ValueError:
                wanted = "a whole number, such as 1000 or 1e6" if kinds == [int] else "a number, such as 0.5"
                raise ValueError(f"{flag} takes {wanted}, with no commas or units, not {text!r}.") from None


Count = Annotated[
    int,
    tyro.constructors.PrimitiveConstructorSpec(
        nargs=1,
        metavar="N",
        instance_from_str=_count,
        is_instance=lambda value: isinstance(value, int),
        str_from_instance=lambda value: [str(value)],
    ),
]
"""A whole number, which may be written as 1e6."""

Assignments = Annotated[tyro.conf.UseAppendAction[list[list[str]]], tyro.conf.arg(metavar="NAME=VALUE ...")]
"""One flag with several words, the flag several times, or both."""


def parse(cls: type[T], command: str, argv: Sequence[str], default: Any = tyro.MISSING_NONPROP) -> T:
    _check_numbers(cls, argv)
    config = (tyro.conf.DisallowNone,)
    return tyro.cli(cls, prog=f"rvfs {command}", args=list(argv), default=default, config=config)


def literal(text: str) -> Any:
    """A Python literal, or `true`, `false` or `none`, or else the text itself."""
    try:
        return ast.literal_eval(text.title() if text.lower() in ("true", "false", "none") else text)
    except (ValueError, SyntaxError, TypeError):
        return text


def assignments(flag: str, groups: Sequence[Sequence[str]]) -> dict[str, Any]:
    found = {}
    for word in (word for group in groups for word in group):
        name, equals, text = word.partition("=")
        if not (name and equals):
            raise ValueError(f"{flag} takes NAME=VALUE, not {word!r}. Put the environment's name before it.")
        found[name.replace("-", "_")] = literal(text)
    return found


def make_env(name: str, horizon: int | None, args: dict[str, Any], history: int | None = None) -> Any:
    args = dict(args)
    if horizon is not None and args.get("horizon", horizon) != horizon:
        raise ValueError(f"The horizon is given as both {horizon} and {args['horizon']}. Give it once.")
    env = rvfs_envs.make(name, args.pop("horizon", horizon), **args)
    return env if history is None else rvfs_envs.with_history(env, history)


def make_baseline(name: str, env: Any) -> Any:
    """A rule as `file.py:name`, or a stored policy."""
    path, _, member = name.rpartition(":")
    if path.endswith(".py"):
        return member_of(path, member)
    if name.endswith(".py"):
        raise ValueError(f"Name the rule inside the file, as in --baseline {name}:rule.")
    return load_policy(Path(name), env)


def _stored(args: dict[str, str]) -> dict[str, Any]:
    return {name: literal(text) for name, text in args.items()}


def own_env(command: dict[str, Any], changes: dict[str, Any] | None = None) -> Any:
    """The environment of a run's stored command, with `changes` to its arguments."""
    args = _stored(command["env_args"]) | (changes or {})
    return make_env(command["env"], command["horizon"], args, command.get("history"))


def own_eval_env(command: dict[str, Any], changes: dict[str, Any] | None = None) -> Any:
    """Likewise its held-out one; None if it names none."""
    if "eval_env" not in command:
        return None
    return own_env(command | {"env": command["eval_env"], "env_args": command["eval_env_args"]}, changes)


def load_policy(path: Path, env: Any) -> Any:
    """The environment supplies any decoders, and the run's own command a rule that it gave back."""
    record = (path if path.is_dir() else path.parent) / RECORD
    run = read_json(record, ("command", "settings", "versions")) if record.is_file() else {}
    if storage.holds_rule(path) and (baseline := (run.get("command") or {}).get("baseline")):
        rule = make_baseline(baseline, env)
        if identity.rule_has_changed(run, Simulator.of(own_env(run["command"])), rule):
            raise ValueError(
                f"{record.parent} gave back the rule {baseline}, which has been edited since. Restore it, or "
                "train again in a new folder."
            )
        return storage.load(path, like=rule)
    return storage.load(path, like=env)


def anchored(name: str) -> str:
    """`name` in a form that holds from any working folder."""
    path, _, member = name.rpartition(":")
    return f"{Path(path).expanduser().resolve()}:{member}" if path.endswith(".py") else name


def make_key(seed: int, kind: str | None) -> Array:
    check_count("seed", seed, most=2**32 - 1, least=0)
    return jax.random.key(seed, impl=kind)


def fastest_key_kind(env: Any, devices: int | None = None) -> str | None:
    """Philox on one CPU device, if the environment can draw from it; otherwise None, for JAX's default."""
    if (jax.default_backend(), devices or jax.device_count()) != (
        "cpu",
        1,
    ) or "JAX_DEFAULT_PRNG_IMPL" in os.environ:
        return None
    try:
        check_shapes(make_key(0, "philox4x32"), env)
    except ValueError:  # `jax.random.poisson`, for one, takes threefry keys only.
        return None
    return "philox4x32"
