"""RVFS-exo.bc on the host: the sweep's round with a decoder class and rounding, several times over.

A cycle measures the range of returns, makes one round for each run, and keeps the best clone.
"""

from __future__ import annotations

import dataclasses
from typing import Any, TypedDict

import jax.numpy as jnp
import numpy as np

from rvfs_jax.driver import comparing, rounds
from rvfs_jax.driver.base import Info, Ledger, Outcome, OutOfStepsError, Status, untrained
from rvfs_jax.driver.scoring import Score, run_episodes
from rvfs_jax.kernels.contest import Rounding
from rvfs_jax.learners.sweep import Fitted, Learner, Plan, Problem, configure
from rvfs_jax.learners.sweep.config import memory_needed
from rvfs_jax.policies.base import Policy, observation_spec
from rvfs_jax.policies.planner import Planner
from rvfs_jax.protocol import Simulator
from rvfs_jax.pytrees import Bundle, PyTree, to_device
from rvfs_jax.values.base import PASS
from rvfs_jax.values.decoder import Decoder

_DRAWS = 8
"""For each pair in the width test."""

_ROWS_A_PAIR = 2
"""A pair has at least this many next states, which is when its core set is at its largest."""

_UNSNAPPED = 0.25
"""The clone takes a vote, which this share of doubtful choices at a layer could tip."""

_ROUNDING_ERROR = 2e-6
"""A range below this share of the values is float32's rounding."""


class ExoRun(TypedDict):
    """One of the independent runs, after its last round."""

    lasting: rounds.Lasting
    policy: PyTree
    score: list[Any]
    core_pairs: list[int]
    widths: list[float]
    misfit: np.ndarray  # [H]: how far the values or the clone are from the backups, beyond doubt
    error: float  # of its values, from noise
    unsnapped: float
    failed: bool  # a width test
    full: bool


class ExoState(TypedDict):
    """All of RVFS-exo between two steps."""

    zeta: np.ndarray  # [R, H]
    states: int  # regression states at a layer
    num_samples: int
    turn: int  # the run whose round is under way; -2 and -1 measure the best and the worst policy
    key: Any  # of the next round
    levels: np.ndarray | None  # [H]: the best policy's mean values
    span: float  # the range of returns
    explored: rounds.Lasting | None  # the core sets that it was measured on
    runs: list[ExoRun | None]
    suspect: bool  # the last cycle found a misfit
    best: dict[str, Any] | None  # policy, values, zeta, bin_size, num_samples, score


@dataclasses.dataclass(frozen=True)
class Boosting:
    """See `RVFSExo`."""

    values: Decoder
    epsilon: float
    runs: int
    num_samples: int
    max_samples: int
    core_size: int
    episodes: int
    eval_episodes: int

    def _problem(self, ledger: Ledger, sim: Simulator) -> Problem:
        rules = self.values.default_policies()
        return Problem.of(ledger.key, sim, self.values, rules, ledger.memory, ledger.max_steps)

    def _plan(self, states: int, draws: int, most: int) -> Plan:
        noisy: Any = {"deterministic": False, "exact": False, "shared": False, "resolution": 0.0}
        return Plan(
            **noisy,
            direct=True,
            states=states,
            core_size=self.core_size,
            draws=_DRAWS,
            least=draws,
            most=most,
            clone_episodes=1,
            epsilon=self.epsilon,
            num_regression=_ROWS_A_PAIR,
            num_test=self.episodes,
        )

    def _bin_size(self, state: ExoState, sim: Simulator) -> float:
        """Rounding can lose one bin at each layer."""
        return self.epsilon * state["span"] / sim.horizon

    def _learner(self, state: ExoState, ledger: Ledger, sim: Simulator) -> Learner:
        turn, draws = state["turn"], state["num_samples"]
        plan = self._plan(state["states"], draws, draws if turn < 0 else max(self.max_samples, draws))
        # `Decoder.ridge` sets what passes, and is stated for this ratio.
        config = configure(plan, self._problem(ledger, sim))
        scores = max(-(-self.eval_episodes // config.shapes.episodes), int(config.tests)) * (turn >= 0)
        shapes = dataclasses.replace(
            config.shapes, batches=max(self.eval_episodes // config.shapes.episodes + 1, int(config.tests))
        )
        changes = {"passing": np.float32(PASS), "scores": np.int32(scores), "scoring": np.float32(0)}
        config = dataclasses.replace(config, shapes=shapes, stops_when_full=np.False_, **changes)
        rounding = Rounding(np.float32(self._bin_size(state, sim) * (turn >= 0)), state["zeta"][max(turn, 0)])
        classes = Bundle(self.values), Bundle(self.values.default_policies())
        sign = np.float32(-1 if turn == -1 else 1)
        return Fitted(sim, *classes, config, rounding, sign, observation_spec(ledger.key, sim))

    def init(self, ledger: Ledger, sim: Simulator) -> ExoState:
        largest = self._plan(max(_ROWS_A_PAIR * self.core_size, 64), _DRAWS, _DRAWS)
        if (needed := self.runs * memory_needed(largest, self._problem(ledger, sim))) > ledger.memory:
            raise ValueError(
                f"RVFSExo could need {needed / 2**30:,.2f} GiB, past the memory limit of "
                f"{ledger.memory / 2**30:,.2f} GiB. Lower core_size (now {self.core_size}) or runs, "
                "or use fewer decoders."
            )
        return ExoState(
            zeta=ledger.next_rng().uniform(0, 0.5, (self.runs, sim.horizon)).astype(np.float32),
            states=max(64, _DRAWS * self.values.num_latents),
            num_samples=self.num_samples,
            turn=-2,
            key=ledger.next_key(),
            levels=None,
            span=0.0,
            explored=None,
            runs=[None] * self.runs,
            suspect=False,
            best=None,
        )

    def step(self, state: ExoState, ledger: Ledger, sim: Simulator) -> tuple[ExoState, Info]:
        learner, turn = self._learner(state, ledger, sim), state["turn"]
        own = state["runs"][max(turn, 0)]
        last = own["lasting"] if own else state["explored"]
        # Blank values in place of none, so that the round compiles once.
        now = rounds.make(
            state["key"], ledger, learner, last or rounds.blank(learner, ledger.key), (0, state["span"])
        )
        if now.info.starved:
            raise OutOfStepsError
        levels: Any = np.asarray(now.found.level, np.float64)
        if turn == -2:  # The same draws give the values of the best policy and then of the worst.
            state["levels"] = levels
        elif turn == -1:
            gaps = levels + state["levels"]
            state["span"] = float(gaps.max(initial=0, where=gaps > _ROUNDING_ERROR * np.abs(levels)))
            state["explored"] = now.lasting
        else:
            state["runs"][turn] = self._finish(now, learner)
        state["turn"], state["key"] = turn + 1, state["key"] if turn == -2 else ledger.next_key()
        info = Info("round", sim.horizon - 1, sum(now.core_sizes))
        return state, self._boost(state, ledger, learner) if state["turn"] == self.runs else info

    def _score(self, ledger: Ledger, learner: Learner, params: PyTree) -> Score:
        sim, batch = learner.sim, learner.shapes.episodes
        policy = Policy.of(ledger.key, sim, learner.policies, params)
        played = [run_episodes(ledger, sim, policy, batch) for _ in range(0, self.eval_episodes, batch)]
        return Score.of(np.concatenate([some.returns for some in played]))

    def _finish(self, now: rounds.Round, learner: Learner) -> ExoRun:
        found, params = now.found, now.state.policy
        assert learner.rounding is not None
        return ExoRun(
            lasting=now.lasting,
            policy=params,
            score=list(Score.of(now.returns)),
            core_pairs=now.core_sizes,
            widths=found.widths.tolist(),
            misfit=np.maximum(found.misfit, found.clear_shortfall - learner.rounding.size),
            error=float(2 * np.linalg.norm(found.deviation.astype(np.float64))),
            unsnapped=float(found.unsnapped.max()),
            failed=bool(found.failures.any() or found.full.any()),
            full=bool(found.full.any()) or max(now.core_sizes) >= learner.shapes.pairs,
        )

    def _boost(self, state: ExoState, ledger: Ledger, learner: Learner) -> Info:
        """Keep the best clone, and decide whether to make another cycle."""
        runs = [run for run in state["runs"] if run]
        index = max(range(self.runs), key=lambda i: (runs[i]["score"][0], not runs[i]["failed"]))
        winner, best = runs[index], state["best"]
        fresh = self._score(ledger, learner, winner["policy"])  # The score that won is biased upward.
        if best is None or not comparing.leads(Score(*best["score"]), fresh):
            state["best"] = {
                "policy": winner["policy"],
                "values": winner["lasting"]["values"],
                "zeta": state["zeta"][index],
                "bin_size": self._bin_size(state, learner.sim),
                "num_samples": state["num_samples"],
                "score": list(fresh),
            }
        record = {
            "return_mean": fresh.mean,
            "return_stderr": fresh.stderr,
            "values": "Decoder",
            "core_pairs": winner["core_pairs"],
            "widths": winner["widths"],
            "run_returns": [run["score"][0] for run in runs],
            "num_samples": state["num_samples"],
        }
        state["turn"] = -2
        return Info("score", 0, sum(winner["core_pairs"]), record, *self._judge(state, runs))

    def _judge(self, state: ExoState, runs: list[ExoRun]) -> tuple[Status | None, str]:
        tolerance = self.epsilon * state["span"]
        if not tolerance:
            return Status.STALLED, (
                "No action was seen to change the return. If one should, no decoder tells the states on "
                "the way to it apart: add one that does, or raise episodes."
            )
        if all(run["failed"] and run["full"] for run in runs):
            if state["states"] >= _ROWS_A_PAIR * self.core_size:
                return Status.CORE_FULL, (
                    f"A core set reached {self.core_size} pairs and a width test still fails. "
                    "Raise core_size."
                )
            state["states"] *= 2
            return None, ""
        misfit = np.min([run["misfit"].max() for run in runs])
        suspect, state["suspect"] = state["suspect"], bool(misfit > tolerance)
        if state["suspect"] and suspect:
            return Status.NO_MEMBER_FITS, (
                f"No decoder fits at layer {runs[0]['misfit'].argmax()}: under the best of them, backups at "
                f"one latent state differ by {misfit / state['span']:.2g} of the range of returns. Add a "
                "decoder that recovers the endogenous state, or raise epsilon."
            )
        noisy = np.median([run["error"] for run in runs]) > tolerance
        if (noisy or state["suspect"]) and state["num_samples"] < self.max_samples:
            state["num_samples"] = min(4 * state["num_samples"], self.max_samples)
            return None, ""
        top = max(run["score"] for run in runs)
        good = [
            run for run in runs if not run["failed"] and run["score"][0] >= top[0] - tolerance - 3 * top[1]
        ]
        if state["suspect"] or not good:
            return None, ""
        message = "A whole pass of the rounded planner added no pair, and a decoder fits its backups."
        if noisy or all(run["unsnapped"] > _UNSNAPPED for run in good):
            message += " Their noise may still move them between bins: raise max_samples for a finer policy."
        return Status.CONVERGED, message

    def outcome(self, state: ExoState, ledger: Ledger, sim: Simulator) -> Outcome:
        if (best := state["best"]) is None:
            return untrained(ledger, sim, "Decoder")
        size, draws = best["bin_size"], best["num_samples"]
        rounding = (jnp.float32(size), jnp.asarray(best["zeta"])) if size else None
        planner = Planner(sim.for_users(), Bundle(self.values), to_device(best["values"]), draws, rounding)
        note = (
            f"The best of {self.runs} runs, with bins of {size:.3g} and at least {draws} draws for a backup."
        )
        policy = Policy.of(ledger.key, sim, self.values.default_policies(), best["policy"])
        return Outcome(policy, planner, "Decoder", notes=(note,))
