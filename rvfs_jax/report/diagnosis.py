"""Why a stored run came out as it did, and the one setting most worth changing."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from rvfs_jax.driver import constraints, drift, held_out, hindsight
from rvfs_jax.driver.scoring import SHORTFALL
from rvfs_jax.driver.verdicts import said_first
from rvfs_jax.history import Searches, returned_round
from rvfs_jax.learners.stream.config import BEAM
from rvfs_jax.run.folder import StoredRun

TESTS = {
    "full": "a pair that failed its width test found no room in the core set",
    "wide": "width tests still fail along the policy's episodes",
    "blind": "the value class tells no states apart",
    "residual": "the value class cannot fit its own core set",
    "shortfall": "other actions may be better than the policy's",
    "estimate": "the value estimate and the measured return disagree",
    "beaten": "an earlier round's policy did better",
}

# Advice goes at least this far. A core set takes only the room that it needs.
_ROOMY_CORE = 4096
_ENOUGH_DRAWS = 256
_ENOUGH_EPISODES = 2048


_HANDFUL = 8

_SOLVED = 0.01
"""A return is at the optimum within this share of the way from random play."""


class Advice(NamedTuple):
    cause: str
    setting: str | None  # None if nothing needs changing
    value: int | None  # what to set it to, if a number says it
    remedy: str

    def __str__(self) -> str:
        return f"{self.cause} {self.remedy}".strip()


def _raise(cause: str, setting: str, value: int) -> Advice:
    flag = f"--{setting.replace('_', '-')} {value}"
    how = "resume" if setting == "max_steps" else "train again in a new folder"
    return Advice(cause, setting, value, f"Raise {setting} to {value:,} ({flag}), and {how}.")


def layers_text(layers: Sequence[int]) -> str:
    """Such as `0 to 3, 7`."""
    runs = [[x for _, x in run] for _, run in itertools.groupby(enumerate(layers), lambda x: x[1] - x[0])]
    parts = [f"{run[0]} to {run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    return ", ".join(parts[:12] + ["..."] * (len(parts) > 12))


def test_text(run: StoredRun) -> str:
    last = returned_round(run.rounds)
    if failed := last.get("failed"):
        layers = last.get("failed_layers")
        return f"{failed}: {TESTS.get(failed, '')}" + (f", at layers {layers_text(layers)}" if layers else "")
    if last.get("schedule") == "stream":
        return "the stream has no tests"
    return "none" if "failed" in last else "not recorded"


def core_text(run: StoredRun) -> str:
    last = returned_round(run.rounds)
    if not (pairs := last.get("core_pairs")):
        return ""
    stream = last.get("schedule") == "stream"
    room = last.get("core_capacity")
    held = sum(pairs) if stream else max(pairs)
    share = f" of at most {room:,} ({held / room:.0%})" if room else ""
    return f"{held:,}{share}, " + (
        "for all layers" if stream else f"at layer {pairs.index(held)}, the fullest"
    )


def search_text(run: StoredRun) -> str:
    last = next((one for one in reversed(run.rounds) if one.get("searches") is not None), None)
    if last is None:
        return ""
    return Searches(last["searches"], last["paths"], last["search_steps"]).text(
        (run.result or last)["simulator_steps"]
    )


def gap_text(run: StoredRun) -> str:
    """What was said of the held-out simulator beside the one that it trained on."""
    notes = (run.result or {}).get("notes", ())
    return next((note for note in notes if note.startswith((held_out.GAP, held_out.NO_GAP))), "")


def verdict(run: StoredRun) -> str | None:
    """What was said of a policy that breaks its limits, or is no better than random play."""
    return said_first((run.result or {}).get("warnings", ()))


def advise(run: StoredRun) -> Advice:
    said = verdict(run)
    if said and said.startswith(constraints.NONE_KEPT):
        return Advice(said, "limits", None, "")
    if said and said.startswith(constraints.BROKEN_HELD_OUT):
        return Advice(said, "limits", None, "Tighten the limit, or train on data more like that.")
    if not said and (gap := gap_text(run)).startswith(held_out.GAP):
        return Advice(gap, "env", None, "")
    advice = _cause(run)
    if said and advice.setting is None:
        return Advice(said, "observe", None, "")
    return advice._replace(cause=f"{said} If all that holds: {advice.cause}") if said else advice


def _cause(run: StoredRun) -> Advice:
    """The first cause that applies. Each spoils what is measured of the later ones."""
    result = run.result
    last = returned_round(run.rounds)
    settings = run.record["settings"]
    if result is None or result["status"] == "interrupted":
        return Advice("The run has not finished.", "resume", None, "Continue it with --resume.")

    def given(name: str) -> Any:
        return settings.get(f"algorithm.{name}")

    status = result["status"]
    failed = last.get("failed")
    warned = result.get("warnings", ())
    budget = max(run.record["budgets"][-1]["max_steps"] or 0, result["simulator_steps"])
    if not run.rounds:
        return _raise("The steps ran out before the first policy.", "max_steps", 10 * max(budget, 10_000))
    if drift.WARNING in warned:
        return Advice(
            "The state drifts away.",
            "baseline",
            None,
            "Start from a stable rule (--baseline), or raise max_steps.",
        )
    if hindsight.WARNING in warned:
        return Advice(
            "The observation may hide state.",
            "recurrent",
            None,
            "Train again with --recurrent, or add what is missing to observe.",
        )
    room = last.get("core_capacity") or given("core_size")
    outgrown = (planned := last.get("core_size", room)) is not None and planned >= (room or 0)
    if status == "core_full" or (failed == "full" and outgrown):
        return _raise("The core set is full.", "core_size", max(4 * (room or 0), _ROOMY_CORE))
    if any(text.startswith(SHORTFALL) for text in warned) and result.get("schedule") != "stream":
        cause = (
            "The clone is well below its planner: the values are good, and the policy does not follow them."
        )
        if given("clone_episodes"):
            return _raise(cause, "clone_episodes", max(4 * given("clone_episodes"), _ENOUGH_EPISODES))
        if given("policies"):
            return Advice(cause, "policies", None, "Leave policies (--policies) out, or pass a richer class.")
    # With a handful of draws, the tests cannot know their own error.
    unsure = (given("num_samples") or _HANDFUL) < _HANDFUL and result.get("return_stderr")
    if given("num_samples") and (failed or unsure) and failed not in ("blind", "full"):
        cause = f"Too few draws: with {given('num_samples'):,} for a backup, noise decides between actions."
        return _raise(cause, "num_samples", max(16 * given("num_samples"), _ENOUGH_DRAWS))
    if status in ("poor_fit", "no_member_fits") or failed in ("blind", "residual"):
        cause = f"The class {result.get('values')} cannot hold the values."
        if settings["algorithm"] != "RVFS":
            return Advice(cause, "decoders", None, "Add the candidate that is missing to the class.")
        if given("values"):
            return Advice(cause, "values", None, "Leave values (--values) out, so that the run tries others.")
        return Advice(cause, "schedule", None, "Train one network on all layers, with --schedule stream.")
    if status == "round_limit":
        return _raise("The rounds ran out.", "max_rounds", 4 * len(run.rounds))
    if status == "converged":
        return Advice("Every test passed.", None, None, "No setting needs changing.")
    optimum = run.record["optimal_return"]
    mean = result.get("return_mean")
    if None not in (
        optimum,
        mean,
        random := result.get("random_return_mean"),
    ) and optimum - mean <= _SOLVED * (optimum - random):
        return Advice("The return is at the optimum.", None, None, "No setting needs changing.")
    if verdict(run) and last.get("searches") and not last.get("paths"):
        return _raise("No search found a path.", "beam", 4 * (given("beam") or BEAM))
    if result.get("schedule") == "stream":
        return _raise("The stream cannot tell whether a better policy exists.", "max_steps", 4 * budget)
    cause = "The steps ran out" if status == "step_budget" else "The return stopped rising"
    return _raise(f"{cause} while {TESTS.get(failed or '', 'a test still failed')}.", "max_steps", 4 * budget)
