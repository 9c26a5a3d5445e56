"""Scores on fresh episodes, apart from any budget. With no end, runs grow until their mean has settled."""

from __future__ import annotations

import math
import threading
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from rvfs_jax.checks import tracing
from rvfs_jax.driver import drift, scenarios
from rvfs_jax.driver.scoring import costs_of, playing
from rvfs_jax.kernels.rollout import BLOCKS
from rvfs_jax.protocol import RUN_STEPS, Simulator, State
from rvfs_jax.pytrees import Bundle, nbytes, take
from rvfs_jax.scores import Score

RUNS = 32
LONGEST_RUN = 16 * RUN_STEPS
HOST_STEPS = 100_000
"""Of a score after training, on a simulator that steps on the host."""

WARNING = (
    "The score of this policy has not settled: the reward still changed slowly when its runs ended, so it is "
    "no long-run mean. Score it on longer runs (steps, --steps)."
)

_BATCH_BYTES = 1 << 28
_HOST_BATCH_STEPS = 2048

_MEMORY = 2.0
"""Runs are too short if their far blocks differ this many times as much as neighbours, in mean square."""

_NEGLIGIBLE = 0.002
_SEASON = 0.05
"""Of the mean: changes that do not count; and the most error from what all runs go through alike."""


class Played(NamedTuple):
    """One policy's episodes."""

    returns: np.ndarray  # [N]
    blocks: np.ndarray | None  # [N, BLOCKS], with no end: the mean reward in each part of a run
    drifts: bool
    blowups: int
    steps: int  # of one run, or the horizon
    costs: dict[str, np.ndarray]  # [N] each
    labels: np.ndarray | None  # [N]: each one's scenario, if errors are to be across those

    def less(self, other: Played) -> Played:
        blocks = None if self.blocks is None else self.blocks - other.blocks
        costs = {name: each - other.costs[name] for name, each in self.costs.items()}
        return self._replace(returns=self.returns - other.returns, blocks=blocks, costs=costs)

    @property
    def _common_error(self) -> float:
        """By batch means. A season moves all runs alike, so their spread does not show it."""
        if self.blocks is None:
            return 0.0
        centred = self.blocks - self.blocks.mean(1, keepdims=True)
        noise = centred.var(0, ddof=1).mean() / len(centred) if len(centred) > 1 else 0
        return math.sqrt(max(centred.mean(0).var(ddof=1) - 2 * noise, 0) / BLOCKS)

    @property
    def is_settled(self) -> bool:
        if self.blocks is None:
            return True
        size = np.abs(self.blocks).mean()
        near = np.square(np.diff(self.blocks)).mean()
        far = np.square(self.blocks[:, BLOCKS // 2 :] - self.blocks[:, : BLOCKS // 2]).mean()
        remembers = far > max(_MEMORY * near, (_NEGLIGIBLE * size) ** 2)
        return not (remembers or self._common_error > _SEASON * size)

    def score(self) -> Score:
        plain = scenarios.score(self.returns, self.costs, self.labels)
        score = Score(plain.mean, math.hypot(plain.stderr, self._common_error), plain.episodes)
        score.returns = plain.returns
        score.costs = plain.costs
        score.steps = self.steps
        score.settled = self.is_settled
        return score


class Plan(NamedTuple):
    """Which episodes to play."""

    episodes: int
    steps: int | None = None  # of a run with no end. Unless it is given, runs may grow.
    starts: State = None  # [episodes], in place of fresh ones
    by_scenario: bool = False  # the starts may be a sample of data, which more episodes do not enlarge


def _play(
    key: Array, sim: Simulator, name: str, policy: Bundle[Any], plan: Plan, most: int, stop: threading.Event
) -> Played:
    """With at most `most` episodes in a batch."""
    episodes = plan.episodes
    batches = -(-episodes // most)
    size = sim.round_up(-(-episodes // batches))
    played = []
    returns = []
    for index in range(batches):
        starts = take(plan.starts, np.arange(index * size, (index + 1) * size) % episodes)
        with tracing(name, "observation", jax.errors.JAXTypeError):
            batch = playing(jax.random.fold_in(key, index), sim, policy, size, 0, starts)
        played.append(jax.device_get(batch if plan.by_scenario else batch._replace(starts=None, shifts=None)))
        sim.own_actions.refuse(played[-1].breach, name)
        returns.append(played[-1].totals())
        if sum(map(len, returns)) > 1 and jax.process_count() == 1 and stop.is_set():
            break
    has_blocks = sim.endless and sim.horizon >= 4 * BLOCKS
    return Played(
        returns=np.concatenate(returns)[:episodes],
        blocks=np.concatenate([x.blocks.T for x in played], dtype=float)[:episodes] if has_blocks else None,
        drifts=drift.drifts(played),
        blowups=sum(int(x.blowups) for x in played),
        steps=sim.horizon,
        costs=take(costs_of(played), slice(episodes)),
        labels=take(scenarios.of(played), slice(episodes)) if plan.by_scenario else None,
    )


def play_all(
    key: Array, sim: Simulator, policies: Mapping[str, Bundle[Any]], plan: Plan, stop: threading.Event
) -> list[Played]:
    """Each policy, by its name, on common random numbers."""
    draws = 1 + max(getattr(policy.value, "steps_per_call", 0) for policy in policies.values())
    state = jax.eval_shape(Simulator.init, sim, key)
    step_bytes = nbytes((state, jax.eval_shape(Simulator.observe, sim, state)))
    most = int(np.clip(_BATCH_BYTES // (min(draws, 256) * max(step_bytes, 4096)), 1, 4096))
    sim = sim.lasting(plan.steps or RUN_STEPS)
    if sim.on_host:
        most = min(most, max(_HOST_BATCH_STEPS // (draws * sim.horizon), 2))
    grows = plan.steps is None and draws == 1 and not sim.on_host
    while True:
        found = [_play(key, sim, name, policy, plan, most, stop) for name, policy in policies.items()]
        is_stopped = jax.process_count() == 1 and stop.is_set()
        if not grows or is_stopped or sim.horizon >= LONGEST_RUN or all(x.is_settled for x in found):
            return found
        sim = sim.lasting(4 * sim.horizon)


def after_training(sim: Simulator) -> tuple[int | None, int | None]:
    """The episodes and the `steps` of a score that follows a run. None leaves the usual number."""
    if not sim.on_host:
        return None, None
    if sim.endless:
        return 16, HOST_STEPS // 16
    return int(np.clip(HOST_STEPS // sim.horizon, 16, 1000)), None
