"""A supply of keys and a count of simulator steps, for work that is stepped from Python."""

from __future__ import annotations

import dataclasses
from typing import Any, TypedDict

import jax
import numpy as np
from jax import Array


class OutOfStepsError(Exception):
    """The next piece of work would pass a ledger's `max_steps`."""


class Draw(TypedDict):
    """A step's reward, with all that is needed to draw it again."""

    reward: float
    state: Any
    action: Any
    key: Any  # its data


class Rewards(TypedDict):
    """Of some steps."""

    draws: float
    mean: float
    high: float
    lowest: Draw | None  # None once it has been examined


def joined(first: Rewards | None, second: Rewards | None) -> Rewards | None:
    if first is None or second is None:
        return first or second
    draws = first["draws"] + second["draws"]
    lows = [x["lowest"] for x in (first, second) if x["lowest"] is not None]
    return Rewards(
        draws=draws,
        mean=first["mean"] + (second["mean"] - first["mean"]) * second["draws"] / draws,
        high=max(first["high"], second["high"]),
        lowest=min(lows, key=lambda draw: draw["reward"], default=None),
    )


_fold_in = jax.jit(jax.random.fold_in)


def fold_in(key: Array, number: int) -> Array:
    """`jax.random.fold_in` from the host, with one compilation for every number."""
    return _fold_in(key, np.uint32(number))


@dataclasses.dataclass
class Ledger:
    """The driver has one for the run, and a learner's `step` may make one for its own allowance."""

    key: Array
    max_steps: int
    keys_used: int = 0
    by_phase: dict[str, int] = dataclasses.field(default_factory=dict)
    calls: int = 0  # the batched calls of the simulator that came one after another
    rewards: Rewards | None = None
    blowups: int = 0  # the episodes that ended in a NaN
    lasting: list[int] | None = None  # the entries of a state that no episode changed: see `driver.scenarios`
    varied: list[int] = dataclasses.field(default_factory=list)  # and those that differed among starts

    @property
    def steps(self) -> int:
        return sum(self.by_phase.values())

    @property
    def remaining(self) -> int:
        return self.max_steps - self.steps

    def next_key(self) -> Array:
        self.keys_used += 1
        return fold_in(self.key, self.keys_used)

    def next_rng(self) -> np.random.Generator:
        """Randomness for choices made on the host."""
        return np.random.default_rng(np.asarray(jax.random.key_data(self.next_key())))

    def reserve(self, steps: int) -> None:
        """Raise `OutOfStepsError` unless this many steps are left."""
        if steps > self.remaining:
            raise OutOfStepsError

    def spend(self, phase: str, steps: int, calls: int) -> None:
        """Count steps, padding included, before they are made."""
        self.reserve(steps)
        self.count({phase: steps}, calls)

    def count(self, steps_by_phase: dict[str, int], calls: int) -> None:
        """Count steps that have been made."""
        for phase, steps in steps_by_phase.items():
            self.by_phase[phase] = self.by_phase.get(phase, 0) + int(steps)
        self.calls += int(calls)

    def note(self, rewards: Rewards | None, blowups: int) -> None:
        """What steps that have been made met."""
        self.rewards = joined(self.rewards, rewards)
        self.blowups += int(blowups)
