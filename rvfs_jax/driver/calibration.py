"""Choosing a policy's caution on fresh episodes, and the test against the limits that it must then pass.

Trials bisect the caution on common random numbers. A test is on fresh episodes. It also shows how far the
trials' episodes mislead, which the next trials allow for.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from rvfs_jax.driver import comparing, scenarios
from rvfs_jax.driver.constraints import CostLimits, are_kept, bounds_of, excess, means_of
from rvfs_jax.driver.scoring import costs_of, returns_of
from rvfs_jax.ledger import Ledger
from rvfs_jax.protocol import Simulator
from rvfs_jax.pytrees import to_device
from rvfs_jax.scores import Score

PHASE = "limits"

_TRIALS_WORTH = 40
"""All the episodes, as so many trials."""

_TEST_SHARE = 0.22
_LEAST_TEST = 8
_LEAST_ENDLESS_TEST = 4

_FIRST_TRIALS = 7
_LATER_TRIALS = 3
_TRIALS_AT_A_JUMP = 4
_ROUNDS = 8
"""Each is some trials, and a test if one of them promises more than the best that has passed."""

_LAST_DOUBT = 3.0
"""If none has passed by the last test, that aims this many errors further inside the limits."""

_LEAST_STRIDE = 0.25
_MOST_CAUTION = 2.0

_JUMP = 4
"""A policy that stays this many of a test's errors under every aim stands before a jump in its costs."""

_TEST_SHARE_AT_A_JUMP = 0.25
"""Such a policy is so far within its limits that this much of a test shows it."""


class Tested(NamedTuple):
    policy: Any
    score: Score  # with its costs
    is_within: bool


@dataclasses.dataclass(eq=False)
class _Trial:
    policy: Any
    score: Score
    costs: np.ndarray  # [C]: their means
    tested: Tested | None = None

    @property
    def has_passed(self) -> bool:
        return self.tested is not None and self.tested.is_within


@dataclasses.dataclass
class _Bisection:
    """Of one `[C]` parameter of a policy, more of which lowers its costs."""

    policy: Any
    parameter: str
    values: list[np.ndarray]
    trials: list[_Trial]

    def advance(self, playing: _Episodes, aim: np.ndarray, spare: int) -> list[_Trial]:
        """The next trial, unless there is none to make, or it would not leave `spare` batches and a test."""
        if not playing.pay_for(1 + spare) or (value := self._next_value(aim)) is None:
            return []
        params = self.policy.params | {self.parameter: to_device(np.float32(value))}
        self.values.append(value)
        self.trials.append(playing.trial(dataclasses.replace(self.policy, params=params)))
        return self.trials[-1:]

    def _next_value(self, aim: np.ndarray) -> np.ndarray | None:
        """More until the costs meet the `aim`, and then less; None if that has been tried.

        At first all limits are eased together, and later they also take turns.
        """
        values = np.array(self.values)
        over = np.array([trial.costs > aim for trial in self.trials])
        is_safe = ~over.any(1)
        if is_safe.any():
            anchor = values[is_safe][values[is_safe].sum(1).argmin()]
            moves = np.r_[np.ones((1, len(aim)), bool), np.eye(len(aim), dtype=bool)]
            moves = np.roll(moves, -max(len(values) - _FIRST_TRIALS, 0), 0)
            proposals = [_lowered(anchor, moving, values[~is_safe]) for moving in moves]
        else:
            most = values.sum(1).argmax()
            proposals = [values[most] + over[most] * _stride(values[most])]
        within = (proposal.clip(-_MOST_CAUTION, _MOST_CAUTION) for proposal in proposals)
        return next((value for value in within if not (values == value).all(1).any()), None)

    def meeting(self, aim: np.ndarray) -> list[_Trial]:
        return [trial for trial in self.trials if (trial.costs <= aim).all()]

    def sides_of_a_jump(self, aim: np.ndarray, error: np.ndarray) -> list[_Trial]:
        """The mildest trial that misses the `aim` and the best that meets it, if that leaves much room."""
        safe = self.meeting(aim)
        unsafe = [trial for trial in self.trials if trial not in safe]
        is_near = any(np.isclose(trial.costs, aim, atol=_JUMP * error).any() for trial in safe)
        if is_near or not (safe and unsafe):
            return []
        return [min(unsafe, key=_return_of), max(safe, key=_return_of)]


def _return_of(trial: _Trial) -> float:
    return trial.score.mean


def _stride(value: np.ndarray) -> np.ndarray:
    return np.maximum(np.abs(value), _LEAST_STRIDE)


def _lowered(anchor: np.ndarray, moving: np.ndarray, unsafe: np.ndarray) -> np.ndarray:
    """Halfway to the nearest value that was too low in just the `moving` entries, or else a stride down."""
    lower = unsafe[((unsafe < anchor) == moving).all(1)]
    if not len(lower):
        return anchor - moving * _stride(anchor)
    return np.where(moving, (anchor + lower[lower.sum(1).argmax()]) / 2, anchor)


@dataclasses.dataclass
class _Episodes:
    """Those of one calibration. A trial is one batch, and a test is `test_batches`."""

    ledger: Ledger
    sim: Simulator
    limits: CostLimits
    key: Array  # of every trial
    batch: int
    test_batches: int
    short_batches: int  # of a test at a jump
    last_step: int
    by_scenario: bool

    def pay_for(self, trials: int) -> bool:
        """Whether they pay for a test after that many trials."""
        steps = (trials + self.test_batches) * self.batch * self.sim.horizon
        return self.ledger.steps + steps <= self.last_step

    def pay_for_two_tests(self) -> bool:
        """With a round of trials."""
        return self.pay_for(_LATER_TRIALS + self.test_batches)

    def _score(self, policy: Any, keys: Sequence[Array]) -> Score:
        (played,) = comparing.paired_episodes(self.ledger, self.sim, [policy], keys, self.batch, PHASE)
        labels = scenarios.of(played) if self.by_scenario else None
        return scenarios.score(returns_of(played), costs_of(played), labels)

    def trial(self, policy: Any) -> _Trial:
        score = self._score(policy, [self.key])
        return _Trial(policy, score, means_of(score.costs, self.limits))

    def test(self, policy: Any, batches: int) -> Tested:
        score = self._score(policy, comparing.fresh_keys(self.ledger, batches))
        return Tested(policy, score, are_kept(score.costs, self.limits))


def _plan(ledger: Ledger, sim: Simulator, limits: CostLimits, episodes: int, by_scenario: bool) -> _Episodes:
    episodes = min(episodes, ledger.remaining // sim.horizon)
    batch = sim.round_up(max(episodes // _TRIALS_WORTH, 2))
    least = _LEAST_ENDLESS_TEST if sim.endless else _LEAST_TEST
    least_batches = -(-least // batch)
    test_batches = max(int(_TEST_SHARE * episodes) // batch, least_batches)
    last_step = ledger.steps + episodes * sim.horizon
    short_batches = max(int(_TEST_SHARE_AT_A_JUMP * test_batches), least_batches)
    key = ledger.next_key()
    return _Episodes(ledger, sim, limits, key, batch, test_batches, short_batches, last_step, by_scenario)


def _errors(score: Score, limits: CostLimits) -> np.ndarray:
    """Half of how far each cost's interval reaches above its mean."""
    return np.array([(score.costs[name].interval[1] - score.costs[name].mean) / 2 for name in limits])


def calibrate(
    ledger: Ledger,
    sim: Simulator,
    policy: Any,
    earlier: Tested | None,
    limits: CostLimits,
    episodes: int,
    by_scenario: bool,
) -> Tested | None:
    """The best of `policy` at any caution, and the `earlier`, that a test shows to keep within the limits.

    If none passes, it is the one of least excess; or None if the `episodes` pay for no test.
    `by_scenario` asks for limits that hold on other data too, and so for errors across scenarios.
    """
    playing = _plan(ledger, sim, limits, episodes, by_scenario)
    if not playing.pay_for(2):
        return None
    search = _Bisection(policy, "caution", [np.zeros(len(limits))], [playing.trial(policy)])
    trials = list(search.trials)
    if earlier is not None:
        trials.append(playing.trial(earlier.policy))
        trials[-1].tested = earlier if earlier.is_within else None

    bias = np.zeros(len(limits))  # of the trials' costs
    bias_error = np.array([trials[0].score.costs[name].stderr for name in limits])
    test_error = bias_error / np.sqrt(playing.test_batches)
    sides: list[_Trial] = []
    for index in range(_ROUNDS):
        passed = [trial.score.mean for trial in trials if trial.has_passed]
        if passed:  # A try at a better loses nothing.
            doubt, spare = 0.0, 0
        elif playing.pay_for_two_tests():  # Each try must be surer than the last, and leave room for another.
            doubt, spare = 0.5 * 2 ** sum(trial.tested is not None for trial in trials), playing.test_batches
        else:
            doubt, spare = _LAST_DOUBT, 0
        aim = bounds_of(limits) + bias - 2 * test_error - doubt * np.hypot(test_error, bias_error)
        # From a fixed start, one choice can move the costs far. It may be made, and paid for by later care.
        # Failing that it is not made, and the room is spent later.
        if sides and (index == 1 or not search.meeting(aim)):
            side = sides.pop(0)
            search = _Bisection(side.policy, "tilt", [np.zeros(len(limits))], [side])
        for _ in range(_LATER_TRIALS if len(search.values) > 1 else _FIRST_TRIALS):
            trials += search.advance(playing, aim, spare)
        for _ in range(_TRIALS_AT_A_JUMP * (index == 0)):  # It may prove a steep slope.
            if search.sides_of_a_jump(aim, test_error):
                trials += search.advance(playing, aim, spare)
        if index == 0 and not sim.endless:
            sides = search.sides_of_a_jump(aim, test_error)
        chosen = _choose(trials, aim, limits, max(passed, default=None))
        if chosen is None or not playing.pay_for(0):
            continue
        # Where costs do not vary, a test would teach the search nothing, so it waits.
        is_exact = not any(chosen.score.costs[name].stderr for name in limits)
        if not (is_exact and index < _ROUNDS - 2 and playing.pay_for_two_tests()):
            batches = playing.short_batches if chosen in sides[-1:] else playing.test_batches
            chosen.tested = playing.test(chosen.policy, batches)
            bias = chosen.costs - means_of(chosen.tested.score.costs, limits)
            bias_error = _errors(chosen.tested.score, limits)
            test_error = bias_error * np.sqrt(batches / playing.test_batches)

    if within := [trial for trial in trials if trial.has_passed]:
        return max(within, key=_return_of).tested
    tested = [trial.tested for trial in trials if trial.tested is not None]
    return min(tested, key=lambda one: (excess(one.score.costs, limits), -one.score.mean))


def _choose(
    trials: Sequence[_Trial], aim: np.ndarray, limits: CostLimits, to_beat: float | None
) -> _Trial | None:
    """The next to test. `to_beat` is the return of the best that has passed."""
    untested = [trial for trial in trials if trial.tested is None]
    safe = [x for x in untested if (x.costs <= aim).all() and (to_beat is None or x.score.mean > to_beat)]
    if safe or to_beat is not None:
        return max(safe, key=_return_of, default=None)
    aims = dict(zip(limits, aim, strict=True))
    return min(untested, key=lambda x: (excess(x.score.costs, aims), -x.score.mean), default=None)
