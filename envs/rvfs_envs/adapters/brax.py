"""brax environments."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from rvfs_envs import _checks as check
from rvfs_envs.adapters._common import AdapterState, JaxAdapter, choose_horizon, construct, prove, rekeyed

_USUAL_HORIZON = 1000
"""That of `brax.envs.create`."""

_PRIVILEGED = "privileged_state"


class BraxAdapter(JaxAdapter):
    """A brax environment, whose actions run from -1 to 1. A key in `state.info["rng"]` is drawn afresh.

    Where the observation is a dict with a `privileged_state`, as in MuJoCo Playground, that entry is
    `observe_privileged`, and the policy sees the others.

    Args:
        env: the environment, as `brax.envs.get_environment` returns it.
        horizon: by default 1,000.
        bins: to put the actions on a grid, the points in each dimension, ends included.
    """

    def __init__(self, env: Any, horizon: int | None = None, *, bins: int | None = None) -> None:
        self.env, name, layer = env, f"brax's {type(env.unwrapped).__name__}", env
        while layer is not env.unwrapped:
            if type(layer).__name__ in ("VmapWrapper", "AutoResetWrapper", "DomainRandomizationVmapWrapper"):
                raise ValueError(
                    f"{type(layer).__name__} batches or restarts {name}, which the learner does itself. Pass "
                    "what brax.envs.get_environment returns."
                )
            layer = layer.env
        self._take_box(name, bins, -1, 1, (env.action_size,), jnp.float32)
        if length := getattr(env, "episode_length", None):  # An `EpisodeWrapper` counts the repeats.
            self.time_limit = -(-length // getattr(env, "action_repeat", 1)), "episode_length"
        self.horizon = choose_horizon(name, horizon or (self.time_limit or (_USUAL_HORIZON,))[0])
        self._settle(name)
        if isinstance(seen := self._template.observation, Mapping) and _PRIVILEGED in seen:
            self.observe_privileged = lambda state: state.observation[_PRIVILEGED]
        prove(self, name, self._own_step)

    def _reset(self, key: jax.Array) -> AdapterState:
        key = jax.random.wrap_key_data(jax.random.bits(key, (2,), jnp.uint32), impl="threefry2x32")
        with jax.default_matmul_precision("highest"):
            return _wrap(self.env.reset(key))

    def _step(self, key: jax.Array, state: AdapterState, action: jax.Array) -> Any:
        inner = jax.tree.map(lambda x: x, state.inner)  # A step writes into the dicts that it is given.
        if "rng" in inner.info:
            inner.info["rng"] = rekeyed(key, inner.info["rng"])
        action = action if self.action_points is None else jnp.asarray(self.action_points)[action]
        # brax asks for no precision, so a GPU would run its physics in TF32, with 10 bits.
        with jax.default_matmul_precision("highest"):
            return self.env.step(inner, action)

    def _own_step(self, key: jax.Array, state: AdapterState, action: jax.Array) -> tuple[Any, ...]:
        after = self._step(key, state, action)
        return _public(after.obs), after.reward, after.done

    def _advance(self, key: jax.Array, state: AdapterState, action: jax.Array) -> tuple[AdapterState, Any]:
        return _wrap(after := self._step(key, state, action)), after.reward

    def observe(self, state: AdapterState) -> Any:
        return _public(state.observation)


def _public(observation: Any) -> Any:
    if not isinstance(observation, Mapping) or _PRIVILEGED not in observation:
        return observation
    return {name: x for name, x in observation.items() if name != _PRIVILEGED}


def _wrap(inner: Any) -> AdapterState:
    return AdapterState(inner, inner.obs, jnp.asarray(inner.done, bool))


def from_id(env_id: str, horizon: int | None, args: dict[str, Any]) -> BraxAdapter:
    """Arguments go to the environment's constructor, as `backend` does."""
    envs, args = check.require("brax.envs", "brax"), dict(args)
    if env_id not in envs._envs:
        raise check.unknown("brax environment", env_id, envs._envs)
    bins = args.pop("bins", None)
    return BraxAdapter(construct(f"brax:{env_id}", envs._envs[env_id], args), horizon, bins=bins)
