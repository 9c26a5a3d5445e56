"""The forward pass: each layer's draws, and from them the next layer's core set."""

from __future__ import annotations

import functools
from typing import Any

import jax
import numpy as np
from jax import Array

from rvfs_jax.algorithms.sweep.archive import Archive, as_ids
from rvfs_jax.algorithms.sweep.bench import Bench, padded
from rvfs_jax.algorithms.sweep.state import Layer, Round
from rvfs_jax.checks import refuse_start
from rvfs_jax.kernels import batches
from rvfs_jax.kernels.batches import Draws
from rvfs_jax.protocol import State
from rvfs_jax.pytrees import Bundle, PyTree, concatenate, pad, take
from rvfs_jax.values.base import Candidates, Selection
from rvfs_jax.values.selection import select

_START_DRAWS = 8192
"""Start states cost no step, so enough are drawn to meet every one of a few hundred."""


@functools.partial(jax.jit, static_argnames=("draws", "capacity"))
def _select(
    key: Array,
    values: Bundle[Any],
    features: Array,
    live: Array,
    limit: Array,
    radius: Array,
    previous: PyTree,
    draws: int,
    capacity: int,
) -> Selection:
    candidates = Candidates(features.reshape(-1, draws, features.shape[1]), live.reshape(-1, draws))
    return select(key, values.value, candidates, capacity, limit, radius, previous)


def _choose(
    bench: Bench, sweep: Round, features: Any, live: Any, draws: int, limit: int
) -> tuple[np.ndarray, PyTree]:
    previous = (
        sweep.layers[-1].frame if sweep.layers and getattr(bench.recipe.values, "warm_start", False) else None
    )
    limit_, capacity = np.int32(min(limit, bench.sizes.capacity)), bench.sizes.capacity
    found = _select(
        bench.ledger.next_key(), bench.values, features, live, limit_, bench.radius, previous, draws, capacity
    )
    sweep.full |= bool(found.full)
    return np.asarray(found.chosen)[: int(found.size)], found.frame


def _witnesses(bench: Bench, sweep: Round, layer: int, room: int) -> tuple[State, np.ndarray] | None:
    """Up to `room` distinct states that the best policy so far met at this layer, and their ids."""
    if sweep.witnesses is None or room < 1 or not sweep.witnesses.live[layer].any():
        return None
    seen = bench.layer_of(
        take(sweep.witnesses.states, (layer, np.flatnonzero(sweep.witnesses.live[layer])[: bench.plan.sites]))
    )
    rows = np.sort(np.unique(seen.ids, return_index=True)[1])[:room]
    return take(seen.states, rows), seen.ids[rows]


def _dead_end(bench: Bench, real: State, frame: PyTree) -> Layer:
    """A layer that no episode reaches. It keeps one real state, with no legal action, as padding."""
    layer = bench.layer_of(take(real, np.arange(1)), frame=frame)
    layer.legal[:] = False
    return layer


def _distinct(bench: Bench, sweep: Round, archive: Archive, real: State, layer: int) -> Layer:
    """Choose among exact states, each of which the archive holds once."""
    assert archive.ids is not None
    limit, room, rows = bench.plan.limit, bench.sizes.shape.rows, np.arange(len(archive.ids))
    if len(rows) > room:
        sweep.full, rows = True, bench.ledger.next_rng().permutation(rows)[:room]
    chosen, frame = _choose(
        bench, sweep, padded(archive.features[rows], room), np.arange(room) < len(rows), 1, limit
    )
    states, ids = take(archive.states, rows[chosen]), archive.ids[rows[chosen]]
    if (seen := _witnesses(bench, sweep, layer, limit // 4)) is not None:
        others = np.flatnonzero(~np.isin(ids, seen[1]))
        sweep.full |= len(others) + len(seen[1]) > limit
        states, ids = take(concatenate([seen, take((states, ids), others)]), slice(limit))
    return bench.layer_of(states, frame=frame) if len(ids) else _dead_end(bench, real, frame)


def _pointwise(bench: Bench, sweep: Round, draws: Draws, real: State, layer: int) -> Layer:
    """Choose single draws of noisy states."""
    seen = _witnesses(bench, sweep, layer, bench.plan.limit // 4)
    limit = bench.plan.limit - (0 if seen is None else len(seen[1]))
    chosen, frame = _choose(bench, sweep, draws.features, draws.live, bench.sizes.shape.draws, limit)
    if not len(chosen) and seen is None:
        return _dead_end(bench, real, frame)
    states = take(jax.device_get(draws.states), chosen)
    return bench.layer_of(states if seen is None else concatenate([states, seen[0]]), frame=frame)


def _pairwise(
    bench: Bench, sweep: Round, draws: Draws, source: Layer, pairs: np.ndarray, layer: int
) -> Layer:
    """Choose pairs, and share out regression states: fresh ones, which were not picked for their noise."""
    sites = bench.plan.sites
    chosen, frame = _choose(bench, sweep, draws.features, draws.live, bench.sizes.shape.draws, sites)
    if not len(chosen):
        return _dead_end(bench, source.states, frame)
    owners = np.arange(sites) % len(chosen)
    origins, actions = np.divmod(pairs[chosen[owners] % len(pairs)], bench.sim.num_actions)
    states, _ = bench.advance("forward", layer - 1, take(source.states, origins), actions)
    if (seen := _witnesses(bench, sweep, layer, sites // 4)) is not None:
        own = sites - len(seen[1])  # The policy's own law at this layer counts as one more pair.
        states, owners[own:] = concatenate([take(states, slice(own)), seen[0]]), min(len(chosen), sites - 1)
    return bench.layer_of(states, owners, frame)


def start(bench: Bench, sweep: Round) -> None:
    """The first layer's states, from the start law."""
    shape, archive = bench.sizes.shape, Archive.empty(0, 0)
    rows = shape.rows * shape.draws
    for _ in range(-(-_START_DRAWS // rows) if bench.plan.exact else 1):
        draws = batches.begin(bench.ledger.next_key(), bench.sim, bench.values, shape)
        refuse_start(not np.asarray(draws.faults).any())
        bench.check(draws, rows, 0)
        real = take(jax.device_get(draws.states), np.arange(bench.plan.sites) % rows)
        if bench.plan.exact:
            archive.admit(draws, np.flatnonzero(draws.live))
            if archive.ids is not None and not 1 < len(archive.ids) <= shape.rows:
                break
    if bench.plan.shared:
        assert archive.ids is not None
        archive.rewards, archive.draws = np.zeros(shape.rows * batches.GROUPS), _draws_for_each(bench)
        sweep.layers.append(
            Layer(
                take(real, slice(0)),
                np.zeros((0, bench.sim.num_actions), bool),
                archive.ids[:0],
                np.arange(0),
                archive=archive,
            )
        )
        _grow_pool(bench, sweep)
        if not len(sweep.layers[0].ids):
            sweep.layers[0] = _dead_end(bench, real, None)
    elif bench.plan.exact:
        sweep.layers.append(_distinct(bench, sweep, archive, real, 0))
    elif bench.recipe.pointwise:
        sweep.layers.append(_pointwise(bench, sweep, draws, real, 0))
    else:
        _, frame = _choose(bench, sweep, draws.features, draws.live, shape.draws, 1)
        sweep.full = False  # The start law is one pair, whatever its draws look like.
        sweep.layers.append(bench.layer_of(real, np.zeros(bench.plan.sites, int), frame))


def _draws_for_each(bench: Bench) -> int:
    each = bench.sizes.shape.draws
    return -(-bench.plan.least // each) * each if bench.plan.exact else each


def outcomes(draws: Draws) -> np.ndarray:
    """One number for each row's observation, reward and end."""
    rewards = np.asarray(draws.rewards).view(np.uint32).astype(np.uint64)
    return as_ids(draws.prints) + rewards * np.uint64(2) + np.asarray(draws.live)


def varies(bench: Bench, draws: Draws, expected: np.ndarray) -> bool:
    """Whether any draw, padding included, differs from its pair's `expected` outcome."""
    chunk = bench.sizes.shape.chunk
    rows = -(-len(expected) // chunk) * chunk
    return bool((outcomes(draws)[:rows] != pad(expected, rows)).any())


def _draw(bench: Bench, sweep: Round, here: Layer, pairs: np.ndarray, archive: Archive, layer: int) -> Draws:
    each = bench.sizes.shape.draws
    common = bench.plan.exact and not bench.plan.deterministic
    for first in range(0, archive.draws, each):
        draws = bench.expand("forward", layer, here.states, pairs, common)
        archive.add(draws, pairs, each, first)
    if common:
        touched = np.isin(archive.cells // batches.GROUPS, pairs)
        once = np.bincount(archive.rows, archive.counts)[archive.rows[touched]] == 1
        sweep.draws, sweep.novel = sweep.draws + len(pairs) * archive.draws, sweep.novel + int(once.sum())
    if bench.plan.deterministic:
        if here.outcomes is None:
            here.outcomes = np.zeros(bench.sizes.shape.rows, np.uint64)
        here.outcomes[pairs] = outcomes(draws)[: len(pairs)]
        sweep.noisy |= varies(bench, draws, here.outcomes[pairs])
    return draws


def forward(bench: Bench, sweep: Round, layer: int) -> None:
    """Draw every legal action from this layer's states, and choose the next layer's."""
    if bench.plan.shared:
        return _forward_shared(bench, sweep, layer)
    here, last = sweep.layers[layer], layer + 1 == bench.sim.horizon
    pairs = np.flatnonzero(here.legal)
    if not len(pairs):
        sweep.layers += [] if last else [_dead_end(bench, here.states, here.frame)]
        return
    archive = Archive.empty(here.legal.size, _draws_for_each(bench))
    draws = _draw(bench, sweep, here, pairs, archive, layer)
    if last:
        archive.features = None
    elif bench.plan.exact:
        sweep.layers.append(_distinct(bench, sweep, archive, here.states, layer + 1))
    elif bench.recipe.pointwise:
        sweep.layers.append(_pointwise(bench, sweep, draws, here.states, layer + 1))
    else:
        sweep.layers.append(_pairwise(bench, sweep, draws, here, pairs, layer + 1))
    archive.states = archive.ids = None
    # The last layers are kept first, being the first that the backward pass frees.
    if archive.nbytes * (bench.sim.horizon - layer) <= bench.ledger.memory // 4:
        here.archive = archive


def _forward_shared(bench: Bench, sweep: Round, layer: int) -> None:
    """Draw from the states that joined the pool last. Those draws then serve every layer."""
    pool = sweep.layers[0]
    pairs = np.flatnonzero(pool.legal)
    pairs, sweep.expanded = pairs[pairs >= sweep.expanded * bench.sim.num_actions], len(pool.ids)
    if pool.archive is not None and len(pairs):
        _draw(bench, sweep, pool, pairs, pool.archive, layer)
    if pool.archive is not None and layer + 1 < bench.sim.horizon:
        _grow_pool(bench, sweep)


def _grow_pool(bench: Bench, sweep: Round) -> None:
    """Add the states that the pool's draws have reached, in the order met, while there is room."""
    pool = sweep.layers[0]
    assert pool.archive is not None and pool.archive.ids is not None
    sweep.full |= len(pool.archive.ids) > bench.plan.limit
    rows = np.arange(len(pool.ids), min(len(pool.archive.ids), bench.plan.limit))
    if len(rows):
        new = bench.layer_of(take(pool.archive.states, rows))
        old = (pool.states, pool.legal, pool.ids)
        pool.states, pool.legal, pool.ids = concatenate([old, (new.states, new.legal, new.ids)])
        pool.pairs = np.arange(len(pool.ids))
