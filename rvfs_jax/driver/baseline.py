"""A run that starts from the user's own rule: checking it first, and the test that the result must pass."""

from __future__ import annotations

import inspect
import threading
from collections.abc import Sequence
from typing import Any, NotRequired, TypedDict

import jax
import numpy as np
from jax import Array

from rvfs_jax.checks import tracing
from rvfs_jax.driver import comparing, constraints, drift, hazards, scenarios, settling
from rvfs_jax.driver.scoring import LEARNT, costs_of, returns_of, run_episodes, worst_breach
from rvfs_jax.ledger import Ledger
from rvfs_jax.policies.intake import as_deployable, check_playable
from rvfs_jax.protocol import Simulator
from rvfs_jax.pytrees import Bundle
from rvfs_jax.scores import Score, as_data, from_data, shown

_SHARE = 0.1
"""Of the steps, for the test."""

_LEAST_EPISODES = 4
_USUAL_EPISODES = 256  # the least with no budget
_MOST_EPISODES = 1 << 16

_SPARE_STEPS = 400_000
_HOST_SPARE_STEPS = 40_000
"""A run that ends early has met few losses, so its test takes this many if the budget has them left."""

_EXPOSURE_SHARE = 0.25
"""Of the test's steps, for `hazards.exposure`."""

_STARTS = 64
_FIRST_EPISODES = 16

PHASE = "baseline"
_NAMES = LEARNT, "baseline"


class Verdict(TypedDict):
    """Of the last test. Scores are lists, and None if the budget paid for no test."""

    improved: bool
    baseline: list[Any] | None
    gain: list[Any] | None
    drifts: bool  # the learnt policy does
    interval: NotRequired[list[float]]  # of the gain
    unseen: NotRequired[float]  # by how much its lower end allows for rare losses
    long_run: NotRequired[list[Any]]  # with no end: the gain on runs as long as a score's, and their steps
    scenarios: NotRequired[bool]  # the errors are across those of a held-out table
    costs: NotRequired[dict[str, Any]]  # the learnt policy's
    baseline_costs: NotRequired[dict[str, Any]]
    breaks_limits: NotRequired[str]  # which of the two does, where that decided


def steps_kept(max_steps: int, sim: Simulator) -> int:
    return int(min(_SHARE * max_steps, 2 * _MOST_EPISODES * sim.horizon))


@jax.jit
def _first_breach(key: Array, sim: Simulator, policy: Any) -> Array:
    starts = jax.vmap(sim.init)(jax.random.split(key, _STARTS))
    return worst_breach(key, sim, Bundle(policy), starts, np.zeros(_STARTS, np.int32))


def checked(key: Array, sim: Simulator, baseline: Any) -> Any:
    """A rule or a trained policy, as a policy whose first actions are legal. It takes no step."""
    can_act = (callable(baseline) and not inspect.isclass(baseline)) or hasattr(baseline, "initial_carry")
    if getattr(baseline, "uses_simulator", False) or not can_act:
        raise ValueError(
            "baseline must be a function (observation, layer, legal=None) or a trained policy, not "
            f"{baseline!r:.80}. For a stored one, pass rvfs.load(path)."
        )
    if hasattr(baseline, "for_episode"):
        raise ValueError("baseline is a mixture, which has no action of its own. Pass result.best_policy.")
    check_playable(sim, baseline, "baseline")
    policy = as_deployable(key, sim.without_history(), baseline, "baseline")
    with tracing("baseline", takes="observation"):
        breach = _first_breach(key, sim, policy)
    sim.own_actions.refuse(breach, "baseline")
    return policy


def try_out(ledger: Ledger, sim: Simulator, baseline: Any) -> None:
    """Play a few episodes, as far as a fiftieth of the budget pays, and raise if it breaks the rules."""
    batch = sim.round_up(int(np.clip(ledger.max_steps // (50 * sim.horizon), 1, _FIRST_EPISODES)))
    if batch * sim.horizon <= ledger.remaining:
        run_episodes(ledger, sim, baseline, batch, phase=PHASE, name="baseline")


def judge(
    ledger: Ledger,
    sim: Simulator,
    policy: Any,
    baseline: Any,
    steps: int | None,
    known: Sequence[hazards.Hazard] = (),
    held_out: Simulator | None = None,
) -> Verdict:
    """One test of a size that is fixed beforehand, on episodes that no choice of the run has seen.

    `steps` were kept for it, or are None where the run had no budget. `policy` is None if none was learnt.
    The interval allows for the `known` losses. The test is played on `held_out`, if there is one.
    """
    played_on = sim if held_out is None else held_out
    if steps is None:
        steps = max(int(_SHARE * ledger.steps), 2 * _USUAL_EPISODES * sim.horizon)
    steps = min(max(steps, _HOST_SPARE_STEPS if played_on.on_host else _SPARE_STEPS), ledger.remaining)
    known = [hazard for hazard in known if hazard["kind"] != "outside"]
    each = int(_EXPOSURE_SHARE * steps) // max(len(known), 1)
    episodes = int(min((steps - each * len(known)) // (2 * played_on.horizon), _MOST_EPISODES))
    batches = -(-episodes // 1024)
    batch = episodes // max(batches, 1) // played_on.num_devices * played_on.num_devices
    if policy is None or batch < _LEAST_EPISODES:
        return Verdict(improved=False, baseline=None, gain=None, drifts=False)
    keys = comparing.fresh_keys(ledger, batches)
    # What the held-out simulator pays must not reach the run's own account of its rewards.
    rewards = ledger.rewards
    own, theirs = comparing.paired_episodes(ledger, played_on, [policy, baseline], keys, batch, PHASE, _NAMES)
    if held_out is not None:
        ledger.rewards = rewards
    labels = None if held_out is None else scenarios.of(own)
    own_score, their_score = (scenarios.score(returns_of(x), costs_of(x), labels) for x in (own, theirs))
    differences = returns_of(own) - returns_of(theirs)
    weight = 1 / sim.horizon if sim.endless else 1
    unseen = sum(
        hazards.unseen(
            hazard, differences, weight, hazards.exposure(ledger, sim, hazard, [policy, baseline], each)
        )
        for hazard in known
    )
    gain = Score.of(scenarios.by_scenario(differences, labels))
    low, high = gain.interval
    if labels is not None:  # A few days may show one heavy tail, and hide the other.
        low, high = np.sort([low, high, *Score(*gain).interval])[[0, -1]].tolist()
    drifts = drift.drifts(own)
    return Verdict(
        # Over a run of some length, a policy that drifts can seem better than one that holds.
        improved=bool(low > unseen) and not (drifts and not drift.drifts(theirs)),
        baseline=list(their_score),
        gain=list(gain),
        drifts=drifts,
        interval=[float(low - unseen), high],
        unseen=float(unseen),
        scenarios=labels is not None,
        costs=as_data(own_score.costs),
        baseline_costs=as_data(their_score.costs),
    )


def under_limits(verdict: Verdict, limits: constraints.CostLimits, is_within: bool) -> Verdict:
    """A gain counts only if the learnt policy `is_within` the limits. Then so must a baseline be, to stay."""
    if verdict["gain"] is None:
        return verdict
    if not is_within or constraints.excess(from_data(verdict["costs"]), limits):
        return verdict | {"improved": False, "breaks_limits": LEARNT}
    if not verdict["improved"] and not constraints.are_kept(from_data(verdict["baseline_costs"]), limits):
        return verdict | {"improved": True, "breaks_limits": "baseline"}
    return verdict


def confirm(key: Array, sim: Simulator, policy: Any, baseline: Any, verdict: Verdict) -> Verdict:
    """With no end, a gain must last for as long as a score does. These runs can only give the rule back.

    Like the score that follows training, they are outside the budget.
    """
    episodes, steps = settling.after_training(sim)
    policies = {name: sim.replicated(Bundle(x)) for name, x in zip(_NAMES, (policy, baseline), strict=True)}
    plan = settling.Plan(episodes or settling.RUNS, steps)
    own, theirs = settling.play_all(key, sim, policies, plan, threading.Event())
    gain = own.less(theirs).score()
    is_steady = own.is_settled or not theirs.is_settled or _holds_its_lead(own.less(theirs))
    return verdict | {"improved": gain.mean > 0 and is_steady, "long_run": [list(gain), own.steps]}


def _holds_its_lead(gain: settling.Played) -> bool:
    """Whether the lead in the last half of the runs is no smaller than in the first, beyond doubt."""
    assert gain.blocks is not None
    early, late = (half.mean(1) for half in np.split(gain.blocks, 2, 1))
    return not shown(Score.of(early - late))


def score_of(verdict: Verdict) -> Score | None:
    """The baseline's."""
    if verdict["baseline"] is None:
        return None
    score = Score(*verdict["baseline"])
    score.costs = from_data(verdict.get("baseline_costs"))
    return score


def gain_of(verdict: Verdict) -> Score | None:
    gain = verdict["gain"] and Score(*verdict["gain"])
    return gain.within(*verdict["interval"]) if gain and "interval" in verdict else gain or None


def text(verdict: Verdict | None, sim: Simulator) -> str:
    if verdict is None:
        return "The baseline is returned, since the run did not finish."
    if (gain := gain_of(verdict)) is None:
        least = round(2 * sim.round_up(_LEAST_EPISODES) * sim.horizon / _SHARE)
        return (
            f"The baseline is returned, since a test against it takes a budget of at least {least:,} steps."
        )
    low, high = gain.interval
    sample = f"{gain.episodes:,} " + ("held-out scenarios" if verdict.get("scenarios") else "paired episodes")
    figure = f"{gain.mean:.4g} (95% interval {low:.4g} to {high:.4g}, on {sample})"
    more = ""
    if unseen := verdict.get("unseen"):
        more += f" That interval allows {unseen:.4g} for a rare loss that the run has met."
    if long_run := verdict.get("long_run"):
        (mean, stderr, runs), steps = long_run
        more += f" On {runs} runs of {steps:,} steps after training, it gained {mean:.4g} +/- {stderr:.2g}."
    if verdict.get("breaks_limits") == "baseline":
        return (
            "The learnt policy is returned, since it keeps within the limits and the baseline was not shown "
            f"to. It gained {figure}.{more}"
        )
    if verdict["improved"]:
        return f"The policy beats the baseline by {figure}.{more}"
    if verdict.get("breaks_limits"):
        why = "a gain counts only within the limits"
        costs = ", ".join(f"{name} {cost['mean']:.4g}" for name, cost in verdict["costs"].items())
        more += f" Its costs there were {costs}."
    elif long_run:
        why = "the gain does not last"
    else:
        why = "the state drifts away under the learnt policy" if shown(gain) else "no gain was shown"
    return f"The baseline is returned, since {why}: the learnt policy gained {figure}.{more}"


STORAGE = (
    "This policy is your own function. export includes it; save does not store code, so read that file with "
    "load(path, like=your_function)."
)
