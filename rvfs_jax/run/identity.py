"""What makes two runs the same run, as flat JSON that can be stored and compared."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import importlib.metadata
import platform
import types
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from rvfs_jax.compat.settings import CLASS, HOST_COSTS, RULE, upgraded
from rvfs_jax.kernels.rollout import first_action
from rvfs_jax.policies.intake import as_baseline
from rvfs_jax.policies.rule import Rule
from rvfs_jax.programs import SCALARS, digest, operations
from rvfs_jax.protocol import Simulator
from rvfs_jax.stages import Learner

_DEPTH = 6
_PROGRAM = "env (its code or constants)"
_PRIVILEGED = "observe_privileged (its code or constants)"
_COSTS = "costs (its code or constants)"
_HELD_OUT = "eval_env (its code or constants)"
_ARRAYS = "env (its arrays)"
_CODE = "(its code)"
_LIBRARIES = ("rvfs_jax", "builtins", "typing", "abc")
_SAID = {"key": "key (the seed)"}


def versions() -> dict[str, str]:
    packages = ("rvfs-jax", "jax", "jaxlib", "numpy", "flax", "optax", "orbax-checkpoint")
    return {"python": platform.python_version(), **{p: importlib.metadata.version(p) for p in packages}}


def _flatten(name: str, value: Any, depth: int = _DEPTH) -> Iterator[tuple[str, Any]]:
    """The scalars and arrays that can be reached from `value`, by dotted name, and the names of types."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, SCALARS):
        yield name, repr(value) if isinstance(value, float) and not np.isfinite(value) else value
    elif isinstance(value, jax.Array | np.ndarray) and value.dtype != object:
        yield name, digest([value])
    elif isinstance(value, types.FunctionType):
        held = [*value.__code__.co_consts, *value.__code__.co_names, *(value.__defaults__ or ())]
        held += [cell.cell_contents for cell in value.__closure__ or ()]
        constants = [x for x in held if isinstance(x, (*SCALARS, jax.Array))]
        yield name, f"{value.__name__} {digest(constants)}"
    elif isinstance(value, optax.GradientTransformation):
        yield name, f"#{_first_update(value)}"
    elif isinstance(value, functools.partial):
        yield from _flatten(name, [value.func, value.args, value.keywords], depth)
    elif isinstance(value, list | tuple):
        items = [x for item in value for _, x in _flatten("", item, depth - 1)] if depth else []
        yield name, items if len(items) <= 16 else f"{len(value)} items {digest(map(str, items))}"
    else:
        yield name, getattr(value, "__name__", type(value).__name__)
        for field, item in _members(value).items() if depth else ():
            yield from _flatten(f"{name}.{field}", item, depth - 1)


def _members(value: Any) -> dict[Any, Any]:
    if isinstance(value, dict):
        return value
    if isinstance(value, type | types.ModuleType):
        return {}
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return {name: item for name, item in getattr(value, "__dict__", {}).items() if not name.startswith("_")}


def _episode_step(key: Array, sim: Simulator) -> Any:
    return sim.step(key, sim.init(key), jnp.int32(0) if sim.actions.single else sim.actions.blank())


def _of_privileged(key: Array, sim: Simulator) -> str | None:
    program = jax.make_jaxpr(lambda sim: sim.observe_privileged(sim.init(key)))(sim)
    return digest(operations(program)) if program.out_avals else None


def _of_costs(key: Array, sim: Simulator) -> dict[str, Array]:
    return sim.costs(sim.init(key), sim.actions.blank(), _episode_step(key, sim))


def of_aims(key: Array, sim: Simulator, limits: Any, held_out: Simulator | None) -> dict[str, Any]:
    """The settings for limits on costs and for `eval_env`. A run with neither has none."""
    found: dict[str, Any] = {}
    if limits:
        found |= {"limits": limits, _COSTS: digest(operations(jax.make_jaxpr(_of_costs)(key, sim)))}
    if held_out is not None:
        program = digest(operations(jax.make_jaxpr(_episode_step)(key, held_out)))
        found |= {"eval_env": digest([held_out.horizon, *jax.tree.leaves(held_out)]), _HELD_OUT: program}
    return found


def _behaviour(key: Array, sim: Simulator, baseline: Any) -> str:
    """A digest of what a baseline does at some start states and layers."""

    policy = as_baseline(key, sim, baseline)

    def one(key: Array, layer: Array) -> Array:
        return first_action(key, sim, policy, sim.init(key), layer)

    actions = jax.jit(jax.vmap(one))(jax.random.split(key, 64), np.arange(64, dtype=np.int32) % sim.horizon)
    arrays = [x for x in jax.tree.leaves(baseline) if isinstance(x, jax.Array | np.ndarray)]
    return digest(
        [np.round(np.asarray(actions), 3), *arrays, *(str(x) for _, x in _flatten("", baseline, 0))]
    )


def _first_update(optimizer: optax.GradientTransformation) -> str:
    """An optimiser hides its numbers in closures, so it is known by what it does."""
    params = jnp.full((2, 2), 0.5, jnp.float32)
    with contextlib.suppress(Exception):  # One that is made for the network's own tree takes no other.
        return f"{float(optimizer.update(3 * params, optimizer.init(params), params)[0][0, 0]):.5g}"
    return ""


def of_rule(key: Array, sim: Simulator, baseline: Any) -> str | None:
    """A digest of all that a baseline computes, if it is a rule. It holds within one version of JAX."""
    rule = getattr(as_baseline(key, sim, baseline), "family", None)
    return rule.value.function.digest if rule and isinstance(rule.value, Rule) else None


def rule_has_changed(record: dict[str, Any], sim: Simulator, baseline: Any) -> bool:
    """Whether this is not the baseline of the run whose `record` this is."""
    stored = record["settings"]
    key = jax.random.wrap_key_data(jnp.array(stored["key"], jnp.uint32), impl=stored["key_kind"])
    if RULE in stored and record["versions"]["jax"] == jax.__version__:
        return stored[RULE] != of_rule(key, sim, baseline)
    return stored["baseline"] != _behaviour(key, sim, baseline)


def _of_learner(learner: Any) -> Iterator[tuple[str, Any]]:
    """What the caller's learner holds outside its instance: in its classes, and in globals that they read."""
    classes = [x for x in type(learner).__mro__[::-1] if x.__module__.partition(".")[0] not in _LIBRARIES]
    members = {name: x for cls in classes for name, x in vars(cls).items() if not name.startswith("__")}
    members = {name: x for name, x in members.items() if not name.startswith(("_abc", "_is_", "_field"))}
    for name, member in members.items():
        member = getattr(member, "fget", None) or getattr(member, "__func__", member)
        if isinstance(member, types.FunctionType):
            code = member.__code__
            yield f"{CLASS}.{name} {_CODE}", digest([code.co_code.hex()])
            read = {x: member.__globals__[x] for x in code.co_names if x in member.__globals__}
            yield from (
                (f"{CLASS}.{x}", value) for x, value in read.items() if isinstance(value, int | float)
            )
        yield from _flatten(f"{CLASS}.{name}", member, 2)


def settings(
    key: Array, sim: Simulator, algorithm: Any, baseline: Any = None, **others: Any
) -> dict[str, Any]:
    """All that a run's result depends on. The environment is traced, and is not stepped."""
    env = sim.env.value
    return {
        "key": np.asarray(jax.random.key_data(key)).tolist(),
        "key_kind": str(jax.random.key_impl(key)),
        "x64": bool(jax.config.read("jax_enable_x64")),
        **others,
        "horizon": None if sim.endless else sim.horizon,
        "num_actions": np.asarray(sim.actions.num_actions).tolist(),
        **({} if sim.bounds is None else {"action_bounds": digest(sim.bounds)}),
        **({} if baseline is None else {"baseline": _behaviour(key, sim, baseline)}),
        RULE: None if baseline is None else of_rule(key, sim, baseline),
        **(dict(_of_learner(algorithm)) if isinstance(algorithm, Learner) else {}),
        "stationary": bool(getattr(env, "stationary", False)),
        **dict(_flatten("action_points", getattr(env, "action_points", None))),
        **dict(_flatten("algorithm", algorithm, _DEPTH - 1 if isinstance(algorithm, Learner) else _DEPTH)),
        **dict(_flatten("env", env, 2)),
        HOST_COSTS: True if sim.on_host and sim.cost_names else None,
        _PRIVILEGED: _of_privileged(key, sim),
        _ARRAYS: digest(jax.tree.leaves(sim)),
        _PROGRAM: digest(operations(jax.make_jaxpr(_episode_step)(key, sim))),
    }


def differences(old: dict[str, Any], new: dict[str, Any], host: bool) -> list[str]:
    """How the settings of two run records differ, each in a phrase."""
    changed = _changes(upgraded(old["settings"], new["settings"], host, _PROGRAM), new["settings"])
    if old["versions"]["jax"] != new["versions"]["jax"]:
        for name in (_PROGRAM, RULE, _PRIVILEGED, _COSTS, _HELD_OUT):
            changed.pop(name, None)  # Another JAX traces the same code otherwise.
    elif not host and _PROGRAM not in changed:
        # It computes the same, so attributes that differ are caches or counters.
        changed = {name: text for name, text in changed.items() if not name.startswith("env.")}
    if old["versions"].get("python") != new["versions"]["python"]:
        changed = {name: text for name, text in changed.items() if not name.endswith(_CODE)}
    if "baseline" in changed:
        changed.pop(RULE, None)
    # The command line's own words say it best. They are also all that can be seen of a host simulator.
    if (changed or host) and old["command"] and new["command"]:
        told = _changes(
            *({**run["command"], "env_args": None, **run["command"]["env_args"]} for run in (old, new))
        )
        if told:
            changed = {name: text for name, text in changed.items() if not name.startswith(("env", "key"))}
        changed = told | changed
    return [text for name, text in changed.items() if name.rpartition(".")[0] not in changed]


def _changes(before: dict[str, Any], after: dict[str, Any]) -> dict[str, str]:
    found = {}
    for name in {**before, **after}:
        if (old := before.get(name)) != (new := after.get(name)):
            digests = str(old).startswith("#") or str(new).startswith("#")
            found[name] = f"{_SAID.get(name, name)} " + (
                "has changed" if digests else f"was {old} and is now {new}"
            )
    return found
