"""The sweep's compiled work on one layer.

Each function takes arrays of fixed size and a traced count, and loops over as many chunks as the count
needs. So it compiles once for all layers, and at most one chunk is padding.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rvfs_jax.features import fingerprint
from rvfs_jax.protocol import Simulator, State, all_finite
from rvfs_jax.pytrees import Bundle, PyTree, take

GROUPS = 8
"""Draws are summed in this many groups, whose spread gives the error of any difference of means."""


def group_sizes(first: int, draws: int) -> np.ndarray:
    """`[GROUPS]`: how many of the draws `first .. first + draws - 1` fall in each group."""
    return (draws + (first - 1 - np.arange(GROUPS)) % GROUPS) // GROUPS


class Shape(NamedTuple):
    """The static sizes of `expand`."""

    rows: int  # P: room for pairs, a multiple of `chunk`
    draws: int  # n: draws for each pair
    chunk: int  # pairs stepped at once
    states: bool  # whether to keep the next states
    prints: bool  # whether to fingerprint their observations


class Draws(NamedTuple):
    """`n` draws for each of `P` pairs, flattened to `P * n` rows."""

    features: Array  # [P n, d]
    rewards: Array  # [P n]
    live: Array  # [P n] bool; false past the last chunk
    faults: Array  # [P n] int32
    states: State | None  # [P n, ...]
    prints: Array | None  # [P n, 2] uint32


def _chunks(count: Array, size: int) -> Array:
    return (count + size - 1) // size


def _fill(chunk: Callable[[Array], PyTree], count: Array, size: int, length: int, scale: int = 1) -> PyTree:
    """Write `chunk(i)`, of `size * scale` rows, for each chunk that the first `count` of `length` touch."""
    shapes = jax.eval_shape(chunk, jnp.int32(0))
    blank = jax.tree.map(lambda x: jnp.zeros((length * scale, *x.shape[1:]), x.dtype), shapes)

    def write(i: Array, out: PyTree) -> PyTree:
        start = jnp.minimum(i * size, length - size)
        put = functools.partial(jax.lax.dynamic_update_slice_in_dim, start_index=start * scale, axis=0)
        return jax.tree.map(put, out, chunk(start))

    return jax.lax.fori_loop(jnp.int32(0), _chunks(count, size), write, blank)


def _describe(
    values: Bundle[Any], shape: Shape, layer: Array, state: State, observation: PyTree, *rest: Array
) -> Draws:
    prints = fingerprint(observation) if shape.prints else None
    return Draws(
        values.value.features(observation, layer),
        rest[0],
        rest[1],
        rest[2],
        state if shape.states else None,
        prints,
    )


@functools.partial(jax.jit, static_argnames="shape")
def begin(key: Array, sim: Simulator, values: Bundle[Any], shape: Shape) -> Draws:
    """Start states, as if they were the draws of `P` pairs. No simulator step."""

    def one(key: Array) -> Draws:
        state = sim.init(key)
        observation = sim.observe(state)
        rest = (jnp.float32(0), sim.live(state), (~all_finite(observation)).astype(jnp.int32))
        return _describe(values, shape._replace(states=True), jnp.int32(0), state, observation, *rest)

    return jax.vmap(one)(jax.random.split(key, shape.rows * shape.draws))


@functools.partial(jax.jit, static_argnames="shape")
def expand(
    key: Array,
    sim: Simulator,
    values: Bundle[Any],
    layer: Array,
    states: State,
    pairs: Array,
    count: Array,
    common: Array,
    shape: Shape,
) -> Draws:
    """Draw from the first `count` of `pairs [P]`, each `state * A + action`; padding cycles through them.

    With `common`, the actions of one state share their random numbers.
    """

    @jax.jit
    def chunk(start: Array) -> Draws:
        def one(item: Array) -> Draws:
            row, draw = start + item // shape.draws, item % shape.draws
            site, action = jnp.divmod(pairs[row % count], sim.num_actions)
            stream = jnp.where(common, site, row) * shape.draws + draw
            moved = sim.step(jax.random.fold_in(key, stream), take(states, site), action)
            return _describe(values, shape, layer + 1, *moved)

        return sim.map(one, jnp.arange(shape.chunk * shape.draws, dtype=jnp.int32))

    return _fill(chunk, count, shape.chunk, shape.rows, shape.draws)


@functools.partial(jax.jit, static_argnames="chunk")
def sample(
    key: Array,
    sim: Simulator,
    values: Bundle[Any],
    params: PyTree,
    layer: Array,
    states: State,
    pairs: Array,
    count: Array,
    first: Array,
    draws: Array,
    baseline: Array,
    chunk: int,
) -> tuple[Array, Array]:
    """Sum `r + V(x') - baseline[state]` over `draws` fresh draws of each pair, and keep none of them.

    The actions of one state share their random numbers, which cancels noise from their differences.
    Draw `j` goes to group `(first + j) % GROUPS`. Returns the sums `[M * A, GROUPS]` and a fault code.
    """
    sites, family = len(baseline), values.value

    def add(i: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        items = i * chunk + jnp.arange(chunk, dtype=jnp.int32)
        draw, pair = items // count, pairs[items % count]

        def one(draw: Array, pair: Array, params: PyTree) -> tuple[Array, Array]:
            site, action = jnp.divmod(pair, sim.num_actions)
            moved = sim.step(jax.random.fold_in(key, draw * sites + site), take(states, site), action)
            value = family.predict(
                params, family.features(moved.observation, jnp.minimum(layer + 1, sim.horizon - 1))
            )
            value = jnp.where(moved.live & (layer + 1 < sim.horizon), value, 0).astype(jnp.float32)
            return moved.reward + (value - baseline[site]), moved.fault

        returns, faults = sim.map(one, draw, pair, shared=(params,))
        sums = carry[0].at[pair * GROUPS + (first + draw) % GROUPS].add(jnp.where(draw < draws, returns, 0))
        return sums, jnp.maximum(carry[1], faults.max())

    blank = (jnp.zeros(sites * sim.num_actions * GROUPS, jnp.float32), jnp.int32(0))
    sums, fault = jax.lax.fori_loop(jnp.int32(0), _chunks(count * draws, chunk), add, blank)
    return sums.reshape(-1, GROUPS), fault


class Sites(NamedTuple):
    """What the learner may know of a batch of states."""

    legal: Array  # [M, A] bool; all false at a terminal state
    prints: Array  # [M, 2] uint32


@jax.jit
def inspect(sim: Simulator, states: State) -> Sites:
    return jax.vmap(lambda x: Sites(sim.legal(x) & sim.live(x), fingerprint(sim.observe(x))))(states)


@jax.jit
def advance(key: Array, sim: Simulator, states: State, actions: Array) -> tuple[State, Array, Array]:
    """One step from each state: the next states, their legal actions (none if terminal) and a fault code."""

    def one(key: Array, state: State, action: Array) -> tuple[State, Array, Array]:
        moved = sim.step(key, state, action)
        return moved.state, sim.legal(moved.state) & moved.live, moved.fault

    states, legal, faults = sim.map(one, jax.random.split(key, len(actions)), states, actions)
    return states, legal, faults.max()


@functools.partial(jax.jit, static_argnames="block")
def predict(values: Bundle[Any], params: PyTree, features: Array, count: Array, block: int) -> Array:
    """`V` on the first `count` rows of `[N, d]`."""
    block = min(block, len(features))

    @jax.jit
    def chunk(start: Array) -> Array:
        rows = jax.lax.dynamic_slice_in_dim(features, start, block)
        return jax.vmap(lambda x: values.value.predict(params, x))(rows)

    return _fill(chunk, count, block, len(features))


@functools.partial(jax.jit, static_argnames="shape")
def widths(
    values: Bundle[Any],
    params: PyTree,
    features: Array,
    live: Array,
    count: Array,
    radius: Array,
    shape: Shape,
) -> Array:
    """The widths `[P]` of the first `count` pairs of a `Draws`."""
    features = features.reshape(shape.rows, shape.draws, -1)
    weights = live.reshape(shape.rows, shape.draws).astype(jnp.float32) / shape.draws

    @jax.jit
    def chunk(start: Array) -> Array:
        rows = (jax.lax.dynamic_slice_in_dim(x, start, shape.chunk) for x in (features, weights))
        return jax.vmap(lambda x, w: values.value.width(params, x, w, radius))(*rows)

    return _fill(chunk, count, shape.chunk, shape.rows)


@functools.partial(jax.jit, static_argnames="count")
def starts(key: Array, sim: Simulator, count: int) -> tuple[State, Array]:
    """Start states and their legal actions, as `advance` gives them."""
    states = jax.vmap(sim.init)(jax.random.split(key, count))
    return states, inspect(sim, states).legal
