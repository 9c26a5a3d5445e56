"""Single steps for the host's own experiments. All of them share one compilation."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rvfs_jax.compiling import Program
from rvfs_jax.features import fingerprint, flatten
from rvfs_jax.kernels import draw_shared
from rvfs_jax.kernels.extremes import forgiven
from rvfs_jax.kernels.keys import forks
from rvfs_jax.learners.facts import MAX_WHITENED
from rvfs_jax.ledger import Ledger
from rvfs_jax.protocol import Fault, Simulator, State
from rvfs_jax.pytrees import concatenate, pad, take

BATCH = 32
PHASE = "pilot"


class Sighting(NamedTuple):
    """`[N]` states, with what may be known of each."""

    states: State
    features: Any  # [N, d]
    prints: Any  # [N, 2] uint32: the observation's fingerprint
    legal: Any  # [N, A] bool; all false at a terminal state
    rewards: Any  # [N]: of the step that led here

    @property
    def names(self) -> np.ndarray:
        """`[N]`: each fingerprint as one number."""
        return np.ascontiguousarray(self.prints).view(np.uint64)[..., 0]

    @property
    def live(self) -> np.ndarray:
        return self.legal.any(-1)


def _sight(sim: Simulator, state: State, reward: Array) -> Sighting:
    seen = sim.observe(state)
    leaves = jax.tree.leaves(seen)
    features = flatten(seen, sketch=sum(x.size for x in leaves) > MAX_WHITENED)
    return Sighting(
        state, jnp.nan_to_num(features), fingerprint(seen), sim.legal(state) & sim.live(state), reward
    )


@functools.partial(Program, brief=True)
def _start(key: Array, sim: Simulator, streams: Array) -> Sighting:
    keys = forks(key, len(streams))[streams]
    return jax.vmap(lambda key: _sight(sim, sim.init(key), jnp.float32(0)))(keys)


@functools.partial(Program, brief=True)
def _step(
    key: Array, sim: Simulator, states: State, actions: Array, streams: Array
) -> tuple[Sighting, Array]:
    moved, _ = forgiven(draw_shared(key, sim, states, actions, streams))
    return jax.vmap(_sight, (None, 0, 0))(sim, moved.state, moved.reward), moved.fault


def starts(ledger: Ledger, sim: Simulator, count: int, common: Array | None = None) -> Sighting:
    """Start states, which cost no step. With the key `common`, all are drawn on it."""
    streams = np.arange(BATCH, dtype=np.int32) * (common is None)
    keys = [ledger.next_key() if common is None else common for _ in range(0, count, BATCH)]
    return take(concatenate(jax.device_get([_start(key, sim, streams) for key in keys])), slice(count))


def step(
    ledger: Ledger,
    sim: Simulator,
    layer: int | np.ndarray,
    states: State,
    actions: np.ndarray,
    group: int = 1,
    common: Array | None = None,
) -> Sighting:
    """One step from each of `[N]` states, in whole batches.

    Each `group` rows in turn share their random numbers; it must divide `BATCH`. With `common`, all do.
    """
    size = sim.round_up(BATCH)
    found = []
    streams = np.arange(size, dtype=np.int32) // group * (common is None)
    calls = -(-len(actions) // BATCH)
    ledger.spend(PHASE, calls * size, calls)
    for first in range(0, len(actions), BATCH):
        rows = pad(take((states, np.asarray(actions, sim.actions.dtype)), slice(first, first + BATCH)), size)
        found.append(_step(ledger.next_key() if common is None else common, sim, *rows, streams))
    seen, faults = concatenate([take(part, slice(BATCH)) for part in jax.device_get(found)])
    if faults[: len(actions)].any():
        worst = faults[: len(actions)].argmax()
        where = int(np.broadcast_to(layer, len(actions))[worst])
        Fault.check(faults[worst], where, sim.glimpse(take(states, worst)))
    return take(seen, slice(len(actions)))


def all_equal(states: State) -> bool:
    return all(leaf.tobytes() == leaf[:1].tobytes() * len(leaf) for leaf in states)


def random_actions(rng: np.random.Generator, sim: Simulator, legal: np.ndarray) -> np.ndarray:
    """A legal action for each of `[N, A]`, and 0 where there is none."""
    kind = sim.actions
    columns = []
    if kind.sizes:
        parts = np.split((1 + rng.random(legal.shape)) * legal, kind.offsets[1:], 1)
        columns += [part.argmax(1) for part in parts]
    if sim.bounds is not None:
        low, high = jax.device_get(sim.bounds)
        columns.append(rng.uniform(low.ravel(), high.ravel(), (len(legal), low.size)))
    return np.column_stack(columns).reshape(len(legal), *kind.shape)


def nth_actions(legal: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    """Each row's legal action of that number, counting round and round."""
    return (legal.cumsum(1) > (numbers % np.maximum(legal.sum(1), 1))[:, None]).argmax(1)
