"""`schedule=None`: the sweep while states are few, and the stream once they prove many.

A pilot and a census say which goes first. The other gets a turn only if that one fails.
"""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import numpy as np

from rvfs_jax.algorithms.stream import Stream
from rvfs_jax.checks import TooLargeError
from rvfs_jax.driver import census, comparing, hidden, verdict
from rvfs_jax.driver.base import Info, Ledger, Outcome, Status
from rvfs_jax.driver.chance import RandomPlay
from rvfs_jax.driver.pilot import LOW_DIMENSION, dimension
from rvfs_jax.driver.scoring import Score, metrics
from rvfs_jax.driver.stream import LEAST_STEPS, recent
from rvfs_jax.driver.sweep import Search, Sweep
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

_MOST_LISTED = 256
"""An action whose parts make more joint actions than this goes to the stream."""

_DUEL_SHARE, _DUEL_EPISODES = 0.02, 16
"""Unless one is far ahead, the two policies end by playing the same episodes."""


def beats_random_play(ledger: Ledger, sim: Simulator, policy: Any, score: Score, batch: int) -> bool:
    """If `score` shows no lead and noise may hide one, both play the same episodes, for longer."""
    rival = RandomPlay(sim.for_users())
    random = Score.of(comparing.side_by_side(ledger, sim, [rival], 1, batch)[0])
    if (clear := comparing.leads(score, random)) or not (score.stderr or random.stderr):
        return clear
    batches = int(_SECOND_LOOK * min(ledger.steps, ledger.remaining)) // (batch * sim.horizon)
    own, chance = comparing.side_by_side(ledger, sim, [policy, rival], batches, batch)
    return bool(batches) and comparing.shown(Score.of(own - chance))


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
    return comparing.leads(sweep, stream) if state["deadline"] else sweep.mean >= stream.mean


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
            "counted": False,  # the census has been taken to its end
            "glanced": False,
            "second_chance": False,  # the sweep gets another turn if the stream learns nothing
            "deadline": None,  # the steps at which that turn ends
            "ended": None,  # the sweep's status and message, once it has given up
            "notes": [],
        }
        if not (reason := sim.unlistable(_MOST_LISTED)):
            try:
                return state | {"sweep": self.sweep.init(ledger, sim.listed())}
            except TooLargeError:
                reason = "a core set for every layer would not fit in memory"
        state["stream"] = self.stream.init(ledger, sim)
        self._to_stream(state, ledger, sim, reason)
        return state

    def step(
        self, state: dict[str, Any], ledger: Ledger, sim: Simulator, baseline: Any = None
    ) -> tuple[dict[str, Any], Info]:
        if state["turn"] == "sweep":
            return state, self._sweep_step(state, ledger, sim)
        info, sweep, stream = (
            self._stream_step(state, ledger, sim, baseline),
            _sweep_score(state),
            _stream_score(state),
        )
        if sweep is None or stream is None:
            return state, info
        if info.status is None:
            doubt = sweep.mean > stream.mean or comparing.close(stream, sweep)
            state["stream"]["kept_back"] = 2 * doubt * math.prod(_duel_sizes(ledger, sim)) * sim.horizon
            return state, info
        if comparing.close(sweep, stream):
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
        policies = {name: self._outcome(name, state, ledger, sim).policy for name in ("sweep", "stream")}
        returns = comparing.side_by_side(ledger, sim, sim.replicated(list(policies.values())), batches, batch)
        if not returns.size:
            return None
        scores = dict(zip(policies, map(Score.of, returns), strict=True))
        winner = state["winner"] = max(scores, key=lambda name: scores[name].mean)
        figures = f"the sweep returned {scores['sweep'].mean:.6g}, and the stream {scores['stream'].mean:.6g}"
        state["notes"].append(f"On the same {returns.shape[1]:,} episodes, {figures}.")
        known = {
            x: y
            for x, y in state.get(f"{winner}_round", {}).items()
            if not x.startswith(("return_", "episodes"))
        }
        return metrics(scores[winner], **known | {"schedule": winner, "best": True})

    def _sweep_step(self, state: dict[str, Any], ledger: Ledger, sim: Simulator) -> Info:
        info = self.sweep.step(state["sweep"], ledger, sim.listed())[1]
        if info.round is not None:
            state |= {"sweep_round": dict(info.round)} if info.round["best"] else {}
            info.round["best"] &= _sweep_leads(state)
        if info.status is not None:
            state["ended"] = [str(info.status), info.message]
        if state["stream"] is not None:
            over = info.status is not None or ledger.steps > state["deadline"]
            reason = "the sweep did no better" if over and not _sweep_leads(state) else None
        else:
            reason = self._too_many(state, ledger, sim.listed()) or self._failing(
                state["sweep"], info, ledger
            )
        if reason and self._to_stream(state, ledger, sim, reason):
            return info._replace(status=None, message="")
        return info

    def _too_many(self, state: dict[str, Any], ledger: Ledger, sim: Simulator) -> str | None:
        """Take the census, before any round. A deterministic table gets a glance, until it overflows."""
        pilot, overflowed = state["sweep"]["pilot"], state["sweep"]["overflowed"]
        low = dimension(ledger, sim) <= LOW_DIMENSION
        if ledger.remaining < _LEAST_FOR_A_START:
            return None
        # Averaging over look-alikes takes tens of draws for each pair at each layer.
        if pilot["hidden"] and overflowed and not self.sweep.settings.stationary:
            return "the observation hides state, and a layer has too many to average each"
        if state["counted"]:
            return None
        if pilot["exact"]:
            if state.get("glanced") and not overflowed:
                return None
            glance = pilot["deterministic"] and not overflowed  # A random table's round costs far more.
            many = census.outnumber_a_table(ledger, sim, self.sweep.settings.stationary, glance)
            state["glanced"], state["counted"] = True, many is not None
            return "a search found more distinct observations than the sweep can list" if many else None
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
        state["sweep"] = state["sweep"] if _sweep_score(state) else None
        return True

    def _stream_step(self, state: dict[str, Any], ledger: Ledger, sim: Simulator, baseline: Any) -> Info:
        stream = state["stream"]
        if state["ended"] and not ledger.patient and stream["periods"] and stream["period"] is None:
            enough = max(LEAST_STEPS, (1 + _RESCUE_SHARE) * stream["began"])
            if ledger.steps >= enough and _sweep_leads(state):
                return Info("stream", status=Status(state["ended"][0]), message=state["ended"][1])
        info = self.stream.step(stream, ledger, sim, baseline)[1]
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
        if beats_random_play(ledger, sim, policy, recent(stream), batch):
            return info
        state["notes"].append(f"After {ledger.steps:,} steps it tried the sweep: random play did as well.")
        state["turn"], state["deadline"] = "sweep", ledger.steps + min(ledger.remaining // 2, ledger.steps)
        state["sweep"] = state["sweep"] or self.sweep.init(ledger, sim.listed())
        return info._replace(status=None, message="")

    def _outcome(self, name: str, state: dict[str, Any], ledger: Ledger, sim: Simulator) -> Outcome:
        return getattr(self, name).outcome(state[name], ledger, sim.listed() if name == "sweep" else sim)

    def outcome(self, state: dict[str, Any], ledger: Ledger, sim: Simulator) -> Outcome:
        name = "sweep" if _sweep_leads(state) else "stream"
        outcome = self._outcome(name, state, ledger, sim)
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
