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
    costs: jax.Array | None = None  # [C]: of the step that led here, where the simulator gives any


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


def rekeyed(key: jax.Array, old: jax.Array) -> jax.Array:
    """Fresh random bits, in the form of a key that a simulator keeps in its state."""
    words = jax.random.key_data(old) if (typed := old.dtype != np.uint32) else old
    new = jax.random.bits(key, words.shape, jnp.uint32)
    return jax.random.wrap_key_data(new, impl=jax.random.key_impl(old)) if typed else new


def raw_key(key: jax.Array) -> jax.Array:
    """A key of JAX's default type as plain uint32 words, which is what some simulators' states hold."""
    like = jax.eval_shape(lambda: jax.random.PRNGKey(0))
    return jax.random.bits(key, like.shape, like.dtype)


def alike(first: Any, second: Any) -> jax.Array:
    """Whether two results agree, but for rounding."""

    def close(x: Any, y: Any) -> jax.Array:
        return jnp.allclose(jnp.asarray(x, jnp.float32), jnp.asarray(y, jnp.float32), 1e-3, 1e-4, True)

    return jnp.array(jax.tree.leaves(jax.tree.map(close, first, second))).all()


def prove(adapter: Any, name: str, own_step: Callable[[jax.Array, Any, jax.Array], tuple[Any, ...]]) -> None:
    """Hold an adapter to the object that it was given, along random episodes.

    `own_step(key, state, action)` gives that object's observation, reward and end from an adapter's state.
    """

    def episode(key: jax.Array) -> jax.Array:
        def step(state: AdapterState, key: jax.Array) -> tuple[AdapterState, jax.Array]:
            action = adapter._some_action(jax.random.fold_in(key, 1))
            (seen, reward, done), (after, paid) = (
                own_step(key, state, action),
                adapter.step(key, state, action),
            )
            same = alike((reward, done), (paid, after.done)) & (
                after.done | alike(seen, adapter.observe(after))
            )
            return after, same | state.done

        return jax.lax.scan(step, adapter.init(key), jax.random.split(key, min(adapter.horizon - 1, 50)))[1]

    if not (same := np.asarray(jax.jit(episode)(jax.random.key(0)))).all():
        raise ValueError(
            f"After {same.argmin() + 1} steps, {name} and its adapter differ. Make its step a pure function "
            "of its state and the action."
        )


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
    num_actions: Any = None  # an int, or a tuple of them
    action_bounds: tuple[np.ndarray, np.ndarray] | None = None
    optimal_return: float | None = None
    action_points: np.ndarray | None = None  # [A, ...]: with `bins`, what each action is
    time_limit: tuple[int, str] | None = None  # at which it ends an episode, and the argument that sets it

    def _reset(self, key: jax.Array) -> AdapterState:
        raise NotImplementedError

    def _advance(self, key: jax.Array, state: AdapterState, action: jax.Array) -> tuple[AdapterState, Any]:
        raise NotImplementedError

    def _some_action(self, key: jax.Array) -> jax.Array:
        """One at random, legal or not."""
        if self.action_bounds is not None:
            return jax.random.uniform(key, self.action_bounds[0].shape, jnp.float32, *self.action_bounds)
        sizes = np.array(self.num_actions or 1)  # Some know their number only once they have settled.
        return jax.random.randint(key, sizes.shape, 0, sizes, jnp.int32)

    def _take_box(
        self, name: str, bins: int | None, low: Any, high: Any, shape: tuple[int, ...], dtype: Any
    ) -> None:
        """Real actions as they are, or on a grid with `bins`."""
        if bins is None:
            self.action_bounds = _grid.bounds(name, low, high, shape, dtype)
        else:
            self.action_points = _grid.points(name, bins, low, high, shape, dtype)
            self.num_actions = len(self.action_points)

    def _settle(self, name: str) -> None:
        """Find the state's dtypes: many simulators start a field as an int and step it to a float."""

        def widen(first: Any, later: Any) -> jax.Array:
            if jnp.shape(first) != jnp.shape(later):
                raise ValueError(f"a field changes shape from {jnp.shape(first)} to {jnp.shape(later)}")
            return jnp.where(False, jnp.asarray(first), jnp.asarray(later))

        def both() -> AdapterState:
            key = jax.random.key(0)
            first = jax.tree.map(jnp.asarray, self._reset(key))
            return jax.tree.map(widen, first, self._advance(key, first, self._some_action(key))[0])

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
        after, reward = self._advance(key, state, _grid.taken(action, self))
        after = jax.tree.map(lambda old, new: jnp.where(state.done, old, new), state, self._cast(after))
        return after, jnp.where(state.done, 0, jnp.asarray(reward, jnp.float32).reshape(()))

    def observe(self, state: AdapterState) -> Any:
        return state.observation

    def is_terminal(self, state: AdapterState) -> jax.Array:
        return state.done
