"""The stream's sizes, from the budget, the memory and the devices."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import jax
import numpy as np
from jax import Array

from rvfs_jax.backend import platform
from rvfs_jax.checks import TooLargeError
from rvfs_jax.kernels import novelty
from rvfs_jax.kernels.beam import Sees
from rvfs_jax.policies import rows
from rvfs_jax.policies.actor import Actor
from rvfs_jax.protocol import Simulator
from rvfs_jax.pytrees import Bundle, nbytes

MOST_SEARCH_SHARE = 0.75
"""Of the steps. The rest must feed the fit."""

_LEAST_ENVS = 32
"""On each device, unless the caller or the memory asks for fewer."""

_MOST_ENVS = 1024
_MOST_ACCELERATED_ENVS = 16384

# A run gets more environments while it keeps this many. An accelerator steps thousands as fast as one.
_LEAST_ITERATIONS = 2000
_LEAST_ACCELERATED_ITERATIONS = 300

_FEW_ITERATIONS = 100

_LENGTH = 32

_COUNTERFACTUAL_SHARE = 1 / 4
"""Of the environments, where an action has parts."""

_HIDDEN = 128
_ROW_WIDTH = 32

_MEMORY_SHARE = 1 / 2
"""The width of the memory, beside that of a hidden layer."""

_USUAL_UPDATES = 3000
"""A run of few iterations takes more gradient steps in each, toward this many in all."""

BEAM = 32

_HOLDS = 1, 4, 16
"""A search holds an action for one of these, if that is no more than a sixth of the horizon."""

_CORE_SIZE = 16384
_FAR_STATES = 256

_START_BATCHES = 8
"""Fresh starts are kept ready for this many episodes of each environment in an iteration."""


@dataclasses.dataclass(frozen=True)
class Config:
    """All that is static in a run of the stream. It is JSON, and part of a checkpoint.

    The sizes from `envs` to `start_batches` are each device's own.
    """

    iterations: int
    length: int  # the calls of the simulator in an iteration
    updates: int  # the gradient steps in an iteration
    devices: int
    envs: int
    counterfactuals: int  # environments whose every step is drawn again with one part of the action changed
    draws: int  # of each row in a call: 2 under a `Risk`, and else 1
    minibatch: int
    slots: int  # the most searches at once
    beam: int  # the rows of one search
    core_size: int  # steps of paths
    far_size: int  # far states of the policy's own episodes; 0 for no restarts from those
    start_batches: int
    stride: int  # a path keeps the state of one step in this many, where all would not fit in memory
    holds: tuple[int, ...]
    search_share: float | None  # None: by the run's need
    sees: Sees
    shared_key: bool  # False gives each of a pair starts and keys of its own
    accelerated: bool
    hidden: int
    row_width: int
    memory_width: int | None = None  # None for no memory

    def __post_init__(self) -> None:
        object.__setattr__(self, "holds", tuple(self.holds))  # JSON gives a list.

    @property
    def num_envs(self) -> int:
        return self.devices * self.envs

    @property
    def batch(self) -> int:
        """The simulator steps of one iteration."""
        return self.devices * (self.envs + self.counterfactuals) * self.draws * self.length

    @property
    def search_rows(self) -> int:
        return self.slots * self.beam

    @property
    def pairs(self) -> np.ndarray:
        """`[envs]`: rows of one number draw on common random numbers."""
        return np.arange(self.envs, dtype=np.int32) // (1 + self.shared_key)

    def trail_calls(self, horizon: int) -> int:
        """A search may retest its last step, and takes one more call to find that it has ended."""
        return -(-(horizon + 2) // self.length) * self.length

    def actor(self, sim: Simulator, network: Any = None) -> Actor:
        return _actor(sim, self.hidden, self.row_width, self.memory_width or 0, network)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Wishes:
    """What the caller has set. None is chosen here."""

    num_envs: int | None = None
    hidden: int | None = None
    core_size: int | None = None
    beam: int | None = None
    hold: int | None = None
    search_share: float | None = None
    sees: Sees = "state"
    shared_key: bool = True
    restarts: bool = True
    draws: int = 1
    recurrent: bool = False
    network: Any = None


def _actor(sim: Simulator, hidden: int, row_width: int, memory_width: int, network: Any) -> Actor:
    kind = sim.actions
    return Actor.of(
        None if sim.endless else sim.horizon,
        kind,
        hidden=hidden,
        row_width=row_width,
        advantages=not kind.real,
        network=network,
        memory_width=memory_width,
    )


@jax.jit
def _first_params(key: Array, actor: Bundle[Actor], observation: Any) -> Any:
    return actor.value.init(key, observation, 1)


def width_note(config: Config, iterations: int) -> str | None:
    """For a caller whose `num_envs` leaves a run too few iterations to learn in."""
    if iterations >= _FEW_ITERATIONS or config.envs <= _LEAST_ENVS:
        return None
    steps = _FEW_ITERATIONS * config.batch // config.length * _LENGTH
    return (
        f"With num_envs={config.num_envs:,}, the budget pays for only {iterations:,} iterations of "
        f"{config.length} steps, so the policy may be far from its best. Lower num_envs (--num-envs) or "
        f"leave it out, or raise max_steps (--max-steps) to {steps:,} or more."
    )


def power_of_two(number: float, least: int, most: int) -> int:
    """The largest that is within `number`, clipped."""
    return int(np.clip(1 << max(int(number), 1).bit_length() - 1, least, most))


def _fit_sizes(samples: int, iterations: int) -> tuple[int, int]:
    """The gradient steps of an iteration, and the size of a minibatch, for a batch of `samples`.

    The batch is read twice. Both numbers grow as its square root.
    """
    updates = int(np.clip(max(_USUAL_UPDATES // max(iterations, 1), math.sqrt(samples) / 8), 4, 32))
    return updates, min(max(2 * samples // updates, 128), samples)


def configure(key: Array, sim: Simulator, steps: int, memory: int, wishes: Wishes) -> Config:
    """The largest sizes that suit a run of `steps`, with `memory` bytes. `key` is read for its type.

    Raises:
        TooLargeError: if the smallest would not fit.
    """
    steps //= wishes.draws
    state = jax.eval_shape(Simulator.init, sim, key)
    observation = jax.eval_shape(Simulator.observe, sim, state)
    leaves = jax.tree.leaves(observation)
    sets = rows.count(sim.actions)
    devices = sim.num_devices
    has_rows = sets and jax.eval_shape(lambda x: rows.table(x, sets), leaves).size and wishes.network is None
    hidden = wishes.hidden or _HIDDEN
    memory_width = math.ceil(_MEMORY_SHARE * hidden) * wishes.recurrent
    actor = _actor(sim, hidden, _ROW_WIDTH * bool(has_rows), memory_width, wishes.network)
    params = _first_params.eval_shape(key, Bundle(actor), observation)
    seen = observation, jax.eval_shape(Simulator.observe_privileged, sim, state)
    entries = sum(leaf.size for leaf in jax.tree.leaves(seen))

    host = sim.on_host
    accelerated = platform(sim.mesh) != "cpu" and not host
    searches = wishes.search_share != 0 and not sim.endless
    if wishes.num_envs:
        envs = 2 * math.ceil(wishes.num_envs / (2 * devices))
    else:
        iterations = _LEAST_ACCELERATED_ITERATIONS if accelerated else _LEAST_ITERATIONS
        most = _MOST_ACCELERATED_ENVS if accelerated else _MOST_ENVS
        envs = power_of_two(steps / (_LENGTH * iterations * devices), _LEAST_ENVS, most)
    wished_beam = searches and wishes.beam and wishes.beam + wishes.beam % 2
    if wished_beam and wished_beam > envs and wishes.num_envs:
        raise ValueError(
            f"A search runs in the environments' own batch, but beam is {wishes.beam:,} and a device has "
            f"{envs:,} environments. Lower beam (--beam), or raise num_envs (--num-envs) or leave it out."
        )
    envs = max(envs, wished_beam or 0)
    length = power_of_two(steps / (16 * envs * devices), 1, _LENGTH)

    # An array that compiled code carries is held about three times, and the fit widens each entry.
    state_bytes = 3 * (nbytes((state, jax.eval_shape(actor.initial_carry))) + 32)
    step_bytes = 3 * nbytes(seen) + 32 * (
        entries
        + 4 * sim.num_actions * max(sim.actions.deviations * bool(sim.actions.sizes), 1)
        + sets * actor.row_width
        + memory_width
    )
    fixed = 8 * nbytes(params) + (8 << 20) + (wishes.core_size or 1) * state_bytes // devices

    def spare() -> int:
        return memory - fixed - envs * ((length + 4) * step_bytes + (3 + length // 4) * state_bytes)

    while spare() < 0:
        narrowest = bool(wishes.num_envs) or envs // 2 < max(wished_beam or 0, 16)
        if narrowest and length <= 4:
            raise TooLargeError(
                f"The stream needs at least {(memory - spare()) / 2**30:,.3g} GiB for observations of "
                f"{entries:,} entries, states of {nbytes(state):,} bytes and a core set of "
                f"{wishes.core_size or 1:,}, but memory allows {memory:,} bytes. Raise memory "
                "(--memory-gib), or make the observation, the state, core_size, hidden or num_envs "
                "smaller."
            )
        envs, length = (envs, length // 2) if narrowest else (envs // 2, length)

    # The trails, the paths' core set and the far states each get a like part of what is left.
    room = min(spare() // 3, 3 * memory // 16)
    beam = wished_beam or min(BEAM, envs)
    share = 0.5 if wishes.search_share is None else wishes.search_share
    slots = searches * min(math.ceil(share * envs / beam), envs // beam)

    def slot_bytes(stride: int) -> int:
        layers = sim.horizon + 2 * length
        numbers = 12 * (2 * novelty.SLOTS + beam * (2 * beam + layers * (3 + math.prod(sim.actions.shape))))
        return numbers + beam * (layers // stride + length) * state_bytes

    # The host copies a run's arrays before each iteration, so that a signal can undo it.
    stride = 1
    trail_room = room // 4 if host else room
    while stride < length and slots * slot_bytes(stride) > trail_room:
        stride *= 2
    slots = min(slots, room // slot_bytes(stride))
    held = max(room // state_bytes, 1)
    if wishes.core_size:
        core_size = -(-wishes.core_size // devices)
    else:
        core_size = min(held, max(_CORE_SIZE, 16 * envs), steps // (16 * devices) + 1)
    far_size = core_size if sim.endless and wishes.core_size else min(held, max(_FAR_STATES, envs))

    counterfactuals = math.ceil(_COUNTERFACTUAL_SHARE * envs) * (
        len(sim.actions.sizes) > 1 and not sim.actions.real
    )
    iterations = steps // (devices * (envs + counterfactuals) * length)
    updates, minibatch = _fit_sizes(devices * envs * length, iterations)
    # With memory, a minibatch is a whole number of pairs of sequences.
    unit = 2 * length if wishes.recurrent else 2
    return Config(
        iterations=iterations,
        length=length,
        updates=updates,
        devices=devices,
        envs=envs,
        counterfactuals=counterfactuals,
        draws=wishes.draws,
        minibatch=max(minibatch // (unit * devices), 1) * unit,
        slots=slots,
        beam=beam if slots else 0,
        core_size=core_size if slots else 1,
        far_size=far_size * wishes.restarts,
        start_batches=1 + min(max(_START_BATCHES, -(-length // sim.horizon)), length, held // envs),
        stride=stride,
        holds=(wishes.hold,) if wishes.hold else tuple(x for x in _HOLDS if x == 1 or 6 * x <= sim.horizon),
        search_share=wishes.search_share,
        sees=wishes.sees,
        shared_key=wishes.shared_key,
        accelerated=accelerated,
        hidden=actor.hidden,
        row_width=actor.row_width,
        memory_width=memory_width or None,
    )
