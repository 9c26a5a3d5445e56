"""What a round carries from one step to the next."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

import numpy as np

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
    tests: int = 0
    failures: int = 0
    shortfall: float = 0.0  # what the policy may lose against the backups, over an episode
    clear_shortfall: float = 0.0  # the part of that beyond doubt
    residual: float = 0.0  # the largest error of a fit on a core pair, beyond its noise
    variance: float = 0.0  # of the value estimate, from the fits' noise
    estimate: float = 0.0  # the value estimate at the start states of the scored episodes

    def layer(self, index: int) -> Layer:
        return self.layers[0 if self.plan.shared else index]
