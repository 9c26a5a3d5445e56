"""The stream's sizes, from the budget and the memory."""

from __future__ import annotations

import dataclasses

import jax
import numpy as np
from jax import Array

from rvfs_jax.checks import TooLargeError
from rvfs_jax.kernels.search import BATCH, Sees
from rvfs_jax.policies.actor import Actor
from rvfs_jax.protocol import Simulator
from rvfs_jax.pytrees import nbytes

_WALKERS, _MOST_WALKERS, _LENGTH = 32, 1024, 32
_CORE_SIZE, _BEAM = 16384, 512
"""The most. Each also stays within a sixteenth of the memory."""

_LEAST_ITERATIONS, _LEAST_UPDATES = 2000, 3000
"""A run gets more walkers while it keeps this many iterations. A short run reuses its data."""


@dataclasses.dataclass(frozen=True)
class Config:
    """All that is static in a run of the stream. It is JSON, and part of a checkpoint."""

    walkers: int
    length: int  # the steps that each walker takes in an iteration
    updates: int  # gradient steps in an iteration
    minibatch: int
    core_size: int
    iterations: int
    beam: int  # the widest search; 0 for none
    sees: Sees = "state"
    shared_key: bool = True  # False gives twins starts and keys of their own

    @property
    def batch(self) -> int:
        """The simulator steps of one iteration."""
        return self.walkers * self.length


def configure(key: Array, sim: Simulator, steps: int, memory: int, core_size: int | None = None) -> Config:
    """The largest sizes that suit a run of `steps`. `key` is read for its type.

    Raises:
        TooLargeError: if the smallest would not fit in `memory` bytes.
    """
    state = jax.eval_shape(Simulator.init, sim, key)
    observation = jax.eval_shape(Simulator.observe, sim, state)
    params = jax.eval_shape(lambda x: Actor(sim.horizon, sim.num_actions).init(key, x, 1), observation)
    entries = sum(leaf.size for leaf in jax.tree.leaves(observation))
    # A step of the walk is held about three times, and the fit widens each entry to several floats.
    row = 3 * nbytes(observation) + 32 * (entries + 4 * sim.num_actions)
    place, fixed = 3 * (nbytes(state) + 16), 8 * nbytes(params) + (8 << 20)

    wanted = max(steps // (_LENGTH * _LEAST_ITERATIONS), 1)
    walkers = int(np.clip(1 << wanted.bit_length() - 1, _WALKERS, _MOST_WALKERS))
    length, least = int(np.clip(steps // (16 * walkers), 1, _LENGTH)), (core_size or 1) * place
    while (spare := memory - fixed - sim.round_up(walkers) * (length + 4) * (row + place // 4)) < least:
        if walkers <= 16 and length <= 4:
            raise TooLargeError(
                f"The stream needs at least {(memory - spare + least) / 2**30:,.3g} GiB for "
                f"observations of {entries:,} entries, states of {nbytes(state):,} bytes and a core set of "
                f"{core_size or 1:,}, but memory allows {memory:,} bytes. Raise memory (--memory-gib), or "
                "make the observation, the state or core_size smaller."
            )
        walkers, length = (walkers // 2, length) if walkers > 16 else (walkers, length // 2)
    walkers = 2 * sim.round_up(walkers // 2)
    batch = walkers * length
    iterations = steps // batch
    updates = int(np.clip(_LEAST_UPDATES // max(iterations, 1), 4, 32))
    minibatch = min(max(2 * batch // updates, 128), batch)
    size = core_size or int(
        np.clip(min(spare // 2, 3 * memory // 16) // place, 1, min(_CORE_SIZE, steps // 16 + 1))
    )
    room = min(spare - (size + sim.horizon) * place, 3 * memory // 16)  # A path holds a state for each layer.
    beam = int(np.clip(room // (place + 16 * (sim.horizon + 2 * sim.num_actions)), 0, _BEAM)) // BATCH * BATCH
    return Config(walkers, length, updates, minibatch, size, iterations, beam)
