"""From the caller's settings and the probe's facts to a run's learners, in order."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from jax import Array

from rvfs_jax.checks import TooLargeError
from rvfs_jax.driver.own import OwnStage
from rvfs_jax.kernels.risk import Risk
from rvfs_jax.learners.exo.cycle import first_cycle
from rvfs_jax.learners.exo.settings import RVFSExo
from rvfs_jax.learners.facts import Facts
from rvfs_jax.learners.recursion import stage as recursion
from rvfs_jax.learners.settings import RVFS
from rvfs_jax.learners.simgolf.settings import SimGolf
from rvfs_jax.learners.simgolf.stage import first_epoch
from rvfs_jax.learners.stream import period
from rvfs_jax.learners.stream.settings import Stream
from rvfs_jax.learners.sweep.setup import Setup
from rvfs_jax.learners.sweep.stage import first_round
from rvfs_jax.ledger import Ledger
from rvfs_jax.probe import pilot
from rvfs_jax.probe.stage import Experiments, Probe, survey
from rvfs_jax.protocol import Simulator
from rvfs_jax.stages import Budget, Stage, Stop

BuiltIn = RVFS | Stream | RVFSExo | SimGolf

_MOST_LISTED = 256
"""An action whose parts make more joint actions than this goes to the stream."""

_TRY_THE_SWEEP = 'If the states are few after all, try schedule="sweep" (--schedule sweep).'


@dataclasses.dataclass(frozen=True)
class Start:
    """Called with a budget, it checks the settings against the task and gives the first stage.

    It steps nothing. `key` is read for its type.
    """

    algorithm: Any
    key: Array
    sim: Simulator
    baseline: Any = None
    limits: Mapping[str, float] | None = None  # on costs

    def __call__(self, budget: Budget, inherits: str | None = None, risk: Risk | None = None) -> Stage | Stop:
        """`inherits` is the schedule of a policy that the run goes on from, and `risk` a known rare loss."""
        algorithm = self.algorithm
        if risk is not None:
            return period.first_period(
                self._stream_settings,
                self.key,
                self.sim,
                budget,
                self.baseline,
                risk=risk,
                limits=self.limits,
            )
        if self.limits:
            return self._limited(budget)
        if isinstance(algorithm, RVFSExo):
            return first_cycle(algorithm, self.key, self.sim.listed(), budget)
        if isinstance(algorithm, SimGolf):
            return first_epoch(algorithm, self.key, self.sim.listed(), budget)
        if not isinstance(algorithm, RVFS | Stream):
            return OwnStage(algorithm, self.key, self.sim)
        if isinstance(algorithm, Stream) or "stream" in (algorithm.schedule, inherits):
            return self._stream(budget)
        if algorithm.schedule or algorithm.sweep_settings_given():
            return self._paper(algorithm, budget)
        return self._default(algorithm, budget)

    @property
    def _stream_settings(self) -> Stream:
        return self.algorithm if isinstance(self.algorithm, Stream) else self.algorithm.stream()

    def _stream(self, budget: Budget, reason: str = "", advice: str = "") -> Stage | Stop:
        first = period.first_period(
            self._stream_settings, self.key, self.sim, budget, self.baseline, advice, limits=self.limits
        )
        note = f"After {budget.spent:,} steps it chose the stream: {reason}."
        if not reason or isinstance(first, Stop):
            return first
        return dataclasses.replace(first, notes=(note, *first.notes))

    def _limited(self, budget: Budget) -> Stage | Stop:
        algorithm = self.algorithm
        if isinstance(algorithm, Stream) or (isinstance(algorithm, RVFS) and algorithm.schedule == "stream"):
            return self._stream(budget)
        if not isinstance(algorithm, RVFS) or algorithm.schedule or algorithm.sweep_settings_given():
            raise ValueError(
                "Only the stream keeps limits on costs. Leave the algorithm and the sweep's settings out, or "
                "pass Stream()."
            )
        return self._stream(budget, "costs have limits")

    def _paper(self, algorithm: RVFS, budget: Budget) -> Stage:
        """The sweep alone, or the recursion."""
        setup = algorithm.setup(self.key, self.sim.listed())
        recursive = algorithm.schedule == "recursive"
        if recursive:
            recursion.check_memory(setup, None, budget)
        else:
            setup.check_memory(budget)

        def then(found: dict[str, Any], left: Budget) -> Stage:
            if recursive:
                return recursion.first_search(setup, Facts(**found), left)
            return first_round(setup, Facts(**found), left, Experiments(), fallback=None)

        def look(ledger: Ledger) -> dict[str, Any]:
            return pilot.run_pilot(ledger, setup.sim)._asdict()

        return Probe(look, then, budget, setup.given_name or "Nearest", algorithm.schedule or "sweep")

    def _default(self, algorithm: RVFS, budget: Budget) -> Stage | Stop:
        """The sweep and then the stream, unless the states are too many to list."""
        if reason := self.sim.unlistable(_MOST_LISTED):
            return self._stream(budget, reason)
        setup: Setup = algorithm.setup(self.key, self.sim.listed())
        try:
            setup.check_memory(budget)
        except TooLargeError:
            return self._stream(budget, "a core set for every layer would not fit in memory")

        def look(ledger: Ledger) -> dict[str, Any]:
            return survey(ledger, setup.sim, setup.settings.stationary, budget.memory)._asdict()

        def then(found: dict[str, Any], left: Budget) -> Stage:
            facts = Facts(**found)
            stream = facts.too_many and self._stream_if_it_fits(left, facts.too_many, _TRY_THE_SWEEP)
            return stream or first_round(setup, facts, left, Experiments(), self._stream_if_it_fits)

        return Probe(look, then, budget, "Nearest", "sweep")

    def _stream_if_it_fits(self, budget: Budget, reason: str, advice: str = "") -> Stage | None:
        try:
            first = self._stream(budget, reason, advice)
        except TooLargeError:
            return None
        return None if isinstance(first, Stop) else first
