"""What each row of the batch remembers of its episode."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from rvfs_jax.kernels.rollout import step_on
from rvfs_jax.policies.actor import Actor
from rvfs_jax.protocol import Observation, Simulator
from rvfs_jax.pytrees import PyTree
from rvfs_jax.rules import first_carry


class Carries(NamedTuple):
    """Of one row, before it reads its state. With no memory it holds no array."""

    actor: Array | None
    baseline: PyTree
    costs: Array | None = None  # [C]: the sums so far of those that have limits


class Reading(NamedTuple):
    """The same once it has, and before its action is known."""

    actor: Array | None  # see `Heads.memory`
    baseline: PyTree


class Rememberers(NamedTuple):
    """The actor, and the baseline or None. Each method is for one row."""

    sim: Simulator
    actor: Actor
    baseline: Any
    limits: int = 0

    def blank(self) -> Carries:
        costs = jnp.zeros(self.limits, jnp.float32) if self.limits else None
        return Carries(self.actor.initial_carry(), first_carry(self.baseline), costs)

    def ask_baseline(
        self, carry: PyTree, observation: Observation, layer: Array, legal: Array
    ) -> tuple[PyTree, Array]:
        """Its next carry, and its action as a sample."""
        sim = self.sim
        carry, action = step_on(sim, self.baseline, carry, observation, layer, sim.actions.split(legal))
        return carry, sim.actions.sample_of(action, sim.bounds)

    def read(
        self, carries: Carries, memory: Array | None, observation: Observation, layer: Array, legal: Array
    ) -> Reading:
        if self.baseline is None or not self.baseline.has_memory:
            return Reading(memory, carries.baseline)
        carry, _ = self.ask_baseline(carries.baseline, observation, layer, legal)
        return Reading(memory, carry)

    def after(self, reading: Reading, action: Array) -> Carries:
        """Once `action` has been taken, whoever chose it. The caller adds the costs."""
        sample = self.sim.actions.sample_of(action, self.sim.bounds)
        baseline = () if self.baseline is None else self.baseline.overruled(reading.baseline, action)
        return Carries(self.actor.next_carry(reading.actor, sample), baseline)
