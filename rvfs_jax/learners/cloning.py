"""Behaviour cloning."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from rvfs_jax.checks import check_count
from rvfs_jax.features import fitted_to
from rvfs_jax.kernels.rollout import Trajectory, rollout
from rvfs_jax.policies.base import Examples, Policy, PolicyClass
from rvfs_jax.policies.nearest import Nearest
from rvfs_jax.protocol import Environment, Simulator
from rvfs_jax.pytrees import PyTree, take


def clone(
    key: Array,
    env: Environment | Simulator,
    expert: Any,
    policies: PolicyClass | None = None,
    episodes: int = 256,
) -> Policy:
    """Fit an executable policy to an expert's episodes.

        policy_h = argmin over the class of the number of episodes with policy_h(x_h) != a_h

    Each class makes that minimum as well as it can: by a vote, least squares or gradient steps.

    Args:
        key: the random key.
        env: the environment.
        expert: anything that `rollout` takes, a planner included.
        policies: the policy class; by default `policies.Nearest()`.
        episodes: the expert's episodes. The call costs `episodes * H` simulator steps, and a planner's
            own draws.

    Returns:
        A `Policy`, whose parameters lead with `[H]`. It is a pytree, so `vmap` gives a batch of them.

    >>> import jax, rvfs_envs
    >>> env, key = rvfs_envs.make("lock", horizon=3), jax.random.key(0)
    >>> policy = clone(key, env, lambda obs, layer, legal=None: 7 - layer, episodes=8)
    >>> int(policy(env.observe(env.init(key)), 0))
    7
    """
    check_count("episodes", episodes)
    sim, family = Simulator.of(env), Nearest() if policies is None else policies
    playing, fitting = jax.random.split(key)
    shown = jax.vmap(lambda k: rollout(k, sim, expert), out_axes=1)(jax.random.split(playing, episodes))

    family = fitted_to(family, take(shown.observations, (0, 0)))

    def fit(previous: PyTree, layer: tuple[Array, Trajectory]) -> tuple[PyTree, PyTree]:
        key, rows = layer
        features = jax.vmap(family.features)(rows.observations)
        known = jax.vmap(sim.legal)(rows.states) & rows.live[:, None]
        labels = jax.nn.one_hot(rows.actions, sim.num_actions, dtype=jnp.float32)
        params = family.fit(key, Examples(features, labels, known), previous)
        return params, params

    layers = (jax.random.split(fitting, sim.horizon), shown)
    first, _ = fit(None, take(layers, 0))
    _, rest = jax.lax.scan(fit, first, take(layers, slice(1, None)))
    params = jax.tree.map(lambda a, b: jnp.concatenate([a[None], b]), first, rest)
    return Policy.of(key, sim, family, params).acting_in(sim)
