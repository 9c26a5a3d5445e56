"""Gymnasium environments, stepped on the host through one callback a batch."""

import functools
import math
import re
import warnings
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rvfs_envs import _checks as check
from rvfs_envs.adapters import _callback, _grid, _toy_text
from rvfs_envs.adapters._common import AdapterState, choose_horizon, construct, keywords

if TYPE_CHECKING:
    from rvfs_envs.adapters._host import Outcome

_OWN_ARGUMENTS = {"stationary", "snapshot_bytes", "bins", "joint"}
_SUITES = {r"(MiniGrid|BabyAI)-": ("minigrid", "minigrid"), r"ALE/|\w+NoFrameskip-": ("ale_py", "ale")}
"""Ids that another package registers, with that package and our extra for it."""


class Snapshot(NamedTuple):
    data: Any  # [capacity] uint8: the simulator's attributes, then zeros
    size: Any  # [] int32


class GymnasiumAdapter:
    """A Gymnasium environment that can be reset to any state it has been in.

    Each step restores the simulator's attributes from the state, seeds its generator from the key,
    calls its own `step`, and saves the attributes again. It is first checked against episodes of the
    object given, which is then put back as it was.

    Args:
        env: the environment, with or without wrappers.
        horizon: by default its time limit, which it may not pass if that is MiniGrid's or an outermost
            `TimeLimit`.
        stationary: True promises that the simulator holds no clock. By default it is True for
            Gymnasium's own toy-text and classic-control environments only.
        snapshot_bytes: the room for a snapshot, if it can grow beyond what random play shows.
        bins: to put the real numbers of an action on a grid, the points in each dimension, ends included.
        joint: the action mask is over the joint actions of parts. That is seen from its shape, but at 2 x 2.
        get_state, set_state: for state that cannot be copied, such as a solver's or a C library's.
            `get_state(env)` gives it as bytes, numbers, arrays or plain containers of them, and
            `set_state(env, state)` puts it back. `env` is a copy of the unwrapped environment, which shares
            with yours the attributes that cannot be copied.
    """

    host = True

    def __init__(
        self,
        env: Any,
        horizon: int | None = None,
        *,
        stationary: bool | None = None,
        snapshot_bytes: int | None = None,
        bins: int | None = None,
        joint: bool = False,
        get_state: Callable[[Any], Any] | None = None,
        set_state: Callable[[Any, Any], Any] | None = None,
    ) -> None:
        gymnasium = check.require("gymnasium", "gymnasium")
        if "cpu" not in (platforms := jax.config.values["jax_platforms"] or "cpu").split(","):
            raise ValueError(
                "A simulator on the host needs JAX's CPU backend. Add cpu to JAX_PLATFORMS, "
                f"as in JAX_PLATFORMS={platforms},cpu."
            )
        host = check.require("rvfs_envs.adapters._host", "gymnasium")
        if not isinstance(env, gymnasium.Env):
            raise ValueError(
                f"Expected one gymnasium.Env, as gymnasium.make returns, got {type(env).__name__}."
            )
        name = f"gymnasium:{env.unwrapped.spec.id}" if env.unwrapped.spec else type(env.unwrapped).__name__
        spaces = check.require("rvfs_envs.adapters._spaces", "gymnasium")
        actions = spaces.Space(env, name, bins, check.flag("joint", joint))
        self.horizon = choose_horizon(name, horizon, *host.time_limit(env, outermost=horizon is not None))
        hooked = get_state is not None or set_state is not None
        if hooked and not (callable(get_state) and callable(set_state)):
            raise ValueError("Give both get_state(env) and set_state(env, state), as functions.")
        if snapshot_bytes is not None:
            check.integer("snapshot_bytes", snapshot_bytes, high=host.MAX_SNAPSHOT_BYTES)
        observations = check.require("rvfs_envs.adapters._observations", "gymnasium")
        self._gather = functools.partial(observations.gather, env.observation_space)
        hooks = host.Hooks(get_state, set_state) if hooked else None
        try:
            self._simulator = host.proven(env, name, self.horizon, actions, snapshot_bytes, hooks)
        except spaces.JointMaskError:
            actions = spaces.Space(env, name, bins, joint=True)
            self._simulator = host.proven(env, name, self.horizon, actions, snapshot_bytes, hooks)
        self.num_actions, self.action_bounds = actions.num_actions, actions.bounds
        self.action_points, self._actions = actions.points, actions
        self.action_form = actions.form
        if not actions.has_choices:
            self.legal_actions = None  # type: ignore[assignment]
        if not self._simulator.cost_names:
            self.costs = None  # type: ignore[assignment]

        if horizon is None and self._simulator.outlasts_horizon:
            raise ValueError(
                f"{name} goes on past its time limit of {self.horizon} steps, so give a horizon."
            )

        inner, stock = self._simulator.env, self._simulator.stock
        self.stationary = stock if stationary is None else check.flag("stationary", stationary)
        self.optimal_return = (
            _toy_text.optimum(inner, self.horizon) if _toy_text.has_exact_table(inner) else None
        )
        self._masked = self._simulator.example.seen.mask is not None
        if (
            self._masked
            and self._simulator.stack.mask_owner is None
            and type(inner.unwrapped).__module__.startswith("gymnasium.")
        ):
            # Taxi's mask is advice and not a rule, so it may be followed only where that costs nothing.
            self._masked = self.optimal_return is not None and math.isclose(
                _toy_text.optimum(inner, self.horizon, masked=True), self.optimal_return, abs_tol=1e-9
            )
        example = self._stack([self._simulator.example])
        self._shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), example)
        observations.warn_of_losses(name, env.observation_space, self._simulator.observations)
        (described,) = self._simulator.describe([self._simulator.example.snapshot])
        self._described = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in described)

    @property
    def always_legal(self) -> bool:
        return not self._masked

    def lift_time_limit(self) -> None:
        """For a task with no end: from now on, a truncation ends nothing."""
        self._simulator.lift_time_limit()

    def init(self, key: jax.Array) -> AdapterState:
        if isinstance(seed := _seed(key), jax.core.Tracer):
            return _callback.call(self._reset_batch, self._shapes, seed)[0]
        return jax.tree.map(jnp.asarray, self._reset_batch(seed)[0])

    def step(self, key: jax.Array, state: AdapterState, action: Any) -> tuple[AdapterState, jax.Array]:
        inputs = _seed(key), state.inner, self._taken(action), state.done
        if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(inputs)):
            after, reward = _callback.call(self._step_batch, self._shapes, *inputs)
        else:  # With no callback between, the simulator's own exception reaches the caller.
            after, reward = jax.tree.map(jnp.asarray, self._step_batch(*inputs))
        return jax.tree.map(lambda old, new: jnp.where(state.done, old, new), state, after), reward

    def _taken(self, action: Any) -> jax.Array:
        if self.action_form is None:
            return _grid.taken(action, self)
        from rvfs_jax.actions import forms  # Here, since the rest of this package does without `rvfs_jax`.

        return forms.packed(self.action_form, action)

    def costs(self, state: AdapterState, action: Any, next_state: AdapterState) -> dict[str, jax.Array]:
        """The step's `info["cost"]`, under the name "cost" unless it is a dict. Where absent, it is 0."""
        assert next_state.costs is not None
        return dict(zip(self._simulator.cost_names, next_state.costs, strict=True))

    def observe(self, state: AdapterState) -> Any:
        return state.observation

    def is_terminal(self, state: AdapterState) -> jax.Array:
        return state.done

    def legal_actions(self, state: AdapterState) -> Any:
        legal = jnp.ones(self._actions.flags, bool) if state.legal is None else state.legal
        return tuple(jnp.split(legal, self._actions.cuts)) if isinstance(self.num_actions, tuple) else legal

    def decode(self, action: Any) -> Any:
        """A policy's action, in the form that the simulator's own `step` takes."""
        return self._actions.own(np.asarray(self._taken(action)))

    def describe_state(self, state: AdapterState) -> Any:
        """What a search reads: the simulator's attributes, an emulator's memory, and the observation."""
        return _callback.call(self._describe_batch, self._described, state.inner), state.observation

    def encode(self, observation: Any) -> Any:
        """An observation of the simulator's own, in the form that a policy takes."""
        return jax.tree.map(lambda x: x[0], self._gather([observation]))

    def _reset_batch(self, words: Any) -> Any:
        rows = np.arange(math.prod(words.shape[:-1]))
        return self._scatter(words.shape[:-1], rows, self._simulator.reset(_seeds(words, rows)))

    def _step_batch(self, words: Any, snapshot: Snapshot, action: Any, done: Any) -> Any:
        rows = np.flatnonzero(~np.asarray(done))
        saved, actions = self._saved(snapshot, rows), np.reshape(action, (-1, *self._actions.shape))[rows]
        if self.action_form is not None:  # The library refuses what is out of range, once the batch is back.
            actions = self._actions.within_range(actions)
        return self._scatter(np.shape(done), rows, self._simulator.step(_seeds(words, rows), saved, actions))

    def _describe_batch(self, snapshot: Snapshot) -> Any:
        found = self._simulator.describe(self._saved(snapshot, np.arange(np.size(snapshot.size))))
        return tuple(np.reshape(x, (*np.shape(snapshot.size), -1)) for x in zip(*found, strict=True))

    def _saved(self, snapshot: Snapshot, rows: np.ndarray) -> list[bytes]:
        data, sizes = np.asarray(snapshot.data).tobytes(), np.asarray(snapshot.size).ravel()[rows].tolist()
        firsts = (rows * self._simulator.capacity).tolist()
        return [data[first : first + size] for first, size in zip(firsts, sizes, strict=True)]

    def _scatter(self, batch: tuple[int, ...], rows: np.ndarray, outcomes: Sequence["Outcome"]) -> Any:
        """The outcomes at these rows of the flattened batch, and zeros elsewhere."""

        def fill(like: jax.ShapeDtypeStruct, values: Any = 0) -> np.ndarray:
            full = np.zeros((math.prod(batch), *like.shape), like.dtype)
            full[rows] = values
            return full.reshape(batch + like.shape)

        return jax.tree.map(fill, self._shapes, *([self._stack(outcomes)] if outcomes else []))

    def _stack(self, outcomes: Sequence["Outcome"]) -> tuple[Any, np.ndarray]:
        saved, seen = zip(*outcomes, strict=True)
        observations, rewards, ends, masks, costs = zip(*seen, strict=True)
        data = np.array(saved, f"S{self._simulator.capacity}").view(np.uint8).reshape(len(saved), -1)
        snapshot = Snapshot(data, np.fromiter(map(len, saved), np.int32))
        legal: Any = None
        if self._masked:
            anything = np.ones(self._actions.flags, bool)
            legal = np.array([anything if mask is None else mask for mask in masks], bool)
            legal |= ~legal.any(-1, keepdims=True)
        done: Any = np.array(ends)
        for name in sorted({name for given in costs for name in given} - {*self._simulator.cost_names}):
            warnings.warn(
                f"The cost {name!r} is not counted, since no trial episode gave it. Give it at every step, "
                "as 0 where there is none.",
                stacklevel=1,
            )
        paid: Any = None
        if names := self._simulator.cost_names:
            paid = np.array([[given.get(name, 0) for name in names] for given in costs], np.float32)
        state = AdapterState(snapshot, self._gather(observations), done, legal, paid)
        return state, np.array(rewards, np.float32)


def _seed(key: jax.Array) -> jax.Array:
    return jax.random.bits(key, (4,), jnp.uint32)


def _seeds(words: Any, rows: np.ndarray) -> list[int]:
    """128-bit integers, from `[..., 4]` uint32."""
    halves = np.asarray(words).reshape(-1, 4)[rows].view(np.uint64)
    return [high << 64 | low for high, low in halves.tolist()]


def from_id(env_id: str, horizon: int | None, args: dict[str, Any]) -> GymnasiumAdapter:
    """`env_id` may be `module:ID`, as in `gymnasium.make`, to import a module that registers it."""
    gymnasium, name = check.require("gymnasium", "gymnasium"), f"gymnasium:{env_id}"
    for pattern, suite in _SUITES.items():
        if re.match(pattern, env_id) and env_id not in gymnasium.registry:
            check.require(*suite)
    if ":" not in env_id and env_id not in gymnasium.registry:
        raise check.unknown("Gymnasium environment", env_id, gymnasium.registry)

    def build(**kwargs: Any) -> Any:
        return gymnasium.make(env_id, disable_env_checker=True, **kwargs)

    theirs = {key: value for key, value in args.items() if key not in _OWN_ARGUMENTS}
    try:
        env = construct(name, build, theirs)
    except ValueError as error:
        if isinstance(error.__cause__, TypeError):
            entry = gymnasium.spec(env_id.rpartition(":")[2]).entry_point
            known = keywords(
                entry if callable(entry) else gymnasium.envs.registration.load_env_creator(entry)
            )
            check.known_arguments(
                name, args, args if known is None else {*known, *_OWN_ARGUMENTS, "max_episode_steps"}
            )
        raise
    return GymnasiumAdapter(env, horizon, **{key: args[key] for key in _OWN_ARGUMENTS & args.keys()})
