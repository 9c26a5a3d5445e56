"""Running SimGolf: when to score the mixture, which member is its best, and when to stop."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import jax
import numpy as np

from rvfs_jax.driver.base import Info, Ledger, Outcome, Status, untrained
from rvfs_jax.driver.scoring import Score
from rvfs_jax.learners.simgolf import kernels
from rvfs_jax.learners.simgolf.learner import Learner, State
from rvfs_jax.learners.simgolf.space import Optimist
from rvfs_jax.policies.mixture import Mixture
from rvfs_jax.protocol import Fault
from rvfs_jax.pytrees import take, to_device

_BATCH = 256
"""The episodes in one call that scores."""
_STRIDE = 32
"""The most iterations in one `step`, and the number before the first score."""


@dataclasses.dataclass(frozen=True)
class Iterations:
    """The work of one step."""

    learner: Learner
    ledger: Ledger
    max_iterations: int
    eval_episodes: int

    def step(self, state: State) -> Info:
        learner = self.learner
        for _ in range(_STRIDE):
            if (optimist := learner.optimist(state)) is None:
                message = (
                    f"No member of the class fits: all were ruled out within {state.iterations} iterations. "
                    "Add one that holds Q*, or a decoder that recovers the state. If outcomes are rare or "
                    "noisy, raise num_samples" + ("." if learner.beta is None else " or beta.")
                )
                report = self._score(state)[1] if state.iterations else None
                return Info("score", round=report, status=Status.NO_MEMBER_FITS, message=message)
            if not state.audits_left and state.iterations >= min(
                state.next_score or _STRIDE, self.max_iterations
            ):
                return self._judge(state, optimist)
            self.ledger.spend("audit" if state.audits_left else "explore", learner.cost, learner.sim.horizon)
            learner.step(self.ledger.next_key(), state, optimist)
        return Info("explore")

    def _score(self, state: State) -> tuple[Score, dict[str, Any]]:
        """Score the mixture, and pick its best member from a shortlist, on fresh episodes."""
        ledger, sim = self.ledger, self.learner.sim
        batch = sim.round_up(_BATCH)

        def play(members: np.ndarray) -> np.ndarray:
            ledger.spend("score", batch * sim.horizon, sim.horizon)
            policies = self.learner.greedy(take(state.members, members))
            totals, *faults = jax.device_get(kernels.returns(ledger.next_key(), sim, policies))
            Fault.check_layers(*faults)
            return totals.astype(np.float64)

        shape = (-(-self.eval_episodes // _BATCH), batch)
        drawn = ledger.next_rng().choice(len(state.plays), shape, p=state.plays / state.iterations)
        score = Score.of(np.concatenate([play(members) for members in drawn]))

        leaders = [*np.argsort(-state.plays)[:3], *np.argsort(-state.earned / state.plays)[:3]]
        totals = dict.fromkeys([state.latest, *map(int, leaders), state.best or 0], 0.0)
        while len(totals) > 1:  # Successive halving: the members still in have all had the same episodes.
            totals = {member: total + play(np.full(batch, member)).sum() for member, total in totals.items()}
            totals = dict(sorted(totals.items(), key=lambda item: -item[1])[: -(-len(totals) // 2)])
        (state.best,) = totals
        report = {
            "return_mean": score.mean,
            "return_stderr": score.stderr,
            "values": self.learner.space.name,
            "iterations": state.iterations,
            "num_samples": self.learner.num_samples,
        }
        return score, report

    def _judge(self, state: State, optimist: Optimist) -> Info:
        score, report = self._score(state)
        report["promised_return"] = optimist.value
        rounding = 1e-5 * abs(optimist.value)  # of float32
        tolerance = max(self.learner.epsilon * state.span, rounding)
        close = abs(optimist.value - score.mean) + 2 * score.stderr <= tolerance
        status, message = None, ""
        if close and not state.audited:
            # A class without Q* can hold a member that is right about its own actions and no others.
            state.audits_left, state.audited = max(_STRIDE, 4 * self.learner.sim.num_actions), True
        elif close and not optimist.has_preference and np.ptp(state.seen[:2]) <= rounding:
            status = Status.STALLED
            message = (
                "No action was seen to change the return, and no member promises that one would. If one "
                "should, the class does not hold Q*: add a member or a decoder that does."
            )
        elif close:
            status = Status.CONVERGED
            message = "The mixture earns within epsilon of the most that any member which fits can promise."
        elif state.iterations >= self.max_iterations:
            status = Status.STALLED
            message = (
                f"After {state.iterations:,} iterations the mixture earns {score.mean:.4g} where a member "
                f"promises {optimist.value:.4g}. Raise max_iterations, num_samples or epsilon."
            )
        else:
            state.next_score, state.audited = math.ceil(1.3 * state.iterations), False
        return Info("score", round=report, status=status, message=message)

    def outcome(self, state: State) -> Outcome:
        name = self.learner.space.name
        if not state.iterations:
            out = untrained(self.ledger, self.learner.sim, name)
            members = dataclasses.replace(out.policy, params=to_device(np.asarray(out.policy.params)[None]))
            mixture = Mixture(members, to_device(np.ones(1, np.float32)))
            return out._replace(policy=mixture, planner=None, best_policy=out.policy)
        mixture = self.learner.policy(state)
        best = self.learner.greedy(
            to_device(take(state.members, state.latest if state.best is None else state.best))
        )
        note = f"The mixture has {len(state.plays):,} distinct members, from {state.iterations:,} iterations."
        warning = "With num_samples=1 a member is charged for the variance of its targets, so Q* can lose."
        return Outcome(
            mixture, None, name, best, (note,), (warning,) if self.learner.num_samples == 1 else ()
        )
