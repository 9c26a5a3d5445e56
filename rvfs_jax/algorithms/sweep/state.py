"""What the sweep schedule carries from one step to the next."""

from __future__ import annotations

import dataclasses
import math
from typing import NamedTuple

import numpy as np

from rvfs_jax.algorithms.scoring import Score
from rvfs_jax.algorithms.sweep.archive import Archive
from rvfs_jax.algorithms.sweep.plan import Plan
from rvfs_jax.protocol import State
from rvfs_jax.pytrees import PyTree, storable


@storable
@dataclasses.dataclass
class Layer:
    """A layer's regression states, which are the next states of its core pairs, and what is known of them."""

    states: State  # [m, ...]; at least one row, which may be terminal
    legal: np.ndarray  # [m, A]; all false at a terminal state
    ids: np.ndarray  # [m] fingerprints
    pairs: np.ndarray  # [m]: the core pair that each was drawn from
    frame: PyTree = None
    archive: Archive | None = None  # the draws from these states
    outcomes: np.ndarray | None = None  # [m, A]: a hash of what each pair gave, if deterministic

    @property
    def num_pairs(self) -> int:
        return len(np.unique(self.pairs[self.legal.any(1)]))


@storable
class Visits(NamedTuple):
    """The states of some of a policy's episodes."""

    states: State  # [H, B, ...]
    live: np.ndarray  # [H, B]


@storable
@dataclasses.dataclass
class Round:
    """One sweep. The lists are by layer."""

    plan: Plan
    began: int  # the ledger's steps at its start
    witnesses: Visits | None  # the best policy so far went here
    tolerance: float  # the loss at one state that is not worth more draws
    phase: str = "start"
    at: int = 0  # the layer that the next step works on
    layers: list[Layer] = dataclasses.field(default_factory=list)  # just one if the plan is shared
    expanded: int = 0  # the states of a shared pool that have their draws
    values: list[PyTree] = dataclasses.field(default_factory=list)
    policies: list[PyTree] = dataclasses.field(default_factory=list)
    contenders: list[np.ndarray] = dataclasses.field(default_factory=list)  # [A] each
    losses: list[np.ndarray] = dataclasses.field(default_factory=list)  # [m] each
    cloning: tuple[State, np.ndarray] | None = None  # where the clone's episodes are, and the legal actions
    policy: PyTree = None  # stacked
    returns: np.ndarray | None = None
    visits: Visits | None = None
    tested: tuple[np.ndarray, np.ndarray] | None = None  # episodes of `visits`, and their weights
    widths: list[float] = dataclasses.field(default_factory=list)  # the widest test, in thresholds

    full: bool = False  # a failing pair was left out for lack of room
    noisy: bool = False  # a simulator taken for deterministic is not
    draws: int = 0  # of the forward pass, where observations are merged
    novel: int = 0  # those that were seen only once
    tests: int = 0
    failures: int = 0
    shortfall: float = 0.0  # what the policy may lose against the backups, over an episode
    clear_shortfall: float = 0.0  # the part of that beyond doubt
    residual: float = 0.0  # the largest error of a fit on a core pair, beyond its noise
    variance: float = 0.0  # of the value estimate, from the fits' noise
    estimate: float = 0.0  # the value estimate at the start states of the scored episodes

    def layer(self, index: int) -> Layer:
        return self.layers[0 if self.plan.shared else index]


@storable
@dataclasses.dataclass
class Best:
    """The round with the best return so far."""

    plan: Plan
    score: Score
    policy: PyTree
    values: PyTree
    visits: Visits | None
    estimate: float
    issue: str  # a key of `judge.REMEDIES`, or empty if it passed every test


@storable
@dataclasses.dataclass
class Track:
    """The rounds of one recipe."""

    name: str
    trusted: bool  # the pilot found that this class sees what actions do
    eager: bool  # it gets a round before any other is believed
    plan: Plan | None = None  # of its last round
    issue: str = ""
    cost: int = 0  # of its last round
    spent: int = 0
    top: float = -math.inf
    top_without_caution: float = -math.inf
    idle: int = 0  # rounds at its largest size without a rise
    misfits: int = 0  # rounds running in which the class did not fit and the return did not rise
    done: bool = False


@storable
@dataclasses.dataclass
class Search:
    """The state of the sweep schedule."""

    tracks: list[Track]  # empty when the pilot has to look again
    round: Round | None = None
    best: Best | None = None
    rose_at: int = 0  # the ledger's steps when the return last rose beyond doubt
    flawless: bool = False  # every episode of the best policy got the highest return ever seen
    notes: list[str] = dataclasses.field(default_factory=list)
    warnings: tuple[str, ...] = ()
