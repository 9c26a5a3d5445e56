"""The forward pass: test every action of a layer's regression states, and add the pairs that fail."""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from rvfs_jax.features import same
from rvfs_jax.kernels import CoreSet
from rvfs_jax.kernels.keys import fork, forks
from rvfs_jax.kernels.pairs import map_first, step_each
from rvfs_jax.learners.sweep.pool import NO_ROOM, Pool
from rvfs_jax.learners.sweep.state import State
from rvfs_jax.learners.sweep.sweep import Sweep, from_previous, note
from rvfs_jax.protocol import Fault, all_finite
from rvfs_jax.pytrees import PyTree, put, take
from rvfs_jax.values.base import Candidates, Selection
from rvfs_jax.values.selection import select

_START_BATCH = 256


def begin(key: Array, sweep: Sweep, state: State) -> State:
    """Clear the last round's findings, and offer start states to the first layer. They cost no step."""
    sim, shapes, pool = sweep.sim, sweep.shapes, state.pool.cleared()
    batch = min(_START_BATCH, shapes.pool)
    if shapes.shared:  # The pool must know the states that the core set holds already.
        rows = sweep.rows(state, 0)
        seen = jax.vmap(lambda x: sweep.see(x, sim.observe(x), 0))(rows.states)
        pool = pool.add(seen, rows.legal.any(1), rows.pairs)[0]

    def one(key: Array) -> PyTree:
        start = sim.init(key)
        return sweep.see(start, sim.observe(start), 0), sim.live(start), all_finite(sim.observe(start))

    def offer(index: Array, carry: tuple[Pool, Array, Any]) -> tuple[Pool, Array, Any]:
        seen, live, finite = jax.vmap(one)(forks(fork(key, index), batch))
        places = jnp.minimum(index * batch, shapes.pool - batch) + jnp.arange(batch, dtype=jnp.int32)
        pool, rows = carry[0].add(seen, live, places)
        return (
            pool,
            carry[1] & finite.all(),
            carry[2] and carry[2].add(fork(key, -1 - index), seen.states, rows),
        )

    first = pool, True, state.alike and state.alike.cleared()
    offered, finite, alike = jax.lax.fori_loop(0, (sweep.config.starts + batch - 1) // batch, offer, first)
    return state._replace(
        alike=alike,
        pool=offered._replace(used=offered.used & ~pool.used),
        findings=jax.tree.map(jnp.zeros_like, state.findings),
        spent=state.spent.with_fault((~finite).astype(jnp.int32), Fault.AT_START),
    )


def test(key: Array, sweep: Sweep, state: State, fitted: PyTree, layer: Array) -> State:
    """Add what fails among the draws that lead to this layer, then draw every action from its states.

    `fitted` is the last round's values, with their confidence sets, or None before the first.
    """
    shapes, (adding, drawing) = sweep.shapes, forks(key, 2)
    state = _add_all(sweep, state, layer) if shapes.shared else _add(adding, sweep, state, fitted, layer)
    rows = sweep.rows(state, layer)
    wanted = rows.legal & (state.depths == layer)[:, None] if shapes.shared else rows.legal
    pool = (
        state.pool._replace(used=jnp.zeros_like(state.pool.used)) if shapes.shared else state.pool.cleared()
    )
    sources = rows.states
    if state.alike is not None:
        assert state.pool.seen.names is not None
        held = same(sweep.names(sources), state.pool.seen.names) & (jnp.arange(shapes.pool) < state.pool.size)
        sources = state.alike.sources(sources, jnp.where(held.any(1), held.argmax(1), NO_ROOM))
        state = state._replace(alike=state.alike.cleared())
    state, pool, draws, outcomes = sweep.draw(
        drawing, state, layer, sources, wanted, pool, shapes.draws, shapes.alike
    )
    crowded = (draws.rows == NO_ROOM).any() & (layer + 1 < sweep.sim.horizon)
    if state.kept is not None:
        if shapes.shared:
            old, new = take(state.kept, 0), wanted[..., None]
            draws = draws._replace(
                rewards=jnp.where(new, draws.rewards, old.rewards), rows=jnp.where(new, draws.rows, old.rows)
            )
        state = state._replace(kept=put(state.kept, sweep.slot(layer), draws))
    found = {"crowded": crowded, "outcomes": outcomes, "drawn_pairs": wanted.sum()}
    return note(state._replace(pool=pool), layer, **found)


@functools.partial(jax.jit, static_argnames="capacity")
def _select(key: Array, values: Any, candidates: Candidates, capacity: int, *rest: PyTree) -> Selection:
    return select(key, values.value, candidates, capacity, *rest)


def cover(key: Array, sweep: Sweep, state: State, previous: PyTree) -> Selection:
    """A few of the pool's draws, such that all the others would pass the test against them."""
    shapes, config = sweep.shapes, sweep.config
    draws = _grouped(state.pool, 1 if shapes.exact else shapes.draws)
    candidates = Candidates(*draws, config.passing, config.resolution)
    # A table that fits may use all the room. A limit of 0 adds nothing to any.
    limit = jnp.where(config.limit > 0, shapes.pairs, 0) if shapes.exact else config.limit
    return _select(key, sweep.value_class, candidates, shapes.pairs, limit, sweep.radius(state), previous)


def _grouped(pool: Pool, draws: int) -> tuple[Array, Array]:
    return pool.seen.features.reshape(len(pool.used) // draws, draws, -1), pool.used.reshape(-1, draws)


def _add(key: Array, sweep: Sweep, state: State, fitted: PyTree, layer: Array) -> State:
    shapes, (covering, drawing), core = sweep.shapes, forks(key, 2), take(state.core, layer)
    found = from_previous(functools.partial(cover, covering, sweep, state), sweep.values, state.frames, layer)
    chosen, offered, failing = _against(sweep, state, core, found, take(fitted, layer))
    # Pairs that pass may fill the plan too: noisy states average out noise, and an old test may be blunt.
    welcome = (shapes.keeps_states and not shapes.exact) | (sweep.config.sharper & (found.frame is not None))
    planned = core.size + jnp.arange(shapes.pairs) < sweep.config.limit
    wanted = failing & (planned | ~found.full) | (offered & planned & welcome)
    full = found.full
    if shapes.exact or not shapes.keeps_states:
        full |= core.size + failing.sum() > shapes.pairs
    if shapes.keeps_states:
        core = core.add(take(state.pool.seen.states, chosen), jnp.zeros_like(chosen), wanted)
    else:
        sources, actions = jnp.divmod(chosen, sweep.sim.num_actions)
        core = core.add(take(state.regression, (jnp.maximum(layer - 1, 0), sources)), actions, wanted)
        # The start law is one pair, whatever its draws look like.
        core, full = core._replace(size=jnp.where(layer == 0, 1, core.size)), full & (layer > 0)
        state = _redraw(drawing, sweep, state, core, layer)
    state = state._replace(core=put(state.core, layer, core), frames=put(state.frames, layer, found.frame))
    return note(state, layer, full=full)


def _against(
    sweep: Sweep, state: State, core: CoreSet, found: Selection, params: PyTree
) -> tuple[Array, Array, Array]:
    """The width test of a cover: its members, widest first, which of them are new, and which fail."""
    shapes = sweep.shapes
    offered = jnp.arange(shapes.pairs) < found.size
    if params is None:
        return found.chosen, offered, offered
    if shapes.exact:  # `params` knows nothing of the states that `verify` added after the fit.
        names = take(state.pool.seen.names, found.chosen)
        offered &= ~(same(names, sweep.names(core.states)) & core.mask).any(1)
    draws = take(_grouped(state.pool, 1 if shapes.keeps_states else shapes.draws), found.chosen)
    widths = map_first(lambda x: sweep.width(state, params, *x), draws, found.size, shapes.block)
    failing = offered & ((widths > 1) | (core.size == 0))
    return take((found.chosen, offered, failing), jnp.argsort(jnp.where(offered, -widths, jnp.inf)))


def _redraw(key: Array, sweep: Sweep, state: State, core: CoreSet, layer: Array) -> State:
    """Share the regression states out among the pairs. They are fresh, so none was picked for its noise."""
    sim, rows = sweep.sim, sweep.shapes.rows
    owners = jnp.arange(rows) % jnp.maximum(core.size, 1)
    moving, starting = forks(key, 2)
    sources, actions = take((core.states, core.actions), owners)
    moved, count = step_each(
        moving, sim, state.spent, layer - 1, sources, actions, (layer > 0) & (core.size > 0)
    )
    moved = jax.lax.cond(layer == 0, lambda: jax.vmap(sim.init)(forks(starting, rows)), lambda: moved)
    return state._replace(regression=put(state.regression, layer, moved), spent=count)


def _add_all(sweep: Sweep, state: State, layer: Array) -> State:
    """A shared core set is a table, so every state that is new to the pool fails."""
    old, pool = take(state.core, 0), state.pool
    core = old.add(pool.seen.states, jnp.zeros(len(pool.used), jnp.int32), pool.used)
    depths = jnp.where(core.mask & ~old.mask, layer, state.depths)
    state = note(state, layer, full=old.size + pool.used.sum() > sweep.shapes.pairs)
    return state._replace(core=put(state.core, 0, core), depths=depths)
