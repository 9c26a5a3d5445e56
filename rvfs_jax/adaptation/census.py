"""Two cheap measures of whether a simulator has few enough states for the sweep to list."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rvfs_jax.algorithms.base import Ledger
from rvfs_jax.features import fingerprint
from rvfs_jax.kernels import draw_shared
from rvfs_jax.protocol import Fault, Simulator, State
from rvfs_jax.pytrees import concatenate, nbytes, pad, select, take

MOST_IN_A_LAYER, MOST_IN_ALL = 1024, 4096
"""The room in the sweep's core sets: at each layer for the widest observations, and in its one pool."""

MOST_LATENT = 128
"""The room that the sweep starts with where observations are noisy."""

_BATCH, _DEPTH = 32, 12


def _describe(sim: Simulator, states: State) -> tuple[Array, Array]:
    """Fingerprints `[B, 2]`, and the legal actions `[B, A]`, which are none at a terminal state."""
    return jax.vmap(lambda x: (fingerprint(sim.observe(x)), sim.legal(x) & sim.live(x)))(states)


@jax.jit
def _starts(key: Array, sim: Simulator) -> tuple[State, Array, Array]:
    states = jax.vmap(sim.init)(jax.random.split(key, _BATCH))
    return states, *_describe(sim, states)


@jax.jit
def _successors(
    key: Array, sim: Simulator, states: State, actions: Array
) -> tuple[State, Array, Array, Array]:
    moved = draw_shared(key, sim, states, actions, jnp.arange(len(actions)))
    return moved.state, *_describe(sim, moved.state), moved.fault


def _names(prints: np.ndarray) -> list[int]:
    return np.ascontiguousarray(prints).view(np.uint64)[:, 0].tolist()


def outnumber_a_table(ledger: Ledger, sim: Simulator, pooled: bool) -> bool:
    """Search breadth first, taking each action once from each observation, until they prove too many.

    `pooled` says that all layers must share one table. The search also gives up at a tenth of the steps or
    half of the memory, since the sweep would need many times as much.
    """
    seen: set[int] = set()

    def unseen(states: State, prints: np.ndarray, legal: np.ndarray) -> tuple[State, np.ndarray]:
        rows = {name: row for row, name in enumerate(_names(prints)) if name not in seen and legal[row].any()}
        seen.update(rows)
        return take((states, legal), np.fromiter(rows.values(), int))

    found, drawn = [], 0
    while drawn < 2 * MOST_IN_A_LAYER and drawn <= 2 * len(seen) + _BATCH:
        found.append(unseen(*jax.device_get(_starts(ledger.next_key(), sim))))
        drawn += _BATCH
        room = min(
            MOST_IN_A_LAYER, ledger.memory * _BATCH // (4 * nbytes(_starts.eval_shape(ledger.key, sim)))
        )
        if len(seen) > room:
            return True
    batch, limit = sim.round_up(_BATCH), ledger.steps + ledger.remaining // 10
    for layer in range(sim.horizon - 1):
        (states, legal), found, before = concatenate(found), [], len(seen)
        pairs = np.argwhere(legal)
        if not len(pairs):
            break
        for first in range(0, len(pairs), batch):
            rows, actions = pad(pairs[first : first + batch], batch).T
            ledger.spend("pilot", batch)
            *moved, faults = jax.device_get(
                _successors(ledger.next_key(), sim, take(states, rows), actions.astype(np.int32))
            )
            Fault.check(faults, layer)
            found.append(unseen(*moved))
            if len(seen) - before > room or (pooled and len(seen) > MOST_IN_ALL) or ledger.steps > limit:
                return True
    return False


@jax.jit
def _probe(key: Array, common: Array, sim: Simulator, alike: Array) -> tuple[Array, Array]:
    """Walk at random, then step every walker on the key `common`. Returns fingerprints and faults by layer.

    With `alike`, the start and the walk draw from `common` too, so that only the actions differ.
    """
    batch, depth = sim.round_up(_BATCH), min(_DEPTH, sim.horizon - 1)
    own = jnp.arange(batch)

    def keyed(index: Array, shared: Array) -> tuple[Array, Array]:
        source = jax.random.fold_in(jax.lax.select(shared, common, key), index)
        return source, jnp.where(shared, 0, own)

    def walk(carry: tuple[State, Array], layer: Array) -> tuple[tuple[State, Array], Array]:
        (states, _), last = carry, layer == depth
        acting = jax.random.fold_in(key, depth + 2 + layer)
        noise = jax.random.uniform(acting, (batch, sim.num_actions)) * ~last
        actions = jnp.where(jax.vmap(sim.legal)(states), noise, -1).argmax(1)
        source, streams = keyed(layer + 1, alike | last)
        moved = draw_shared(source, sim, states, actions, streams)
        # A walker stays rather than end its episode. Copying another would lose what set its start apart.
        states = select(moved.live, moved.state, states)
        return (states, jax.vmap(fingerprint)((moved.observation, moved.reward))), moved.fault.max()

    source, streams = keyed(jnp.int32(0), alike)
    first = jax.vmap(sim.init)(jax.random.split(source, batch)[streams]), jnp.zeros((batch, 2), jnp.uint32)
    (_, prints), faults = jax.lax.scan(walk, first, jnp.arange(depth + 1))
    return prints, faults


def differences_last(ledger: Ledger, sim: Simulator, actions_alone: bool = False) -> bool:
    """Whether random walks still differ in many ways after one more step, which all take on the same key.

    Noise in an observation is drawn afresh at each step, so that step wipes it out and leaves the state.
    With `actions_alone`, only differences that actions made are counted.
    """
    common, walks = ledger.next_key(), 0
    seen: set[int] = set()
    while len(seen) <= MOST_LATENT:
        ledger.spend("pilot", sim.round_up(_BATCH) * min(_DEPTH + 1, sim.horizon))
        prints, faults = jax.device_get(_probe(ledger.next_key(), common, sim, np.bool_(actions_alone)))
        Fault.check_layers(faults)
        seen.update(_names(prints))
        walks += len(prints)
        if 3 * len(seen) < walks:
            return False
    return True
