"""The stream's sizes, from the budget and the memory."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import jax
import numpy as np
from jax import Array

from rvfs_jax.checks import TooLargeError
from rvfs_jax.kernels.search import BATCH, Sees
from rvfs_jax.policies import rows
from rvfs_jax.policies.actor import Actor
from rvfs_jax.protocol import Simulator
from rvfs_jax.pytrees import nbytes

_WALKERS, _MOST_WALKERS, _LENGTH = 32, 1024, 32
_HIDDEN, _ROW_WIDTH = 128, 32

_ACCELERATED_WALKERS, _ACCELERATED_ITERATIONS = 16384, 500
"""An accelerator steps thousands of walkers in the time of one, so there a run has more, for fewer turns."""

_RIVALS = 1 / 4
"""Of the walkers, where an action has parts."""

_CROWDED = 256
"""The core set of a task with no end."""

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
    hidden: int = 128
    row_width: int = 0
    rivals: int = 0  # walkers whose every step is drawn again with one part of the action changed

    @property
    def batch(self) -> int:
        """The simulator steps of one iteration."""
        return (self.walkers + self.rivals) * self.length

    def actor(self, sim: Simulator, network: Any = None) -> Actor:
        kind, horizon = sim.actions, None if sim.endless else sim.horizon
        shape = kind.shape if kind.real else ()
        return Actor(horizon, kind.num_actions, self.hidden, shape, self.row_width, not kind.real, network)


def configure(
    key: Array,
    sim: Simulator,
    steps: int,
    memory: int,
    core_size: int | None = None,
    walkers: int | None = None,
    hidden: int | None = None,
    network: Any = None,
) -> Config:
    """The largest sizes that suit a run of `steps`. `key` is read for its type.

    Raises:
        TooLargeError: if the smallest would not fit in `memory` bytes.
    """
    state = jax.eval_shape(Simulator.init, sim, key)
    observation = jax.eval_shape(Simulator.observe, sim, state)
    count, kind, given = rows.count(sim.actions), sim.actions, walkers
    has_rows = count and jax.eval_shape(lambda x: rows.table(x, count), jax.tree.leaves(observation)).size
    shapes = {"hidden": hidden or _HIDDEN, "row_width": _ROW_WIDTH * bool(has_rows and network is None)}
    actor = Config(0, 0, 0, 0, 0, 0, 0, **shapes).actor(sim, network)  # type: ignore[arg-type]
    params = jax.eval_shape(lambda x: actor.init(key, x, 1), observation)
    entries = sum(leaf.size for leaf in jax.tree.leaves(observation))
    # A step of the walk is held about three times, and the fit widens each entry to several floats.
    row = 3 * nbytes(observation) + 32 * (entries + 4 * sim.num_actions + count * actor.row_width)
    place, fixed = 3 * (nbytes(state) + 16), 8 * nbytes(params) + (8 << 20)

    fast = jax.default_backend() != "cpu" and not getattr(sim.env.value, "host", False)
    turns, most = (
        (_ACCELERATED_ITERATIONS, _ACCELERATED_WALKERS) if fast else (_LEAST_ITERATIONS, _MOST_WALKERS)
    )
    wanted = max(steps // (_LENGTH * turns), 1)
    walkers = given or int(np.clip(1 << wanted.bit_length() - 1, _WALKERS, most))
    length, least = int(np.clip(steps // (16 * walkers), 1, _LENGTH)), (core_size or 1) * place
    while (spare := memory - fixed - sim.round_up(walkers) * (length + 4) * (row + place // 4)) < least:
        if (given or walkers <= 16) and length <= 4:
            raise TooLargeError(
                f"The stream needs at least {(memory - spare + least) / 2**30:,.3g} GiB for "
                f"observations of {entries:,} entries, states of {nbytes(state):,} bytes and a core set of "
                f"{core_size or 1:,}, but memory allows {memory:,} bytes. Raise memory (--memory-gib), or "
                "make the observation, the state, core_size, hidden or num_envs smaller."
            )
        walkers, length = (walkers // 2, length) if walkers > 16 and not given else (walkers, length // 2)
    walkers = 2 * sim.round_up(walkers // 2)
    rivals = sim.round_up(math.ceil(_RIVALS * walkers)) * (len(kind.sizes) > 1)
    batch, iterations = walkers * length, steps // ((walkers + rivals) * length)
    updates = int(np.clip(_LEAST_UPDATES // max(iterations, 1), 4, 32))
    minibatch = min(max(batch // updates * 2, 128), batch)
    size = core_size or int(
        np.clip(min(spare // 2, 3 * memory // 16) // place, 1, min(_CORE_SIZE, steps // 16 + 1))
    )
    room = min(spare - (size + sim.horizon) * place, 3 * memory // 16)  # A path holds a state for each layer.
    beam = int(np.clip(room // (place + 16 * (sim.horizon + 2 * sim.num_actions)), 0, _BEAM)) // BATCH * BATCH
    size, beam = (core_size or min(size, _CROWDED), 0) if sim.endless else (size, beam)
    return Config(walkers, length, updates, minibatch, size, iterations, beam, rivals=rivals, **shapes)  # type: ignore[arg-type]
