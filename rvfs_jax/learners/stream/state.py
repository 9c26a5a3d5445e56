"""What a run of the stream holds between two iterations, and what it reports of each."""

from __future__ import annotations

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from rvfs_jax.kernels.extremes import Extremes
from rvfs_jax.learners.stream.collect import Batch, Rows
from rvfs_jax.learners.stream.core import Core
from rvfs_jax.learners.stream.fit import Model
from rvfs_jax.learners.stream.multipliers import Multipliers
from rvfs_jax.learners.stream.schedule import Schedule
from rvfs_jax.learners.stream.searches import Trail


class Shard(NamedTuple):
    """What one device holds. None of it ever crosses to another."""

    batch: Batch
    waiting: Rows  # see `Collector`
    trail: Trail | None
    paths: Core  # the steps of recent paths
    far: Core  # states that the policy has met and seldom reaches


class State(NamedTuple):
    """A run of the stream between two iterations."""

    iteration: Array  # [] int32
    period: Array  # [2] int32: the iterations between which the learning rate falls to 0
    model: Model
    schedule: Schedule
    shards: Shard  # on several devices, with a leading axis for them
    multipliers: Multipliers | None = None  # under limits on costs

    @property
    def span(self) -> Array:
        return jnp.maximum(self.period[1] - self.period[0], 1).astype(jnp.float32)

    @property
    def progress(self) -> Array:
        return ((self.iteration - self.period[0]).astype(jnp.float32) / self.span).clip(0, 1)


class Info(NamedTuple):
    """What one iteration did. All but `fault_observation` are `[]`."""

    simulator_steps: Array  # int32, the searches' included
    simulator_calls: Array  # int32: the batched calls that made them, one after another
    episodes: Array  # int32: those from fresh starts that ended; with no end, those under way
    return_sum: Array  # float32: their returns, or mean rewards, with actions drawn from the actor
    core_size: Array  # int32: the states to restart from
    fault: Array  # int32: not 0 if the simulator gave a NaN or an infinity. That episode was ended.
    fault_layer: Array  # int32: 0 if there is no fault
    fault_observation: Array  # [9] float32: the first entries of the stepped state's, padded with infinities
    searches: Array  # int32: those that ended
    paths: Array  # int32: those of them that beat the policy
    search_steps: Array  # int32
    need: Array  # float32: see `Schedule`
    updates: Array  # int32: the gradient steps; 0 if searches had nearly all the rows
    diverged: Array  # int32: 1 if the fit gave weights that are not finite, and was undone
    loss: Array  # float32, as are the rest: see `Losses`. All are 0 if there was no gradient step.
    policy_loss: Array
    value_loss: Array
    td_error: Array
    entropy: Array
    gradient_norm: Array
    blowups: Array  # int32: the episodes that ended in a NaN, which is no fault
    extremes: Extremes | None  # only in `train`
