"""Whether the observation hides state: two states that look alike, yet part under the same treatment."""

from __future__ import annotations

import jax
import numpy as np

from rvfs_jax.adaptation import probe
from rvfs_jax.adaptation.base import Ledger
from rvfs_jax.protocol import Simulator, State
from rvfs_jax.pytrees import concatenate, take

WARNING = (
    "The observation hides state: two states that looked the same gave different results for the same "
    "actions and random numbers. A policy sees only observations, so it may return less than one that is "
    "told more. If it should know more, add that to observe."
)

SOURCES = 48
"""The states to step. Each is stepped twice, since chance itself may be what is hidden."""

_STARTS, _PAIRS, _DEPTH = 64, 32, 6

MOST_STEPS = 2 * SOURCES + 2 * _PAIRS * _DEPTH


def _look_alikes(met: probe.Sighting, layers: np.ndarray, rng: np.random.Generator) -> np.ndarray:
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
    rng, met, depths = ledger.next_rng(), probe.starts(ledger, sim, _STARTS), np.zeros(_STARTS, int)
    if len(inside := np.flatnonzero(layers + 1 < sim.horizon)):
        rows = rng.choice(inside, SOURCES)
        actions, rows = (
            probe.random_actions(rng, np.asarray(_legal(sim, take(states, rows)))).repeat(2),
            rows.repeat(2),
        )
        met = concatenate([met, probe.step(ledger, sim, layers[rows], take(states, rows), actions)])
        depths = np.concatenate([depths, layers[rows] + 1])
    if not len(pairs := _look_alikes(met, depths, rng)):
        return False
    rows = np.resize(pairs, (_PAIRS, 2)).ravel()
    here, depths = take(met, rows), depths[rows]
    for _ in range(_DEPTH):  # What is hidden may take a few steps to show.
        going = here.live & (depths < sim.horizon)
        if not going.any():
            break
        here, depths = take(here, going), depths[going]
        actions = probe.random_actions(rng, here.legal[::2] & here.legal[1::2]).repeat(2)
        here, depths = probe.step(ledger, sim, depths, here.states, actions, group=2), depths + 1
        matters = here.live & (depths < sim.horizon)
        seen = here.rewards, here.names * matters, here.legal * (depths < sim.horizon)[:, None]
        if any((x[::2] != x[1::2]).any() for x in seen):
            return True
    return False
