"""Running the stream: long compiled chunks, scores on fresh episodes, the best policy, and when to stop.

A run is one or more periods, in each of which the learning rate falls to 0. Its state is a dict of JSON and
of arrays by name, so a checkpoint depends on no Python class.
"""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rvfs_jax.adaptation import background, donation, hidden
from rvfs_jax.adaptation.base import Info, Ledger, Outcome, OutOfStepsError, Status, untrained
from rvfs_jax.adaptation.scoring import Score, metrics, rescored, run_episodes
from rvfs_jax.learners import stream
from rvfs_jax.policies.base import Policy, observation_spec
from rvfs_jax.protocol import Fault, Simulator
from rvfs_jax.pytrees import by_name, from_names

SCHEMA = 1
VALUES = "Network"

_FIRST_PERIOD, LEAST_STEPS = 500_000, 3_000_000
"""Without a budget, periods double from the first. Once the least is spent, one with no rise is the last."""

_SCORING_SHARE, _MOST_SCORES, _LEAST_EPISODES, _MOST_EPISODES = 0.04, 8, 16, 4096

_WORSE = 2.5
"""A later policy has seen more data, so it is kept unless it is this many standard errors worse."""

_HIDDEN_SHARE = 16
"""The check for hidden state is made only if this many times its cost is left."""

_CHUNK_WORK, _MOST_ITERATIONS = 1 << 24, 32
"""A chunk reads about this many entries of observations on a CPU, so a signal waits seconds at most."""


def _chunk(learner: stream.Learner, key: Array, state: stream.State, count: Array) -> Any:
    """Up to `count` iterations, fewer after a fault. Keys follow the iteration, however chunks fall."""

    def step(carry: tuple[stream.State, Any]) -> tuple[stream.State, Any]:
        state, info = learner.step(jax.random.fold_in(key, carry[0].iteration), carry[0])
        return state, (info.fault, info.fault_layer.astype(jnp.int32), info.fault_observation)

    end = state.iteration + count
    first = state, (jnp.int32(0), jnp.int32(0), jnp.zeros(Fault.SHOWN + 1, jnp.float32))
    return jax.lax.while_loop(lambda c: (c[0].iteration < end) & (c[1][0] == Fault.NONE), step, first)


@jax.jit
def _estimate(key: Array, sim: Simulator, planner: Any) -> Array:
    """The mean value of some start states, under the head that the policy follows."""
    starts = jax.vmap(sim.init)(jax.random.split(key, _LEAST_EPISODES * 4))
    return jax.vmap(lambda x: planner.value(sim.observe(x), 0, sim.legal(x)))(starts).mean()


def better(score: Score, other: Score, errors: float) -> bool:
    """Whether `score` leads by more than this many standard errors."""
    return score.mean - other.mean > errors * math.hypot(score.stderr, other.stderr)


@dataclasses.dataclass(frozen=True)
class Stream:
    """The stream schedule, as an algorithm for the host loop. `resets` and `shared_key` serve ablations."""

    epsilon: float = 0.02
    core_size: int | None = None
    resets: bool = True
    shared_key: bool = True

    def _learner(self, state: dict[str, Any], sim: Simulator) -> stream.Learner:
        return stream.Learner(sim, stream.Config(**state["config"]))

    def init(self, ledger: Ledger, sim: Simulator) -> dict[str, Any]:
        steps = ledger.remaining if ledger.patient else min(ledger.remaining, LEAST_STEPS)
        config = stream.configure(ledger.key, sim, steps, ledger.memory, self.core_size)
        return {
            "schema": SCHEMA,
            "config": dataclasses.asdict(
                dataclasses.replace(config, resets=self.resets, shared_key=self.shared_key)
            ),
            "arrays": None,  # the learner's state
            "key": None,
            "iteration": 0,
            "period": None,
            "periods": 0,
            "began": ledger.steps,
            "best": None,  # the policy's arrays, and its score
            "rose": True,  # in the last period
            "hidden": False,  # the observation has proved to hide state
        }

    def step(self, state: dict[str, Any], ledger: Ledger, sim: Simulator) -> tuple[dict[str, Any], Info]:
        if state["schema"] != SCHEMA:
            raise ValueError("This run's checkpoint is from a newer rvfs-jax. Upgrade rvfs-jax to resume it.")
        learner, period = self._learner(state, sim), state["period"]
        if period is None:
            return state, self._begin_period(state, ledger, learner)
        # Scores often cost less than their most, and what they leave goes to learning.
        held_back = period["episodes"] * sim.horizon * (1 if state["best"] is None else 2)  # for a rematch
        spare = min(period["limit"], ledger.max_steps) - ledger.steps - held_back
        end = state["iteration"] + max(spare // learner.config.batch, 0)
        share = (period["scored"] + 1) / period["scores"]
        due = period["first"] + math.ceil(share * (end - period["first"])) - state["iteration"]
        if due > 0:
            return state, self._learn(state, ledger, learner, due, end)
        return state, self._score(state, ledger, learner, last=end == state["iteration"])

    def _begin_period(self, state: dict[str, Any], ledger: Ledger, learner: stream.Learner) -> Info:
        sim, spent, steps = learner.sim, ledger.steps - state["began"], ledger.remaining
        if not ledger.patient:
            if not state["rose"] and ledger.steps >= LEAST_STEPS:
                message = (
                    "The return has stopped rising. The stream cannot tell whether a better policy exists: "
                    "to look further, set max_steps (--max-steps)."
                )
                return Info("stream", status=Status.STALLED, message=message)
            wanted = max(_FIRST_PERIOD, 4 * _LEAST_EPISODES * sim.horizon) << state["periods"]
            steps = steps if steps < 2 * wanted else wanted
        whole = _SCORING_SHARE * steps / sim.horizon  # the episodes that scores may take
        scores = int(np.clip(whole // _LEAST_EPISODES, 1, _MOST_SCORES))
        least = np.clip(steps // (8 * sim.horizon), 2, _LEAST_EPISODES)
        episodes = sim.round_up(1 << int(np.clip(whole // scores, least, _MOST_EPISODES)).bit_length() - 1)
        # A period too short to lower the rate again would only disturb the policy.
        if steps < max(episodes * sim.horizon + learner.config.batch, spent // 50):
            if not state["periods"]:
                raise OutOfStepsError
            message = (
                f"The stream trained to the end of its budget of {ledger.max_steps:,} simulator steps. "
                "To train for longer, raise max_steps (--max-steps)."
            )
            return Info("stream", status=Status.STEP_BUDGET, message=message)
        if state["arrays"] is None:
            state["arrays"] = by_name(learner.init(ledger.next_key()))
            state["key"] = ledger.next_key()
        state["period"] = {
            "first": state["iteration"],
            "limit": ledger.steps + steps,
            "scores": scores,
            "scored": 0,
            "episodes": episodes,
            "to_beat": state["best"] and state["best"]["score"],
        }
        return Info("stream")

    def _arrays(self, state: dict[str, Any], ledger: Ledger, learner: stream.Learner) -> stream.State:
        return from_names(jax.eval_shape(stream.Learner.init, learner, ledger.key), state["arrays"])

    def _learn(
        self, state: dict[str, Any], ledger: Ledger, learner: stream.Learner, due: int, end: int
    ) -> Info:
        sim, batch = learner.sim, learner.config.batch
        now = self._arrays(state, ledger, learner)
        most = _CHUNK_WORK * (1 if jax.default_backend() == "cpu" else 256)
        most //= batch * sum(math.prod(shape) for shape, _ in observation_spec(ledger.key, sim))
        count = (
            1 if getattr(sim.env.value, "host", False) else int(np.clip(most, 1, min(due, _MOST_ITERATIONS)))
        )
        now = sim.replicated(now._replace(period=jnp.array([state["period"]["first"], end], jnp.int32)))
        chunk, *arguments = donation.call_of(_chunk, state["key"], learner, now, np.int32(count))
        background.prepare((chunk, *arguments))
        now, fault = chunk(*arguments)
        iteration, (code, layer, glimpse), size = jax.device_get((now.iteration, fault, now.core.size))
        ledger.spend("stream", (int(iteration) - state["iteration"]) * batch)
        state["arrays"], state["iteration"] = by_name(now), int(iteration)
        Fault.check(code, int(layer), glimpse)
        return Info("stream", core_pairs=int(size))

    def _score(self, state: dict[str, Any], ledger: Ledger, learner: stream.Learner, last: bool) -> Info:
        now, period = self._arrays(state, ledger, learner), state["period"]
        policy = learner.policy(now)
        score = Score.of(run_episodes(ledger, learner.sim, policy, period["episodes"]).returns)
        if (
            not state["periods"]
            and not period["scored"]
            and ledger.remaining > _HIDDEN_SHARE * hidden.MOST_STEPS
        ):
            places = jax.device_get(now.walkers.places)
            state["hidden"] = hidden.hides_state(ledger, learner.sim, places.state, places.layer)
        kept = state["best"] is None or not self._stays_best(
            state["best"], policy, score, ledger, learner.sim
        )
        if kept:
            # A copy, since the next chunk takes the buffers.
            arrays = jax.tree.map(np.array, by_name(policy.params))
            state["best"] = {"arrays": arrays, "score": list(score)}
        period["scored"] = min(period["scored"] + 1, period["scores"] - 1)
        if last:
            best, before = Score(*state["best"]["score"]), period["to_beat"] and Score(*period["to_beat"])
            least = self.epsilon / 4 * abs(best.mean)
            state["rose"] = not before or (better(best, before, 1) and best.mean - before.mean > least)
            state["period"], state["periods"] = None, state["periods"] + 1
        layers = np.asarray(now.core.places.layer)[np.asarray(now.core.used)]
        estimate = _estimate(ledger.next_key(), learner.sim, learner.planner(policy))
        record = metrics(
            score,
            schedule="stream",
            values=VALUES,
            best=kept,
            value_estimate=float(estimate),
            core_pairs=np.bincount(layers, minlength=learner.sim.horizon).tolist(),
            core_size=learner.config.core_size,
            core_capacity=learner.config.core_size,
            num_samples=1,
        )
        return Info("score", core_pairs=len(layers), round=record)

    def _stays_best(self, best: Any, like: Policy, rival: Score, ledger: Ledger, sim: Simulator) -> bool:
        """Whether the best policy still leads this score, once it has played fresh episodes."""
        if better(Score(*best["score"]), rival, _WORSE) and ledger.remaining >= rival.episodes * sim.horizon:
            policy = dataclasses.replace(like, params=sim.replicated(from_names(like.params, best["arrays"])))
            best["score"] = list(rescored(Score(*best["score"]), ledger, sim, policy, 1, rival.episodes))
        return better(Score(*best["score"]), rival, _WORSE)

    def recent(self, state: dict[str, Any], ledger: Ledger, sim: Simulator) -> Score:
        """The best score or, if they are more, the recent episodes of the trials."""
        trials = jax.device_get(self._arrays(state, ledger, self._learner(state, sim)).trials)
        episodes, mean, variance = (float(x[trials.chosen]) for x in trials[:3])
        score = Score(*state["best"]["score"])
        return (
            Score(mean, math.sqrt(variance / episodes), int(episodes)) if episodes > score.episodes else score
        )

    def outcome(self, state: dict[str, Any], ledger: Ledger, sim: Simulator) -> Outcome:
        if not state["iteration"]:
            return untrained(ledger, sim, VALUES)._replace(schedule="stream")
        learner = self._learner(state, sim)
        policy = learner.policy(self._arrays(state, ledger, learner))
        if state["best"] is not None:
            policy = dataclasses.replace(policy, params=from_names(policy.params, state["best"]["arrays"]))
        policy = jax.tree.map(jnp.array, policy)
        notes = (policy.family.value.describe(policy.params),)
        said: Any = {"notes": notes, "warnings": (hidden.WARNING,) * state.get("hidden", False)}
        return Outcome(policy, learner.planner(policy), VALUES, schedule="stream", **said)
