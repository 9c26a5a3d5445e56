"""How much a run needs resets, and how its searches are to go: from what its steps have bought so far."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rvfs_jax.features import ratio
from rvfs_jax.kernels.keys import forks, hashed_uniform
from rvfs_jax.learners.stream.config import Config
from rvfs_jax.learners.stream.pooling import Devices
from rvfs_jax.learners.stream.searches import Plan
from rvfs_jax.learners.stream.tuning import Tuning

_RECENT_EPISODES = 64
"""About how many episodes give the policy's present return."""

_LEAST_EPISODES = 16
"""The first search waits for this many, since it must know what to beat."""

_RECENT_SEARCHES = 8
"""About how many searches give their present worth."""

_RECENT_PLANS = 64
"""About how many searches decide the plan of the next."""

_RECENT_BATCHES = 50
"""About how many iterations give the present worth of a restart."""

_DOUBT = 0.25
"""The standard errors that are added to a slope, so that a few episodes cannot show a stall."""

_UNGUIDED = 0.5
"""The prior of a search that ignores the actor, where a guided one has 1. Its paths are harder to imitate."""

_EXPLORATION = 0.25
"""The share of plans that follow the prior alone, since what works changes as the policy learns."""

_RIVALRY = 0.25
"""A path must beat the policy by this share of what recent paths did, or small gains crowd out large."""

_SETBACK = 0.5
"""In deviations of a return. That is about four standard errors of a difference between recent means."""

_LOST_GAIN = 0.1
"""Of the run's rise so far. A smaller setback is the price of trying other actions."""

_UNLIKELY_HOLD = 0.15
"""The prior of holding a choice, and of not holding a real action, where the others have 1."""


class Returns(NamedTuple):
    """A running least-squares line through the returns of episodes, by their age. Each field is `[]`."""

    episodes: Array  # the older ones counting for less
    mean: Array
    deviation: Array
    age: Array  # their mean, in runs
    age_variance: Array
    covariance: Array  # of the return and the age

    @staticmethod
    def zeros() -> Returns:
        return Returns(*(jnp.float32(0) for _ in Returns._fields))

    @staticmethod
    def of(returns: Array, ended: Array, devices: Devices) -> Returns:
        """Those of `returns` that `ended` marks, all of age 0."""
        count = devices.sum(ended.sum(dtype=jnp.float32))
        mean = devices.average(returns, ended)
        return Returns.zeros()._replace(
            episodes=count, mean=mean, deviation=devices.rms(returns - mean, ended)
        )

    def followed_by(self, new: Returns, kept: Array, elapsed: Array | float = 0.0) -> Returns:
        """With `new` added, once the old have aged by `elapsed` and shrunk to the share `kept`."""
        episodes = kept * self.episodes + new.episodes
        rate = ratio(new.episodes, episodes)
        age = self.age + elapsed
        shift = new.mean - self.mean
        earlier = jnp.sqrt(1 - rate) * jnp.hypot(self.deviation, jnp.sqrt(rate) * shift)
        return Returns(
            episodes=episodes,
            mean=self.mean + rate * shift,
            deviation=jnp.hypot(earlier, jnp.sqrt(rate) * new.deviation),
            age=(1 - rate) * age,
            age_variance=(1 - rate) * (self.age_variance + rate * age**2),
            covariance=(1 - rate) * (self.covariance - rate * age * shift),
        )

    @property
    def outlook(self) -> Array:
        """What the return would gain in a whole run at its present slope, given some benefit of the doubt."""
        spread = jnp.sqrt(jnp.maximum(self.episodes * self.age_variance, 1e-8))
        return ratio(-self.covariance, self.age_variance) + _DOUBT * self.deviation / spread


class Bandit(NamedTuple):
    """`[K]` ways to search, each taken by its prior and the square of its paths for each step."""

    paths: Array
    cost: Array  # in searches that last the whole horizon

    @staticmethod
    def zeros(count: int) -> Bandit:
        return Bandit(jnp.zeros(count, jnp.float32), jnp.zeros(count, jnp.float32))

    def sample(self, key: Array, prior: np.ndarray, count: int) -> Array:
        scores = prior * ((self.paths + 1) / (self.cost + 1)) ** 2
        probabilities = (1 - _EXPLORATION) * scores / scores.sum() + _EXPLORATION * prior / prior.sum()
        return (hashed_uniform(key, (count, 1)) > probabilities.cumsum()[:-1]).sum(1, dtype=jnp.int32)

    def updated(self, arms: Array, found: Array, cost: Array, kept: Array, devices: Devices) -> Bandit:
        taken = arms[:, None] == jnp.arange(len(self.paths))
        new = devices.sum(Bandit(*((taken * x[:, None]).sum(0, dtype=jnp.float32) for x in (found, cost))))
        return jax.tree.map(lambda old, more: kept * old + more, self, new)


class Yields(NamedTuple):
    """The recent steps of episodes from fresh starts and from core sets, in batches, and their rewards."""

    fresh_steps: Array
    fresh_reward: Array
    restarted_steps: Array
    restarted_reward: Array

    def updated(self, rewards: Array, fresh: Array, restarted: Array, devices: Devices) -> Yields:
        parts = Yields(fresh, fresh * rewards, restarted, restarted * rewards)
        new = devices.mean(jax.tree.map(lambda x: x.mean(dtype=jnp.float32), parts))
        return jax.tree.map(lambda old, more: (1 - 1 / _RECENT_BATCHES) * old + more, self, new)

    @property
    def relative(self) -> Array:
        """From 0 to 1: a restarted step's reward as a share of a fresh one's. A batch of 1 is its prior."""
        in_fresh_steps = ratio(self.restarted_reward, ratio(self.fresh_reward, self.fresh_steps))
        return ((in_fresh_steps + 1) / (self.restarted_steps + 1)).clip(0, 1)


class DiscountTrial(NamedTuple):
    """A discount only eases learning, and may have caused a stall. So a run that stalls drops it, once.

    It takes it up again if the undiscounted returns of its episodes then fall. Each field is `[]`.
    """

    stall: Array  # its running mean
    age: Array  # the share of the run since the discount was dropped
    failed: Array  # 1 once it has been taken up again
    to_beat: Array  # the mean return once the values had had time to follow

    @property
    def is_undiscounted(self) -> Array:
        return (self.age > 0) & (self.failed == 0)

    def updated(
        self, stall: Array, recent: Returns, first_return: Array, elapsed: Array, tuning: Tuning
    ) -> DiscountTrial:
        """`elapsed` is an iteration's share of the run."""
        stall = self.stall + jnp.minimum(elapsed / tuning.trend_window, 1) * (stall - self.stall)
        has_begun = (self.age > 0) | (stall > tuning.discount_stall)
        to_beat = jnp.where(self.age < 2 * tuning.trend_window, recent.mean, self.to_beat)
        setback = jnp.maximum(_SETBACK * recent.deviation, _LOST_GAIN * (to_beat - first_return))
        return DiscountTrial(
            stall=stall,
            age=self.age + has_begun * elapsed,
            failed=jnp.maximum(self.failed, recent.mean < to_beat - setback),
            to_beat=to_beat,
        )


class Results(NamedTuple):
    """`[S]`: what the slots did in one iteration."""

    plan: Plan
    finished: Array  # bool
    found: Array  # bool: it finished with a path that beats the policy
    worth: Array
    delay: Array
    peak: Array
    cost: Array  # its calls, as a share of the horizon


class Schedule(NamedTuple):
    """What a run knows of its own progress. It is the same on every device."""

    recent: Returns  # of the actor from fresh starts
    trend: Returns  # the same, over a share of the run
    first_return: Array  # [] the mean when the trend began
    need: Array  # [] from 0 to 1: how much the policy depends on resets
    success: Array  # [] the share of recent searches that found a path
    path_worth: Array  # [] the mean of recent paths
    path_delay: Array  # [] likewise: see `searches.Paths`
    path_peak: Array  # [] likewise
    paths: Array  # [] float32: all that have been found
    density: Array  # [] from 0 to 1: how far the policy's own rewards are frequent
    credit: Array  # [] the steps that searches may still take
    trial: DiscountTrial
    yields: Yields
    holds: Bandit
    guidance: Bandit  # without, and with

    @staticmethod
    def begin(config: Config) -> Schedule:
        fields: dict[str, Any] = dict.fromkeys(Schedule._fields, jnp.float32(0))
        return Schedule(**fields)._replace(
            recent=Returns.zeros(),
            trend=Returns.zeros(),
            yields=Yields(*(jnp.float32(0) for _ in Yields._fields)),
            trial=DiscountTrial(*(jnp.float32(0) for _ in DiscountTrial._fields)),
            holds=Bandit.zeros(len(config.holds)),
            guidance=Bandit.zeros(2),
        )

    @property
    def lead(self) -> Array:
        """By how much recent paths beat the policy."""
        return jnp.where(self.paths > 0, jnp.maximum(self.path_worth - self.recent.mean, 0), 0)

    @property
    def path_step_reward(self) -> Array:
        """The mean reward of a path's steps but its best, where that one holds most of its worth."""
        length = jnp.maximum(self.path_delay, 1)
        best = self.path_peak + self.path_worth / length
        return (self.path_worth - best) / length

    @property
    def behind(self) -> Array:
        """From 0 to 1: how far the policy is from its paths. For a goal, it is the share of failures."""
        lead = jnp.sqrt(self.success) * self.lead
        return ratio(lead, jnp.hypot(lead, self.recent.deviation)) ** 2 * (1 - self.familiarity)

    @property
    def familiarity(self) -> Array:
        """From 0 to 1: how far paths lead only by more of the small rewards that the policy often meets.

        Such a path has lasted by selection among its draws, and most of its actions are arbitrary.
        The policy's own gradient is then the better guide. A goal is never familiar: however often it is
        reached, the deviation that it causes is at most half of its reward.
        """
        salience = ratio(self.path_peak, jnp.maximum(self.path_peak, 2 * self.recent.deviation)) ** 2
        return self.density * (1 - salience)

    def stall(self, age: Array) -> Array:
        """From 0 to 1: how far the present slope falls short of what is to be gained, or has been.

        The slope is carried on for twice the run's `age`, or for a whole run if that is less.
        """
        gap = jnp.maximum(jnp.maximum(self.lead, self.trend.deviation), self.recent.mean - self.first_return)
        return (1 - ratio(self.trend.outlook * jnp.minimum(2 * age, 1), gap)).clip(0, 1) * self.informed

    @property
    def informed(self) -> Array:
        return self.recent.episodes >= _LEAST_EPISODES

    def bar(self, tuning: Tuning) -> Array:
        """What a path must be worth. A policy that has learnt a decoy has raised this above it."""
        margin = jnp.maximum(tuning.path_margin * self.recent.deviation, _RIVALRY * self.lead)
        return self.recent.mean + margin + 1e-6 * jnp.abs(self.recent.mean)

    def plan(self, key: Array, config: Config, real: bool) -> Plan:
        holding, guiding = forks(key, 2)
        prior = np.where((np.array(config.holds) > 1) == real, 1, _UNLIKELY_HOLD).astype(np.float32)
        return Plan(
            hold=self.holds.sample(holding, prior, config.slots),
            guided=self.guidance.sample(guiding, np.array([_UNGUIDED, 1], np.float32), config.slots) > 0,
        )

    def after_episodes(
        self, new: Returns, rewarded: Array, elapsed: Array, age: Array, tuning: Tuning
    ) -> Schedule:
        """Add the episodes that ended in one iteration, which is the share `elapsed` of the run.

        `rewarded` is the share of recent steps with a reward of note.
        """
        window = jnp.minimum(tuning.trend_window, age / 4)
        now = self._replace(
            density=jnp.minimum(rewarded / tuning.dense_share, 1),
            recent=self.recent.followed_by(new, (1 - 1 / _RECENT_EPISODES) ** new.episodes),
            trend=self.trend.followed_by(new, jnp.exp(-elapsed / window), elapsed),
        )
        now = now._replace(first_return=jnp.where(self.informed, self.first_return, now.recent.mean))
        # Where rewards are sparse, paths set the discount.
        now = now._replace(
            trial=self.trial.updated(
                now.density * now.stall(age), now.recent, now.first_return, elapsed, tuning
            )
        )
        # A policy that paths have got moving needs them until it has caught up.
        return now._replace(need=jnp.maximum(now.stall(age), jnp.minimum(self.need, now.behind)))

    def after_searches(self, results: Results, devices: Devices) -> Schedule:
        finished, found = devices.sum(jnp.stack([results.finished, results.found]).sum(1, dtype=jnp.float32))
        paths = self.paths + found

        def follow(old: Array, new: Array) -> Array:
            rate = jnp.maximum(1 - (1 - 1 / _RECENT_SEARCHES) ** found, ratio(found, paths))
            return old + rate * (devices.average(new, results.found) - old)

        kept = (1 - 1 / _RECENT_PLANS) ** finished
        cost = results.finished * results.cost
        rate = jnp.maximum(1 - (1 - 1 / _RECENT_SEARCHES) ** finished, ratio(found, paths))
        return self._replace(
            success=self.success + rate * (ratio(found, finished) - self.success),
            path_worth=follow(self.path_worth, results.worth),
            path_delay=follow(self.path_delay, results.delay),
            path_peak=follow(self.path_peak, results.peak),
            paths=paths,
            holds=self.holds.updated(results.plan.hold, results.found, cost, kept, devices),
            guidance=self.guidance.updated(results.plan.guided, results.found, cost, kept, devices),
        )
