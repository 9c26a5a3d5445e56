"""The stream's sizes, from the budget, the device and the memory."""

from __future__ import annotations

import dataclasses

import jax
import numpy as np
from jax import Array

from rvfs_jax.checks import TooLargeError
from rvfs_jax.policies.action_values import ActionValues
from rvfs_jax.protocol import Simulator
from rvfs_jax.pytrees import nbytes

_WALKERS, _MOST_WALKERS, _LENGTH, _CORE_SIZE = 32, 1024, 32, 3072
_LEAST_CORE_SIZE = 6

_LEAST_ITERATIONS, _LEAST_UPDATES = 2000, 3000
"""An accelerator gets more walkers while a run keeps this many iterations. A short run reuses its data."""


@dataclasses.dataclass(frozen=True)
class Config:
    """All that is static in a run of the stream. It is JSON, and part of a checkpoint."""

    walkers: int
    length: int  # the steps that each walker takes in an iteration
    updates: int  # gradient steps in an iteration
    minibatch: int
    core_size: int
    iterations: int
    resets: bool = True  # False starts every walker afresh, and gives none a shadow
    shared_key: bool = True  # False gives each draw of a pair a key of its own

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
    params = jax.eval_shape(ActionValues(sim.horizon, sim.num_actions).init, key, observation)
    entries = sum(leaf.size for leaf in jax.tree.leaves(observation))
    # A step of the walk is held about three times, and the fit widens each entry to several floats.
    row = 3 * nbytes((state, observation)) + 32 * (entries + 4 * sim.num_actions)
    place, fixed = 3 * (nbytes(state) + min(entries, 1024)), 8 * nbytes(params) + (8 << 20)

    walkers = _WALKERS
    if jax.default_backend() != "cpu":
        wanted = max(steps // (_LENGTH * _LEAST_ITERATIONS), 1)
        walkers = int(np.clip(1 << wanted.bit_length() - 1, _WALKERS, _MOST_WALKERS))
    length = int(np.clip(steps // (16 * walkers), 1, _LENGTH))
    least_core = max(core_size or 0, _LEAST_CORE_SIZE)
    while (spare := memory - fixed - sim.round_up(walkers) * (length + 4) * row) < least_core * place:
        if walkers <= 16 and length <= 4:
            raise TooLargeError(
                f"The stream needs at least {(memory - spare + least_core * place) / 2**30:,.3g} GiB for "
                f"observations of {entries:,} entries, states of {nbytes(state):,} bytes and a core set of "
                f"{least_core:,}, but memory allows {memory:,} bytes. Raise memory (--memory-gib), or make "
                "the observation, the state or core_size smaller."
            )
        walkers, length = (walkers // 2, length) if walkers > 16 else (walkers, length // 2)
    walkers = sim.round_up(walkers)
    batch = walkers * length
    iterations = steps // batch
    updates = int(np.clip(_LEAST_UPDATES // max(iterations, 1), 4, 32))
    minibatch = min(max(2 * batch // updates, 128), batch)
    size = least_core if core_size else min(_CORE_SIZE * max(walkers // _WALKERS, 1), spare // place)
    return Config(walkers, length, updates, minibatch, size, iterations)
