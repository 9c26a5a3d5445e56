"""Environments by name."""

import inspect
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from rvfs_envs import _checks as check
from rvfs_envs.adapters import brax, craftax, file, gymnasium, gymnax, jumanji, navix, pgx, xminigrid
from rvfs_envs.block_mdp import block_mdp
from rvfs_envs.continuing import without_end
from rvfs_envs.criss_cross import criss_cross
from rvfs_envs.deep_sea import deep_sea
from rvfs_envs.dispatch import dispatch
from rvfs_envs.exo_lock import exo_lock
from rvfs_envs.image_lock import image_lock
from rvfs_envs.knapsack import knapsack
from rvfs_envs.lock import lock
from rvfs_envs.lost_sales import lost_sales
from rvfs_envs.maze import maze
from rvfs_envs.microgrid import microgrid
from rvfs_envs.put import put
from rvfs_envs.raft import raft
from rvfs_envs.random_mdp import low_rank_mdp, random_mdp
from rvfs_envs.replenish import replenish
from rvfs_envs.rooms import rooms
from rvfs_envs.t_maze import t_maze
from rvfs_envs.walkers import walkers

_BUILT_IN: dict[str, Callable[..., Any]] = {
    "lock": lock,
    "exo-lock": exo_lock,
    "image-lock": image_lock,
    "deep-sea": deep_sea,
    "maze": maze,
    "walkers": walkers,
    "rooms": rooms,
    "raft": raft,
    "t-maze": t_maze,
    "microgrid": microgrid,
    "lost-sales": lost_sales,
    "put": put,
    "knapsack": knapsack,
    "replenish": replenish,
    "dispatch": dispatch,
    "criss-cross": criss_cross,
    "random-mdp": random_mdp,
    "block-mdp": block_mdp,
    "low-rank-mdp": low_rank_mdp,
}

_ADAPTERS: dict[str, tuple[Callable[[str, int | None, dict[str, Any]], Any], str]] = {
    "gymnax": (gymnax.from_id, "A gymnax environment; arguments go to its constructor or its parameters."),
    "pgx": (pgx.from_id, "A one-player pgx game: 2048 or MinAtar. Give a horizon."),
    "jumanji": (jumanji.from_id, "A jumanji environment with discrete, multi-discrete or bounded actions."),
    "gymnasium": (
        gymnasium.from_id,
        "A Gymnasium environment, MuJoCo, MiniGrid and ALE included, on the host.",
    ),
    "xminigrid": (xminigrid.from_id, "An XLand-MiniGrid environment; arguments go to its parameters."),
    "brax": (brax.from_id, "A brax environment; arguments go to its constructor."),
    "navix": (navix.from_id, "A navix environment; arguments go to navix.make."),
    "craftax": (craftax.from_id, "Craftax or Craftax-Classic; arguments go to its parameters."),
}


class Description(NamedTuple):
    """One name that `make` takes."""

    name: str
    summary: str
    arguments: dict[str, Any]  # each argument's default, the horizon first; empty for an adapter


def make(name: str, /, horizon: int | None = None, *, continuing: bool = False, **args: Any) -> Any:
    """Build an environment. `describe()` lists the names and their arguments.

    Args:
        name: a built-in such as `lock`, or `gymnax:ID`, `pgx:ID`, `jumanji:ID`, `gymnasium:ID`,
            `xminigrid:ID`, `craftax:ID`, `brax:ID`, `navix:ID` or `file.py:Name`.
        horizon: the steps in an episode; by default the environment's own.
        continuing: ask for a task with no end, whose return is the long-run mean reward of a step.
        **args: the environment's arguments.

    Raises:
        ValueError: for an unknown name or argument, a bad value, or a missing optional package.
    """
    if not isinstance(name, str):
        raise ValueError(f"An environment's name must be a string such as 'lock', got {name!r}.")
    if check.flag("continuing", continuing):
        if horizon is not None:
            raise ValueError("A continuing task has no horizon. Leave one of the two out.")
        return without_end(name, lambda horizon: make(name, horizon, **args))
    if horizon is not None:
        horizon = check.integer("horizon", horizon)
    if name in _BUILT_IN:
        check.known_arguments(name, args, _defaults(_BUILT_IN[name]))
        return _BUILT_IN[name](**args) if horizon is None else _BUILT_IN[name](horizon, **args)
    library, _, env_id = name.partition(":")
    if library in _ADAPTERS and env_id:
        return _ADAPTERS[library][0](env_id, horizon, args)
    path, _, member = name.rpartition(":")
    if path.endswith(".py"):
        return file.load(path, member, horizon, args)
    if name.endswith(".py"):
        raise ValueError(f"Name the environment inside the file, as in {name}:Name.")
    env_id = env_id or (name if re.search(r"-v\d+$", name) else "ID")
    prefixed = [f"{library}:{env_id}" for library in _ADAPTERS]
    raise check.unknown("environment", name, [*_BUILT_IN, *prefixed, "file.py:Name"])


def describe() -> list[Description]:
    """The built-in environments, then the adapters. No optional package is imported."""
    built_in = [
        Description(name, (build.__doc__ or "").partition("\n")[0], _defaults(build))
        for name, build in _BUILT_IN.items()
    ]
    adapters = [Description(f"{library}:ID", summary, {}) for library, (_, summary) in _ADAPTERS.items()]
    return [*built_in, *adapters, Description("file.py:Name", "Your own class, factory or instance.", {})]


def _defaults(build: Callable[..., Any]) -> dict[str, Any]:
    return {name: parameter.default for name, parameter in inspect.signature(build).parameters.items()}
