"""The units in which values and advantages are of size 1, whatever the scale of the rewards.

A size follows the geometric mean of its batches. One vast reward then moves it little, and once such rewards
stop it is soon small again.
"""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rvfs_jax.features import ratio
from rvfs_jax.learners.stream import privileged
from rvfs_jax.learners.stream.pooling import Devices
from rvfs_jax.policies.actor import Actor
from rvfs_jax.policies.trunk import Params

_FORGETTING = 0.05
"""What a running mean forgets in an iteration."""

_FARTHEST = 30
"""A value moves toward a target at most this many errors away. The actor feels the whole of a reward."""

_DEEPEST = 30
"""A loss is first cut to this many sizes of a gain."""

_FAVOURED = 1.5
"""An action is favoured at this many times its probability in uniform play."""

_DEEPER = 100
"""A lone vast loss that strikes a favoured action deepens the cut by this factor."""

_SPARSE = 0.001
"""Rewards count as sparse as far as fewer than this share of the steps have an unusual one."""


class Moments(NamedTuple):
    """Running measures, each `[]`. They are the same on every device."""

    batches: Array
    usual: Array  # the median reward of a first step that does not end its episode
    rewarded: Array  # the share of steps with another reward, an episode's last aside
    least: Array  # no size falls below this, or a sparse reward would come to look like an outlier
    target: Array  # the mean of the value's targets
    time: Array  # the mean of `time_left`
    time_variance: Array
    covariance: Array  # of the time left and what the usual reward leaves of the target
    error: Array  # the size of the value's errors
    advantage: Array  # the size of what is left of them once the paired environment's is taken away
    losses: Array  # the root mean square of those below 0, in which vast ones count in full
    alone: Array  # the root mean square of the TD errors, the vast ones too
    apart: Array  # the same, of their difference within a pair
    gains: Array  # the size of the TD errors above 0
    doubt: Array  # how often the bound on losses has proved too shallow

    @staticmethod
    def zeros() -> Moments:
        return Moments(*(jnp.float32(0) for _ in Moments._fields))

    @property
    def rate(self) -> Array:
        return jnp.maximum(1 / self.batches, _FORGETTING)

    @property
    def sparsity(self) -> Array:
        """From 0 to 1."""
        return jnp.maximum(1 - self.rewarded / _SPARSE, 0)

    def with_rewarded(self, share: Array) -> Moments:
        return self._replace(rewarded=self.rewarded + self.rate * (share - self.rewarded))

    def _size(self, old: Array, new: Array) -> Array:
        size = jnp.where(
            (old > 0) & (new > 0), old ** (1 - self.rate) * new**self.rate, jnp.maximum(old, new)
        )
        return jnp.maximum(size, jnp.maximum(self.least, 1e-5 * new))  # The last keeps gradients finite.

    def _rms(self, old: Array, new: Array) -> Array:
        return jnp.hypot(jnp.sqrt(1 - self.rate) * old, jnp.sqrt(self.rate) * new)

    def bound(self, td_errors: Array, favour: Array, mask: Array, devices: Devices) -> tuple[Moments, Array]:
        """Clip the TD errors from below, so that a vast loss turns the actor away and drowns nothing else.

        A sure fine needs no more than that. A rare one may: the actor then comes to favour the action, and
        each loss that strikes a favoured action deepens the bound, until losses count in full.
        `favour` is each action's probability as a multiple of that in uniform play.
        """
        gains = self._size(self.gains, devices.rms(jnp.maximum(td_errors, 0), mask))

        def depth(doubt: Array) -> Array:
            return jnp.where(gains > 0, _DEEPEST * gains * _DEEPER**doubt, jnp.inf)

        vast = mask & (td_errors < -depth(self.doubt))
        count, struck = devices.sum(jnp.stack([vast, vast & (favour > _FAVOURED)]).sum(1, dtype=jnp.float32))
        doubt = self.doubt + ratio(struck, count**2)  # Frequent losses weigh heavily even when cut.
        return self._replace(gains=gains, doubt=doubt), jnp.maximum(td_errors, -depth(doubt))

    @property
    def correlation(self) -> Array:
        """Of a pair's TD errors where their actions differed. It is near 1 where most noise is common."""
        return (1 - ratio(self.apart, self.alone) ** 2 / 2).clip(0, 1)

    def follow_pairs(self, td_errors: Array, others: Array, differ: Array, devices: Devices) -> Moments:
        alone, apart = devices.rms(jnp.stack([td_errors, td_errors - others]), differ)
        return self._replace(alone=self._rms(self.alone, alone), apart=self._rms(self.apart, apart))

    def follow_errors(self, errors: Array, advantages: Array, mask: Array, devices: Devices) -> Moments:
        error, advantage, losses = devices.rms(jnp.stack([errors, advantages, advantages.clip(max=0)]), mask)
        return self._replace(
            error=self._size(self.error, error),
            advantage=self._size(self.advantage, advantage),
            losses=self._rms(self.losses, losses),
        )

    @property
    def calm(self) -> Array:
        """1, unless a few vast losses outweigh all other advantages.

        Muon's steps are of one size whatever the gradient's, so a rare large loss would count for less than
        a small steady gain. The trunk's steps shrink by this, which leaves the choice to the last layer.
        """
        return jnp.minimum(jnp.where(self.losses > 0, 2 * ratio(self.advantage, self.losses), 1), 1) ** 2

    def within_reach(self, errors: Array) -> Array:
        return errors.clip(-_FARTHEST * self.error, _FARTHEST * self.error)

    def rescale(
        self, actor: Actor, params: Params, targets: Array, layers: Array, mask: Array, devices: Devices
    ) -> tuple[Moments, Params]:
        """Fit a line in the time left to the targets, and leave the network only their spread about it.

        Where rewards come steadily that line is most of a value. As in PopArt (van Hasselt et al. 2016), the
        last layer undoes the change of spread, and the move of the line at the environments' mean layer.
        """

        def follow(old: Array, batch: Array) -> Array:
            return old + self.rate * (devices.average(batch, mask) - old)

        times = actor.time_left(params, layers)
        mean_target = follow(self.target, targets)
        mean_time = follow(self.time, times)
        times = times - mean_time
        targets = targets - mean_target
        variance = follow(self.time_variance, times**2)
        covariance = follow(self.covariance, times * (targets - self.usual * times))
        # Only as far as the environments have covered the horizon: the line must hold at layers not yet seen.
        slope = self.usual + ratio(covariance, variance + (actor.time_left(params, 0) / 10) ** 2)

        old = params["units"]
        last = params["weights"]["heads"]
        spread = self._size(old["value"], devices.rms(targets - slope * times, mask))
        is_value = np.arange(len(last["bias"])) == 0
        factor = jnp.where(is_value, ratio(old["value"], spread), 1)
        shift = is_value * ratio(old["mean"] + old["slope"] * mean_time - mean_target, spread)
        heads = {"kernel": last["kernel"] * factor, "bias": last["bias"] * factor + shift}
        weights = params["weights"] | {"heads": heads}
        for name in weights.keys() & {
            "advantage_heads",
            "row_advantage_heads",
            privileged.HEADS,
        }:  # They share the unit.
            weights[name] = jax.tree.map(lambda x: x * factor[0], weights[name])
        units = {"mean": mean_target - slope * mean_time, "slope": slope, "value": spread}
        now = self._replace(target=mean_target, time=mean_time, time_variance=variance, covariance=covariance)
        return now, params | {"units": units, "weights": weights}
