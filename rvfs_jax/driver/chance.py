"""How random play does, which every run is held against."""

from __future__ import annotations

import dataclasses
from typing import ClassVar

import jax
import numpy as np
from jax import Array

from rvfs_jax.driver.scoring import run_episodes
from rvfs_jax.ledger import Ledger, fold_in
from rvfs_jax.protocol import Simulator, State
from rvfs_jax.scores import Score, close, leads, pooled

WORSE = "The policy is worse than random play"
NO_BETTER = "The policy is no better than random play"
REMEDY = (
    "Before you give it more steps, check that the observation shows what decides the reward, that step "
    "reads the actions as you mean them, and that some reward can be reached within the horizon."
)

_BATCH = 8
_MOST_EPISODES = 512

# Shares of the steps so far.
_SHARE = 0.002
_SHARE_IN_DOUBT = 0.02
_SHARE_AT_THE_END = 0.1  # for a run that ends in doubt, with steps to spare


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RandomPlay:
    """Each legal action with equal chance."""

    sim: Simulator

    uses_simulator: ClassVar[bool] = True  # so that it is given a key

    def __call__(self, key: Array, state: State, layer: Array) -> Array:
        return self.sim.own(self.sim.actions.uniform(key, self.sim.legal(state), self.sim.bounds))


def measure(
    ledger: Ledger,
    sim: Simulator,
    known: Score | None,
    own: Score | None,
    ended: bool,
    max_steps: int,
    is_given: bool,
) -> Score | None:
    """Add episodes of random play to those `known`, the more while the policy's `own` score is close.

    None if the budget is too small to spare two episodes. It draws on keys that no learner gets.
    """
    batch = int(np.clip(max_steps // (16 * sim.horizon), 2, _BATCH))
    if is_given:  # A large budget's share is one wide batch, since calls cost an accelerator more.
        batch = int(np.clip(_SHARE * max_steps / sim.horizon // 32 * 32, batch, _MOST_EPISODES))
    batch = sim.round_up(batch)

    def wanted() -> bool:
        if known is None:
            return 16 * batch * sim.horizon <= max_steps
        doubt = own is not None and close(own, known)
        spent = ledger.by_phase["random"] * (1 + batch / known.episodes)
        share = (_SHARE_AT_THE_END if ended else _SHARE_IN_DOUBT) if doubt else _SHARE
        return known.episodes < _MOST_EPISODES and spent <= share * ledger.steps

    while batch * sim.horizon <= ledger.remaining and wanted():
        key = fold_in(ledger.key, 2**32 - 2 - (known.episodes if known else 0))
        played = run_episodes(ledger, sim, RandomPlay(sim.for_users()), batch, phase="random", key=key)
        known = Score.of(played.returns) if known is None else pooled(known, Score.of(played.returns))
    return known


def verdict(own: Score | None, random: Score | None) -> str | None:
    """What to say first, unless the policy leads random play beyond doubt."""
    if own is None or random is None or not own.episodes > 1 or leads(own, random):
        return None
    how = WORSE if leads(random, own) else NO_BETTER
    if own.mean > random.mean:
        how += ", as far as their episodes can tell"
    figures = " against ".join(f"{x.mean:.6g} +/- {x.stderr:.2g}" for x in (own, random))
    return f"{how}: it returns {figures}. {REMEDY}"
