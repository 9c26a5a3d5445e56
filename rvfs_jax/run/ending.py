"""From a loop that has stopped to its policies and its `Result`."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from jax import Array

from rvfs_jax.driver import baseline, chance, constraints, hazards, held_out
from rvfs_jax.driver.loop import Loop
from rvfs_jax.driver.record import Best
from rvfs_jax.driver.scoring import SHORTFALL, shortfall
from rvfs_jax.policies.action_values import ActionValues
from rvfs_jax.policies.actor import Actor
from rvfs_jax.policies.base import Constant, Policy
from rvfs_jax.policies.lookahead import planner_of
from rvfs_jax.policies.rule import Rule
from rvfs_jax.protocol import Fault, Simulator
from rvfs_jax.run import devices
from rvfs_jax.run.result import Result
from rvfs_jax.run.timing import Usage
from rvfs_jax.scores import Score, from_data
from rvfs_jax.stages import UNTRAINED, Stop


class Policies(NamedTuple):
    """What a run gives back. They give the simulator's own actions, and lie on one device."""

    policy: Any
    member: Policy | None = None  # a mixture's best
    planner: Any = None


class Scores(NamedTuple):
    """Those after training, if they were played."""

    policy: Score | None = None  # on the held-out simulator, if there is one
    training: Score | None = None  # and then on the other
    planner: Score | None = None
    training_gain: Score | None = None  # of the learnt policy over the baseline, beside a held-out test


def outcome(loop: Loop) -> tuple[Best | None, baseline.Verdict | None]:
    """The learnt policy and its verdict. One that has beaten the baseline stays until another does."""
    now = loop.now
    if now.proven is not None and not (now.verdict and now.verdict["improved"]):
        return now.proven
    return loop.best_so_far(), now.verdict


def policies_of(loop: Loop) -> Policies:
    sim = loop.sim
    best, _ = outcome(loop)
    if _returns_the_baseline(loop):
        policies = Policies(loop.baseline.acting_in(sim))
    elif best is None:
        policies = Policies(_untrained(loop.now.ledger.key, sim).acting_in(sim))
    else:
        member = None if best.member is None else best.policy.member(best.member)
        planner = best.planner
        if planner is None and not loop.cost_limits:  # It would seek the return alone.
            planner = planner_of(sim, best.policy, hazards.worst(loop.now.hazards))
        policies = Policies(best.policy, member, planner)
    return policies if sim.mesh is None else devices.to_one_device(policies)


def _returns_the_baseline(loop: Loop) -> bool:
    _, verdict = outcome(loop)
    return loop.baseline is not None and not (verdict and verdict["improved"])


def _untrained(key: Array, sim: Simulator) -> Policy:
    """The first legal action, or the middle of real ones."""
    kind = sim.actions
    if kind.single and not sim.endless:
        return Policy.of(key, sim, Constant(), np.zeros((sim.horizon, sim.num_actions), np.float32))
    actor = Actor.of(None if sim.endless else sim.horizon, kind, hidden=1)
    return Policy.of(key, sim, actor, actor.init(key, sim.observe(sim.init(key)), 1)).with_temperature(0)


def _notes(loop: Loop, stop: Stop, policy: Any, values: str) -> list[str]:
    notes = list(loop.now.notes)
    family = policy.family.value if isinstance(policy, Policy) else None
    if len(tried := dict.fromkeys(row["values"] for row in loop.now.rounds if row.get("values"))) > 1:
        notes.append(f"Of {', '.join(tried)}, the best return on fresh episodes came from {values}.")
    if _returns_the_baseline(loop):
        return [*notes, *stop.notes, *([baseline.STORAGE] if isinstance(family, Rule) else [])]
    if isinstance(family, Actor | ActionValues) and loop.now.rounds:
        notes.append(family.describe(policy.params))
    return [*notes, *stop.notes]


def _costs(loop: Loop) -> tuple[dict[str, Score], bool | None]:
    """Those of the policy that is returned, from its last test, and whether they keep within any limits."""
    best, verdict = outcome(loop)
    limits = loop.cost_limits
    if not _returns_the_baseline(loop):
        return from_data(best and best.costs), None if limits is None else bool(best and best.is_within)
    costs = from_data(verdict.get("baseline_costs") if verdict else None)
    return costs, None if limits is None else bool(costs) and constraints.are_kept(costs, limits)


def _on_limits(loop: Loop, scores: Scores) -> tuple[bool | None, str]:
    """Whether the policy keeps within the limits, and what to say of that."""
    costs, is_within = _costs(loop)
    if (limits := loop.cost_limits) is None:
        return None, ""
    if not is_within:
        best, verdict = outcome(loop)
        learnt = from_data(verdict.get("costs") if verdict else None) or from_data(best and best.costs)
        reached = [x for x in (costs, learnt) if x]
        least = min(reached, key=lambda x: constraints.excess(x, limits), default={})
        return False, constraints.none_kept(least, limits)
    who = "The baseline" if _returns_the_baseline(loop) else "The policy"
    kept = f"{who} keeps within the limits: {constraints.text(costs, limits)}."
    if not (scores.policy and scores.training):
        return True, kept
    held = constraints.text(scores.policy.costs, limits)
    if constraints.excess(scores.policy.costs, limits):
        trained = constraints.text(scores.training.costs, limits)
        return False, f"{constraints.BROKEN_HELD_OUT} There it has {held}, and where it trained {trained}."
    return True, f"{kept} On the held-out simulator it has {held}."


def result_of(loop: Loop, stop: Stop, policies: Policies, scores: Scores, usage: Usage) -> Result:
    score, training, planned, training_gain = scores
    now = loop.now
    best, verdict = outcome(loop)
    labels = best._asdict() if best else now.stages[-1]["config"] if now.stages else {}
    values = labels.get("values", "")
    message = stop.message

    warnings = [*now.warnings, *stop.warnings]
    if now.ledger.blowups:
        warnings.append(f"In training, {Fault.blowups_text(now.ledger.blowups)}")
    if best is None:
        warnings.append(UNTRAINED.format(loop.sim.actions.blank_name))
    if score and planned and policies.member is None and (gap := shortfall(score, planned)):
        # The loop may have made the same comparison, on fewer episodes.
        warnings = [*(text for text in warnings if not text.startswith(SHORTFALL)), gap]
    if loop.baseline is not None:
        message = f"{baseline.text(verdict, loop.sim)} {message}".strip()
    own = training or (score if score or loop.baseline is not None else best and best.score)
    # Neither score would show a rare loss that the policy has learnt to avoid. Nor does chance keep limits.
    if (
        now.stop is not None
        and not (now.risks or loop.cost_limits)
        and (said := chance.verdict(own, now.random))
    ):
        warnings.insert(0, said)
        message = f"{said} {message}".strip()
    is_within, on_limits = _on_limits(loop, scores)
    message = f"{on_limits} {message}".strip()
    if is_within is False:
        warnings.insert(0, on_limits)
    notes = _notes(loop, stop, policies.policy, values)
    gain = baseline.gain_of(verdict) if verdict else None
    if gain and training_gain:  # Pairs take out what makes some days dearer than others.
        notes.append(held_out.gap_text("gains", training_gain, gain))
    elif score and training and loop.baseline is None:
        notes.append(held_out.gap_text("returns", training, score))

    return Result(
        policy=policies.policy,
        best_policy=policies.policy if policies.member is None else policies.member,
        planner=policies.planner,
        status=stop.status,
        message=message,
        simulator_steps=now.ledger.steps,
        simulator_calls=now.ledger.calls,
        steps_by_phase=dict(now.ledger.by_phase),
        values=values,
        schedule=labels.get("schedule"),
        notes=tuple(dict.fromkeys(notes)),
        warnings=tuple(dict.fromkeys(warnings)),
        rounds=tuple(now.rounds),
        seconds=usage.seconds,
        compile_seconds=usage.compile_seconds,
        seconds_by_phase=dict(usage.seconds_by_phase),
        memory_bytes=usage.memory_bytes,
        devices=loop.sim.num_devices,
        score=score,
        planner_score=planned,
        random_score=now.random,
        baseline_score=baseline.score_of(verdict) if verdict else None,
        gain=gain,
        improved=None if loop.baseline is None else not _returns_the_baseline(loop),
        limits=dict(loop.cost_limits) if loop.cost_limits else None,
        within_limits=is_within,
        training_score=training,
    )
