"""The compiled parts of RVFS-exo. Every array leads with the `R` independent runs."""

from __future__ import annotations

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from rvfs_jax.kernels.backup import draw_actions
from rvfs_jax.policies.base import Examples
from rvfs_jax.protocol import Simulator, State, Transition
from rvfs_jax.pytrees import PyTree
from rvfs_jax.values.base import Candidates, Regression, Selection
from rvfs_jax.values.decoder import Decoder
from rvfs_jax.values.selection import select


class Draws(NamedTuple):
    """`n` draws for every action of `[R, B]` states."""

    states: State  # [R, B, A, n, ...]
    codes: Array  # [R, B, A, n, D]
    rewards: Array  # [R, B, A, n]
    live: Array  # [R, B, A, n]
    faults: Array  # [R, B]
    legal: Array  # [R, B, A]


def _over_states(key: Array, sim: Simulator, fn: PyTree, *batches: PyTree) -> PyTree:
    """`fn(key, ...)` on each entry of `[R, B]` batches, shared among the devices."""
    shape = jax.tree.leaves(batches)[0].shape[:2]
    count = shape[0] * shape[1]
    flat = jax.tree.map(lambda x: x.reshape(count, *x.shape[2:]), batches)
    results = sim.map(fn, jax.random.split(key, count), *flat)
    return jax.tree.map(lambda x: x.reshape(*shape, *x.shape[1:]), results)


@functools.partial(jax.jit, static_argnames=("values", "shape"))
def start(key: Array, sim: Simulator, values: Decoder, shape: tuple[int, int]) -> tuple[State, Array, Array]:
    """Start states `[R, B]`, their codes and whether they are live. No step is made."""

    def one(key: Array) -> tuple[State, Array, Array]:
        state = sim.init(key)
        return state, values.decode(sim.observe(state)), sim.live(state)

    return jax.vmap(jax.vmap(one))(jax.random.split(key, shape))


@functools.partial(jax.jit, static_argnames=("values", "n"))
def draw(key: Array, sim: Simulator, values: Decoder, states: State, n: int) -> Draws:
    """Costs `R * B * A * n` simulator steps."""

    def one(key: Array, state: State) -> Draws:
        moved, legal = draw_actions(key, sim, state, n)
        codes = jax.vmap(jax.vmap(values.decode))(moved.observation)
        return Draws(moved.state, codes, moved.reward, moved.live, moved.fault.max(), legal)

    return _over_states(key, sim, one, states)


@functools.partial(jax.jit, static_argnames="values")
def move(key: Array, sim: Simulator, values: Decoder, states: State, actions: Array) -> Transition:
    """One step from each of `[R, B]` states, with codes in place of the observation."""

    def one(key: Array, state: State, action: Array) -> Transition:
        moved = sim.step(key, state, action)
        return moved._replace(observation=values.decode(moved.observation))

    return _over_states(key, sim, one, states, actions)


@functools.partial(jax.jit, static_argnames="values")
def backups(values: Decoder, params: PyTree, codes: Array, rewards: Array, live: Array) -> Array:
    """The backup over each half of the draws, `[R, B, A, 2]`."""

    def one(params: PyTree, codes: Array) -> Array:
        return jnp.vectorize(lambda x: values.predict(params, x), signature="(d)->()")(codes)

    returns = rewards + jnp.where(live, jax.vmap(one)(params, codes), 0)
    return returns.reshape(*returns.shape[:-1], 2, -1).mean(-1)


@functools.partial(jax.jit, static_argnames="values")
def widths(values: Decoder, params: PyTree, codes: Array, live: Array, radius: Array) -> Array:
    """`[R, B, A]`."""

    def one(params: PyTree, codes: Array, weights: Array) -> Array:
        return jax.vmap(jax.vmap(lambda x, w: values.width(params, x, w, radius)))(codes, weights)

    return jax.vmap(one)(params, codes, live.astype(jnp.float32) / live.shape[-1])


@functools.partial(jax.jit, static_argnames=("values", "capacity"))
def choose(key: Array, values: Decoder, candidates: Candidates, capacity: int, limits: Array) -> Selection:
    """For each run, a few of `[R, P]` pairs that cover the rest. With no targets, any radius would do."""
    return jax.vmap(lambda pairs, limit: select(key, values, pairs, capacity, limit, 1.0))(candidates, limits)


@functools.partial(jax.jit, static_argnames="values")
def fit(key: Array, values: Decoder, codes: Array, targets: Array, weights: Array) -> PyTree:
    rows = jnp.arange(targets.shape[1], dtype=jnp.int32)
    return jax.vmap(lambda x, y, w: values.fit(key, Regression(x, y, w, rows)))(codes, targets, weights)


@functools.partial(jax.jit, static_argnames="values")
def clone(key: Array, values: Decoder, examples: Examples) -> PyTree:
    return jax.vmap(lambda one: values.default_policies().fit(key, one))(examples)
