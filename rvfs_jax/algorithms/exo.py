"""RVFS-exo.bc: randomized rounding, cloning and boosting, for Exogenous Block MDPs."""

from __future__ import annotations

import dataclasses
import math
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rvfs_jax.algorithms.base import Info, Ledger, Outcome, Status, untrained
from rvfs_jax.algorithms.exo_runs import CHUNK, DRAWS, ExoBest, ExoCore, ExoState, ExoWalk, Runs
from rvfs_jax.algorithms.scoring import Score, run_episodes
from rvfs_jax.checks import check_count
from rvfs_jax.members import Members
from rvfs_jax.policies.base import Policy
from rvfs_jax.policies.planner import Planner
from rvfs_jax.protocol import Simulator
from rvfs_jax.pytrees import Bundle, PyTree, nbytes, stack, take
from rvfs_jax.values.decoder import Decoder


@dataclasses.dataclass(frozen=True)
class RVFSExo:
    """RVFS for an Exogenous Block MDP, given decoders of which one recovers the endogenous state.

    Each of `runs` independent runs draws `zeta_h ~ U[0, 1/2]` and plans with
    `argmax_a ceil(P[V](x, a) / bin + zeta_h)`, so that near-ties stop reacting to exogenous noise. Each
    planner is cloned, each clone is scored on fresh episodes, and the best is returned (Appendix B of
    Mhammedi, Foster and Rakhlin, 2024). The runs follow the sweep order, which the theorem does not cover.

    Args:
        decoders: functions from an observation to an int in `range(num_latents)`, or a `Stacked`.
        num_latents: the number of endogenous states.
        epsilon: the accuracy, as a share of the range of returns. A bin is `epsilon / H` of that range.
        runs: the paper's `N_boost`.
        num_samples: the draws for each action in a backup, at first. It is rounded up to a multiple of 8.
        max_samples: the draws grow fourfold, up to this many, while their noise is above `epsilon`.
        core_size: the most core pairs at one layer; by default `max(64, 8 * num_latents)`.
        episodes: each planner's episodes in a verify pass, which are also the cloning data.
        eval_episodes: the paper's `N_eval`.
    """

    decoders: Members
    num_latents: int
    epsilon: float = 0.05
    runs: int = 3
    num_samples: int = 8
    max_samples: int = 512
    core_size: int | None = None
    episodes: int = 32
    eval_episodes: int = 512

    def __post_init__(self) -> None:
        object.__setattr__(self, "decoders", self._values.decoders)
        if not (isinstance(self.epsilon, numbers.Real) and 0 < self.epsilon < 1):
            raise ValueError(
                f"epsilon is a share of the range of returns, between 0 and 1, not {self.epsilon!r}."
            )
        for name in ("runs", "num_samples", "max_samples", "episodes"):
            check_count(name, getattr(self, name))
        check_count("eval_episodes", self.eval_episodes, least=2)
        if self.core_size is not None:
            check_count("core_size", self.core_size)

    @property
    def _values(self) -> Decoder:
        return Decoder(self.decoders, self.num_latents)

    @property
    def _core_size(self) -> int:
        return self.core_size or max(64, 8 * self.num_latents)

    def _runs(self, state: ExoState, ledger: Ledger, sim: Simulator) -> Runs:
        episodes = sim.round_up(self.episodes)
        return Runs(state, ledger, sim, self._values, float(self.epsilon), self._core_size, episodes)

    def _check_memory(self, ledger: Ledger, sim: Simulator) -> None:
        state = jax.eval_shape(Simulator.init, sim, ledger.key)
        row = nbytes(state) + 4 * len(self.decoders)
        seen = row + nbytes(jax.eval_shape(Simulator.observe, sim, state))
        table, rows = 4 * len(self.decoders) * self.num_latents, (self._core_size + 1) * DRAWS + self.episodes
        kept = sim.horizon * (rows * (row + 18 * sim.num_actions) + 3 * table)
        working = sim.num_actions * (
            sim.round_up(CHUNK) * (DRAWS * seen + table) + 4 * rows * len(self.decoders)
        )
        if (needed := self.runs * (kept + working) + self.eval_episodes * seen) > ledger.memory:
            raise ValueError(
                f"RVFSExo could need {needed / 2**30:,.2f} GiB, past the memory limit of "
                f"{ledger.memory / 2**30:,.2f} GiB. Lower core_size (now {self._core_size}), runs or "
                "eval_episodes, or use fewer decoders."
            )

    def init(self, ledger: Ledger, sim: Simulator) -> ExoState:
        self._check_memory(ledger, sim)
        zeta = ledger.next_rng().uniform(0, 0.5, (self.runs, sim.horizon)).astype(np.float32)
        state = ExoState(zeta, None, [], [], None, DRAWS * math.ceil(self.num_samples / DRAWS))
        runs = self._runs(state, ledger, sim)
        starts, codes, live = runs.start()
        state.spare = take(starts, (0, slice(1)))
        state.cores = [
            [ExoCore(*take((starts, codes), (run, live[run] & (layer == 0)))) for run in range(self.runs)]
            for layer in range(sim.horizon)
        ]
        state.values = [runs.fit(sim.horizon)] * (sim.horizon + 1)
        return state

    def step(self, state: ExoState, ledger: Ledger, sim: Simulator) -> tuple[ExoState, Info]:
        runs, phase, layer = self._runs(state, ledger, sim), state.phase, state.layer
        last = layer + 1 == sim.horizon
        if phase == "forward":
            runs.forward()
            state.phase, state.layer = ("backward", layer) if last else (phase, layer + 1)
        elif phase == "backward":
            runs.backward()
            if layer > 0:
                state.layer -= 1
            elif state.scale is None:  # That pass measured the range, which the bins are a share of.
                state.scale, state.layer = state.measured, sim.horizon - 1
            else:
                state.phase, state.walk = "verify", runs.begin_walk()
        elif phase == "verify":
            assert state.walk is not None
            runs.verify(state.walk)
            state.phase, state.layer = ("score", 0) if last else (phase, layer + 1)
        else:
            return state, self._boost(runs)
        return state, Info(phase, layer, _core_pairs(state))

    def _policy(self, params: PyTree, ledger: Ledger, sim: Simulator) -> Policy:
        return Policy.of(ledger.key, sim, self._values.default_policies(), params)

    def _boost(self, runs: Runs) -> Info:
        """Score every clone, keep the best, and decide whether to sweep again."""
        state, walk = runs.state, runs.state.walk
        assert walk is not None
        clones = stack(walk.clones)

        def score(run: int) -> Score:
            policy = self._policy(take(clones, (slice(None), run)), runs.ledger, runs.sim)
            return Score.of(
                np.asarray(run_episodes(runs.ledger, runs.sim, policy, self.eval_episodes).returns)
            )

        scores = [score(run) for run in range(self.runs)]
        winner = max(range(self.runs), key=lambda run: (scores[run].mean, not walk.failed[run]))
        fresh = score(winner)  # The score that won is biased upward.
        best = state.best
        if best is None or fresh.mean >= best.score.mean - 2 * math.hypot(fresh.stderr, best.score.stderr):
            policy, values = take((clones, stack(state.values[:-1])), (slice(None), winner))
            state.best = ExoBest(policy, values, state.zeta[winner], runs.bin_size, state.num_samples, fresh)
        report: dict[str, Any] = {
            "return_mean": fresh.mean,
            "return_stderr": fresh.stderr,
            "values": "Decoder",
            "core_pairs": [cores[winner].pairs for cores in state.cores],
            "widths": [0.0, *walk.widest[winner, :-1].tolist()],
            "run_returns": [one.mean for one in scores],
            "num_samples": state.num_samples,
        }
        status, message = self._judge(runs, walk, scores)
        state.phase, state.scale, state.walk = "forward", state.measured, None
        return Info("score", 0, _core_pairs(state), report, status, message)

    def _judge(self, runs: Runs, walk: ExoWalk, scores: list[Score]) -> tuple[Status | None, str]:
        state = runs.state
        if state.measured == 0:
            return Status.STALLED, (
                "No action was seen to change the return. If one should, no decoder tells the states on "
                "the way to it apart: add one that does, or raise episodes."
            )
        if not 0.5 <= (state.scale or 0) / state.measured <= 2:
            return None, ""  # The bins and tests of this sweep were a share of the wrong range.
        full = np.array([[core.pairs >= runs.capacity for core in cores] for cores in state.cores])
        stuck = ((walk.widest[:, :-1] > 1) & full[1:].T).any(1)
        misfit = walk.misfit * (stuck | ~walk.failed)[:, None]
        suspect, state.suspect = state.suspect, bool(misfit.max() > runs.tolerance)
        if state.suspect and suspect:
            return Status.NO_MEMBER_FITS, (
                f"No decoder fits at layer {misfit.max(0).argmax()}: under the best of them, backups at one "
                f"latent state differ by {misfit.max() / state.measured:.2g} of the range of returns. Add a "
                "decoder that recovers the endogenous state, or raise epsilon."
            )
        if stuck.all() and not state.suspect:
            return Status.CORE_FULL, (
                f"A core set reached {runs.capacity} pairs and its width test still fails. Raise core_size."
            )
        error = float(np.median(walk.bias + 2 * np.sqrt(walk.variance / DRAWS)))
        if error > runs.tolerance and state.num_samples + DRAWS <= self.max_samples:
            state.num_samples = min(4 * state.num_samples, self.max_samples // DRAWS * DRAWS)
            return None, ""
        top = max(scores, key=lambda score: score.mean)
        good = np.array([score.mean >= top.mean - runs.tolerance - 3 * top.stderr for score in scores])
        if state.suspect or not (good & ~walk.failed).any():
            return None, ""
        message = "A whole pass of the rounded planner added no pair, and a decoder fits its backups."
        if error > runs.tolerance:
            message += " Their noise is still above epsilon: raise max_samples for a finer policy."
        return Status.CONVERGED, message

    def outcome(self, state: ExoState, ledger: Ledger, sim: Simulator) -> Outcome:
        if (best := state.best) is None:
            return untrained(ledger, sim, "Decoder")
        rounding = (jnp.asarray(np.float32(best.bin_size)), jnp.asarray(best.zeta)) if best.bin_size else None
        params = jax.tree.map(jnp.asarray, best.values)
        planner = Planner(sim.for_users(), Bundle(self._values), params, best.num_samples, rounding)
        note = (
            f"The best of {self.runs} runs, with bins of {best.bin_size:.3g} and {best.num_samples} draws "
            "for each backup."
        )
        return Outcome(self._policy(best.policy, ledger, sim), planner, "Decoder", notes=(note,))


def _core_pairs(state: ExoState) -> int:
    return sum(core.pairs for cores in state.cores for core in cores)
