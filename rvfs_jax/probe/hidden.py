"""Whether the observation hides state: two states that look alike, yet part under the same treatment."""

from __future__ import annotations

import jax
import numpy as np

from rvfs_jax.ledger import Ledger
from rvfs_jax.probe import steps
from rvfs_jax.protocol import Simulator, State
from rvfs_jax.pytrees import concatenate, take

SOURCES = 48
"""The states to step. Each is stepped twice, since chance itself may be what is hidden."""

_STARTS = 64
_PAIRS = 32
_DEPTH = 6

MOST_STEPS = 2 * SOURCES + 2 * _PAIRS * _DEPTH


def _look_alikes(met: steps.Sighting, layers: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """`[N, 2]`: rows of one layer whose observations are equal and whose states are not."""
    first: dict[tuple[int, int], int] = {}
    pairs = []
    for row in rng.permutation(np.flatnonzero(met.live)):
        other = first.setdefault((layers[row], met.names[row]), row)
        if not all(leaf[row].tobytes() == leaf[other].tobytes() for leaf in met.states):
            pairs.append((other, row))
    return np.array(pairs, int).reshape(-1, 2)


_legal = jax.jit(jax.vmap(Simulator.legal, (None, 0)))


def hides_state(ledger: Ledger, sim: Simulator, states: State, layers: np.ndarray) -> bool:
    """Look among start states, and among the next states of `[N]` live ones at these layers."""
    rng = ledger.next_rng()
    met = steps.starts(ledger, sim, _STARTS)
    depths = np.zeros(_STARTS, int)
    if len(inside := np.flatnonzero(layers + 1 < sim.horizon)):
        rows = rng.choice(inside, SOURCES)
        actions = steps.random_actions(rng, sim, np.asarray(_legal(sim, take(states, rows)))).repeat(2, 0)
        rows = rows.repeat(2)
        met = concatenate([met, steps.step(ledger, sim, layers[rows], take(states, rows), actions)])
        depths = np.concatenate([depths, layers[rows] + 1])
    if not len(pairs := _look_alikes(met, depths, rng)):
        return False
    rows = np.resize(pairs, (_PAIRS, 2)).ravel()
    here = take(met, rows)
    depths = depths[rows]
    for _ in range(_DEPTH):  # What is hidden may take a few steps to show.
        going = here.live & (depths < sim.horizon)
        if not going.any():
            break
        here = take(here, going)
        depths = depths[going]
        actions = steps.random_actions(rng, sim, here.legal[::2] & here.legal[1::2]).repeat(2, 0)
        here = steps.step(ledger, sim, depths, here.states, actions, group=2)
        depths = depths + 1
        matters = here.live & (depths < sim.horizon)
        seen = here.rewards, here.names * matters, here.legal * (depths < sim.horizon)[:, None]
        if any((x[::2] != x[1::2]).any() for x in seen):
            return True
    return False


def wander(ledger: Ledger, sim: Simulator) -> tuple[State, np.ndarray]:
    """The live states of the first few layers of random episodes, with their layers."""
    rng = ledger.next_rng()
    met = [steps.starts(ledger, sim, steps.BATCH)]
    for layer in range(min(_DEPTH, sim.horizon - 1)):
        met.append(
            steps.step(ledger, sim, layer, met[-1].states, steps.random_actions(rng, sim, met[-1].legal))
        )
    every = concatenate(met)
    layers = np.arange(len(met)).repeat(steps.BATCH)
    return take((every.states, layers), every.live)
