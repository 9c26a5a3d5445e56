"""`schedule=None`: the sweep while states are few, and the stream once they prove many.

Every run begins as a sweep, so one that suits the sweep pays next to nothing for the choice.
"""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import numpy as np

from rvfs_jax.adaptation import census, hidden, verdict
from rvfs_jax.adaptation.base import Info, Ledger, Outcome, Status
from rvfs_jax.adaptation.chance import RandomPlay
from rvfs_jax.adaptation.pilot import LOW_DIMENSION, dimension
from rvfs_jax.adaptation.scoring import Score, better, close, metrics, returns_on, run_episodes
from rvfs_jax.adaptation.stream import LEAST_STEPS, Stream
from rvfs_jax.adaptation.sweep import Search, Sweep
from rvfs_jax.checks import TooLargeError
from rvfs_jax.protocol import Simulator

_LEAST_FOR_A_START, _LEAST_FOR_A_RESCUE = 10_000, 100_000
"""The steps that the stream needs to learn anything, and to have a chance where the sweep has failed."""

_SWEEP_SHARE = 1 / 4
"""What a sweep may take of a stated budget once it fails in a way that more draws do not mend."""

_RESCUE_SHARE = 1 / 10
"""With no budget, the stream gets this share of a long sweep's steps in which to take the lead."""

_SECOND_LOOK = 1 / 32
"""Of the steps spent, what each side may play to settle a doubt. A needless turn of the sweep takes half."""

_ONLY_NEEDS_DRAWS = ("", "shortfall", "beaten")

_CHEAP_TABLE = 10_000
"""With no budget, the census waits until the sweep has spent this: it would cost a small table as much."""

_DUEL_SHARE, _DUEL_EPISODES, _CLEAR = 0.02, 16, 4
"""Unless one leads by this many standard errors, the two policies end by playing the same episodes."""


def beats_random_play(ledger: Ledger, sim: Simulator, policy: Any, score: Score, batch: int) -> bool:
    """If `score` shows no clear lead and noise may hide one, both play afresh, for longer."""
    rival = RandomPlay(sim.for_users())
    random = Score.of(run_episodes(ledger, sim, rival, batch).returns)
    if (clear := better(score, random, 1.5)) or not (score.stderr or random.stderr):
        return clear
    if not (batches := int(_SECOND_LOOK * min(ledger.steps, ledger.remaining)) // (batch * sim.horizon)):
        return False
    own, chance = (
        Score.of(np.concatenate([run_episodes(ledger, sim, x, batch).returns for _ in range(batches)]))
        for x in (policy, rival)
    )
    return better(own, chance, 2)


def _duel_sizes(ledger: Ledger, sim: Simulator) -> tuple[int, int]:
    """The batches that each side plays, and their size. All of it takes an eighth of the budget at most."""
    steps = ledger.max_steps if ledger.patient else LEAST_STEPS
    batch = sim.round_up(int(np.clip(steps // (16 * sim.horizon), 2, _DUEL_EPISODES)))
    return int(np.clip(_DUEL_SHARE * steps / (2 * batch * sim.horizon), 1, 64)), batch


def _sweep_score(state: dict[str, Any]) -> Score | None:
    best = state["sweep"] and state["sweep"]["best"]
    return Score(*best["score"]) if best else None


def _stream_score(state: dict[str, Any]) -> Score | None:
    best = state["stream"] and state["stream"]["best"]
    return Score(*best["score"]) if best else None


def _sweep_leads(state: dict[str, Any]) -> bool:
    sweep, stream = _sweep_score(state), _stream_score(state)
    if sweep is None or stream is None:
        return sweep is not None or state["stream"] is None
    if "winner" in state:
        return bool(state["winner"] == "sweep")
    # On its second chance the sweep must win outright, since the stream is still improving.
    return better(sweep, stream, 2) if state["deadline"] else sweep.mean >= stream.mean


@dataclasses.dataclass(frozen=True)
class Chooser:
    """An algorithm for the host loop that gives each schedule its turn, and returns the better policy."""

    sweep: Sweep
    stream: Stream

    def init(self, ledger: Ledger, sim: Simulator) -> dict[str, Any]:
        state: dict[str, Any] = {
            "turn": "sweep",
            "sweep": None,
            "stream": None,
            "counted": False,  # the census has been taken
            "second_chance": False,  # the sweep gets another turn if the stream learns nothing
            "deadline": None,  # the steps at which that turn ends
            "ended": None,  # the sweep's status and message, once it has given up
            "notes": [],
        }
        try:
            state["sweep"] = self.sweep.init(ledger, sim)
        except TooLargeError:
            state["stream"] = self.stream.init(ledger, sim)
            self._to_stream(state, ledger, sim, "a core set for every layer would not fit in memory")
        return state

    def step(self, state: dict[str, Any], ledger: Ledger, sim: Simulator) -> tuple[dict[str, Any], Info]:
        if state["turn"] == "sweep":
            return state, self._sweep_step(state, ledger, sim)
        info, sweep, stream = self._stream_step(state, ledger, sim), _sweep_score(state), _stream_score(state)
        if sweep is None or stream is None:
            return state, info
        if info.status is None:
            doubt = not better(stream, sweep, 2 * _CLEAR)
            state["stream"]["kept_back"] = 2 * doubt * math.prod(_duel_sizes(ledger, sim)) * sim.horizon
            return state, info
        if close(sweep, stream, _CLEAR):
            info = info._replace(round=self._duel(state, ledger, sim))
        winner, loser = ("sweep", "stream") if _sweep_leads(state) else ("stream", "sweep")
        # The message is the stream's, unless the sweep had given up and seemed to lead.
        if (winner == "sweep") != ([str(info.status), info.message] == state["ended"]):
            said = f"The {winner}'s policy is returned, since the {loser}'s did no better."
            info = info._replace(message=f"{said} To train for longer, raise max_steps (--max-steps).")
        return state, info

    def _duel(self, state: dict[str, Any], ledger: Ledger, sim: Simulator) -> dict[str, Any] | None:
        """Both play the same fresh episodes, so that their luck cancels. Gives the winner's round."""
        batches, batch = _duel_sizes(ledger, sim)
        if not (batches := min(batches, ledger.remaining // (2 * batch * sim.horizon))):
            return None
        keys, scores = [ledger.next_key() for _ in range(batches)], {}
        for name in ("sweep", "stream"):
            policy = sim.replicated(getattr(self, name).outcome(state[name], ledger, sim).policy)
            scores[name] = Score.of(returns_on(keys, ledger, sim, policy, batch))
        winner = state["winner"] = max(scores, key=lambda name: scores[name].mean)
        figures = f"the sweep returned {scores['sweep'].mean:.6g}, and the stream {scores['stream'].mean:.6g}"
        state["notes"].append(f"On the same {batches * batch:,} episodes, {figures}.")
        known = {
            x: y
            for x, y in state.get(f"{winner}_round", {}).items()
            if not x.startswith(("return_", "episodes"))
        }
        return metrics(scores[winner], **known | {"schedule": winner, "best": True})

    def _sweep_step(self, state: dict[str, Any], ledger: Ledger, sim: Simulator) -> Info:
        info = self.sweep.step(state["sweep"], ledger, sim)[1]
        if info.round is not None:
            state |= {"sweep_round": dict(info.round)} if info.round["best"] else {}
            info.round["best"] &= _sweep_leads(state)
        if info.status is not None:
            state["ended"] = [str(info.status), info.message]
        if state["stream"] is not None:
            over = info.status is not None or ledger.steps > state["deadline"]
            reason = "the sweep did no better" if over and not _sweep_leads(state) else None
        else:
            reason = self._too_many(state, ledger, sim) or self._failing(state["sweep"], info, ledger)
        if reason and self._to_stream(state, ledger, sim, reason):
            return info._replace(status=None, message="")
        return info

    def _too_many(self, state: dict[str, Any], ledger: Ledger, sim: Simulator) -> str | None:
        """Take the census, once: when observations prove noisy, or when a table of them overflows."""
        pilot, now = state["sweep"]["pilot"], state["sweep"]["round"]
        low = dimension(ledger, sim) <= LOW_DIMENSION
        if ledger.remaining < _LEAST_FOR_A_START:
            return None
        # Averaging over look-alikes takes tens of draws for each pair at each layer.
        if pilot["hidden"] and now is not None and now["overflowed"] and not state["sweep"]["plan"]["shared"]:
            return "the observation hides state, and a layer has too many to average each"
        if state["counted"]:
            return None
        # Neighbours cover a few real coordinates finely if one draw serves a pair, but take many steps.
        if pilot["deterministic"] and not (pilot["whole"] or ledger.patient) and low:
            return None
        if pilot["exact"]:
            if not ledger.patient and ledger.steps < _CHEAP_TABLE:
                return None
            state["counted"] = now is not None and now["overflowed"]
            if state["counted"] and census.outnumber_a_table(ledger, sim, state["sweep"]["plan"]["shared"]):
                return "a search found more distinct observations than the sweep can list"
            return None
        state["counted"] = True
        if not census.differences_last(ledger, sim):
            return None
        # Whitening finds a few states that actions decide, however much drifts about them in real numbers.
        whitens = not (pilot["whole"] or low) and pilot["moves"]
        if whitens and not census.differences_last(ledger, sim, actions_alone=True):
            return None
        state["second_chance"] = True
        return "no state is met twice, and what sets states apart lasts from step to step"

    def _failing(self, sweep: Search, info: Info, ledger: Ledger) -> str | None:
        pilot, best = sweep["pilot"], sweep["best"]
        if (
            pilot is None
            or best is None
            or info.status == Status.CONVERGED
            or ledger.remaining < _LEAST_FOR_A_RESCUE
        ):
            return None
        if pilot["exact"] and not pilot["hidden"] and best["issue"] not in ("full", "wide"):
            return None  # A table holds every observation, so a network has nothing to add.
        if info.status is not None:
            return f"the sweep ended as {info.status}"
        overdue = ledger.patient and ledger.steps > _SWEEP_SHARE * ledger.max_steps
        flawless = verdict.is_flawless(pilot, self.stream.epsilon, Score(*best["score"]))
        if overdue and best["issue"] not in _ONLY_NEEDS_DRAWS and not flawless:
            return f"the sweep still failed its test `{best['issue']}` after a quarter of the budget"
        return None

    def _to_stream(self, state: dict[str, Any], ledger: Ledger, sim: Simulator, reason: str) -> bool:
        """Hand the turn over, unless the stream does not fit in memory."""
        try:
            state["stream"] = state["stream"] or self.stream.init(ledger, sim)
        except TooLargeError:
            return False
        state["turn"] = "stream"
        state["notes"].append(f"After {ledger.steps:,} steps it chose the stream: {reason}.")
        if _sweep_score(state) is None:
            state["sweep"] = None
        else:
            state["sweep"]["round"] = None
        return True

    def _stream_step(self, state: dict[str, Any], ledger: Ledger, sim: Simulator) -> Info:
        stream = state["stream"]
        if state["ended"] and not ledger.patient and stream["periods"] and stream["period"] is None:
            enough = max(LEAST_STEPS, (1 + _RESCUE_SHARE) * stream["began"])
            if ledger.steps >= enough and _sweep_leads(state):
                return Info("stream", status=Status(state["ended"][0]), message=state["ended"][1])
        info = self.stream.step(stream, ledger, sim)[1]
        if info.round is not None:
            state |= {"stream_round": dict(info.round)} if info.round["best"] else {}
            info.round["best"] &= not _sweep_leads(state)
        halfway = info.round is not None and ledger.patient and 2 * ledger.steps >= ledger.max_steps
        if not (state["second_chance"] and (halfway or info.status is not None)):
            return info
        state["second_chance"], score = False, _stream_score(state)
        if stream["rare_losses"]:  # Random play may well have met none of them.
            return info
        batch = max(score.episodes if score else 0, _DUEL_EPISODES)
        if score is None or ledger.remaining < _LEAST_FOR_A_RESCUE + batch * sim.horizon:
            return info
        policy = self.stream.outcome(stream, ledger, sim).policy
        if beats_random_play(ledger, sim, policy, self.stream.recent(stream), batch):
            return info
        state["notes"].append(f"After {ledger.steps:,} steps it tried the sweep: random play did as well.")
        state["turn"], state["deadline"] = "sweep", ledger.steps + min(ledger.remaining // 2, ledger.steps)
        state["sweep"] = state["sweep"] or self.sweep.init(ledger, sim)
        return info._replace(status=None, message="")

    def outcome(self, state: dict[str, Any], ledger: Ledger, sim: Simulator) -> Outcome:
        name = "sweep" if _sweep_leads(state) else "stream"
        outcome = getattr(self, name).outcome(state[name], ledger, sim)
        if state["stream"] is None:
            said = ["It chose the sweep: nothing showed that the states are too many to list."]
            return outcome._replace(notes=(*outcome.notes, *said))
        said = list(state["notes"])
        if _sweep_score(state) and _stream_score(state):
            said.append(f"The better return on fresh episodes came from the {name}.")
        pilot = state["sweep"] and state["sweep"]["pilot"]
        hides = [hidden.WARNING] if state["stream"].get("hidden") or (pilot and pilot["hidden"]) else []
        warnings = tuple(dict.fromkeys([*hides, *outcome.warnings]))
        return outcome._replace(notes=(*said, *outcome.notes), warnings=warnings)
