"""What the adapters share: arguments, time limits, stable dtypes and absorbing ends."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import export

from rvfs_envs import _checks as check
from rvfs_envs.adapters import _grid


class AdapterState(NamedTuple):
    inner: Any  # the simulator's own state
    observation: Any
    done: jax.Array  # [] bool
    legal: jax.Array | None = None  # [A] bool, where the simulator has a mask


def keywords(factory: Callable[..., Any]) -> set[str] | None:
    """The keyword arguments that a function or class takes, or None if it takes any."""
    parameters = inspect.signature(factory).parameters.values()
    if any(p.kind is p.VAR_KEYWORD for p in parameters):
        return None
    return {p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}


def construct(name: str, factory: Callable[..., Any], args: Mapping[str, Any]) -> Any:
    """Call someone else's constructor, and report its failure as bad input."""
    known = keywords(factory)
    if known is not None:
        check.known_arguments(name, args, known)
    try:
        return factory(**args)
    except Exception as error:
        raise ValueError(
            f"Could not build {name} with arguments {dict(args)}: {type(error).__name__}: {error}"
        ) from error


def check_parameters(params: Any, changes: Mapping[str, Any], least: float) -> None:
    """A flag must be changed to a flag, and a number to a number."""
    for name, value in changes.items():
        if isinstance(getattr(params, name), bool):
            check.flag(name, value)
        elif isinstance(getattr(params, name), int | float):
            check.number(name, value, least)


def choose_horizon(name: str, horizon: int | None, limit: int | None = None, setting: str = "") -> int:
    """The horizon given, or else the simulator's time limit, which `setting` changes."""
    if horizon is None:
        if limit is None:
            raise ValueError(f"{name} has no time limit of its own, so give a horizon.")
        return check.integer(setting, limit)
    horizon = check.integer("horizon", horizon)
    if limit is not None and horizon > limit:
        raise ValueError(
            f"{name} has a time limit of {limit} steps, below the horizon of {horizon}. "
            f"Lower the horizon, or raise the limit with the argument {setting}={horizon}."
        )
    return horizon


def ignores_clock(step: Callable[[jax.Array, jax.Array], Any]) -> bool:
    """Whether `step(key, clock)` can be computed without the clock, which JAX then prunes as unused."""

    def results(clock: jax.Array, seed: jax.Array) -> list[Any]:
        return jax.tree.leaves(step(jax.random.key(seed), clock))

    scalar = jax.ShapeDtypeStruct((), jnp.int32)
    try:
        return 0 not in export.export(jax.jit(results))(scalar, scalar).module_kept_var_idx
    except Exception:  # A broken step is reported later, with its cause.
        return False


class JaxAdapter:
    """A JAX simulator made absorbing, with one dtype for each field of its state.

    A subclass gives `_reset` and `_advance`, and calls `_settle` at the end of its constructor.
    """

    horizon: int
    num_actions: int
    optimal_return: float | None = None
    action_points: np.ndarray | None = None  # [A, ...]: with `bins`, what each action is

    def _reset(self, key: jax.Array) -> AdapterState:
        raise NotImplementedError

    def _advance(self, key: jax.Array, state: AdapterState, action: jax.Array) -> tuple[AdapterState, Any]:
        raise NotImplementedError

    def _settle(self, name: str) -> None:
        """Find the state's dtypes: many simulators start a field as an int and step it to a float."""

        def widen(first: Any, later: Any) -> jax.Array:
            if jnp.shape(first) != jnp.shape(later):
                raise ValueError(f"a field changes shape from {jnp.shape(first)} to {jnp.shape(later)}")
            return jnp.where(False, jnp.asarray(first), jnp.asarray(later))

        def both() -> AdapterState:
            key = jax.random.key(0)
            first = jax.tree.map(jnp.asarray, self._reset(key))
            return jax.tree.map(widen, first, self._advance(key, first, jnp.int32(0))[0])

        try:
            self._template = jax.eval_shape(both)
        except Exception as error:
            wide = ", or unset JAX_ENABLE_X64, which some simulators do not support"
            raise ValueError(
                f"{name} failed on its first step ({type(error).__name__}: {error}). "
                f"Check its arguments{wide if jax.enable_x64.value else ''}."
            ) from error

    def _cast(self, state: AdapterState) -> AdapterState:
        return jax.tree.map(lambda x, like: jnp.asarray(x, like.dtype), state, self._template)

    def init(self, key: jax.Array) -> AdapterState:
        return self._cast(self._reset(key))

    def step(self, key: jax.Array, state: AdapterState, action: jax.Array) -> tuple[AdapterState, jax.Array]:
        after, reward = self._advance(key, state, _grid.index_of(action, self.action_points))
        after = jax.tree.map(lambda old, new: jnp.where(state.done, old, new), state, self._cast(after))
        return after, jnp.where(state.done, 0, jnp.asarray(reward, jnp.float32).reshape(()))

    def observe(self, state: AdapterState) -> Any:
        return state.observation

    def is_terminal(self, state: AdapterState) -> jax.Array:
        return state.done
