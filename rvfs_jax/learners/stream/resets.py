"""Between two iterations: which rows begin a search or restart, and what the core sets gain."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rvfs_jax.kernels.keys import hashed_uniform
from rvfs_jax.learners.stream.carries import Carries
from rvfs_jax.learners.stream.collect import Batch, Rows, Steps, lent_rows
from rvfs_jax.learners.stream.config import Config
from rvfs_jax.learners.stream.core import Core, Entries
from rvfs_jax.learners.stream.schedule import Results
from rvfs_jax.learners.stream.searches import Plan, Slots, Trail, trace_paths
from rvfs_jax.learners.stream.state import Shard
from rvfs_jax.learners.stream.widths import squared_widths
from rvfs_jax.policies.actor import Heads
from rvfs_jax.protocol import Simulator
from rvfs_jax.pytrees import repeat, select, take

_LIFE = 64
"""With no end, the least mean number of iterations for which an environment goes on from a fresh start."""

_RESTARTED_LIFE = 8
"""The same, from a far state."""

_FAR_SHARE = 1 / 8
"""Of the environments: the farthest out, whose states are kept after each iteration."""

_ENDLESS_FAR_SHARE = 1 / 32
"""The same with no end, where an environment stays far out for long."""


def choose_restarts(key: Array, config: Config, far: Core, share: Array) -> tuple[Rows, Array]:
    """A far state for each row, and `[N]` flags for the `share` of the pairs that are to use one."""
    # By the golden ratio, any run of rows has its share, whichever are lent.
    turns = ((np.arange(config.envs) // 2 + 1) * (5**0.5 - 1) / 2 % 1).astype(np.float32)
    entries = take(far.sample(key, config.envs), config.pairs)
    return Rows.at(entries.state, entries.carries, entries.layer, fresh=False), (far.size > 0) & (
        1 - turns < share
    )


def renewals(key: Array, config: Config, restarting: Array, span: Array) -> Array:
    """`[N]` flags for the pairs that begin again now, in a task with no end."""
    life = jnp.where(restarting, _RESTARTED_LIFE, jnp.maximum(_LIFE, span / 32))
    return hashed_uniform(key, life.shape)[config.pairs] * life < 1


def begin_episodes(
    config: Config, batch: Batch, beginning: Array, restarts: Rows, restarting: Array, blank: Carries
) -> Batch:
    """The rows that are `beginning [N]` take a fresh start, or their state of a core set."""
    starts, fresh = batch.starts.hand_out(beginning & ~restarting, config.pairs)
    rows = select(beginning, select(restarting, restarts, Rows.starting(fresh, blank)), batch.rows)
    return batch._replace(rows=rows, starts=starts)


def launch_searches(
    sim: Simulator, config: Config, shard: Shard, wanted: Array, plan: Plan, blank: Carries
) -> Shard:
    """Begin searches from fresh starts until `wanted` are under way. Their environments wait."""
    batch = shard.batch
    slots = shard.batch.slots
    assert slots is not None
    chosen = ~slots.active & (jnp.cumsum(~slots.active) <= wanted - slots.active.sum())
    lent = lent_rows(config, chosen)
    starts, fresh = batch.starts.hand_out(lent, (np.arange(config.envs) - config.envs) // config.beam)
    return shard._replace(
        batch=Batch(
            select(lent, Rows.starting(fresh, blank), batch.rows), starts, slots.launch(sim, chosen, plan)
        ),
        waiting=select(lent, batch.rows, shard.waiting),
    )


def keep_paths(
    config: Config,
    shard: Shard,
    before: Slots,
    calls: Trail,
    iteration: Array,
    bar: Array,
    discount: Array,
    horizon: int,
) -> tuple[Shard, Results]:
    """Add an iteration's `calls` to the trails, and the paths that pass the `bar` to their core set."""
    slots = shard.batch.slots
    assert slots is not None and shard.trail is not None
    place = iteration % (config.trail_calls(horizon) // config.length) * config.length
    trail = shard.trail.extended(calls, place, config.stride)
    paths = trace_paths(slots, trail, place - (before.beam.age + 1), discount, config.stride)
    finished = before.active & ~slots.active
    found = finished & (slots.beam.best.worth > bar)
    entries = jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), paths.entries)
    results = Results(
        plan=slots.plan,
        finished=finished,
        found=found,
        worth=slots.beam.best.worth,
        delay=paths.delay,
        peak=paths.peak,
        cost=(slots.beam.age + 1).astype(jnp.float32) / horizon,
    )
    core = shard.paths.add(entries, (paths.live & found[:, None]).ravel())
    return shard._replace(trail=trail, paths=core), results


def _distances(sim: Simulator, steps: Steps, last: Heads) -> Array:
    """`[N]`: how far out each row is. A policy sees the measure, so it selects for nothing hidden."""
    if sim.endless:
        return -last.value  # as of a crowded queue
    usual = (steps.on_policy & steps.fresh)[:, : steps.features.shape[1], None]
    return squared_widths(last.features, jax.lax.collapse(steps.features * usual, 0, 2))


def keep_far_states(sim: Simulator, config: Config, shard: Shard, steps: Steps, last: Heads) -> Shard:
    """Keep the states of the environments that are farthest out. An episode must have gained something."""
    rows = shard.batch.rows
    slots = shard.batch.slots
    candidates = rows.fresh & (sim.endless | (rows.earned > 0))
    if slots is not None:
        candidates &= ~lent_rows(config, slots.active)
    distances = jnp.where(candidates, _distances(sim, steps, last), -jnp.inf)
    share = _ENDLESS_FAR_SHARE if sim.endless else _FAR_SHARE
    distances, farthest = jax.lax.top_k(distances, max(int(share * config.envs), 1))
    rows = take(rows, farthest)
    blank = repeat(sim.actions.blank(), len(farthest))
    entries = Entries(rows.state, rows.carries, rows.layer, action=blank, worth=jnp.zeros_like(rows.earned))
    return shard._replace(far=shard.far.add(entries, distances > -jnp.inf))
