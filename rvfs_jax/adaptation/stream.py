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

from rvfs_jax.adaptation import background, donation, hidden, inheritance
from rvfs_jax.adaptation.base import Info, Ledger, Outcome, OutOfStepsError, Searches, Status, untrained
from rvfs_jax.adaptation.scoring import Score, better, metrics, returns_on
from rvfs_jax.checks import check_choice, check_count, check_epsilon
from rvfs_jax.kernels.search import Sees
from rvfs_jax.learners import stream
from rvfs_jax.policies.base import Policy, observation_spec
from rvfs_jax.protocol import Fault, Simulator
from rvfs_jax.pytrees import by_name, from_names

SCHEMA = 3
VALUES = "Network"

_FIRST_PERIOD, LEAST_STEPS = 500_000, 3_000_000
"""Without a budget, periods double from the first. Once the least is spent, one with no rise is the last."""

_SCORING_SHARE, _CURVE_POINTS, _LEAST_EPISODES, _MOST_EPISODES = 0.04, 10, 16, 4096
"""A point on the curve may have just two episodes. A period's last score, and a rematch, get the least."""

_WORSE = 2.5
"""A later policy has seen more data, so it is kept unless it is this many standard errors worse."""

_OTHER_DITHERS, _DITHER_SHARE, _DITHER_SCORES = (0.0, 1.0), 0.03, 8
"""A period's last policy also plays at these temperatures, for up to this share of its steps."""

_HIDDEN_SHARE = 16
"""The check for hidden state is made only if this many times its cost is left."""

_CHUNK_WORK, _MOST_ITERATIONS = 1 << 24, 32
"""A chunk reads about this many entries of observations on a CPU, so a signal waits seconds at most."""

_SUMS = "simulator_steps", "searches", "paths", "search_steps", "diverged"


def _chunk(learner: stream.Learner, key: Array, state: stream.State, count: Array) -> Any:
    """Up to `count` iterations, fewer after a fault. Keys follow the iteration, however chunks fall."""

    def step(carry: tuple[stream.State, stream.Info]) -> tuple[stream.State, stream.Info]:
        state, info = learner.step(jax.random.fold_in(key, carry[0].iteration), carry[0])
        return state, info._replace(**{name: getattr(info, name) + getattr(carry[1], name) for name in _SUMS})

    end, first = state.iteration + count, (state, stream.Info.zeros())
    return jax.lax.while_loop(lambda c: (c[0].iteration < end) & (c[1].fault == Fault.NONE), step, first)


@jax.jit
def _estimate(key: Array, sim: Simulator, planner: Any) -> Array:
    """The mean value of some start states."""
    starts = jax.vmap(sim.init)(jax.random.split(key, _LEAST_EPISODES * 4))
    return jax.vmap(lambda x: planner.value(sim.observe(x), 0, sim.legal(x)))(starts).mean()


def _best_dither(
    ledger: Ledger, sim: Simulator, policy: Policy, others: tuple[float, ...], batches: int, episodes: int
) -> tuple[Policy, Score]:
    """The policy and its score; or its best at the `others` temperatures, if one leads by a standard error.

    All play the same `batches` of fresh episodes, so that their luck cancels.
    """
    keys = [ledger.next_key() for _ in range(batches)]
    dithers = [policy.params["dither"], *(sim.replicated(np.float32(x)) for x in others)]
    policies = [dataclasses.replace(policy, params=policy.params | {"dither": x}) for x in dithers]
    returns = [returns_on(keys, ledger, sim, x, episodes) for x in policies]
    leads = [Score.of(x - returns[0]) for x in returns]
    chosen = int(np.argmax([lead.mean * (lead.mean > lead.stderr) for lead in leads]))
    return policies[chosen], Score.of(returns[chosen])


def _stays_best(
    best: dict[str, Any],
    pair: tuple[Policy, Policy],
    rival: Score,
    ledger: Ledger,
    sim: Simulator,
    period: dict[str, Any],
) -> bool:
    """Whether the earlier of two policies leads by its score, and again when both play the same episodes."""
    if not better(Score(*best["score"]), rival, _WORSE):
        return False
    if ledger.remaining < 2 * period["repeats"] * period["episodes"] * sim.horizon:
        return True
    keys = [ledger.next_key() for _ in range(period["repeats"])]
    earlier, later = (returns_on(keys, ledger, sim, sim.replicated(x), period["episodes"]) for x in pair)
    best["score"], lead = list(Score.of(earlier)), Score.of(earlier - later)  # Its first score was lucky.
    return lead.mean > 2 * lead.stderr


@dataclasses.dataclass(frozen=True, kw_only=True)
class Stream:
    """Search for paths, and train one actor for all layers on them and on its own returns.

    It suits simulators in which no state is met twice. `RVFS(schedule="stream")` is `Stream()`.

    Args:
        search: False never searches. By default the run decides how much to.
        sees: "observation" forbids the search to read the simulator's state, which by default it does.
        shared_key: False gives every walker starts and keys of its own. With `search=False` too, the run
            learns without resets.
        core_size: the most steps of paths to keep.
        epsilon: with no budget, a rise in the return of a quarter of this share counts as none.
        curve_points: how often the policy is scored on fresh episodes; by default 10 times in a budget.
    """

    search: bool | None = None
    sees: Sees | None = None
    shared_key: bool | None = None
    core_size: int | None = None
    epsilon: float = 0.02
    curve_points: int | None = None

    def __post_init__(self) -> None:
        check_choice("search", self.search, (True, False, None))
        check_choice("sees", self.sees, ("state", "observation", None))
        check_choice("shared_key", self.shared_key, (True, False, None))
        check_epsilon(self.epsilon)
        if self.curve_points is not None:
            check_count("curve_points", self.curve_points, 10_000, usual=50)
        if self.core_size is not None:
            check_count("core_size", self.core_size, 1 << 30)

    def configure(self, key: Array, sim: Simulator, steps: int, memory: int) -> stream.Config:
        """The sizes for a run of `steps`, with these settings."""
        config = stream.configure(key, sim, steps, memory, self.core_size and int(self.core_size))
        config = dataclasses.replace(
            config, sees=self.sees or "state", shared_key=self.shared_key is not False
        )
        return dataclasses.replace(config, beam=0, core_size=1) if self.search is False else config

    def _sizes(self, ledger: Ledger, sim: Simulator) -> dict[str, Any]:
        steps = ledger.remaining if ledger.patient else min(ledger.remaining, LEAST_STEPS)
        return dataclasses.asdict(self.configure(ledger.key, sim, steps, ledger.memory))

    def _learner(self, state: dict[str, Any], sim: Simulator) -> stream.Learner:
        return stream.Learner(sim, stream.Config(**state["config"]))

    def init(self, ledger: Ledger, sim: Simulator) -> dict[str, Any]:
        return {
            "schema": SCHEMA,
            "config": self._sizes(ledger, sim),
            "arrays": None,  # the learner's state
            "inherited": None,  # the arrays of a policy that a new learner is to go on from
            "key": None,
            "iteration": 0,
            "owed": 0,
            "period": None,
            "periods": 0,
            "began": ledger.steps,
            "best": None,  # the policy's arrays, and its score
            "rose": True,  # in the last period
            "hidden": False,  # the observation has proved to hide state
            "searches": [0, 0, 0],
            "diverged": 0,
            "spent_budget": None,  # the one that a period was planned to use up
            "rare_losses": False,  # at some score, they outweighed a whole episode's gains
            "kept_back": 0,  # steps of the budget that it leaves to its caller
        }

    def _upgrade(self, state: dict[str, Any], ledger: Ledger, sim: Simulator) -> None:
        """Schema 1's learner had no actor. Its history and its best policy stay, and a new period begins."""
        if state["schema"] > SCHEMA:
            raise ValueError("This run's checkpoint is from a newer rvfs-jax. Upgrade rvfs-jax to resume it.")
        if state["schema"] == 2:
            added = {f"model/moments/{name}": np.float32(0) for name in ("gains", "doubt")}
            state.update(schema=SCHEMA, spent_budget=None, rare_losses=False, kept_back=0)
            state["arrays"] = state["arrays"] and state["arrays"] | added
            state["period"] = state["period"] and state["period"] | {"repeats": 1}
        if state["schema"] == 1:
            kept = {name: state[name] for name in ("periods", "began", "best", "hidden") if name in state}
            state.update(self.init(ledger, sim) | kept | {"inherited": inheritance.policy_of(state)})

    def step(self, state: dict[str, Any], ledger: Ledger, sim: Simulator) -> tuple[dict[str, Any], Info]:
        self._upgrade(state, ledger, sim)
        info = self._advance(state, ledger, self._learner(state, sim))
        size = 0 if state["arrays"] is None else int(state["arrays"]["core/size"])
        return state, info._replace(core_pairs=size, searches=Searches(*state["searches"]))

    def _advance(self, state: dict[str, Any], ledger: Ledger, learner: stream.Learner) -> Info:
        if (period := state["period"]) is None:
            return self._begin_period(state, ledger, learner)
        # Scores often cost less than their most, and what they leave goes to learning.
        rematch = 2 * (state["best"] is not None)
        plays = period["repeats"] * (max((1 + len(_OTHER_DITHERS)) * period["batches"], 1) + rematch)
        limit = min(period["limit"], ledger.max_steps - state["kept_back"])
        spare = limit - ledger.steps - plays * period["episodes"] * learner.sim.horizon
        end = state["iteration"] + max((spare + state["owed"]) // learner.config.batch, 0)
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
        scores = int(np.clip(most, 1, self.curve_points or _CURVE_POINTS))
        least = 1 << int(np.clip(steps // (8 * sim.horizon), 2, _LEAST_EPISODES)).bit_length() - 1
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
            state["arrays"] = by_name(
                inheritance.begin(ledger.next_key(), self._learner(state, sim), state["inherited"])
            )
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
            "batches": min(batches, _DITHER_SCORES),
            "to_beat": state["best"] and state["best"]["score"],
        }
        return Info("stream")

    def _resize(self, state: dict[str, Any], ledger: Ledger, sim: Simulator) -> None:
        """A run whose budget has been raised may have outgrown its sizes. Then only its policy goes on."""
        sizes, old = self._sizes(ledger, sim), state["config"]
        wider = any(sizes[name] > old[name] for name in ("walkers", "length"))
        if wider or sizes["core_size"] > 2 * old["core_size"]:
            state["inherited"] = inheritance.policy_of(state)
            state.update(config=sizes, arrays=None, iteration=0, owed=0)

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
        now, info = chunk(*arguments)
        iteration, owed, info = jax.device_get((now.iteration, now.owed, info))
        ledger.spend("stream", int(info.simulator_steps - info.search_steps))
        if info.searches:
            ledger.spend("search", int(info.search_steps))
        counts = zip(state["searches"], (info.searches, info.paths, info.search_steps), strict=True)
        state.update(arrays=by_name(now), iteration=int(iteration), owed=int(owed))
        state.update(
            searches=[old + int(new) for old, new in counts], diverged=state["diverged"] + int(info.diverged)
        )
        Fault.check(info.fault, int(info.fault_layer), info.fault_observation)
        return Info("stream")

    def _score(self, state: dict[str, Any], ledger: Ledger, learner: stream.Learner, last: bool) -> Info:
        now, period = self._arrays(state, ledger, learner), state["period"]
        state["rare_losses"] |= bool(
            0 < now.model.moments.gains * learner.sim.horizon < now.model.moments.losses
        )
        # A few episodes would likely miss such losses, and so prefer a policy that risks them.
        trusted, policy = not state["rare_losses"], learner.policy(now)
        if not trusted:
            policy = dataclasses.replace(
                policy, params=policy.params | {"dither": 0 * policy.params["dither"]}
            )
        others = _OTHER_DITHERS if last and trusted and period["batches"] else ()
        batches = max(period["batches"], 1) * period["repeats"] if last else 1
        policy, score = _best_dither(ledger, learner.sim, policy, others, batches, period["episodes"])
        if (
            not state["periods"]
            and not period["scored"]
            and ledger.remaining > _HIDDEN_SHARE * hidden.MOST_STEPS
        ):
            state["hidden"] = hidden.hides_state(ledger, learner.sim, *jax.device_get(now.walkers[:2]))
        best = state["best"] and inheritance.as_policy(ledger.key, learner.sim, state["best"]["arrays"])
        kept = (
            best is None
            or not trusted
            or not _stays_best(state["best"], (best, policy), score, ledger, learner.sim, period)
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
        layers = np.asarray(now.core.hints.layer)[: int(now.core.size)]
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
            **dict(zip(("searches", "paths", "search_steps"), state["searches"], strict=True)),
        )
        return Info("score", round=record)

    def recent(self, state: dict[str, Any]) -> Score:
        """The best score or, if they are more, the walkers' recent episodes."""
        episodes, mean, deviation = (
            float(state["arrays"][f"effort/{x}"]) for x in ("episodes", "mean", "deviation")
        )
        score = Score(*state["best"]["score"])
        return (
            Score(mean, deviation / math.sqrt(episodes), int(episodes))
            if episodes > score.episodes
            else score
        )

    def outcome(self, state: dict[str, Any], ledger: Ledger, sim: Simulator) -> Outcome:
        self._upgrade(state := dict(state), ledger, sim)
        if (arrays := inheritance.policy_of(state)) is None:
            return untrained(ledger, sim, VALUES)._replace(schedule="stream")
        policy = inheritance.as_policy(ledger.key, sim, arrays)
        notes, warnings = [policy.family.value.describe(policy.params)], [hidden.WARNING] * state["hidden"]
        if (searches := Searches(*state["searches"])).made:
            read = 'the state; to forbid that, set sees="observation" (--sees observation)'
            read = "only observations" if self.sees == "observation" else read
            notes.append(f"It made {searches.text(ledger.steps)}. They read {read}.")
        elif self.search is not False and not state["config"]["beam"]:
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
