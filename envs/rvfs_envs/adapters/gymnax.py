"""gymnax environments with discrete actions."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from rvfs_envs import _checks as check
from rvfs_envs.adapters._common import (
    AdapterState,
    JaxAdapter,
    choose_horizon,
    construct,
    ignores_clock,
    keywords,
)


class GymnaxAdapter(JaxAdapter):
    """A gymnax environment, stepped through `step_env` so that it never restarts by itself.

    Args:
        env: the environment, as `gymnax.make` returns it.
        params: its parameters; by default `env.default_params`.
        horizon: by default, and at most, `params.max_steps_in_episode`.
    """

    def __init__(self, env: Any, params: Any = None, horizon: int | None = None) -> None:
        spaces = _gymnax().environments.spaces
        self.env, self.params = env, env.default_params if params is None else params
        name = f"gymnax:{env.name}"
        self._actions = env.action_space(self.params)
        if not isinstance(self._actions, spaces.Discrete):
            raise ValueError(f"{name} does not have discrete actions. Choose an environment that does.")
        self.num_actions = int(self._actions.n)
        limit = int(check.number("max_steps_in_episode", self.params.max_steps_in_episode, 1))
        self.horizon = choose_horizon(name, horizon, limit, "max_steps_in_episode")
        self.stationary = ignores_clock(self._step_at)
        self._settle(name)

    def _reset(self, key: jax.Array) -> AdapterState:
        observation, inner = self.env.reset_env(key, self.params)
        return AdapterState(inner, observation, jnp.zeros((), bool))

    def _advance(self, key: jax.Array, state: AdapterState, action: jax.Array) -> tuple[AdapterState, Any]:
        observation, inner, reward, terminated, _ = self._step_env(key, state.inner, action)
        if self.stationary:
            inner = inner.replace(time=state.inner.time)
        return AdapterState(inner, observation, jnp.asarray(terminated, bool).reshape(())), reward

    def _step_env(self, key: jax.Array, inner: Any, action: jax.Array) -> tuple[Any, ...]:
        # Some environments select between the action and a sampled one, which needs equal dtypes.
        dtype = jax.eval_shape(self._actions.sample, key).dtype
        return self.env.step_env(key, inner, action.astype(dtype), self.params)

    def _step_at(self, key: jax.Array, clock: jax.Array) -> Any:
        """Everything but the clock that a step taken at this time gives."""
        inner = jax.tree.map(jnp.asarray, self.env.reset_env(key, self.params)[1])
        inner = inner.replace(time=clock.astype(inner.time.dtype))
        observation, after, reward, terminated, _ = self._step_env(key, inner, jnp.int32(0))
        return observation, after.replace(time=None), reward, terminated


def _gymnax() -> Any:
    gymnax = check.require("gymnax", "gymnax")
    if not hasattr(gymnax.environments.environment.Environment, "is_truncated"):
        raise ValueError(
            'gymnax 1.1 or later is needed. In a clone of rvfs-jax, run: pip install ".[gymnax]"'
        )
    return gymnax


def from_id(env_id: str, horizon: int | None, args: dict[str, Any]) -> GymnaxAdapter:
    """Each argument goes to the constructor if it takes it, and otherwise to the parameters."""
    gymnax, name = _gymnax(), f"gymnax:{env_id}"
    if env_id not in gymnax.registered_envs:
        raise check.unknown("gymnax environment", env_id, gymnax.registered_envs)

    def build(**kwargs: Any) -> Any:
        return gymnax.make(env_id, **kwargs)

    env, params = construct(name, build, {})
    fields = {field.name for field in dataclasses.fields(params)}
    own = keywords(type(env))
    if own is None:
        own = args.keys() - fields
    check.known_arguments(name, args, own | fields)
    if own & args.keys():
        env, params = construct(name, build, {key: args[key] for key in own & args.keys()})
    changes = {key: value for key, value in args.items() if key not in own}
    for key, value in changes.items():
        if isinstance(getattr(params, key), bool):
            check.flag(key, value)
        elif isinstance(getattr(params, key), int | float):
            check.number(key, value, -1e30)
    return GymnaxAdapter(env, params.replace(**changes), horizon)
