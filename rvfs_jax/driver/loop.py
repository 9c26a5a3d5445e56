"""The loop: begin a stage, call its `step`, score its policy, keep the best, and ask it what follows."""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from rvfs_jax.driver import (
    background,
    baseline,
    chance,
    chunks,
    constraints,
    hazards,
    held_out,
    hindsight,
    keeping,
    scenarios,
    scoring,
)
from rvfs_jax.driver.record import Best, Record, StageLog
from rvfs_jax.kernels.risk import Risk
from rvfs_jax.ledger import Ledger, fold_in
from rvfs_jax.policies.base import observation_size
from rvfs_jax.protocol import Fault, Simulator
from rvfs_jax.pytrees import PyTree, T
from rvfs_jax.scores import UNSCORED, Score, as_data
from rvfs_jax.stages import NOMINAL_STEPS, Budget, Review, Scoring, Stage, Status, Stop, Work

STAGE_KEYS = 2
"""The first stage has `fold_in(key, 1)` and `fold_in(key, 2)`. The ledger's keys come after those."""

_LATER_STAGES = 1 << 31
"""Folded into the key for the stages after the first. No ledger counts so far.

Those count from 1, which leaves 0 for the episodes of the learning curve.
"""

_USUAL_POINTS = 10
_USUAL_SCORING_SHARE = 0.04
_USUAL_EPISODES = 16, 1024

_HAZARD_SHARE = 0.15
"""Of the budget, the most for drawing one loss again."""

_LEAST_TO_BEGIN_AGAIN = 0.25
"""The steps left, as a share of those spent."""


class Limits(NamedTuple):
    """What the caller allows a run."""

    max_steps: int
    is_given: bool  # False if `max_steps` is the default's cap
    memory: int
    max_rounds: int | None


@dataclasses.dataclass
class Loop:
    """One run. `now` is whole between any two calls of `step`, and after a signal has dropped one."""

    first_stage: Callable[[Budget, str | None, Risk | None], Stage | Stop]  # see `_first_stage`
    sim: Simulator
    limits: Limits
    baseline: Any
    lap: Callable[[str], None]  # is told the phase of the work that has just ended
    now: Record
    cost_limits: constraints.CostLimits | None = None
    held_out: Simulator | None = None  # for the test against a baseline, and for scores that decide nothing
    scored: Any = None  # the policy of the latest row
    stage: Stage | None = None
    inherited: Any = None  # a policy for a new learner to go on from
    phase: str = "setup"  # of the latest call of a learner
    latest: Work = dataclasses.field(default_factory=lambda: Work({}, 0))  # and what it did

    def step(self) -> None:
        """Do a few seconds' work. It sets `now.stop` if the run ends."""
        self._decide()
        if self.now.stop is None and not self._score_is_due:
            self._learn()
        if self.now.stop is None and self._score_is_due:
            self._score()
        if self.now.stop is None:
            self._examine()
            self._decide()

    def budget(self) -> Budget:
        spent = self.now.ledger.steps
        return Budget(
            remaining=self.limits.max_steps - self._for_the_baseline - spent,
            spent=spent,
            max_steps=self.limits.max_steps,
            is_given=self.limits.is_given,
            memory=self.limits.memory,
            episode_steps=self.sim.horizon,
        )

    def replay(self) -> list[Stage] | None:
        """The stages of a stored run, built again from their rows; None if one has changed since."""
        stages: list[Stage] = []
        for index, log in enumerate(self.now.stages):
            budget = Budget(*log["budget"])
            if index:
                stage = stages[-1].after(self.now.stages[index - 1]["rows"], budget)
            else:
                stage = self._first_stage(budget)
            if isinstance(stage, Stop) or stage.config != log["config"]:
                return None
            stages.append(stage)
        return stages

    def best_so_far(self) -> Best | None:
        """Before the first score, the latest policy if there is one."""
        if self.now.best is not None or self.stage is None or not self.now.iteration:
            return self.now.best
        state = self._lasting_state()
        policy = self.stage.policy(state)
        return None if policy is None else self._as_best(policy, UNSCORED, state)

    def _first_stage(self, budget: Budget) -> Stage | Stop:
        now = self.now
        risk = hazards.risk_of(now.ledger.key, [now.hazards[index] for index in now.risks])
        return self.first_stage(budget, now.inherits, risk)

    # Where the stage stands

    @property
    def _stage(self) -> Stage:
        assert self.stage is not None
        return self.stage

    @property
    def _log(self) -> StageLog:
        return self.now.stages[-1]

    @property
    def _has_learnt_all(self) -> bool:
        ended_early = self.now.work is not None and self.now.work.ends_stage
        return ended_early or self.now.iteration >= self._stage.iterations

    @property
    def _scoring(self) -> Scoring:
        if self._stage.scoring is not None:
            return self._stage.scoring
        points = min(_USUAL_POINTS, self._stage.iterations)
        steps = _USUAL_SCORING_SHARE * self.now.cost * self._stage.iterations / points
        episodes = int(np.clip(steps / self.sim.horizon, *_USUAL_EPISODES))
        return Scoring(batch=1 << (episodes.bit_length() - 1), points=points)

    @property
    def _next_point(self) -> int:
        """The iteration after which the next score is due."""
        return -(-(len(self._log["rows"]) + 1) * self._stage.iterations // self._scoring.points)

    @property
    def _score_is_due(self) -> bool:
        return self._has_learnt_all or self.now.iteration >= self._next_point

    @property
    def _stage_is_over(self) -> bool:
        return self.stage is None or len(self._log["rows"]) == self._scoring.points

    @property
    def _for_the_baseline(self) -> int:
        """The steps of the last test, which nothing else may spend."""
        return 0 if self.baseline is None else baseline.steps_kept(self.limits.max_steps, self.sim)

    def _owed(self, scored: int) -> int:
        """The steps that a stage has planned on: for its other iterations, and its points after `scored`."""
        if self.stage is None or self.stage.scoring is None or scored >= self.stage.scoring.points:
            return 0
        learning = (self.stage.iterations - self.now.iteration) * self.now.cost if self.stage.compiled else 0
        return learning + self.stage.scoring.episodes_left(scored) * self.sim.horizon

    def _key(self, number: int) -> Array:
        """The key of `init` for 1, and that of the steps for 2."""
        key = self.now.ledger.key
        if earlier := sum(not log["preliminary"] for log in self.now.stages[:-1]):
            key = fold_in(fold_in(key, _LATER_STAGES), earlier)
        return fold_in(key, number)

    def _play(self, work: Callable[[Ledger], T], keep: int) -> T:
        """Episodes that leave `keep` steps unspent. They count only if no signal drops them."""
        ledger = self.now.ledger
        trial = dataclasses.replace(
            ledger, max_steps=self.limits.max_steps - keep, by_phase={**ledger.by_phase}
        )
        on_host = self.sim.on_host or (self.held_out is not None and self.held_out.on_host)
        result = background.droppable(lambda: work(trial)) if on_host else work(trial)
        self.now.ledger = dataclasses.replace(trial, max_steps=self.limits.max_steps)
        return result

    # The work

    def _decide(self) -> None:
        """Stop, or begin the next stage if this one is over."""
        now = self.now
        following = None
        if self.stage is None or now.judged < len(now.rounds):
            self._play_at_random(ended=False)
        if self.stage is None:
            following = self._first_stage(budget := self.budget())
        elif self._stage_is_over:
            following = self.stage.after(self._log["rows"], budget := self.budget())
        if isinstance(following, Stop):
            self._conclude(following)
        elif self.limits.max_rounds and len(now.rounds) >= self.limits.max_rounds:
            message = f"It stopped at max_rounds={self.limits.max_rounds}. To go on, raise it (--max-rounds)."
            self._conclude(Stop(Status.ROUND_LIMIT, message))
        elif following is not None:
            self._begin(following, budget)

    def _begin(self, stage: Stage, budget: Budget) -> None:
        now = self.now
        self.stage = stage
        now.stages.append(
            StageLog(budget=list(budget), config=stage.config, preliminary=stage.preliminary, rows=[])
        )
        if stage.continues:
            now.state = stage.adopt(self._key(1), now.state)
        elif self.inherited is not None:
            now.state = stage.warm_start(self._key(1), self.inherited)
        else:
            now.state = stage.init(self._key(1))
        now.iteration = 0
        now.work = None
        now.cost = now.cost if stage.scoring is None else 0
        now.notes += stage.notes
        self.lap("setup")

    def _learn(self) -> None:
        now = self.now
        stage = self._stage
        count = self._next_point - now.iteration
        if now.cost:  # A step's cost is known only afterwards.
            count = min(count, self.budget().remaining // now.cost)
        if count < 1:
            return self._conclude(self.budget().ran_out())
        self.phase = stage.phase
        now.state, info, made = self._call_compiled(count) if stage.compiled else self._call_from_python()
        now.work = self.latest = work = stage.digest(info)
        now.iteration += made
        now.verdict = None
        now.ledger.count(work.steps_by_phase, work.calls)
        now.ledger.note(work.rewards, work.blowups)
        if stage.compiled or stage.scoring is None:
            now.cost = max(now.cost, int(info["simulator_steps"].max()))
        now.counts |= {name: now.counts.get(name, 0) + more for name, more in work.counts.items()}
        now.notes += work.notes
        now.warnings += work.warnings
        self.lap(stage.phase)
        if stage.compiled:
            chunks.raise_fault(info)
        Fault.check_blowups(now.ledger.blowups, now.ledger.steps)

    def _examine(self, ended: bool = False) -> None:
        """Draw a vast loss again. If it proves rare, the run may begin again with a learner that knows it."""
        now = self.now
        if not ended and (self.stage is None or self.stage.preliminary):
            return
        loss = hazards.take_loss(now.ledger)
        if loss is None or not hazards.is_new(loss, now.hazards):
            return
        remaining = self.budget().remaining
        whole = self.limits.max_steps if self.limits.is_given else NOMINAL_STEPS
        steps = int(min(_HAZARD_SHARE * whole, remaining / 3))
        has_room = hazards.can_learn_of(steps) and remaining >= _LEAST_TO_BEGIN_AGAIN * now.ledger.steps
        yields = has_room and not ended and self._stage.yields_to_risk
        if not yields and self.baseline is None:  # Nothing would use the answer.
            steps = 0
        keep = self._for_the_baseline + (0 if yields or ended else self._owed(len(self._log["rows"])))
        now.hazards.append(self._play(lambda x: hazards.examine(x, self.sim, loss, steps), keep))
        self.lap(hazards.PHASE)
        if yields and hazards.is_learnable(now.hazards[-1]):
            self._begin_again()

    def _begin_again(self) -> None:
        now = self.now
        now.best = self.best_so_far()
        now.risks.append(len(now.hazards) - 1)
        now.notes.append(f"{hazards.text(now.hazards[-1])} The stream began again, knowing that risk.")
        now.forget_stages()
        # A policy that has come to favour the risk is a poor start, unless it is too late for another.
        is_late = now.ledger.steps > self.budget().remaining
        self.inherited = now.best.policy if is_late and now.best else None
        now.inherits = now.inherits if is_late else None
        self.stage = None

    def _call_from_python(self) -> tuple[PyTree, Any, int]:
        key = fold_in(self._key(2), self.now.iteration)
        step = self._stage.step
        before = self.now.state
        state, info = background.droppable(lambda: step(key, before))
        return state, info, 1

    def _call_compiled(self, count: int) -> tuple[PyTree, Any, int]:
        now = self.now
        sim = self.sim
        key = self._key(2)
        step = self._stage.step
        first = now.iteration
        count = min(count, chunks.length(sim, now.cost * observation_size(key, sim)))
        before = copy.deepcopy(now.state) if sim.on_host else now.state  # A chunk takes its buffers.

        def call() -> tuple[PyTree, dict[str, Any]]:
            return chunks.advance(key, step, before, first, count)  # type: ignore[arg-type]

        state, infos = background.droppable(call) if sim.on_host else call()
        if jax.process_count() > 1:  # The leader alone writes checkpoints, so it must hold every shard.
            state = sim.replicated(state)
        return state, infos, len(infos["simulator_steps"])

    def _lasting_state(self) -> PyTree:
        """One that the best policy may be kept with."""
        return copy.deepcopy(self.now.state) if self._stage.holds_code else self.now.state

    def _as_best(self, policy: Any, score: Score, state: PyTree) -> Best:
        return Best(
            policy=policy.acting_in(self.sim),
            planner=self._stage.planner(state),
            score=Score(*score),
            values=self._log["config"]["values"],
            schedule=self._log["config"].get("schedule"),
            member=self._stage.best_member(state),
            stage=len(self.now.stages) - 1,
            state=state if self._stage.holds_code else None,
            compiled=self._stage.compiled,
            costs=as_data(score.costs),
        )

    def _score(self) -> None:
        now = self.now
        rows = self._log["rows"]
        state = self._lasting_state()
        assert now.work is not None
        work = now.work._replace(counts=dict(now.counts))
        review = self._stage.review(self._key(1), state, work, rows, self._has_learnt_all)
        score = UNSCORED
        kept = False
        more: dict[str, Any] = {}
        if review.policies:
            (scored, best, kept), more = self._contest(review, state)
            score = scored.on_curve
            if not score.episodes and self._stage.scoring is None:
                return self._conclude(self.budget().ran_out())
            now.best = best
            self.scored = scored.policy
        row = {"simulator_steps": now.ledger.steps, **review.work.metrics}
        row |= {"return_mean": score.mean, "return_stderr": score.stderr, "episodes": score.episodes}
        row |= ({"costs": as_data(score.costs)} if score.costs else {}) | more
        row["best"] = kept
        if score.episodes and not review.work.provisional:
            now.rounds.append(row)
        references = {
            "best_score": now.best and list(now.best.score),
            "random_score": now.random and [*now.random],
        }
        rows.append(row | references | {"details": dict(review.work.details)})
        self.lap("score")

    def _contest(self, review: Review, state: PyTree) -> tuple[keeping.Outcome, dict[str, Any]]:
        """With what the held-out simulator adds to the row. A signal drops both or neither."""
        now = self.now
        contest = keeping.Contest(
            sim=self.sim,
            plan=self._scoring,
            review=review,
            best=now.best,
            as_best=lambda policy, score: self._as_best(policy, score, state),
            curve_key=fold_in(fold_in(now.ledger.key, _LATER_STAGES), 0),
            limits=self.cost_limits,
            has_held_out=self.held_out is not None,
            stage=len(now.stages) - 1,
            is_last=self._has_learnt_all,
            owed=self._owed(len(self._log["rows"]) + 1),
        )

        def play(ledger: Ledger) -> tuple[keeping.Outcome, dict[str, Any]]:
            outcome = contest.hold(ledger)
            if self.held_out is None or review.work.provisional or not outcome.scored.score.episodes:
                return outcome, {}
            steps = self.limits.max_steps if self.limits.is_given else NOMINAL_STEPS
            return outcome, held_out.point(ledger.key, self.held_out, outcome.scored.policy, steps)

        return self._play(play, self._for_the_baseline)

    def _play_at_random(self, ended: bool) -> None:
        now = self.now
        known = now.random
        own = now.best and now.best.score

        def measure(ledger: Ledger) -> Score | None:
            return chance.measure(
                ledger, self.sim, known, own, ended, self.limits.max_steps, self.limits.is_given
            )

        owed = 0 if ended or self.stage is None else self._owed(len(self._log["rows"]))
        now.random = self._play(measure, 0 if ended else self._for_the_baseline + owed)
        now.judged = len(now.rounds)
        self.lap("random")

    def _lacks_memory(self, policy: Any) -> bool:
        if self.stage is None or not self.stage.may_lack_memory:
            return False
        steps = self.budget().hindsight_steps
        found = self._play(
            lambda x: hindsight.past_predicts(x, self.sim, policy, steps, self.limits.memory),
            self._for_the_baseline,
        )
        self.lap(hindsight.PHASE)
        return found

    def _conclude(self, stop: Stop) -> None:
        """Hold the best policy against its planner, the baseline and random play."""
        now = self.now
        sim = self.sim
        now.best = best = self.best_so_far()
        if stop.doubts_policy and best is not None and best.planner is not None:
            planned = self._play(
                lambda x: scoring.score_planner(x, sim, best.planner), self._for_the_baseline
            )
            if planned and (warning := scoring.shortfall(best.score, planned)):
                stop = stop._replace(warnings=(*stop.warnings, warning))
            self.lap("score")
        if best is not None and stop.status != Status.ROUND_LIMIT and self._lacks_memory(best.policy):
            stop = stop._replace(warnings=(*stop.warnings, hindsight.WARNING))
        if self.baseline is not None and not (now.verdict and now.verdict["gain"]):
            learnt = None if best is None else best.policy
            allowed = self._for_the_baseline if self.limits.is_given else None
            self._examine(ended=True)
            verdict = self._play(
                lambda x: baseline.judge(x, sim, learnt, self.baseline, allowed, now.hazards, self.held_out),
                0,
            )
            if sim.endless and verdict["improved"]:
                confirm = functools.partial(
                    baseline.confirm, now.ledger.next_key(), self.held_out or sim, learnt, self.baseline
                )
                verdict = background.droppable(functools.partial(confirm, verdict))
            if self.cost_limits:
                verdict = baseline.under_limits(
                    verdict, self.cost_limits, best is not None and best.is_within
                )
            now.verdict = verdict
            self.lap(baseline.PHASE)
        if now.rounds:
            self._play_at_random(ended=True)
        if self.held_out is None and (note := scenarios.note(now.ledger, sim)):
            stop = stop._replace(notes=(*stop.notes, note))
        now.stop = stop
