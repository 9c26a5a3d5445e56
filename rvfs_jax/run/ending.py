"""From a loop that has stopped to its policies and its `Result`."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from jax import Array

from rvfs_jax.driver import baseline, chance, hazards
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
from rvfs_jax.scores import Score
from rvfs_jax.stages import UNTRAINED, Stop


class Policies(NamedTuple):
    """What a run gives back. They give the simulator's own actions, and lie on one device."""

    policy: Any
    member: Policy | None = None  # a mixture's best
    planner: Any = None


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
        planner = (
            planner_of(sim, best.policy, hazards.worst(loop.now.hazards))
            if best.planner is None
            else best.planner
        )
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
    actor = Actor(None if sim.endless else sim.horizon, kind.num_actions, 1, kind.real_shape)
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


def result_of(
    loop: Loop, stop: Stop, policies: Policies, score: Score | None, planned: Score | None, usage: Usage
) -> Result:
    """`score` and `planned` are those of the policy and the planner after training, if they were played."""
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
    own = score if score or loop.baseline is not None else best and best.score
    # Neither score would show a rare loss that the policy has learnt to avoid.
    if now.stop is not None and not now.risks and (said := chance.verdict(own, now.random)):
        warnings.insert(0, said)
        message = f"{said} {message}".strip()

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
        notes=tuple(dict.fromkeys(_notes(loop, stop, policies.policy, values))),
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
        baseline_score=Score(*verdict["baseline"]) if verdict and verdict["baseline"] else None,
        gain=baseline.gain_of(verdict) if verdict else None,
        improved=None if loop.baseline is None else not _returns_the_baseline(loop),
    )
