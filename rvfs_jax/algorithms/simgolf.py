"""SimGolf: global optimism, with resets to estimate Bellman errors without bias."""

from __future__ import annotations

import dataclasses
import math
import numbers
from typing import Any

import jax
import numpy as np

from rvfs_jax.checks import check_count
from rvfs_jax.driver.base import Info, Ledger, Outcome, Status, untrained
from rvfs_jax.driver.scoring import Score
from rvfs_jax.learners.simgolf import kernels
from rvfs_jax.learners.simgolf.decoders import DecodedSpace
from rvfs_jax.learners.simgolf.finite import FiniteSpace
from rvfs_jax.learners.simgolf.space import Allowance, Evidence, Optimist, VersionSpace
from rvfs_jax.members import Decoding, Members, as_members
from rvfs_jax.policies.base import Policy
from rvfs_jax.policies.mixture import Mixture
from rvfs_jax.protocol import Fault, Simulator
from rvfs_jax.pytrees import PyTree, concatenate, nbytes, take, to_device

_BATCH = 256
"""The episodes in one call that scores."""
_STRIDE = 32
"""The most iterations in one `step`, and the number before the first score."""


@dataclasses.dataclass
class SimGolfState:
    """All of SimGolf between two steps. A checkpoint holds its fields by name."""

    evidence: Evidence
    members: PyTree  # [N, H, ...]: the distinct policies played, or None
    plays: np.ndarray  # [N]: the iterations that played each
    earned: np.ndarray  # [N]: the sum of their estimated returns
    seen: np.ndarray  # [3]: the least return, the largest, and the widest spread of one pair's rewards
    promise: np.ndarray  # []: the least that any optimist has promised
    latest: int = 0  # the member played last
    best: int | None = None  # the best member at the last score
    next_score: int = _STRIDE
    audits_left: int = 0
    audited: bool = False

    @property
    def iterations(self) -> int:
        return int(self.plays.sum())

    @property
    def span(self) -> float:
        """The range of returns: from the least one seen to the largest seen or promised."""
        least, largest, _ = self.seen
        return float(max(largest, self.promise) - least) if self.iterations else 0.0


@dataclasses.dataclass(frozen=True)
class SimGolf:
    """Play the most optimistic member of a class that holds `Q*`, and rule members out by resets.

    Each iteration runs the greedy policy of the member that promises most, draws `K` transitions from each
    pair on the way, and keeps the members `g` for which, at every layer, the sum over all visits of
    `(g_h(x, a) - mean(r + max_a' g_{h+1}(x', a')))^2` is small (Section 3 of Mhammedi, Foster and Rakhlin,
    2024). It stops once the mixture of those policies earns, on fresh episodes, within `epsilon` of that
    promise. `result.policy` is the mixture, and `result.best_policy` its best member.

    Args:
        q_class: functions `(obs, layer) -> [A]`, or a `Stacked` for a large class.
        product: let each layer take its own member, which gives `M ** H` functions for `H M^2` memory.
        epsilon: the accuracy of the mixture, as a share of the range of returns.
        num_samples: the paper's `K`. An outcome much rarer than `1 / K` can rule out `Q*` itself.
        beta: the paper's fixed bound on the sums, in squared reward units. By default the bound follows the
            noise that the draws themselves show.
        max_iterations: the most policies in the mixture, repeats included.
        eval_episodes: the fresh episodes for a score of the mixture, rounded up to a multiple of 256.

    >>> import jax, numpy as np, rvfs_envs, rvfs_jax as rvfs
    >>> env = rvfs_envs.make("random-mdp", horizon=3)
    >>> tables = np.random.default_rng(0).uniform(0, 3, (100, *env.rewards.shape))
    >>> tables[57] = env.solve().q
    >>> q_class = rvfs.Stacked(lambda table, obs, layer: table[layer, obs], tables)
    >>> result = rvfs.train(jax.random.key(0), env, SimGolf(q_class))
    >>> result.best_policy.params["member"].item(0)
    57
    """

    q_class: Members | Decoding
    product: bool = False
    epsilon: float = 0.1
    num_samples: int = 128
    beta: float | None = None
    max_iterations: int = 20_000
    eval_episodes: int = 1024

    def __post_init__(self) -> None:
        if not isinstance(self.q_class, Decoding):
            object.__setattr__(self, "q_class", as_members("q_class", self.q_class))
        elif self.product:
            raise ValueError("product is for a class that lists its members. Leave it out with decoders.")
        if not isinstance(self.product, bool):
            raise ValueError(f"product must be True or False, not {self.product!r}.")
        if not (isinstance(self.epsilon, numbers.Real) and 0 < self.epsilon < 1):
            raise ValueError(
                f"epsilon is a share of the range of returns, between 0 and 1, not {self.epsilon!r}."
            )
        if not (self.beta is None or (isinstance(self.beta, numbers.Real) and 0 <= self.beta < math.inf)):
            raise ValueError(f"beta must be None or a number of at least 0, not {self.beta!r}.")
        for name in ("num_samples", "max_iterations", "eval_episodes"):
            check_count(name, getattr(self, name))

    @classmethod
    def from_decoders(cls, decoders: Members, num_latents: int, **settings: Any) -> SimGolf:
        """SimGolf on `g_h(phi(x), a)`, for one of the decoders `phi` and any tables `g`.

        That class is infinite, so the search is relaxed: each cell `(phi(x), a)` gets an interval of its
        own in place of a share of one bound, and a decoder is dropped when its cells join states whose
        targets differ. `beta` bounds only that second sum. The theorem does not cover this.

        Args:
            decoders: functions from an observation to an int in `range(num_latents)`, or a `Stacked`.
            num_latents: the number of endogenous states.
            **settings: those of `SimGolf`.
        """
        return cls(Decoding(decoders, num_latents), **settings)

    def _space(self, sim: Simulator) -> VersionSpace:
        if isinstance(self.q_class, Decoding):
            return DecodedSpace(self.q_class, sim.horizon, sim.num_actions)
        return FiniteSpace(self.q_class, self.product, sim.horizon, sim.num_actions)

    def _policy(self, params: PyTree, ledger: Ledger, sim: Simulator) -> Policy:
        return Policy.of(ledger.key, sim, self._space(sim).family, params)

    def init(self, ledger: Ledger, sim: Simulator) -> dict[str, Any]:
        space, state = self._space(sim), jax.eval_shape(Simulator.init, sim, ledger.key)
        row = nbytes((state, jax.eval_shape(Simulator.observe, sim, state)))
        needed = space.bytes_needed(self.num_samples, self.max_iterations) + 8 * self.eval_episodes
        if (needed := needed + row * max(self.num_samples, kernels.STARTS)) > ledger.memory:
            raise ValueError(
                f"SimGolf could need {needed / 2**30:,.2f} GiB, past the memory limit of "
                f"{ledger.memory / 2**30:,.2f} GiB. Use a smaller class, or lower num_samples or "
                "max_iterations."
            )
        evidence = space.begin(jax.device_get(kernels.starts(ledger.next_key(), sim, space)))
        first = SimGolfState(
            evidence,
            None,
            np.zeros(0, np.int64),
            np.zeros(0),
            np.array([np.inf, -np.inf, 0]),
            np.array(np.inf),
        )
        return vars(first)

    def _upgraded(self, state: Any, ledger: Ledger, sim: Simulator) -> dict[str, Any]:
        """Today's form of a state from a checkpoint of format 1."""
        return vars(state)

    def step(self, state: dict[str, Any], ledger: Ledger, sim: Simulator) -> tuple[dict[str, Any], Info]:
        now = SimGolfState(**state)
        try:
            return state, self._step(now, ledger, sim)
        finally:
            state.update(vars(now))

    def _step(self, state: SimGolfState, ledger: Ledger, sim: Simulator) -> Info:
        blank = self._policy(None, ledger, sim)
        for _ in range(_STRIDE):
            if (optimist := self._optimist(state, sim)) is None:
                message = (
                    f"No member of the class fits: all were ruled out within {state.iterations} iterations. "
                    "Add one that holds Q*, or a decoder that recovers the state. If outcomes are rare or "
                    "noisy, raise num_samples" + ("." if self.beta is None else " or beta.")
                )
                report = self._score(state, blank, ledger, sim)[1] if state.iterations else None
                return Info("score", round=report, status=Status.NO_MEMBER_FITS, message=message)
            if not state.audits_left and state.iterations >= min(state.next_score, self.max_iterations):
                return self._judge(state, optimist, blank, ledger, sim)
            self._iterate(state, optimist, blank, ledger, sim)
        return Info("explore")

    def _optimist(self, state: SimGolfState, sim: Simulator) -> Optimist | None:
        error = self.epsilon * state.span / (4 * sim.horizon)
        allowance = Allowance(self.beta, error, max(state.span, state.seen[2]), self.num_samples)
        return self._space(sim).optimist(state.evidence, allowance)

    def _iterate(
        self, state: SimGolfState, optimist: Optimist, blank: Policy, ledger: Ledger, sim: Simulator
    ) -> None:
        """One episode with its resets. An audit's episode adds evidence, but no member to the mixture."""
        space, audit = self._space(sim), state.audits_left > 0
        ledger.spend("audit" if audit else "explore", sim.horizon * sim.round_up(self.num_samples + 1))
        policy = dataclasses.replace(blank, params=optimist.params)
        played = jax.device_get(
            kernels.episode(ledger.next_key(), sim, space, policy, np.bool_(audit), self.num_samples)
        )
        Fault.check_layers(played.faults, played.glimpses)
        space.update(state.evidence, played.summaries, played.live, self.num_samples)
        least, mean, largest = played.drawn.astype(np.float64).T
        state.seen[2] = max(state.seen[2], *(largest - least))
        if audit:
            state.audits_left -= 1
            return
        returns = [played.rewards.sum(dtype=np.float64), mean.sum()]
        state.seen[:2] = min(state.seen[0], *returns), max(state.seen[1], *returns)
        state.promise = np.array(min(float(state.promise), optimist.value))
        state.latest = _index_of(state, optimist.params)
        state.plays[state.latest] += 1
        state.earned[state.latest] += mean.sum()

    def _score(
        self, state: SimGolfState, blank: Policy, ledger: Ledger, sim: Simulator
    ) -> tuple[Score, dict[str, Any]]:
        """Score the mixture, and pick its best member from a shortlist, on fresh episodes."""
        batch = sim.round_up(_BATCH)

        def play(members: np.ndarray) -> np.ndarray:
            ledger.spend("score", batch * sim.horizon)
            policies = dataclasses.replace(blank, params=take(state.members, members))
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
            "values": self._space(sim).name,
            "iterations": state.iterations,
            "num_samples": self.num_samples,
        }
        return score, report

    def _judge(
        self, state: SimGolfState, optimist: Optimist, blank: Policy, ledger: Ledger, sim: Simulator
    ) -> Info:
        score, report = self._score(state, blank, ledger, sim)
        report["promised_return"] = optimist.value
        rounding = 1e-5 * abs(optimist.value)  # of float32
        tolerance = max(self.epsilon * state.span, rounding)
        close = abs(optimist.value - score.mean) + 2 * score.stderr <= tolerance
        status, message = None, ""
        if close and not state.audited:
            # A class without Q* can hold a member that is right about its own actions and no others.
            state.audits_left, state.audited = max(_STRIDE, 4 * sim.num_actions), True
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

    def outcome(self, state: dict[str, Any], ledger: Ledger, sim: Simulator) -> Outcome:
        return self._outcome(SimGolfState(**state), ledger, sim)

    def _outcome(self, state: SimGolfState, ledger: Ledger, sim: Simulator) -> Outcome:
        name = self._space(sim).name
        if not state.iterations:
            out = untrained(ledger, sim, name)
            members = dataclasses.replace(out.policy, params=to_device(np.asarray(out.policy.params)[None]))
            mixture = Mixture(members, to_device(np.ones(1, np.float32)))
            return out._replace(policy=mixture, planner=None, best_policy=out.policy)
        weights = to_device((state.plays / state.iterations).astype(np.float32))
        mixture = Mixture(self._policy(state.members, ledger, sim), weights)
        best = self._policy(
            take(state.members, state.latest if state.best is None else state.best), ledger, sim
        )
        note = f"The mixture has {len(state.plays):,} distinct members, from {state.iterations:,} iterations."
        warning = "With num_samples=1 a member is charged for the variance of its targets, so Q* can lose."
        return Outcome(mixture, None, name, best, (note,), (warning,) if self.num_samples == 1 else ())


def _index_of(state: SimGolfState, params: PyTree) -> int:
    """Where this policy is among the members. A new one is appended."""
    row = take(params, None)
    if state.members is not None:
        for rows in (slice(state.latest, state.latest + 1), slice(0, None)):
            equal = jax.tree.leaves(jax.tree.map(np.equal, take(state.members, rows), row))
            same = np.all([x.reshape(len(x), -1).all(1) for x in equal], 0)
            if same.any():
                return rows.start + int(same.argmax())
    state.members = row if state.members is None else concatenate([state.members, row])
    state.plays, state.earned = np.append(state.plays, 0), np.append(state.earned, 0)
    return len(state.plays) - 1
