"""The probe as a run's first stage."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax import Array

from rvfs_jax.learners.facts import Facts
from rvfs_jax.ledger import Ledger, OutOfStepsError, fold_in
from rvfs_jax.probe import count_states, hidden, pilot, steps
from rvfs_jax.protocol import Simulator, State
from rvfs_jax.stages import Budget, Row, Scoring, Stage, Stop, Work

LEAST_TO_COUNT = 10_000
"""With fewer steps the stream would learn nothing, so the states are not counted."""

_OWN_KEYS = 1 << 31
"""Folded into its key, which the next stage gets too."""


@dataclasses.dataclass(frozen=True)
class Probe(Stage):
    """One step that looks, and has no policy."""

    look: Callable[[Ledger], dict[str, Any]]  # gives fields of `Facts`
    then: Callable[[dict[str, Any], Budget], Stage | Stop]
    budget: Budget
    values: str  # of a result that ends here, as is the next
    schedule: str

    phase = steps.PHASE
    preliminary = True
    scoring = Scoring(batch=0)

    @property
    def config(self) -> dict[str, Any]:
        return {"stage": "probe", "version": 1, "values": self.values, "schedule": self.schedule}

    def step(self, key: Array, state: None) -> tuple[None, Work]:
        ledger = Ledger(fold_in(key, _OWN_KEYS), self.budget.remaining)
        try:
            found = self.look(ledger)
        except OutOfStepsError:
            found = {}
        return None, Work(ledger.by_phase, ledger.calls, details=found)

    def after(self, rows: Sequence[Row], budget: Budget) -> Stage | Stop:
        if found := rows[-1]["details"]:
            return self.then(found, budget)
        return dataclasses.replace(self, budget=budget) if budget.raised(self.budget) else budget.ran_out()


def survey(ledger: Ledger, sim: Simulator, pooled: bool, memory: int) -> Facts:
    """The pilot, and then the count of states. `pooled` says that all layers would share one table."""
    facts = pilot.run_pilot(ledger, sim)
    if ledger.remaining < LEAST_TO_COUNT:
        return facts
    return facts._replace(too_many=count_states.too_many(ledger, sim, facts, pooled, memory))


class Experiments:
    """See `learners.facts.Experiments`."""

    def look_closer(self, ledger: Ledger, sim: Simulator, facts: Facts) -> Facts:
        return pilot.look_closer(ledger, sim, facts)[0]

    def hides_state(self, ledger: Ledger, sim: Simulator, states: State, layers: np.ndarray) -> bool:
        return ledger.remaining > 8 * hidden.MOST_STEPS and hidden.hides_state(ledger, sim, states, layers)
