"""A run's record as plain data for a checkpoint, and back.

It has one form for every learner: each stage's config and rows, the arrays by path, the steps, the history,
and the best policy as a policy file holds it. So a learner that has changed loses only its own arrays.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np
from jax import Array

from rvfs_jax.compat import networks
from rvfs_jax.compat.checkpoints import OldRun
from rvfs_jax.driver.loop import STAGE_KEYS, Loop
from rvfs_jax.driver.own import OwnStage
from rvfs_jax.driver.record import Best, Record, StageLog
from rvfs_jax.ledger import Ledger
from rvfs_jax.policies.base import Policy, class_for
from rvfs_jax.policies.planner import Planner
from rvfs_jax.policies.rule import Rule
from rvfs_jax.pytrees import Bundle, PyTree, by_name, from_names
from rvfs_jax.run import storage
from rvfs_jax.scores import Score
from rvfs_jax.stages import Budget, Row, Stage, Status, Stop, Work
from rvfs_jax.values import defaults

_PLAIN = (
    "stages",
    "iteration",
    "cost",
    "counts",
    "rounds",
    "inherits",
    "judged",
    "verdict",
    "hazards",
    "risks",
    "notes",
    "warnings",
)
"""The fields of a `Record` that are stored as they are."""


class ChangedError(ValueError):
    """It reaches the caller only for a learner of their own, whose policy no file holds."""

    def __init__(self) -> None:
        super().__init__(
            "This run's checkpoint is of a learner with another config or state. Resume "
            "with the code that wrote it, or choose a new folder."
        )


def of(loop: Loop) -> dict[str, Any]:
    now = loop.now
    best = loop.best_so_far()
    return {
        **{name: getattr(now, name) for name in _PLAIN},
        "ledger": vars(now.ledger),
        "state": _arrays(now.state, loop.stage is not None and loop.stage.compiled),
        "work": now.work and {name: _plain(x) for name, x in now.work._asdict().items()},
        "random": now.random and list(now.random),
        "stop": now.stop and now.stop._asdict() | {"status": str(now.stop.status)},
        "best": best and _stored_best(best),
        "proven": now.proven and [_stored_best(now.proven[0]), now.proven[1]],
        "best_is_latest": now.best is None,
    }


def _plain(field: Any) -> Any:
    return dict(field) if hasattr(field, "keys") else field


def _arrays(state: PyTree, compiled: bool) -> Any:
    return by_name(state) if compiled else state


def _stored_best(best: Best) -> dict[str, Any]:
    stored = best._asdict() | {"score": list(best.score), "policy": None, "planner": None}
    if best.state is not None:
        # What `rvfs.learner` gives counts as the caller's own, yet may change with the library.
        is_trained = isinstance(best.policy, Policy) and not isinstance(best.policy.family.value, Rule)
        policy = storage.content(best.policy) if is_trained else None
        return stored | {"state": _arrays(best.state, best.compiled), "policy": policy}
    planner = best.planner and {
        "basis": getattr(best.planner.values.value, "basis", None) if best.values == "Projected" else None,
        "params": best.planner.params,
        "num_samples": best.planner.num_samples,
        "rounding": best.planner.rounding,
    }
    return stored | {"policy": storage.content(best.policy), "planner": planner}


def restore(loop: Loop, stored: dict[str, Any], algorithm: Any) -> None:
    """Put a stored run in a new loop. `algorithm` has the caller's code, which no file holds."""
    stop = stored["stop"] and Stop(**stored["stop"] | {"status": Status(stored["stop"]["status"])})
    loop.now = now = Record(
        **{name: stored[name] for name in _PLAIN},
        ledger=Ledger(**stored["ledger"]),
        random=stored["random"] and Score(*stored["random"]),
        stop=stop,
    )
    stages = loop.replay()
    best = stored["best"] and _best(loop, stored["best"], stages, algorithm)
    if stored["proven"] is not None:
        now.proven = _best(loop, stored["proven"][0], stages, algorithm), stored["proven"][1]
    try:
        if stages is None or (stages and _has_too_many_steps(loop, stages[-1])):
            raise ChangedError
        if stages:
            now.state = _state(now.ledger.key, stages[-1], stored["state"])
            now.work = stored["work"] and Work(**stored["work"])
            loop.stage = stages[-1]
        now.best = None if stored["best_is_latest"] else best
    except ChangedError:
        now.best = best
        now.forget_stages()
    _inherit(loop)


def _has_too_many_steps(loop: Loop, stage: Stage) -> bool:
    """Whether it is under way, and planned for the default's cap, where the run now has a smaller budget."""
    planned_for = Budget(*loop.now.stages[-1]["budget"]).max_steps
    return loop.now.stop is None and stage.scoring is not None and planned_for > loop.limits.max_steps


def _state(key: Array, stage: Stage, stored: Any) -> PyTree:
    if not stage.compiled:
        return stored
    like = stage.state_shapes(key)
    if any(name not in stored or np.shape(stored[name]) != x.shape for name, x in by_name(like).items()):
        raise ChangedError
    return from_names(like, stored)


def _best(loop: Loop, stored: dict[str, Any], stages: list[Stage] | None, algorithm: Any) -> Best:
    key = loop.now.ledger.key
    sim = loop.sim
    best = Best(**stored)._replace(score=Score(*stored["score"]))
    if best.state is not None:
        try:
            return _own_best(loop, best, stages[stored["stage"]] if stages else None)
        except ChangedError:
            if best.policy is None:
                raise
    policy = storage.from_content(best.policy, algorithm, "this run's checkpoint")
    if "class" in best.policy["family"]:
        policy = dataclasses.replace(policy, family=Bundle(class_for(key, sim, policy.family.value)))
    if (held := best.planner) is None:
        return best._replace(policy=policy)
    given = getattr(algorithm, "values", None)
    values = class_for(key, sim, defaults.named(best.values, held["basis"]) if given is None else given)
    planner = Planner(
        sim.listed().for_users(), Bundle(values), held["params"], held["num_samples"], held["rounding"]
    )
    return best._replace(policy=policy, planner=planner)


def _own_best(loop: Loop, best: Best, stage: Stage | None) -> Best:
    """The caller's learner makes its policy and its planner again, from the state that it had."""
    if stage is None:
        raise ChangedError
    state = _state(loop.now.ledger.key, stage, best.state)
    return best._replace(
        policy=stage.policy(state).acting_in(loop.sim), planner=stage.planner(state), state=state
    )


def _inherit(loop: Loop) -> None:
    now = loop.now
    if now.inherits is not None and now.best is not None:
        loop.inherited = networks.as_actor(now.ledger.key, loop.sim, now.best.policy)


def restore_old(loop: Loop, old: OldRun) -> None:
    """Put a run of an earlier format in a new loop. It goes on from its best policy."""
    keys_used = max(old.keys_used, STAGE_KEYS)
    loop.now = now = Record(
        ledger=Ledger(loop.now.ledger.key, loop.limits.max_steps, keys_used, old.steps_by_phase, old.calls),
        counts=old.counts,
        rounds=old.rounds,
        best=old.best and Best(**old.best._asdict() | {"policy": old.best.policy.acting_in(loop.sim)}),
        random=old.random,
        judged=len(old.rounds),
        verdict=old.verdict,
        stop=Stop(Status(old.status), old.message, old.notes, old.warnings) if old.status else None,
    )
    now.forget_stages()
    if old.own is not None:
        _continue_own(loop, old)
    _inherit(loop)


def _continue_own(loop: Loop, old: OldRun) -> None:
    """The caller's own learner has not changed with the format, so it goes on where it was."""
    now = loop.now
    own = old.own
    budget = loop.budget()
    stage = loop.first_stage(budget, None, None)
    assert own is not None and isinstance(stage, OwnStage)
    try:
        now.state = _state(now.ledger.key, stage, own.arrays)
    except ChangedError:
        if now.best is None:
            raise
        return
    rows: list[Row] = [row | {"details": {}} for row in old.rounds]
    now.stages = [StageLog(budget=list(budget), config=stage.config, preliminary=False, rows=rows)]
    now.iteration = own.iteration
    now.cost = own.cost
    now.work = Work({}, 0)
    now.inherits = None
    now.best = None
    loop.stage = stage
    if own.best_arrays is not None:
        best = Best(
            None,
            score=own.best_score,
            values=stage.config["values"],
            stage=0,
            state=own.best_arrays,
            compiled=True,
        )
        now.best = _own_best(loop, best, stage)
