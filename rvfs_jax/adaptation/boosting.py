"""RVFS-exo.bc on the host: the sweep's round with a decoder class and rounding, several times over.

A cycle measures the range of returns, makes one round for each run, and keeps the best clone.
"""

from __future__ import annotations

import dataclasses
import math
from typing import Any, TypedDict

import jax.numpy as jnp
import numpy as np

from rvfs_jax.adaptation import rounds
from rvfs_jax.adaptation.base import Info, Ledger, Outcome, OutOfStepsError, Status, untrained
from rvfs_jax.adaptation.scoring import Score, run_episodes
from rvfs_jax.kernels.contest import Rounding
from rvfs_jax.learners.sweep import Learner, Plan, Problem, configure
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
    round: rounds.Round | None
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
        config = dataclasses.replace(configure(plan, self._problem(ledger, sim)), passing=np.float32(PASS))
        rounding = Rounding(np.float32(self._bin_size(state, sim) * (turn >= 0)), state["zeta"][max(turn, 0)])
        classes = Bundle(self.values), Bundle(self.values.default_policies())
        sign = np.float32(-1 if turn == -1 else 1)
        return Learner(sim, *classes, config, rounding, sign, observation_spec(ledger.key, sim))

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
            round=None,
            levels=None,
            span=0.0,
            explored=None,
            runs=[None] * self.runs,
            suspect=False,
            best=None,
        )

    def step(self, state: ExoState, ledger: Ledger, sim: Simulator) -> tuple[ExoState, Info]:
        learner, turn = self._learner(state, ledger, sim), state["turn"]
        if (now := state["round"]) is None:
            own = state["runs"][max(turn, 0)]
            last = own["lasting"] if own else state["explored"]
            state["round"] = now = rounds.begin(ledger, learner, last, (0.0, state["span"]), self.episodes)
            now["phases"] = now["phases"][:2] if turn < 0 else now["phases"]
            if last is None:  # Blank values in place of none, so that the test compiles once.
                now["fitted"] = rounds.state_of(now, learner).values
        now["arrays"]["bounds"] = np.array([0, state["span"]], np.float32)
        phase, layer = rounds.advance(now, ledger, learner)
        info = Info(phase, layer, sum(rounds.core_sizes(now, sim.horizon)))
        if now["cut_short"]:
            raise OutOfStepsError
        if now["phases"]:
            return state, info
        if turn < 0:
            self._measure(state, now, learner)
        else:
            state["runs"][turn], state["round"] = self._finish(now, ledger, learner), None
        state["turn"] += 1
        return state, self._boost(state, ledger, learner) if state["turn"] == self.runs else info

    def _measure(self, state: ExoState, now: rounds.Round, learner: Learner) -> None:
        """The same draws give the values of the best policy and then of the worst. Their gap is the range."""
        levels = np.array(rounds.findings(now).level, np.float64)
        if state["turn"] == -2:
            state["levels"], now["phases"] = levels, ["backward"]
            return
        assert state["levels"] is not None
        gaps = state["levels"] + levels
        state["span"] = float(gaps.max(initial=0, where=gaps > _ROUNDING_ERROR * np.abs(levels)))
        state["explored"], state["round"] = rounds.lasting(now, learner), None

    def _score(self, ledger: Ledger, learner: Learner, params: PyTree) -> Score:
        sim, batch, kept = learner.sim, learner.shapes.episodes, learner.shapes.kept  # as the round compiled
        policy = Policy.of(ledger.key, sim, learner.policies, params)
        played = [run_episodes(ledger, sim, policy, batch, kept) for _ in range(0, self.eval_episodes, batch)]
        return Score.of(np.concatenate([some.returns for some in played]))

    def _finish(self, now: rounds.Round, ledger: Ledger, learner: Learner) -> ExoRun:
        found, params = rounds.findings(now), rounds.state_of(now, learner).policy
        assert learner.rounding is not None
        return ExoRun(
            lasting=rounds.lasting(now, learner),
            policy=params,
            score=list(self._score(ledger, learner, params)),
            core_pairs=rounds.core_sizes(now, learner.sim.horizon),
            widths=found.widths.tolist(),
            misfit=np.maximum(found.misfit, found.clear_shortfall - learner.rounding.size),
            error=float(2 * np.linalg.norm(found.deviation.astype(np.float64))),
            unsnapped=float(found.unsnapped.max()),
            failed=bool(found.failures.any() or found.full.any()),
            full=bool(found.full.any())
            or max(rounds.core_sizes(now, learner.sim.horizon)) >= learner.shapes.pairs,
        )

    def _boost(self, state: ExoState, ledger: Ledger, learner: Learner) -> Info:
        """Keep the best clone, and decide whether to make another cycle."""
        runs = [run for run in state["runs"] if run]
        index = max(range(self.runs), key=lambda i: (runs[i]["score"][0], not runs[i]["failed"]))
        winner, best = runs[index], state["best"]
        fresh = self._score(ledger, learner, winner["policy"])  # The score that won is biased upward.
        if best is None or fresh.mean >= best["score"][0] - 2 * math.hypot(fresh.stderr, best["score"][1]):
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
