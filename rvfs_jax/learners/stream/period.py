"""The stream as stages of a run. In each period its learning rate falls to 0.

With a budget there is one period, and with none they double in length until the return stops rising.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from rvfs_jax.compiling import Program
from rvfs_jax.history import Searches, metrics
from rvfs_jax.kernels.risk import Risk
from rvfs_jax.learners.stream import findings
from rvfs_jax.learners.stream.config import Config, power_of_two, width_note
from rvfs_jax.learners.stream.learner import Learner
from rvfs_jax.learners.stream.loss import Losses
from rvfs_jax.learners.stream.settings import Stream
from rvfs_jax.learners.stream.state import State
from rvfs_jax.ledger import joined
from rvfs_jax.policies.base import Policy
from rvfs_jax.protocol import Simulator
from rvfs_jax.pytrees import take, to_device
from rvfs_jax.scores import Score
from rvfs_jax.stages import (
    NOMINAL_STEPS,
    Budget,
    Review,
    Row,
    Scoring,
    Stage,
    Status,
    Stop,
    Work,
    compiled_step,
)

VERSION = 7
"""Of the learner's state. The versions before it are read by `compat`."""

VALUES = "Network"

_FIRST_PERIOD = 500_000
"""With no budget. Once `NOMINAL_STEPS` are spent, a period with no rise is the last."""

_CURVE_POINTS = 10
_CURVE_SHARE = 0.04
_MOST_EPISODES = 4096

_LAST_EPISODES = 16
"""The last score and a rematch get these if the budget allows, where a point before may have just two."""

_LAST_ENDLESS_RUNS = 4

_OTHER_TEMPERATURES = 0.0, 1.0
_TEMPERATURE_SHARE = 0.03
_MOST_LAST_BATCHES = 8
"""A period's last policy also plays at those temperatures, within that share and those batches."""

_LIMITS_SHARE = 0.12
_MOST_LIMIT_EPISODES = 100_000
"""For holding a period's last policy to the limits on costs."""

_SPARE_SHARE = 0.01
"""Left for random play and for rematches on the way."""

_BUDGET_PARTS = 256
"""Steps are planned in such parts of the budget, so that seeds share their sizes and their compilation."""

_ESTIMATED_STARTS = 64

_init = Program(Learner.init, brief=True)


def first_period(
    settings: Stream,
    key: Array,
    sim: Simulator,
    budget: Budget,
    baseline: Any = None,
    advice: str = "",
    risk: Risk | None = None,
    limits: Mapping[str, float] | None = None,
) -> Period | Stop:
    """`advice` is given if the run ends no better than random play. `key` is read for its type."""
    plan = _plan(settings, key, sim, budget, index=0, draws=1 if risk is None else 2, is_limited=bool(limits))
    if plan is None:
        return budget.ran_out()
    config, iterations, scoring = plan
    bounds = {name: jnp.float32(limits[name]) for name in sorted(limits)} if limits else None
    learner = dataclasses.replace(settings.learner(sim, config, baseline), risk=risk, limits=bounds)
    note = settings.num_envs and width_note(config, iterations)
    notes = (note,) if note else ()
    return Period(settings, key, learner, iterations, scoring, budget, budget.spent, advice, notes)


def _plan(
    settings: Stream,
    key: Array,
    sim: Simulator,
    budget: Budget,
    index: int,
    draws: int,
    is_limited: bool,
    kept: Config | None = None,
    curve_batch: int | None = None,
) -> tuple[Config, int, Scoring] | None:
    """A period's sizes, iterations and scores; None if the steps left pay for none.

    The sizes that are `kept` stay, unless a raised budget has outgrown them. A `curve_batch` stays too.
    """
    steps = budget.remaining - budget.remaining % max(budget.max_steps // _BUDGET_PARTS, 1)
    if not budget.is_given:
        wanted = max(_FIRST_PERIOD, 4 * _LAST_EPISODES * budget.episode_steps) << index
        steps = steps if steps < 2 * wanted else wanted
    config = settings.configure(key, sim, steps if budget.is_given else NOMINAL_STEPS, budget.memory, draws)
    scoring = _scoring(settings, sim, steps, budget.episode_steps, config.batch)
    if curve_batch is not None:
        more = max(scoring.batch // curve_batch, 1)
        scoring = scoring._replace(
            batch=curve_batch,
            last_batches=more * scoring.last_batches,
            rematch_batches=more * scoring.rematch_batches,
        )
    if is_limited:
        episodes = min(int(_LIMITS_SHARE * steps) // budget.episode_steps, _MOST_LIMIT_EPISODES)
        scoring = scoring._replace(limit_episodes=episodes)
    learning = int((1 - _SPARE_SHARE) * steps) - scoring.episodes_left(0) * budget.episode_steps
    learning -= 0 if settings.recurrent else budget.hindsight_steps
    if learning < config.batch:  # A tiny budget has no rematch.
        learning = min(steps - scoring.last_batches * scoring.batch * budget.episode_steps, config.batch)
    if learning < config.batch:
        return None
    if budget.is_given:  # As `rvfs.learner` sizes a run of just these steps.
        config = settings.configure(key, sim, learning - learning % config.batch, budget.memory, draws)
    if kept is not None and not _has_outgrown(kept, config):
        config = kept
    if not (iterations := learning // config.batch):
        return None
    return config, iterations, scoring._replace(points=min(scoring.points, iterations))


def _has_outgrown(old: Config, new: Config) -> bool:
    return new.envs > old.envs or new.length > old.length or new.core_size > 2 * old.core_size


def _scoring(settings: Stream, sim: Simulator, steps: int, horizon: int, iteration_steps: int) -> Scoring:
    most_points = steps // max(8 * horizon, 2 * iteration_steps)  # They take a quarter at the most.
    points = int(np.clip(most_points, 1, settings.curve_points or _CURVE_POINTS))
    batch = sim.round_up(power_of_two(_CURVE_SHARE * steps / (points * horizon), 2, _MOST_EPISODES))
    least = power_of_two(steps / (8 * horizon), 2, _LAST_ENDLESS_RUNS if sim.endless else _LAST_EPISODES)
    repeats = math.ceil(least / batch)
    policies = 1 + len(_OTHER_TEMPERATURES)
    turns = min(int(_TEMPERATURE_SHARE * steps / (policies * repeats * batch * horizon)), _MOST_LAST_BATCHES)
    if sim.endless or not turns:
        return Scoring(batch, points, last_batches=repeats, rematch_batches=repeats)
    policies = policies if settings.temperature is None else 1
    return Scoring(
        batch, points, last_batches=turns * repeats, last_policies=policies, rematch_batches=repeats
    )


@dataclasses.dataclass(frozen=True)
class Period(Stage):
    """`key` is read for its type."""

    settings: Stream
    key: Array
    learner: Learner
    iterations: int = dataclasses.field()
    scoring: Scoring = dataclasses.field()
    budget: Budget
    began: int  # the run's steps before its first period
    advice: str
    notes: tuple[str, ...] = ()
    index: int = 0
    resized: bool = False  # so only the policy goes on from the last period
    to_beat: Score | None = None  # the best score as it began
    rare_losses: bool = False  # at some score, they outweighed a whole episode's gains

    compiled = True
    phase = "stream"
    yields_to_risk = True

    @property
    def config(self) -> dict[str, Any]:
        sizes = dataclasses.asdict(self.learner.config) | {"iterations": self.iterations}
        if sizes["memory_width"] is None:
            del sizes["memory_width"]
        return {"version": VERSION, "schedule": "stream", "values": VALUES, **sizes}

    @property
    def continues(self) -> bool:  # type: ignore[override]
        return self.index > 0

    @property
    def may_lack_memory(self) -> bool:  # type: ignore[override]
        return not self.settings.recurrent

    @property
    def step(self) -> Partial:  # type: ignore[override]
        return compiled_step(self.learner)

    def _from_here(self, state: State) -> State:
        first = int(state.iteration)
        period: Any = np.array([first, first + self.iterations], np.int32)
        return self.learner.placed(state._replace(period=period))

    def init(self, key: Array) -> State:
        """A baseline that is a policy of this network gives its weights."""
        return self.warm_start(key, self.learner.baseline and self.learner.baseline.value)

    def state_shapes(self, key: Array) -> State:
        return jax.eval_shape(Learner.init, self.learner, key)

    def warm_start(self, key: Array, policy: Any) -> State:
        return self._from_here(self.learner.with_weights(_init(self.learner, key), policy))

    def adopt(self, key: Array, state: State) -> State:
        if not self.resized:
            return self._from_here(state)
        warm = self.warm_start(key, self.policy(state))
        return self.learner.placed(warm._replace(multipliers=state.multipliers))

    def digest(self, info: dict[str, Any]) -> Work:
        def total(name: str) -> int:
            return int(info[name].sum(dtype=np.int64))

        steps = {"stream": total("simulator_steps") - total("search_steps")}
        if total("search_steps"):  # They shared the environments' calls.
            steps["search"] = total("search_steps")
        fitted = info["updates"] > 0
        rewards = [take(info["extremes"], index).rewards() for index in range(len(fitted))]
        return Work(
            rewards=functools.reduce(joined, rewards),
            blowups=total("blowups"),
            steps_by_phase=steps,
            calls=total("simulator_calls"),
            metrics={name: float(info[name][fitted].mean()) for name in Losses._fields if fitted.any()},
            counts={name: total(name) for name in ("searches", "paths", "search_steps", "diverged")},
            core_pairs=int(info["core_size"][-1]),
        )

    def policy(self, state: State) -> Policy:
        """On a copy of the arrays, since the next chunk takes their buffers."""
        policy = self.learner.policy(state)
        return dataclasses.replace(policy, params=to_device(jax.device_get(policy.params)))

    def review(self, key: Array, state: State, work: Work, rows: Sequence[Row], last: bool) -> Review:
        sim = self.learner.sim
        policy = self.policy(state)
        rare_losses = rows[-1]["details"]["rare_losses"] if rows else self.rare_losses
        rare_losses |= self.learner.risk is not None or findings.has_rare_losses(
            state, self.budget.episode_steps
        )
        policies = [policy]
        if rare_losses and self.settings.temperature is None:
            policies = [policy.with_temperature(0)]
        elif last and self.scoring.last_policies > 1:
            others = [x for x in _OTHER_TEMPERATURES if x != float(policy.params["dither"])]
            policies += map(policy.with_temperature, others)

        config = self.learner.config
        searches = Searches.of(work.counts)
        assert searches is not None
        capacity = config.devices * (config.core_size + config.far_size)
        row = metrics(
            schedule="stream",
            values=VALUES,
            value_estimate=None if sim.endless else float(_estimate(key, sim, policy)),
            core_pairs=findings.core_pairs(state, sim),
            core_size=capacity,
            core_capacity=capacity,
            num_samples=1,
            searches=searches.made,
            paths=searches.found,
            search_steps=searches.steps,
            **work.metrics,
        )
        if state.multipliers is not None:
            prices = np.asarray(state.multipliers.values).tolist()
            row["multipliers"] = dict(zip(self.learner.limits or (), prices, strict=True))
        details = findings.details(state) | {"rare_losses": rare_losses, "diverged": work.counts["diverged"]}
        # A few episodes would likely miss such losses, and so prefer a policy that risks them.
        margin = math.inf if rare_losses else 0.0
        return Review(policies, work._replace(metrics=row, details=details, margin=margin))

    def after(self, rows: Sequence[Row], budget: Budget) -> Stage | Stop:
        row = rows[-1]
        sim = self.learner.sim
        best = Score(*row["best_score"])
        if not budget.is_given and budget.spent >= NOMINAL_STEPS and not self._rose(best):
            message = (
                "The return has stopped rising. The stream cannot tell whether a better policy exists: "
                "to look further, set max_steps (--max-steps)."
            )
            return self._stop(Status.STALLED, message, row, budget)
        has_more = budget.raised(self.budget) or not self.budget.is_given
        # A period too short to lower the rate again would only disturb the policy.
        if has_more and budget.remaining >= (budget.spent - self.began) // 50:
            kept = self.learner.config
            is_limited = self.learner.limits is not None
            curve_batch = None if budget.raised(self.budget) else self.scoring.batch
            plan = _plan(
                self.settings,
                self.key,
                sim,
                budget,
                self.index + 1,
                kept.draws,
                is_limited,
                kept,
                curve_batch,
            )
            if plan is not None:
                config, iterations, scoring = plan
                return dataclasses.replace(
                    self,
                    learner=dataclasses.replace(self.learner, config=config),
                    iterations=iterations,
                    scoring=scoring,
                    budget=budget,
                    notes=(),
                    index=self.index + 1,
                    resized=config != self.learner.config,
                    to_beat=best,
                    rare_losses=row["details"]["rare_losses"],
                )
        message = (
            f"The stream trained to the end of its budget of {budget.max_steps:,} simulator steps. "
            "To train for longer, raise max_steps (--max-steps)."
        )
        return self._stop(Status.STEP_BUDGET, message, row, budget)

    def _rose(self, best: Score) -> bool:
        least = max(self.settings.epsilon / 4 * abs(best.mean), best.stderr)
        return self.to_beat is None or best.mean - self.to_beat.mean > least

    def _stop(self, status: Status, message: str, row: Row, budget: Budget) -> Stop:
        notes, warnings = findings.remarks(row, self.learner.config, self.learner.sim.endless, budget.spent)
        if self.advice and not findings.beats_random_play(row):
            message = f"{message} {self.advice}"
        return Stop(status, message, notes, warnings)


@functools.partial(Program, brief=True)
def _estimate(key: Array, sim: Simulator, policy: Policy) -> Array:
    """The mean value of some start states."""
    starts = jax.vmap(sim.init)(jax.random.split(key, _ESTIMATED_STARTS))
    carry = policy.initial_carry()
    values: Any = jax.vmap(lambda x: policy.value_of(carry, sim.observe(x), jnp.int32(0), sim.legal(x)))(
        starts
    )
    return values.mean()
