"""Running the stream: long compiled chunks, scores on fresh episodes, the best policy, and when to stop.

A run is one or more periods, in each of which the learning rate falls to 0. Its state is a dict of JSON and
of arrays by name, so a checkpoint depends on no Python class.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rvfs_jax.driver import comparing, hidden, inheritance
from rvfs_jax.driver.base import Info, Ledger, Outcome, OutOfStepsError, Searches, Status, untrained
from rvfs_jax.driver.compiling import Program
from rvfs_jax.driver.scoring import Score, metrics
from rvfs_jax.driver.steps import advance, raise_fault
from rvfs_jax.learners import stream
from rvfs_jax.learners.stream.loss import Losses
from rvfs_jax.policies.base import Policy, observation_spec
from rvfs_jax.protocol import Simulator
from rvfs_jax.pytrees import by_name, from_names, take

SCHEMA = 6
VALUES = "Network"

_FIRST_PERIOD, LEAST_STEPS = 500_000, 3_000_000
"""Without a budget, periods double from the first. Once the least is spent, one with no rise is the last."""

_SCORING_SHARE, _CURVE_POINTS, _LEAST_EPISODES, _MOST_EPISODES = 0.04, 10, 16, 4096
"""A point on the curve may have just two episodes. A period's last score, and a rematch, get the least."""

_OTHER_DITHERS, _DITHER_SHARE, _DITHER_SCORES = (0.0, 1.0), 0.03, 8
"""A period's last policy also plays at these temperatures, for up to this share of its steps."""

_HIDDEN_SHARE = 16
"""The check for hidden state is made only if this many times its cost is left."""

_CHUNK_WORK = 1 << 24
"""A chunk reads about this many entries of observations on a CPU, so a signal waits seconds at most."""


@functools.partial(Program, brief=True)
def _estimate(key: Array, sim: Simulator, policy: Policy) -> Array:
    """The mean value of some start states."""
    starts = jax.vmap(sim.init)(jax.random.split(key, _LEAST_EPISODES * 4))
    values: Any = jax.vmap(lambda x: policy.value_of(sim.observe(x), jnp.int32(0), sim.legal(x)))(starts)
    return values.mean()


def _core_layers(arrays: dict[str, Any]) -> np.ndarray:
    """The layer of each state in the core sets of all devices."""
    found = []
    for core in ("paths", "far"):
        layers, sizes = (np.asarray(arrays[f"shards/{core}/{name}"]) for name in ("entries/layer", "size"))
        found.append(layers[np.arange(layers.shape[-1]) < sizes[..., None]])
    return np.concatenate(found)


def _best_dither(
    ledger: Ledger, sim: Simulator, policy: Policy, others: tuple[float, ...], batches: int, episodes: int
) -> tuple[Policy, Score]:
    """The policy and its score; or its best at the `others` temperatures, if one is shown better."""
    dithers = [x for x in others if x != float(policy.params["dither"])]
    policies = sim.replicated([policy, *map(policy.with_temperature, dithers)])
    ledger.reserve(len(policies) * episodes * sim.horizon)
    returns = comparing.side_by_side(ledger, sim, policies, batches, episodes)
    with np.errstate(invalid="ignore"):  # Between infinite returns no gain is shown.
        gains = [Score.of(x - returns[0]) for x in returns]
    chosen = int(np.argmax([gain.mean if comparing.shown(gain) else 0 for gain in gains]))
    return policies[chosen], Score.of(returns[chosen])


def _no_path(config: dict[str, Any]) -> str:
    return (
        "No search found a path that beat the policy. If a better reward may be within reach, widen the "
        f"beam from {config['beam']} (beam, --beam), hold each action for longer than {max(config['holds'])} "
        "steps if the body is heavy (hold, --hold), or give searches more steps (search_share, "
        "--search-share). If not, save their steps with search=False (--no-search)."
    )


def _unlearnt_paths(state: dict[str, Any]) -> list[str]:
    """A warning, if recent paths lead the policy by more than all of its return, and beyond its spread."""
    if not (state["arrays"] and state["best"] and state["searches"][1]):
        return []
    worth, mean, deviation = (
        float(state["arrays"][f"schedule/{name}"])
        for name in ("path_worth", "recent/mean", "recent/deviation")
    )
    mean = max(mean, Score(*state["best"]["score"]).mean)
    if worth - mean <= max(abs(mean), 3 * deviation):
        return []
    return [
        f"Searches found paths that return about {worth:.4g}, and the policy returns {mean:.4g}. It has not "
        "learnt them. Raise max_steps (--max-steps) or search_share (--search-share), lengthen the horizon "
        "if they take nearly all of it, and check that the observation shows what they depend on."
    ]


def has_rare_losses(state: stream.State, horizon: int) -> bool:
    """Whether a few losses outweigh a whole episode's gains.

    A policy that nearly always reaches a goal has no gains left, and to miss that goal is no such loss.
    """
    moments = state.model.moments
    return bool(0 < moments.gains * horizon < moments.losses and state.schedule.path_peak < moments.losses)


def beats_random_play(state: dict[str, Any], ledger: Ledger) -> bool:
    """By the best score or, if they are more, by the environments' recent episodes."""
    if state["rare_losses"] or ledger.random is None:  # Random play may well have met no such loss.
        return True
    score, arrays = Score(*state["best"]["score"]), state["arrays"]
    if arrays and arrays.get("schedule/recent/episodes", 0) > score.episodes:
        episodes, mean, deviation = (
            float(arrays[f"schedule/recent/{name}"]) for name in ("episodes", "mean", "deviation")
        )
        score = Score(mean, deviation / math.sqrt(episodes), int(episodes))
    return comparing.leads(score, Score(*ledger.random))


@dataclasses.dataclass(frozen=True)
class Periods:
    """The stream as an algorithm for the host loop."""

    settings: Any  # a `Stream`

    def _sizes(self, ledger: Ledger, sim: Simulator) -> dict[str, Any]:
        steps = ledger.remaining if ledger.patient else min(ledger.remaining, LEAST_STEPS)
        return dataclasses.asdict(self.settings.configure(ledger.key, sim, steps, ledger.memory))

    def _learner(self, state: dict[str, Any], sim: Simulator, baseline: Any = None) -> stream.Learner:
        return self.settings.learner(sim, stream.Config(**state["config"]), baseline)

    def init(self, ledger: Ledger, sim: Simulator) -> dict[str, Any]:
        return {
            "schema": SCHEMA,
            "config": self._sizes(ledger, sim),
            "arrays": None,  # the learner's state
            "inherited": None,  # the arrays of a policy that a new learner is to go on from
            "key": None,
            "iteration": 0,
            "period": None,
            "periods": 0,
            "began": ledger.steps,
            "best": None,  # the policy's arrays, and its score
            "rose": True,  # in the last period
            "hidden": False,  # the observation has proved to hide state
            "searches": [0, 0, 0],
            "diverged": 0,
            "losses": None,  # of the latest chunk that learnt
            "spent_budget": None,  # the one that a period was planned to use up
            "rare_losses": False,  # at some score, they outweighed a whole episode's gains
            "kept_back": 0,  # steps of the budget that it leaves to its caller
        }

    def _upgrade(self, state: dict[str, Any], ledger: Ledger, sim: Simulator) -> None:
        """An earlier learner's history and best policy stay, and a new period begins."""
        if state["schema"] > SCHEMA:
            raise ValueError("This run's checkpoint is from a newer rvfs-jax. Upgrade rvfs-jax to resume it.")
        if state["schema"] < SCHEMA:
            kept = {
                name: state[name]
                for name in ("periods", "began", "best", "hidden", "searches", "rare_losses")
                if name in state
            }
            state.update(self.init(ledger, sim) | kept | {"inherited": inheritance.policy_of(state)})

    def step(
        self, state: dict[str, Any], ledger: Ledger, sim: Simulator, baseline: Any = None
    ) -> tuple[dict[str, Any], Info]:
        self._upgrade(state, ledger, sim)
        learner = self._learner(state, sim, baseline)
        if not (state["periods"] or state["period"]) and isinstance(baseline, Policy):
            state["inherited"] = state["inherited"] or inheritance.weights_of(baseline, learner, ledger.key)
        info = self._advance(state, ledger, learner)
        size = 0 if state["arrays"] is None else len(_core_layers(state["arrays"]))
        return state, info._replace(core_pairs=size, searches=Searches(*state["searches"]))

    def _advance(self, state: dict[str, Any], ledger: Ledger, learner: stream.Learner) -> Info:
        if (period := state["period"]) is None:
            return self._begin_period(state, ledger, learner)
        # Scores often cost less than their most, and what they leave goes to learning.
        rematch = 2 * (state["best"] is not None)
        plays = period["repeats"] * (max((1 + len(_OTHER_DITHERS)) * period["batches"], 1) + rematch)
        limit = min(period["limit"], ledger.max_steps - ledger.kept_back - state["kept_back"])
        spare = limit - ledger.steps - plays * period["episodes"] * learner.sim.horizon
        end = state["iteration"] + max(spare // learner.config.batch, 0)
        share = (period["scored"] + 1) / period["scores"]
        due = period["first"] + math.ceil(share * (end - period["first"])) - state["iteration"]
        if due > 0:
            return self._learn(state, ledger, learner, due, end)
        return self._score(state, ledger, learner, last=end == state["iteration"])

    def _begin_period(self, state: dict[str, Any], ledger: Ledger, learner: stream.Learner) -> Info:
        sim, spent, steps = learner.sim, ledger.steps - state["began"], ledger.remaining - state["kept_back"]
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
        most = steps // max(8 * sim.horizon, 2 * learner.config.batch)  # Scores take a quarter at the most.
        scores = int(np.clip(most, 1, self.settings.curve_points or _CURVE_POINTS))
        least = (
            1
            << int(np.clip(steps // (8 * sim.horizon), 2, 4 if sim.endless else _LEAST_EPISODES)).bit_length()
            - 1
        )
        episodes = sim.round_up(1 << int(np.clip(whole // scores, 2, _MOST_EPISODES)).bit_length() - 1)
        repeats = -(-least // episodes)
        # A period too short to lower the rate again would only disturb the policy.
        if state["spent_budget"] == ledger.max_steps or steps < max(
            repeats * episodes * sim.horizon + learner.config.batch, spent // 50
        ):
            if not (state["periods"] or state["best"]):
                raise OutOfStepsError
            message = (
                f"The stream trained to the end of its budget of {ledger.max_steps:,} simulator steps. "
                "To train for longer, raise max_steps (--max-steps)."
            )
            return Info("stream", status=Status.STEP_BUDGET, message=message)
        self._resize(state, ledger, sim)
        if state["arrays"] is None:
            resized = dataclasses.replace(learner, config=stream.Config(**state["config"]))
            state["arrays"] = by_name(inheritance.begin(ledger.next_key(), resized, state["inherited"]))
            state["key"] = ledger.next_key()
        batches = int(_DITHER_SHARE * steps / ((1 + len(_OTHER_DITHERS)) * repeats * episodes * sim.horizon))
        state["spent_budget"] = ledger.max_steps if ledger.patient else None
        state["period"] = {
            "first": state["iteration"],
            "limit": ledger.steps + steps,
            "scores": scores,
            "scored": 0,
            "episodes": episodes,
            "repeats": repeats,
            "batches": min(batches, _DITHER_SCORES) * (not sim.endless),
            "to_beat": state["best"] and state["best"]["score"],
        }
        return Info("stream")

    def _resize(self, state: dict[str, Any], ledger: Ledger, sim: Simulator) -> None:
        """A run whose budget has been raised may have outgrown its sizes. Then only its policy goes on."""
        sizes, old = self._sizes(ledger, sim), state["config"]
        wider = any(sizes[name] > old[name] for name in ("envs", "length"))
        if wider or sizes["core_size"] > 2 * old["core_size"]:
            state["inherited"] = inheritance.policy_of(state)
            state.update(config=sizes, arrays=None, iteration=0)

    def _arrays(self, state: dict[str, Any], ledger: Ledger, learner: stream.Learner) -> stream.State:
        return from_names(jax.eval_shape(stream.Learner.init, learner, ledger.key), state["arrays"])

    def _learn(
        self, state: dict[str, Any], ledger: Ledger, learner: stream.Learner, due: int, end: int
    ) -> Info:
        sim, batch = learner.sim, learner.config.batch
        now = self._arrays(state, ledger, learner)
        most = _CHUNK_WORK * (256 if learner.config.accelerated else 1)
        most //= batch * sum(math.prod(shape) for shape, _ in observation_spec(ledger.key, sim))
        count = 1 if getattr(sim.env.value, "host", False) else int(np.clip(most, 1, due))
        now = learner.placed(now._replace(period=np.array([state["period"]["first"], end], np.int32)))  # type: ignore[arg-type]
        now, infos = advance(state["key"], learner, now, state["iteration"], count)
        if jax.process_count() > 1:  # The leader alone writes checkpoints, so it must hold every shard.
            now = sim.replicated(now)
        counts = [int(infos[name].sum(dtype=np.int64)) for name in ("searches", "paths", "search_steps")]
        steps, calls = (
            int(infos[name].sum(dtype=np.int64)) for name in ("simulator_steps", "simulator_calls")
        )
        ledger.spend("stream", steps - counts[2], calls)
        if counts[2]:
            ledger.spend("search", counts[2], calls=0)  # They shared the environments' calls.
        state.update(arrays=by_name(now), iteration=int(now.iteration))
        state["searches"] = [old + new for old, new in zip(state["searches"], counts, strict=True)]
        state["diverged"] += int(infos["diverged"].sum())
        if (learnt := infos["updates"] > 0).any():
            state["losses"] = {name: float(infos[name][learnt].mean()) for name in Losses._fields}
        raise_fault(infos)
        return Info("stream")

    def _score(self, state: dict[str, Any], ledger: Ledger, learner: stream.Learner, last: bool) -> Info:
        now, period = self._arrays(state, ledger, learner), state["period"]
        state["rare_losses"] |= has_rare_losses(now, learner.sim.horizon)
        # A few episodes would likely miss such losses, and so prefer a policy that risks them.
        trusted, policy = not state["rare_losses"], learner.policy(now)
        free = self.settings.temperature is None
        if free and not trusted:
            policy = policy.with_temperature(0)
        others = _OTHER_DITHERS if last and free and trusted and period["batches"] else ()
        batches = max(period["batches"], 1) * period["repeats"] if last else 1
        policy, score = _best_dither(ledger, learner.sim, policy, others, batches, period["episodes"])
        if (
            not state["periods"]
            and not period["scored"]
            and ledger.remaining > _HIDDEN_SHARE * hidden.MOST_STEPS
        ):
            rows = jax.device_get(learner.sim.replicated(now.shards.batch.rows))
            states, layers = take((rows.state, rows.layer), () if learner.sim.mesh is None else 0)
            state["hidden"] = hidden.hides_state(
                ledger, learner.sim, states, layers * (not learner.sim.endless)
            )
        best = state["best"] and inheritance.as_policy(ledger.key, learner, state["best"]["arrays"])
        kept = (
            best is None
            or not trusted
            or not comparing.stays_best(
                ledger,
                learner.sim,
                state["best"],
                (best, policy),
                score,
                period["repeats"],
                period["episodes"],
            )
        )
        if kept:
            # A copy, since the next chunk takes the buffers.
            arrays = jax.tree.map(np.array, by_name(policy.params))
            state["best"] = {"arrays": arrays, "score": list(score)}
        period["scored"] = min(period["scored"] + 1, period["scores"] - 1)
        if last:
            best, before = Score(*state["best"]["score"]), period["to_beat"] and Score(*period["to_beat"])
            least = self.settings.epsilon / 4 * abs(best.mean)
            state["rose"] = not before or best.mean - before.mean > max(least, best.stderr)
            state["period"], state["periods"] = None, state["periods"] + 1
        endless = learner.sim.endless
        layers = _core_layers(state["arrays"]) * (not endless)
        capacity = learner.config.devices * (learner.config.core_size + learner.config.far_size)
        record = metrics(
            score,
            schedule="stream",
            values=VALUES,
            best=kept,
            value_estimate=None if endless else float(_estimate(ledger.next_key(), learner.sim, policy)),
            core_pairs=np.bincount(layers, minlength=1 if endless else learner.sim.horizon).tolist(),
            core_size=capacity,
            core_capacity=capacity,
            num_samples=1,
            **dict(zip(("searches", "paths", "search_steps"), state["searches"], strict=True)),
            **(state["losses"] or {}),
        )
        return Info("score", round=record)

    def outcome(self, state: dict[str, Any], ledger: Ledger, sim: Simulator) -> Outcome:
        self._upgrade(state := dict(state), ledger, sim)
        if (arrays := inheritance.policy_of(state)) is None:
            return untrained(ledger, sim, VALUES)._replace(schedule="stream")
        policy = inheritance.as_policy(ledger.key, self._learner(state, sim), arrays)
        notes, warnings = [policy.family.value.describe(policy.params)], [hidden.WARNING] * state["hidden"]
        if (searches := Searches(*state["searches"])).made:
            read = 'the state; to forbid that, set sees="observation" (--sees observation)'
            read = "only observations" if self.settings.sees == "observation" else read
            notes.append(f"It made {searches.text(ledger.steps)}. They read {read}.")
            warnings += _unlearnt_paths(state)
            if not searches.found:  # That is no cause for alarm where the policy has learnt without them.
                (notes if beats_random_play(state, ledger) else warnings).append(_no_path(state["config"]))
        elif state["config"]["search_share"] != 0 and not (state["config"]["slots"] or sim.endless):
            warnings.append(
                "A search would not fit in memory, so there was none. Raise memory (--memory-gib)."
            )
        if state["diverged"]:
            warnings.append(
                f"The weights stopped being finite in {state['diverged']:,} iterations, which were undone. "
                "The policy is the best one so far. Look for rewards near the limit of float32, 3.4e38."
            )
        return Outcome(
            policy,
            self._learner(state, sim).planner(policy),
            VALUES,
            None,
            tuple(notes),
            tuple(warnings),
            "stream",
        )
