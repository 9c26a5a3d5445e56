"""The confidence-set test."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from rvfs_jax.kernels.backup import draw_actions
from rvfs_jax.protocol import Environment, Simulator, State, Transition
from rvfs_jax.pytrees import PyTree


def width_of(values: Any, params: PyTree, features: Array, live: Array, radius: ArrayLike) -> Array:
    """The width of one pair, from the features `[n, d]` of its draws."""
    return values.width(params, features, live.astype(jnp.float32) / len(live), radius)


def widths_of(draws: Transition, values: Any, params: PyTree, radius: ArrayLike, layer: ArrayLike) -> Array:
    """The widths `[A]` for draws `[A, n]` that were made at `layer`."""
    features = jax.vmap(jax.vmap(lambda x: values.features(x, jnp.asarray(layer) + 1)))(draws.observation)
    return jax.vmap(lambda x, live: width_of(values, params, x, live, radius))(features, draws.live)


def confidence_width(
    key: Array,
    env: Environment | Simulator,
    values: Any,
    params: PyTree,
    state: State,
    num_samples: int,
    radius: ArrayLike = 1.0,
    layer: ArrayLike = 0,
) -> Array:
    """How far the backup of each action could be off, among the functions that fit the core set.

        width(x, a) = max |P[f](x, a) - P[V](x, a)|   over f in the class with
        sum over core pairs of the mean of (f - V)^2 on that pair's next states <= radius^2

    One batch of draws, held in memory whole, serves every `f`.
    RVFS adds `(x, a)` to the core set if its width is too large.

    Args:
        key: the random key.
        env: the environment.
        values: a value class, such as `values.Linear()`.
        params: the result of `values.fit` for the next layer, which holds `V` and the confidence set.
        state: one state that `init` or `step` returned.
        num_samples: the draws for each action. The call costs `A * num_samples` simulator steps.
        radius: the paper's `eps_reg`.
        layer: the layer of `state`, for classes whose features depend on it.

    Returns:
        `[A]` widths, 0 for an illegal action.

    A core set that holds one wrong action of the lock says nothing about the right one:

    >>> import jax, jax.numpy as jnp, rvfs_envs, rvfs_jax as rvfs
    >>> env, key = rvfs_envs.make("lock", horizon=3), jax.random.key(0)
    >>> state, linear = env.init(key), rvfs.values.Linear()
    >>> seen = jax.vmap(lambda k: env.observe(env.step(k, state, 0)[0]))(jax.random.split(key, 64))
    >>> data = rvfs.values.Regression.of(jax.vmap(linear.features)(seen)[None], jnp.zeros((1, 64)))
    >>> widths = confidence_width(key, env, linear, linear.fit(key, data), state, 32)
    >>> bool(widths[0] < 2 < widths.max())
    True
    """
    draws, legal = draw_actions(key, Simulator.of(env).listed(needs_horizon=False), state, num_samples)
    return jnp.where(legal, widths_of(draws, values, params, radius, layer), 0)
