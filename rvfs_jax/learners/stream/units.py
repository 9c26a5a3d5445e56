"""The units in which values and advantages are of size 1, whatever the scale of the rewards.

A size follows the geometric mean of its batches. One vast reward then moves it little, and once such rewards
stop it is soon small again.
"""

from __future__ import annotations

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from rvfs_jax.features import ratio, rms
from rvfs_jax.policies.actor import Actor
from rvfs_jax.policies.trunk import Params

_FORGETTING = 0.05
"""What a running mean forgets in an iteration."""

_FARTHEST = 30
"""A value moves toward a target at most this many errors away. The actor feels the whole of a reward."""

_DEEPEST, _FAVOURED, _DEEPER = 30, 1.5, 100
"""A loss is first cut to this many sizes of a gain. An action is favoured at this many times its chance in
uniform play. A lone loss that strikes one deepens the cut by the last."""


class Moments(NamedTuple):
    """Running measures, each `[]`."""

    batches: Array
    usual: Array  # the median reward of the first batch; with no end, the long-run mean reward
    least: Array  # no size falls below this, or a sparse reward would come to look like an outlier
    target: Array
    time: Array  # the mean of `time_left`
    time_variance: Array
    covariance: Array  # of the time left and what the usual reward leaves of the target
    error: Array  # the size of the value's errors
    advantage: Array  # the size of what is left of them once a twin's is taken away
    losses: Array  # the root mean square of those below 0, in which vast ones count in full
    alone: Array  # the root mean square of one step's surprises, the vast ones too
    apart: Array  # the same, of the difference between twins
    gains: Array  # the size of the surprises above 0
    doubt: Array  # how often the bound on losses has proved too shallow

    @staticmethod
    def zeros() -> Moments:
        return Moments(*(jnp.float32(0) for _ in Moments._fields))

    @property
    def rate(self) -> Array:
        return jnp.maximum(1 / self.batches, _FORGETTING)

    def _size(self, old: Array, batch: Array) -> Array:
        new = rms(batch)
        size = jnp.where(
            (old > 0) & (new > 0), old ** (1 - self.rate) * new**self.rate, jnp.maximum(old, new)
        )
        return jnp.maximum(size, jnp.maximum(self.least, 1e-5 * new))  # The last keeps gradients finite.

    def _rms(self, old: Array, new: Array) -> Array:
        return jnp.hypot(jnp.sqrt(1 - self.rate) * old, jnp.sqrt(self.rate) * new)

    def bound(self, surprises: Array, favour: Array) -> tuple[Moments, Array]:
        """Cut a vast loss down to what will do to turn the actor away, so that it drowns nothing else.

        A sure fine needs no more than that. A rare one may: the actor then comes to favour the action, and
        each loss that strikes a favoured action deepens the bound, until losses count in full.
        `favour` is each action's chance as a multiple of its chance in uniform play.
        """
        gains = self._replace(batches=self.batches + 1)._size(self.gains, jnp.maximum(surprises, 0))

        def depth(doubt: Array) -> Array:
            return jnp.where(gains > 0, _DEEPEST * gains * _DEEPER**doubt, jnp.inf)

        vast = surprises < -depth(self.doubt)
        # Frequent losses weigh heavily even when cut, so each says less.
        count, struck = (x.sum(dtype=jnp.float32) for x in (vast, vast & (favour > _FAVOURED)))
        doubt = self.doubt + ratio(struck, count**2)
        return self._replace(gains=gains, doubt=doubt), jnp.maximum(surprises, -depth(doubt))

    @property
    def correlation(self) -> Array:
        """Of twins' surprises where their actions differed. It is near 1 where most noise is shared luck."""
        return (1 - ratio(self.apart, self.alone) ** 2 / 2).clip(0, 1)

    def measure(self, errors: Array, surprises: Array, differ: Array) -> Moments:
        """Follow a batch: the errors `[N, 2]` of its returns and of its single steps, beside the twins'."""
        now = self._replace(batches=self.batches + 1)
        now = now._replace(
            error=now._size(now.error, errors[:, 0]),
            alone=now._rms(now.alone, rms(surprises[:, 0], differ)),
            apart=now._rms(now.apart, rms(surprises[:, 0] - surprises[:, 1], differ)),
        )
        left = now.without_luck(errors)
        return now._replace(
            advantage=now._size(now.advantage, left), losses=now._rms(now.losses, rms(jnp.minimum(left, 0)))
        )

    def without_luck(self, errors: Array) -> Array:
        """A twin's error does not depend on the walker's action, so any multiple may be taken away."""
        return errors[:, 0] - self.correlation * errors[:, 1]

    @property
    def calm(self) -> Array:
        """1, unless a few vast losses outweigh all other advantages.

        Muon's steps are of one size whatever the gradient's, so a rare large loss would count for less than
        a small steady gain. The trunk's steps shrink by this, which leaves the choice to the last layer.
        """
        return jnp.minimum(jnp.where(self.losses > 0, 2 * ratio(self.advantage, self.losses), 1), 1) ** 2

    def within_reach(self, errors: Array) -> Array:
        return errors.clip(-_FARTHEST * self.error, _FARTHEST * self.error)

    def rescale(self, actor: Actor, params: Params, targets: Array, layers: Array) -> tuple[Moments, Params]:
        """Fit a line in the time left to the targets, and leave the network only their spread about it.

        Where rewards come steadily that line is most of a value. The last layer undoes the change of spread,
        and the move of the line at the walkers' mean layer.
        """
        time, whole = actor.time_left(params, layers), actor.time_left(params, 0)

        def follow(old: Array, batch: Array) -> Array:
            return old + self.rate * (batch.mean() - old)

        target, middle = follow(self.target, targets), follow(self.time, time)
        time, targets = time - middle, targets - target
        variance = follow(self.time_variance, time**2)
        covariance = follow(self.covariance, time * (targets - self.usual * time))
        # Only as far as the walkers have covered the horizon: the line must hold at layers not yet seen.
        slope, old = self.usual + ratio(covariance, variance + (whole / 10) ** 2), params["units"]
        spread = self._size(old["value"], targets - slope * time)
        last, is_value = params["weights"]["heads"], np.arange(len(params["weights"]["heads"]["bias"])) == 0
        factor = jnp.where(is_value, ratio(old["value"], spread), 1)
        shift = is_value * ratio(old["mean"] + old["slope"] * middle - target, spread)
        heads = {"kernel": last["kernel"] * factor, "bias": last["bias"] * factor + shift}
        units = {"mean": target - slope * middle, "slope": slope, "value": spread}
        now = self._replace(target=target, time=middle, time_variance=variance, covariance=covariance)
        return now, params | {"units": units, "weights": params["weights"] | {"heads": heads}}
