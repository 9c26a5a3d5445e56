"""Holding an environment, and a caller's settings, to the rules."""

from __future__ import annotations

import contextlib
import difflib
import numbers
import random
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rvfs_jax.actions.forms import FormError
from rvfs_jax.callbacks import own_errors
from rvfs_jax.features import fingerprint
from rvfs_jax.protocol import (
    MAX_ACTIONS,
    Environment,
    Fault,
    Simulator,
    State,
    actions_of,
    all_finite,
    as_arrays,
    costs_of,
    is_key,
)
from rvfs_jax.pytrees import Bundle, PyTree, take

MAX_HORIZON = 100_000
MAX_OBSERVATION = 1 << 22
"""The most entries in one observation."""

MAX_MIXED = 1 << 16
"""Of a mixed action's means: one for each choice and real entry."""


class TooLargeError(ValueError):
    """A run would not fit in the memory that it is allowed."""


class CarryError(ValueError):
    """A carry is missing or of the wrong form. It names its own remedy, so `tracing` adds none."""


def check_count(
    name: str, value: Any, most: int | None = None, least: int = 1, usual: int | None = None
) -> None:
    """Raise unless `value` is a whole number within the bounds."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or value < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    if most is not None and int(value) > most:
        shown = f"{value:,}" if int(value) < 10**20 else f"about 1e{len(str(value)) - 1}"
        such = "" if usual is None else f", such as {usual:,}"
        raise ValueError(f"{name} is {shown}, past the limit of {most:,}. Use a smaller one{such}.")


def check_choice(name: str, value: Any, choices: tuple[Any, ...]) -> None:
    if not any(isinstance(value, type(choice)) and value == choice for choice in choices):
        raise ValueError(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}.")


def check_share(name: str, value: Any, usual: float) -> None:
    """Raise unless `value` is above 0 and at most 1. One that is traced is taken on trust."""
    if isinstance(value, jax.core.Tracer) and not value.shape:
        return
    if (
        isinstance(value := _plain(value), bool)
        or not isinstance(value, numbers.Real)
        or not 0 < float(value) <= 1
    ):
        raise ValueError(f"{name} must be one number above 0 and at most 1, such as {usual}, not {value!r}.")


def check_within(name: str, value: Any, most: float, usual: float) -> None:
    """Raise unless `value` is from 0 to `most`. One that is traced is taken on trust."""
    if isinstance(value, jax.core.Tracer) and not value.shape:
        return
    value = _plain(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 <= float(value) <= most:
        raise ValueError(f"{name} must be one number from 0 to {most:g}, such as {usual}, not {value!r}.")


def check_epsilon(epsilon: Any) -> None:
    if not isinstance(epsilon, numbers.Real) or not 0 < float(epsilon) < 1:
        raise ValueError(f"epsilon is a share of the range of returns, between 0 and 1, not {epsilon!r}.")


def refuse_tracing(function: str, *arguments: Any, instead: str = "rvfs.learner") -> None:
    """Raise under `jit`, `vmap`, `scan` or `grad`. Under `jit`, even a constant is traced."""
    if any(isinstance(x, jax.core.Tracer) for x in (*jax.tree.leaves(arguments), jax.lax.neg(np.int32(0)))):
        raise ValueError(
            f"{function} makes its choices on the host, so it cannot run under jit, vmap or another JAX "
            f"transformation. Call it outside, or use {instead}, which is pure."
        )


def check_key(key: Any) -> None:
    """Raise unless `key` is one random key, typed or legacy."""
    typed = isinstance(key, jax.Array) and is_key(key) and key.ndim == 0
    legacy = getattr(key, "dtype", None) == np.uint32 and key.ndim == 1
    if not (typed or legacy):
        shown = (
            f"an array of {key.dtype} and shape {key.shape}"
            if isinstance(key, jax.core.Tracer)
            else repr(key)
        )
        raise ValueError(f"The first argument must be one key, such as jax.random.key(0), not {shown}.")


@contextlib.contextmanager
def tracing(member: str, takes: str = "example", kind: type[Exception] = Exception) -> Iterator[None]:
    """Turn a failure in tracing the user's function into an error that gives the remedy."""
    try:
        yield
    except (CarryError, FormError):
        raise
    except kind as error:
        cause = str(error).strip().split("\n")[0]
        raise ValueError(
            f"{member} failed when JAX traced it ({type(error).__name__}: {cause}). It must be a pure "
            f"function of one {takes}: use jax.numpy, and jnp.where in place of `if` on an array."
        ) from error


def _shape_of(member: str, env: Any, *args: Any) -> Any:
    with tracing(member):
        return jax.eval_shape(lambda env, *x: as_arrays(getattr(env.value, member)(*x)), Bundle(env), *args)


def _check_same(state: PyTree, moved: PyTree) -> None:
    if jax.tree.structure(state) != jax.tree.structure(moved):  # type: ignore[operator]
        raise ValueError(
            f"init gives a state of structure {jax.tree.structure(state)}, but step returns "
            f"{jax.tree.structure(moved)}. Return the same fields from both."
        )
    for (path, old), new in zip(jax.tree.leaves_with_path(state), jax.tree.leaves(moved), strict=True):
        for what, remedy in (("shape", "Pad it to one shape"), ("dtype", "Cast it to one dtype")):
            if getattr(old, what) != getattr(new, what):
                raise ValueError(
                    f"step changes the {what} of state{jax.tree_util.keystr(path)}: init gives "
                    f"{getattr(old, what)}, step returns {getattr(new, what)}. {remedy} in both."
                )


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray | np.generic | jax.Array) else value


def _check_actions(env: Any) -> None:
    sizes = _plain(getattr(env, "num_actions", None))
    bounds = getattr(env, "action_bounds", None)
    if bounds is None or sizes is not None:
        _check_choices(sizes)
    if bounds is not None:
        _check_bounds(bounds)
    if bounds is not None and sizes is not None:
        kind = actions_of(env)
        check_count(
            "The number of choices times that of real entries", kind.flags * kind.deviations, MAX_MIXED
        )
        if getattr(env, "action_points", None) is not None:
            raise ValueError("A mixed action has no action_points. Leave them out, and look them up in step.")


def _check_choices(sizes: Any) -> None:
    if not (isinstance(sizes, tuple | list) and sizes):
        return check_count("num_actions", sizes, MAX_ACTIONS)
    for size in sizes:
        check_count("Each part of num_actions", _plain(size), MAX_ACTIONS)
    check_count("The sum of num_actions", int(sum(sizes)), MAX_ACTIONS)


def _check_bounds(bounds: Any) -> None:
    try:
        low, high = jnp.broadcast_arrays(*(jnp.asarray(x, jnp.float32) for x in bounds))
    except (TypeError, ValueError):
        raise ValueError(
            f"action_bounds must be (low, high), each of the action's shape, not {bounds}."
        ) from None
    check_count("The number of entries in an action", low.size, MAX_ACTIONS)
    if not isinstance(low, jax.core.Tracer) and not (np.isfinite(high - low) & (low <= high)).all():
        raise ValueError(
            f"action_bounds must be finite, with low at most high, not {low} and {high}. Give the range in "
            "which actions make sense."
        )
    if not isinstance(low, jax.core.Tracer) and low.size == 2 and (low == high).all():
        raise ValueError("action_bounds leave no choice. Give (low, high), and not a pair for each entry.")


def _check_observation(member: str, env: Any, state: State) -> None:
    leaves = jax.tree.leaves(_shape_of(member, env, state))
    which = "an observation" if member == "observe" else f"the result of {member}"
    check_count(f"The number of entries in {which}", sum(leaf.size for leaf in leaves), MAX_OBSERVATION)
    if any(is_key(x) or jnp.issubdtype(x.dtype, jnp.complexfloating) for x in leaves):
        raise ValueError(
            f"{member} must return floats, integers or booleans. Leave keys and complex numbers out."
        )


def _check_costs(env: Any, state: State, action: Any) -> None:
    costs = _shape_of("costs", env, state, action, state)
    if not (
        type(costs) is dict
        and all(isinstance(name, str) and getattr(x, "size", None) == 1 for name, x in costs.items())
    ):
        raise ValueError(
            f'costs must return a dict of scalars, such as {{"unserved": x}}, not {costs}. If it means '
            "something else, rename it."
        )


def check_costs_are_called(env: Any) -> None:
    if callable(getattr(env, "costs", None)) and costs_of(env) is None:
        raise ValueError(
            "costs must take (state, action, next_state), and is never called as it is. If it means "
            "something else, rename it."
        )


def check_shapes(key: Array, env: Any) -> None:
    """The checks that need no simulator step."""
    if isinstance(env, str | type):
        raise ValueError(f"env must be an environment object, not {env!r}. Build it, or use rvfs_envs.make.")
    missing = [m for m in ("horizon", "num_actions", "init", "step", "observe") if not hasattr(env, m)]
    missing = [m for m in missing if m != "num_actions" or getattr(env, "action_bounds", None) is None]
    if missing:
        raise ValueError(
            f"The environment has no {', '.join(missing)}. It needs horizon, num_actions (or "
            "action_bounds), init(key), step(key, state, action) and observe(state)."
        )
    if env.horizon is not None:
        check_count("horizon", _plain(env.horizon), MAX_HORIZON)
    _check_actions(env)
    state = _shape_of("init", env, key)
    actions = actions_of(env)
    action = jax.eval_shape(lambda: actions.unpacked(actions.blank()))
    try:
        result = _shape_of("step", env, key, state, action)
    except ValueError as error:
        if not (actions.sizes and actions.real):
            raise
        raise ValueError(
            f"{error} With both num_actions and action_bounds, its action is the pair (choice, real numbers)."
        ) from error
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise ValueError("step must return (state, reward). Give the rest through observe and is_terminal.")
    _check_same(state, result[0])
    if getattr(result[1], "size", None) != 1:
        raise ValueError(f"step must return one scalar as its reward, not {result[1]}. Sum or index it.")
    if costs_of(env) is not None:
        _check_costs(env, state, action)
    _check_observation("observe", env, state)
    if getattr(env, "observe_privileged", None) is not None:
        _check_observation("observe_privileged", env, state)
    if getattr(env, "is_terminal", None) is not None:
        flag = _shape_of("is_terminal", env, state)
        if getattr(flag, "size", None) != 1:
            raise ValueError(f"is_terminal must return one boolean, not {flag}. Reduce it with any or all.")
    if getattr(env, "legal_actions", None) is not None:
        actions.check_mask(_shape_of("legal_actions", env, state))


def checked_simulator(key: Array, env: Any) -> Simulator:
    """The one way in which a caller's environment enters a run or a score."""
    check_shapes(key, env)
    return Simulator.of(env)


@jax.jit
def _starts_finite(key: Array, sim: Simulator) -> Array:
    return all_finite(jax.vmap(lambda k: sim.observe(sim.init(k)))(jax.random.split(key, 16)))


def refuse_start(finite: Any) -> None:
    """Raise unless the start states' observations were `finite`."""
    if not finite:
        raise ValueError("init gave a non-finite observation at layer 0, before any action. Make it finite.")


def check_start(key: Array, sim: Simulator) -> None:
    """Raise if a few start states have non-finite observations."""
    refuse_start(_starts_finite(key, sim))


def _differs(first: PyTree, second: PyTree) -> Array:
    leaves = zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True)
    return jnp.any(jnp.array([(fingerprint(a) != fingerprint(b)).any() for a, b in leaves if a.size]))


@jax.jit
def _walk(key: Array, sim: Simulator, sibling: State, state: State) -> dict[str, Any]:
    """One random step, and what would have changed had the state held other keys."""
    choosing, first = jax.random.split(key)
    action = sim.actions.uniform(choosing, sim.legal(state), sim.bounds)
    moved = sim.step(first, state, action)
    seen = (moved.observation, moved.reward)
    replays = []
    for index in _key_fields(state, sim):
        swapped = sim.step(first, (*state[:index], sibling[index], *state[index + 1 :]), action)
        replays.append(_differs(seen, (swapped.observation, swapped.reward)))
    env = sim.env.value
    stuck = jnp.array(False)
    if getattr(env, "legal_actions", None) is not None and getattr(env, "is_terminal", None) is not None:
        stuck = ~sim.live(state) & ~jnp.asarray(env.is_terminal(sim.unpack(state)), bool).any()
    costs = {name: jnp.isfinite(x) for name, x in sim.costs(state, action, moved).items()}
    return {"moved": moved, "finite_costs": costs, "replays": jnp.array(replays, bool), "stuck": stuck}


def _key_fields(state: State, sim: Simulator) -> list[int]:
    """The leaves that could be random keys: typed ones, and those with a legacy key's shape."""
    legacy = [leaf.dtype == jnp.uint32 and leaf.shape[-1:] == (2,) for leaf in state]
    return [i for i, dtype in enumerate(sim.layout[1]) if dtype is not None or legacy[i]]


def _check_pure(key: Array, env: Any) -> None:
    """Trace and run each function twice: hidden Python state or NumPy randomness gives two answers."""

    def run(key: Array) -> Any:
        state = as_arrays(env.init(key))
        sim = Simulator.of(env)
        moved, reward = env.step(key, state, sim.own(sim.actions.uniform(key, sim.legal(state), sim.bounds)))
        results = as_arrays({"init": state, "step": (moved, reward), "observe": env.observe(moved)})
        return jax.tree.map(lambda x: jax.random.key_data(x) if is_key(x) else x, results)

    def trace() -> tuple[Any, Any]:
        """The results, and where the global generators stand: a draw may matter only in a later state."""
        results = jax.jit(lambda k: jax.vmap(run)(jax.random.split(k, 32)))(key)
        return results, (random.getstate(), str(np.random.get_state()))

    first, before = trace()
    second, after = trace()
    for member in ("init", "step", "observe"):
        pairs = zip(jax.tree.leaves(first[member]), jax.tree.leaves(second[member]), strict=True)
        if not all(np.asarray(a).tobytes() == np.asarray(b).tobytes() for a, b in pairs):
            raise ValueError(
                f"{member} is not pure: the same arguments gave two results. Draw all randomness from "
                "the key with jax.random, and keep everything that changes in the state."
            )
    if before != after and not getattr(env, "host", False):
        raise ValueError(
            "The environment is not pure: it draws from numpy.random or random, and JAX would freeze that "
            "draw. Draw all randomness from the key with jax.random."
        )


def _check_spelling(env: Any) -> None:
    """An optional member under a near name would be ignored in silence."""
    public = [name for name in dir(env) if not name.startswith("_")]
    for member in ("is_terminal", "legal_actions", "observe_privileged"):
        near = [] if hasattr(env, member) else difflib.get_close_matches(member, public, 1, 0.82)
        if near and callable(getattr(env, near[0])):
            raise ValueError(
                f"The environment has {near[0]}, which is never called, and no {member}. Rename it, or "
                f"set {member} = None if it means something else."
            )


@own_errors()
def check_env(env: Environment) -> None:
    """Raise a `ValueError` that names the broken rule and its remedy, if `env` breaks the protocol.

    It checks members, shapes, dtypes and purity, then walks 64 random episodes of up to 200 layers to
    look for non-finite numbers, empty masks and randomness that a reset would replay.
    """
    key = jax.random.key(0)
    episodes = 64
    check_shapes(key, env)
    _check_spelling(env)
    check_costs_are_called(env)
    sim = Simulator.of(env).for_training(key)
    check_start(key, sim)
    _check_pure(key, env)
    states = jax.jit(jax.vmap(sim.init))(jax.random.split(key, episodes))
    paths = [path for path, _ in jax.tree.leaves_with_path(_shape_of("init", env, key))]
    walk = jax.jit(jax.vmap(_walk, (0, None, 0, 0)))
    for layer in range(min(sim.horizon, 200)):
        keys = jax.random.split(jax.random.fold_in(key, layer + 1), episodes)
        siblings = jax.tree.map(
            lambda x: np.roll(x, 1, 0) ^ np.uint32(1) if x.dtype == np.uint32 else x, states
        )
        found = jax.device_get(walk(keys, sim, siblings, states))
        if (faults := found["moved"].fault).any():
            Fault.check(faults, layer, sim.glimpse(take(states, faults.argmax())))
        for name, finite in found["finite_costs"].items():
            Fault.check_cost(name, finite.all())
        if found["stuck"].any():
            raise ValueError(
                f"A state at layer {layer} has no legal action and is not terminal. Allow one action "
                "there, or make is_terminal true."
            )
        for index, replays in zip(_key_fields(states, sim), found["replays"].T, strict=True):
            if replays.any() and _holds_key(key, env, index):
                raise ValueError(
                    f"step draws from a key kept in state{jax.tree_util.keystr(paths[index])}, so resets "
                    "will replay one outcome. Take the key out of the state, and draw from the key "
                    "that step is given."
                )
        states = found["moved"].state


def _holds_key(key: Array, env: Any, index: int) -> bool:
    """Whether leaf `index` is a key: its type says so, or it is fresh random bits at every start."""
    leaf = jax.tree.leaves(jax.vmap(lambda k: as_arrays(env.init(k)))(jax.random.split(key, 8)))[index]
    return leaf.dtype != jnp.uint32 or bool((np.asarray(leaf) >= 1 << 24).mean() > 0.75)
