"""`schedule=None`: the pilot says which schedule goes first, and then the two share the budget."""

from __future__ import annotations

import dataclasses
import math
from typing import Any, TypedDict

import numpy as np

from rvfs_jax.algorithms.stream import Stream
from rvfs_jax.checks import TooLargeError
from rvfs_jax.driver import census, comparing, hidden, sharing
from rvfs_jax.driver.base import Info, Ledger, Outcome, Status
from rvfs_jax.driver.chance import RandomPlay
from rvfs_jax.driver.scoring import Score, metrics
from rvfs_jax.driver.stream import LEAST_STEPS, beats_random_play
from rvfs_jax.driver.sweep import Sweep, holds_every_state
from rvfs_jax.protocol import Simulator

_LEAST_TO_GO_FIRST, _LEAST_TO_GO_SECOND = 10_000, 100_000
"""The steps that the stream needs to learn anything, and that either needs where the other has failed."""

_HANDICAP = 1 / 6
"""Of the budget: what is on the account of the schedule that goes second, before its first step."""

_STREAM_WEIGHT = 1 / 3
"""What a step of the stream adds to its account. It shows what it can do far later than a sweep."""

_SECOND_LOOK = 1 / 32
"""Of the steps spent, what the stream and random play may each take to settle a doubt."""

_MOST_LISTED = 256
"""An action whose parts make more joint actions than this goes to the stream."""

_DUEL_SHARE, _DUEL_EPISODES = 0.02, 16
"""Unless one is far ahead, the two policies end by playing the same episodes."""


class Standing(TypedDict):
    """A race between two steps."""

    turn: str
    first: str | None  # the schedule with no handicap, once the states have been counted
    sweep: Any  # each schedule's own state, once it has one
    stream: Any
    ended: dict[
        str, list[str] | None
    ]  # the status and message of each that is out, or None if it was ruled out
    records: dict[str, dict[str, Any]]  # of each one's best round
    winner: str | None  # of the duel
    budget: int | None  # at the last step
    notes: list[str]


def _scores(state: Any) -> dict[str, Score]:
    held = {name: state[name] and state[name]["best"] for name in ("sweep", "stream")}
    return {name: Score(*best["score"]) for name, best in held.items() if best}


def _leader(state: Standing) -> str:
    scores = _scores(state)
    return state["winner"] or max(scores, key=lambda name: scores[name].mean, default=state["turn"])


def _far_apart(one: Score, other: Score) -> bool:
    return one.mean != other.mean and not comparing.close(one, other)


def _ending(state: Standing, name: str) -> str | None:
    return ending[0] if (ending := state["ended"].get(name)) else None


def _duel_sizes(ledger: Ledger, sim: Simulator) -> tuple[int, int]:
    """The batches that each side plays, and their size. All of it takes an eighth of the budget at most."""
    steps = ledger.max_steps if ledger.patient else LEAST_STEPS
    batch = sim.round_up(int(np.clip(steps // (16 * sim.horizon), 2, _DUEL_EPISODES)))
    return int(np.clip(_DUEL_SHARE * steps / (2 * batch * sim.horizon), 1, 64)), batch


@dataclasses.dataclass(frozen=True)
class Race:
    """An algorithm for the host loop that gives the schedules their turns, and returns the better policy."""

    sweep: Sweep
    stream: Stream

    def init(self, ledger: Ledger, sim: Simulator) -> Standing:
        state = Standing(
            turn="sweep",
            first=None,
            sweep=None,
            stream=None,
            ended={},
            records={},
            winner=None,
            budget=None,
            notes=[],
        )
        if not (reason := sim.unlistable(_MOST_LISTED)):
            try:
                return state | {"sweep": self.sweep.init(ledger, sim.listed())}
            except TooLargeError:
                reason = "a core set for every layer would not fit in memory"
        state["stream"] = self.stream.init(ledger, sim)
        self._stream_first(state, ledger, sim, reason, alone=True)
        return state

    def step(self, state: Standing, ledger: Ledger, sim: Simulator, baseline: Any = None) -> tuple[Any, Info]:
        if state["budget"] != ledger.max_steps:  # It was raised, so one that ran out of steps is back.
            out = {x: y for x, y in state["ended"].items() if _ending(state, x) != Status.STEP_BUDGET}
            state["ended"], state["budget"] = out, ledger.max_steps
        if (name := state["turn"]) == "sweep":
            info = self.sweep.step(state["sweep"], ledger, sim.listed())[1]
        else:
            self._keep_back(state, ledger, sim)
            info = self.stream.step(state["stream"], ledger, sim, baseline)[1]
        if info.round is not None:
            state["records"] |= {name: dict(info.round)} if info.round["best"] else {}
            info.round["best"] &= _leader(state) == name
        if info.status is not None:
            state["ended"][name] = [str(info.status), info.message]
        elif name == "sweep" and self._proves_too_many(state, ledger, sim):
            return state, info
        # With no budget, a period of the stream is of a fixed length, and so is one turn.
        whole = name == "sweep" or ledger.patient or state["stream"]["period"] is None
        if info.status is None and not (info.round is not None and whole):
            return state, info
        if self._pass_turn(state, ledger, sim):
            return state, info._replace(status=None, message="")
        return state, self._finish(state, info, ledger, sim)

    def _proves_too_many(self, state: Standing, ledger: Ledger, sim: Simulator) -> bool:
        """Count the states, once the pilot has been made. Whether the stream now goes first."""
        sweep, pooled, reason = state["sweep"], self.sweep.settings.stationary, None
        if state["stream"] is not None or ledger.remaining < _LEAST_TO_GO_FIRST:
            return False
        if state["first"] is None:
            state["first"], reason = "sweep", census.too_many(ledger, sim.listed(), sweep["pilot"], pooled)
        elif sweep["pilot"]["hidden"] and sweep["overflowed"] and not pooled:
            # Averaging over look-alikes takes tens of draws for each pair at each layer.
            reason = "the observation hides state, and a layer has too many to average each"
        return bool(reason and self._stream_first(state, ledger, sim, reason, alone=sweep["pilot"]["exact"]))

    def _stream_first(
        self, state: Standing, ledger: Ledger, sim: Simulator, reason: str, alone: bool
    ) -> bool:
        if not self._give(state, "stream", ledger, sim, reason):
            return False
        state["first"] = "stream"
        state["ended"] |= {"sweep": None} if alone else {}
        return True

    def _favourite(self, state: Standing, ledger: Ledger) -> str | None:
        name, scores = _leader(state), _scores(state)
        if name not in scores or (len(scores) == 2 and not _far_apart(*scores.values())):
            return None
        if name == "stream":
            return name if beats_random_play(state["stream"], ledger) else None
        gave_up = name in state["ended"] and _ending(state, name) != Status.CONVERGED
        return name if self.sweep.only_needs_draws(state["sweep"]) and not gave_up else None

    def _accounts(self, state: Standing, ledger: Ledger) -> dict[str, float]:
        """Those of the schedules that could take the next turn."""
        sweep, begun = state["sweep"], _scores(state)
        work = {
            "sweep": sum(attempt["spent"] for attempt in sweep["attempts"]) if sweep else 0,
            "stream": _STREAM_WEIGHT * sum(ledger.by_phase.get(name, 0) for name in ("stream", "search")),
        }
        handicap = _HANDICAP * (ledger.max_steps if ledger.patient else max(LEAST_STEPS, ledger.steps))
        # To a table that holds every observation, a network has nothing to add.
        open_to_entry = ledger.remaining >= _LEAST_TO_GO_SECOND and not (sweep and holds_every_state(sweep))
        return {
            name: work[name] + handicap * (name != (state["first"] or "sweep"))
            for name in work
            if name not in state["ended"] and (name in begun or name == state["turn"] or open_to_entry)
        }

    def _pass_turn(self, state: Standing, ledger: Ledger, sim: Simulator) -> bool:
        """False when the race is over: the favourite has ended, or the budget, or all."""
        favourite, ended = self._favourite(state, ledger), state["ended"]
        spent = _ending(state, "stream") == Status.STEP_BUDGET
        while not (spent or favourite in ended) and (accounts := self._accounts(state, ledger)):
            name = sharing.next_turn(accounts, favourite)
            if name == "sweep" and name not in _scores(state) and self._proves_its_worth(state, ledger, sim):
                ended[name] = None
            elif name == state["turn"] or self._give(state, name, ledger, sim, self._flaw(state)):
                return True
        return False

    def _proves_its_worth(self, state: Standing, ledger: Ledger, sim: Simulator) -> bool:
        """Luck may hide the stream's lead over random play. So both first play the same episodes."""
        if state["turn"] != "stream" or not (score := _scores(state).get("stream")):
            return False
        if not (score.stderr or (ledger.random and ledger.random[1])):
            return False
        pair = self._outcome("stream", state, ledger, sim).policy, RandomPlay(sim.for_users())
        batch = _duel_sizes(ledger, sim)[1]
        batches = int(_SECOND_LOOK * min(ledger.steps, ledger.remaining)) // (batch * sim.horizon)
        own, random = comparing.side_by_side(ledger, sim, pair, batches, batch)
        return bool(batches) and comparing.shown(Score.of(own - random))

    def _flaw(self, state: Standing) -> str:
        """Of the schedule that has had the turn, if the other is new."""
        if state["turn"] == "stream":
            return "the stream did no better than random play"
        if ending := _ending(state, "sweep"):
            return f"the sweep ended as {ending}"
        return f"the sweep still failed its test `{state['sweep']['best']['issue']}`"

    def _give(self, state: Standing, name: str, ledger: Ledger, sim: Simulator, reason: str) -> bool:
        """Give a schedule the turn, unless it proves to be out: of memory, or of steps for a round."""
        try:
            if name == "stream":
                state["stream"] = state["stream"] or self.stream.init(ledger, sim)
            else:
                state["sweep"] = state["sweep"] or self.sweep.init(ledger, sim.listed())
        except TooLargeError:
            state["ended"][name] = None
            return False
        if name == "sweep" and (ending := self.sweep.plan_again(state["sweep"], ledger, sim.listed()))[0]:
            state["ended"][name] = [str(ending[0]), ending[1]]
            return False
        if name not in _scores(state):
            state["notes"].append(f"After {ledger.steps:,} steps it chose the {name}: {reason}.")
        state["turn"] = name
        return True

    def _keep_back(self, state: Standing, ledger: Ledger, sim: Simulator) -> None:
        """Have the stream leave steps for a duel, unless it is far ahead."""
        if len(scores := _scores(state)) == 2:
            doubt = _leader(state) == "sweep" or comparing.close(*scores.values())
            state["stream"]["kept_back"] = 2 * doubt * math.prod(_duel_sizes(ledger, sim)) * sim.horizon

    def _finish(self, state: Standing, info: Info, ledger: Ledger, sim: Simulator) -> Info:
        if len(scores := _scores(state)) == 2 and comparing.close(*scores.values()):
            info = info._replace(round=self._duel(state, ledger, sim) or info.round)
        winner = _leader(state)
        if (ending := state["ended"].get(winner)) and (
            winner == state["turn"] or ending[0] != Status.STEP_BUDGET
        ):
            return info._replace(status=Status(ending[0]), message=ending[1])
        said = f"The {winner}'s policy is returned, since the {state['turn']}'s did no better."
        return info._replace(message=f"{said} To train for longer, raise max_steps (--max-steps).")

    def _duel(self, state: Standing, ledger: Ledger, sim: Simulator) -> dict[str, Any] | None:
        """Both play the same fresh episodes, so that their luck cancels. Gives the winner's round."""
        batches, batch = _duel_sizes(ledger, sim)
        policies = {name: self._outcome(name, state, ledger, sim).policy for name in ("sweep", "stream")}
        returns = comparing.side_by_side(ledger, sim, sim.replicated(list(policies.values())), batches, batch)
        if not returns.size:
            return None
        scores = dict(zip(policies, map(Score.of, returns), strict=True))
        winner = state["winner"] = max(scores, key=lambda name: scores[name].mean)
        figures = f"the sweep returned {scores['sweep'].mean:.6g}, and the stream {scores['stream'].mean:.6g}"
        state["notes"].append(f"On the same {returns.shape[1]:,} episodes, {figures}.")
        record = state["records"].get(winner, {})
        known = {x: y for x, y in record.items() if not x.startswith(("return_", "episodes"))}
        return metrics(scores[winner], **known | {"schedule": winner, "best": True})

    def _outcome(self, name: str, state: Any, ledger: Ledger, sim: Simulator) -> Outcome:
        return getattr(self, name).outcome(state[name], ledger, sim.listed() if name == "sweep" else sim)

    def outcome(self, state: Standing, ledger: Ledger, sim: Simulator) -> Outcome:
        outcome = self._outcome(name := _leader(state), state, ledger, sim)
        if state["stream"] is None:
            said = ["It chose the sweep: nothing showed that the states are too many to list."]
            return outcome._replace(notes=(*outcome.notes, *said))
        said = list(state["notes"])
        if len(_scores(state)) == 2:
            said.append(f"The better return on fresh episodes came from the {name}.")
        pilot = state["sweep"] and state["sweep"]["pilot"]
        hides = [hidden.WARNING] if state["stream"].get("hidden") or (pilot and pilot["hidden"]) else []
        warnings = tuple(dict.fromkeys([*hides, *outcome.warnings]))
        return outcome._replace(notes=(*said, *outcome.notes), warnings=warnings)
