"""Small costs are waived while they keep the actor from its paths.

Imitation makes an actor pay for the way to a goal long before it arrives. Its own gradient then sees only
that price, and teaches it to keep clear of the states in which it imitates.
"""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array

from rvfs_jax.learners.stream.advantages import is_notable
from rvfs_jax.learners.stream.collect import Steps
from rvfs_jax.learners.stream.pooling import Devices
from rvfs_jax.learners.stream.schedule import Schedule


def refunds(steps: Steps, schedule: Schedule, usual: Array, strength: Array, devices: Devices) -> Array:
    """`[T, N]`: what brings each small reward toward the `usual` one, and all the way at a `strength` of 1.

    Small rewards that paths get more of than the policy does point the way, and are left as they are.
    """
    is_small = ~is_notable(steps.reward, usual, schedule.path_peak)
    own = devices.average(steps.reward.ravel(), (is_small & steps.on_policy).ravel())
    misleads = schedule.path_step_reward < own
    share = strength * schedule.behind * (1 - schedule.density)
    return jnp.where(is_small & misleads, share * (usual - steps.reward), 0)
