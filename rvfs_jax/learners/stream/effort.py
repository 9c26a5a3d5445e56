"""How much to search, how wide, and what a path must beat: from the policy's returns and earlier searches."""

from __future__ import annotations

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from rvfs_jax.features import ratio, rms
from rvfs_jax.kernels.search import BATCH, Path

_LEAST_SHARE, _MOST_SHARE = 0.04, 0.5
"""Of the steps, at the start of a run: with no need of paths, and with all. Both fall to 0 by its end."""

_MEMORY = 64
"""About how many of the latest episodes are remembered, and eight times how many searches."""

_BAR = 0.5
"""A path must beat the policy's mean return by this many of its deviations."""

_WIDER = 1.4
"""A search that finds nothing widens the beam by this, and two that find something narrow it as much."""


class Effort(NamedTuple):
    """Each is `[]` float32."""

    episodes: Array  # of the actor from fresh starts, the older ones counting for less
    mean: Array  # of their returns
    deviation: Array
    last: Array  # the latest return
    ties: Array  # how often two returns are equal, or an episode stops at its first step
    rare: Array  # how often a search finds a path that owes most of its worth to one step
    gain: Array  # by how much the latest path beat the policy
    beam: Array
    trust: Array  # 1 or 0: whether the next search heeds the actor. It changes whenever one finds nothing.
    lucky: Array  # 1 once a path has had any luck. Until then no draw is worth testing on fresh keys.
    credit: Array  # steps that searches may still take

    @staticmethod
    def begin() -> Effort:
        zeros = dict.fromkeys(Effort._fields, jnp.float32(0))
        return Effort(**zeros | {"beam": jnp.float32(4 * BATCH), "trust": jnp.float32(1)})

    @property
    def need(self) -> Array:
        """From 0 to 1: how little the policy can learn from its own episodes."""
        return jnp.maximum(self.ties, self.rare)

    @property
    def behind(self) -> Array:
        """From 0 to 1: how far the policy is from its paths. For a goal, it is the share of failures."""
        return ratio(self.gain, jnp.hypot(self.gain, self.deviation)) ** 2

    @property
    def share(self) -> Array:
        return _LEAST_SHARE + _MOST_SHARE * self.need

    @property
    def bar(self) -> Array:
        """What a path must be worth. A policy that has learnt a decoy has raised this above it."""
        return self.mean + _BAR * self.deviation + 1e-6 * jnp.abs(self.mean)

    @property
    def due(self) -> Array:
        return (self.credit > 0) & (self.episodes > _MEMORY / 4)

    def walked(self, returns: Array, whole: Array, at_once: Array) -> Effort:
        """Add the `returns [N]` that `whole` marks. One that stopped `at_once` teaches as little as a tie."""
        count = whole.sum(dtype=jnp.float32)
        episodes = self.episodes * (1 - 1 / _MEMORY) ** count + count
        rate = ratio(count, episodes)

        def follow(old: Array, new: Array) -> Array:
            return old + rate * ratio(jnp.where(whole, new - old, 0).sum(), count)

        mean = follow(self.mean, returns)
        earlier = jnp.sqrt(1 - rate) * jnp.hypot(self.deviation, mean - self.mean)
        return self._replace(
            episodes=episodes,
            mean=mean,
            deviation=jnp.hypot(earlier, jnp.sqrt(rate) * rms(returns - mean, whole)),
            last=jnp.where(count > 0, returns[whole.argmax()], self.last),
            ties=follow(self.ties, ((returns == self.last) | at_once).astype(jnp.float32)),
        )

    def searched(self, path: Path, found: Array, widest: int) -> Effort:
        gains = path.rewards - path.luck
        gains = path.live * (gains - ratio(gains.sum(), path.live.sum(dtype=jnp.float32)))
        rare = found & (jnp.abs(gains).max() > rms(gains) * (len(gains) / 2) ** 0.5)
        rare &= path.live.sum() > 8  # Among a few steps, one nearly always stands out.
        # A search that ran out of steps must go deeper, which a narrower one can.
        factor = jnp.where(found | ~path.finished, jnp.float32(_WIDER**-0.5), jnp.float32(_WIDER))
        return self._replace(
            rare=self.rare + (rare - self.rare) * 8 / _MEMORY,
            beam=(self.beam * factor).clip(BATCH, widest),
            gain=jnp.where(found, path.worth - self.mean, self.gain),
            trust=jnp.where(found, self.trust, 1 - self.trust),
            lucky=jnp.maximum(self.lucky, path.luck.any()),
            credit=self.credit - path.simulator_steps.astype(jnp.float32),
        )
