"""jumanji environments with discrete or multi-discrete actions."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rvfs_envs import _checks as check
from rvfs_envs.adapters import _grid
from rvfs_envs.adapters._common import (
    AdapterState,
    JaxAdapter,
    choose_horizon,
    construct,
    ignores_clock,
    keywords,
)


class JumanjiAdapter(JaxAdapter):
    """A jumanji environment whose randomness comes from the key of each step, not from its state.

    A multi-discrete action becomes one integer, in row-major order. The observation becomes a dict,
    without its `step_count`. Rewards for several agents are summed.

    Args:
        env: the environment, as `jumanji.make` returns it.
        horizon: by default `env.time_limit`. The time limit ends an episode if it comes first.
        bins: for a bounded array of real actions, the points in each dimension, ends included.
    """

    def __init__(self, env: Any, horizon: int | None = None, *, bins: int | None = None) -> None:
        specs = check.require("jumanji.specs", "jumanji")
        self.env, name = env, f"jumanji's {type(env).__name__}"
        self._spec = env.action_spec
        if isinstance(spec := self._spec, specs.DiscreteArray | specs.MultiDiscreteArray):
            _grid.refuse_bins(name, bins)
            self._sizes = tuple(int(size) for size in np.ravel(spec.num_values))
        elif isinstance(spec, specs.BoundedArray):
            self.action_points = _grid.points(name, bins, spec.minimum, spec.maximum, spec.shape, spec.dtype)
            self._sizes = (len(self.action_points),)
        else:
            raise ValueError(
                f"{name} has neither discrete actions nor bounded ones. Wrap it so that it does."
            )
        self.num_actions = math.prod(self._sizes)
        _grid.refuse_many(
            name, self.num_actions, "Build a smaller one and pass it to rvfs_envs.JumanjiAdapter."
        )
        self.horizon = choose_horizon(name, getattr(env, "time_limit", None) if horizon is None else horizon)
        self._stop_clock = ignores_clock(self._step_at)
        self._settle(name)
        has_clock = hasattr(self._template.inner, "step_count") or hasattr(env, "time_limit")
        self.stationary = self._stop_clock or not has_clock

    def _reset(self, key: jax.Array) -> AdapterState:
        return self._wrap(*self.env.reset(_raw(key)))

    def _advance(self, key: jax.Array, state: AdapterState, action: jax.Array) -> tuple[AdapterState, Any]:
        inner, timestep = self._step(key, state.inner, action)
        if self._stop_clock:
            inner = _replace(inner, step_count=state.inner.step_count)
        return self._wrap(inner, timestep), jnp.sum(timestep.reward)

    def legal_actions(self, state: AdapterState) -> jax.Array:
        return jnp.ones(self.num_actions, bool) if state.legal is None else state.legal

    def _step(self, key: jax.Array, inner: Any, action: jax.Array) -> tuple[Any, Any]:
        parts = jnp.stack(jnp.unravel_index(action, self._sizes))
        parts = parts if self.action_points is None else jnp.asarray(self.action_points)[action]
        return self.env.step(
            _replace(inner, key=_raw(key)), parts.reshape(self._spec.shape).astype(self._spec.dtype)
        )

    def _step_at(self, key: jax.Array, clock: jax.Array) -> Any:
        """Everything but the clock that a step taken at this time gives."""
        inner = self._reset(key).inner
        inner = _replace(inner, step_count=clock.astype(jnp.asarray(inner.step_count).dtype))
        after, timestep = self._step(key, inner, jnp.int32(0))
        return self._wrap(_replace(after, step_count=None), timestep), timestep.reward

    def _wrap(self, inner: Any, timestep: Any) -> AdapterState:
        observation, legal = _plain(timestep.observation), None
        if isinstance(observation, dict):
            observation.pop("step_count", None)
            if "action_mask" in observation:
                legal = self._joint(jnp.asarray(observation["action_mask"], bool))
        return AdapterState(_replace(inner, key=None), observation, timestep.last(), legal)

    def _joint(self, mask: jax.Array) -> jax.Array:
        """The mask over joint actions, from one with an axis for each part or with a row for each."""
        if mask.shape == self._sizes:
            legal = mask.ravel()
        elif mask.shape == (len(self._sizes), max(self._sizes)):
            parts = np.indices(self._sizes).reshape(len(self._sizes), -1)
            legal = mask[np.arange(len(parts))[:, None], parts].all(0)
        else:
            raise ValueError(f"a mask of shape {mask.shape} does not fit actions of sizes {self._sizes}")
        # With nothing legal, any action will do: the simulator decides what follows.
        return legal | ~legal.any()


def _raw(key: jax.Array) -> jax.Array:
    """A key as plain uint32 words, which is what jumanji's states hold."""
    like = jax.eval_shape(jax.random.PRNGKey, 0)
    return jax.random.bits(key, like.shape, like.dtype)


def _replace(state: Any, **changes: Any) -> Any:
    return state._replace(**changes) if hasattr(state, "_replace") else dataclasses.replace(state, **changes)


def _plain(node: Any) -> Any:
    """Named tuples and dataclasses as dicts, so that a policy does not depend on jumanji's types."""
    if hasattr(node, "_asdict"):
        node = node._asdict()
    elif dataclasses.is_dataclass(node):
        node = {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
    return {name: _plain(child) for name, child in node.items()} if isinstance(node, dict) else node


def from_id(env_id: str, horizon: int | None, args: dict[str, Any]) -> JumanjiAdapter:
    jumanji, name = check.require("jumanji", "jumanji"), f"jumanji:{env_id}"
    if env_id not in jumanji.registered_environments():
        raise check.unknown("jumanji environment", env_id, jumanji.registered_environments())
    registration = jumanji.registration
    known = keywords(registration.load(registration._REGISTRY[env_id].entry_point))
    args = dict(args)
    bins = args.pop("bins", None)
    check.known_arguments(name, args, args if known is None else known)
    return JumanjiAdapter(
        construct(name, lambda **kwargs: jumanji.make(env_id, **kwargs), args), horizon, bins=bins
    )
