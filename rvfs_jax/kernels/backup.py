"""Local resets and the Bellman backup."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from rvfs_jax.checks import check_key
from rvfs_jax.kernels.keys import fork
from rvfs_jax.protocol import Environment, Observation, Simulator, State, Transition, as_arrays
from rvfs_jax.pytrees import nbytes, repeat

_CHUNK_BYTES = 1 << 26
"""`backup` holds no more than this of draws at once."""


def _check(key: Array, num_samples: int) -> None:
    check_key(key)
    if isinstance(num_samples, jax.core.Tracer) or num_samples < 1:
        raise ValueError(f"num_samples must be a Python int of at least 1, not {num_samples}.")


def draw(
    key: Array, env: Environment | Simulator, states: State, actions: Any, num_samples: int
) -> Transition:
    """Reset to each state and take its action: `(x', r) ~ T(. | x_i, a_i)`, with fresh randomness.

    Args:
        key: the random key.
        env: the environment.
        states: `[B, ...]` states that `init` or `step` returned.
        actions: `[B, ...]`, as `step` takes them.
        num_samples: the draws for each pair. The call costs `B * num_samples` simulator steps.

    Returns:
        A `Transition` whose fields lead with `[B, num_samples]`.

    >>> import jax, rvfs_envs
    >>> env, key = rvfs_envs.make("lock", horizon=3), jax.random.key(0)
    >>> states = jax.vmap(env.init)(jax.random.split(key, 2))
    >>> draw(key, env, states, jax.numpy.array([0, 1]), 5).reward.shape
    (2, 5)
    """
    _check(key, num_samples)
    sim = Simulator.of(env)
    actions = sim.actions.packed_batch(actions)
    streams = jnp.arange(len(actions) * num_samples, dtype=jnp.int32).reshape(len(actions), num_samples)
    return draw_shared(key, sim, states, actions, streams)


def draw_shared(
    key: Array, env: Environment | Simulator, states: State, actions: Any, streams: Array
) -> Transition:
    """Draws in which rows of the same stream share their random numbers. Every learner steps through this.

    Each row alone is a fair draw. Two actions from one state on one stream have common random numbers, so
    noise that actions do not touch cancels from the difference of their backups.

    Args:
        key: the random key.
        env: the environment.
        states: `[B, ...]` states that `init` or `step` returned.
        actions: `[B, ...]`, as `step` takes them.
        streams: `[B]` integers, or `[B, n]` for `n` draws of each pair. Each costs one simulator step.

    >>> import jax, jax.numpy as jnp, rvfs_envs
    >>> env, key = rvfs_envs.make("lost-sales"), jax.random.key(0)
    >>> states = jax.vmap(env.init)(jax.random.split(key, 4))
    >>> rewards = draw_shared(key, env, states, jnp.arange(4), jnp.zeros(4, int)).reward
    >>> len(set(rewards.tolist()))
    1
    """
    check_key(key)
    sim = Simulator.of(env)
    step = sim.step if jnp.ndim(streams) == 1 else jax.vmap(sim.step, (0, None, None))
    keys = fork(key, jnp.asarray(streams))
    return sim.map(step, keys, as_arrays(states), sim.actions.packed_batch(actions))


def draw_actions(key: Array, sim: Simulator, state: State, num_samples: int) -> tuple[Transition, Array]:
    """Draws `[A, num_samples]` for every action, and the mask `[A]`. A legal action pads the others."""
    _check(key, num_samples)
    state = as_arrays(state)
    legal = sim.legal(state)
    actions = jnp.where(legal, jnp.arange(sim.num_actions), jnp.argmax(legal)).astype(jnp.int32)
    streams = jnp.arange(num_samples) + num_samples * jnp.arange(sim.num_actions)[:, None]
    alone = dataclasses.replace(sim, mesh=None)  # Devices share batches of states, not one state's actions.
    return draw_shared(key, alone, repeat(state, sim.num_actions), actions, streams), legal


def backed_up(moved: Transition, value_fn: Callable[[Observation], ArrayLike]) -> Array:
    """`r + V(x')` for one draw. A terminal `x'` is worth 0."""
    return moved.reward + jnp.where(moved.live, jnp.reshape(value_fn(moved.observation), ()), 0)


def mean_backup(draws: Transition, legal: Array, value_fn: Callable[[Observation], ArrayLike]) -> Array:
    """The backup `[A]` of `value_fn` over the result of `draw_actions`."""
    return jnp.where(legal, jax.vmap(jax.vmap(lambda x: backed_up(x, value_fn)))(draws).mean(1), -jnp.inf)


def backup(
    key: Array,
    env: Environment | Simulator,
    value_fn: Callable[[Observation], ArrayLike],
    state: State,
    num_samples: int,
) -> Array:
    """Estimate `P[V](x, a) = E[r + V(x') | x, a]` for every action, by the mean of fresh draws.

    The estimate is unbiased and its error falls as `num_samples ** -0.5`. A terminal `x'` is worth 0,
    whatever `value_fn` says. Draws are made 64 MiB at a time, so memory does not grow with `num_samples`.

    Args:
        key: the random key.
        env: the environment.
        value_fn: `V`, from one observation to a scalar.
        state: one state that `init` or `step` returned.
        num_samples: the draws for each action. The call costs `A * num_samples` simulator steps.

    Returns:
        `[A]` estimates, `-inf` for an illegal action. Actions with parts are listed in row-major order.

    >>> import jax, rvfs_envs
    >>> env, key = rvfs_envs.make("lock", horizon=1), jax.random.key(0)
    >>> float(backup(key, env, lambda obs: 0.0, env.init(key), 16).max())
    1.0
    """
    _check(key, num_samples)
    sim = Simulator.of(env).listed(needs_horizon=False)
    state = as_arrays(state)
    each = sim.num_actions * nbytes(jax.eval_shape(sim.step, key, state, jnp.int32(0)))
    size = max(_CHUNK_BYTES // each, 1)
    if num_samples <= size:
        return mean_backup(*draw_actions(key, sim, state, num_samples), value_fn)

    value_once = jax.jit(value_fn)  # The last chunk may be shorter, and must not trace it again.

    def share(index: ArrayLike, count: int) -> Array:
        draws = draw_actions(jax.random.fold_in(key, index), sim, state, count)
        return mean_backup(*draws, value_once) * (count / num_samples)

    chunks, rest = divmod(num_samples, size)
    total = jax.lax.map(lambda index: share(index, size), jnp.arange(chunks)).sum(0)
    return total + share(chunks, rest) if rest else total


def greedy(scores: Array, legal: ArrayLike | None = None) -> Array:
    """The legal action of highest score, the smallest index among ties."""
    if legal is not None:
        scores = jnp.where(
            jnp.asarray(legal, bool), jnp.maximum(scores, jnp.finfo(jnp.float32).min), -jnp.inf
        )
    return jnp.argmax(scores).astype(jnp.int32)
