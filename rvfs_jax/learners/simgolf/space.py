"""What SimGolf asks of a version space."""

from __future__ import annotations

from typing import Any, NamedTuple, Protocol

import numpy as np
from jax import Array

from rvfs_jax.protocol import Observation
from rvfs_jax.pytrees import PyTree

Evidence = dict[str, np.ndarray]
"""All that a version space has kept of the episodes so far."""


class View(NamedTuple):
    """What the learner sees of a state. A batch adds a leading axis."""

    observation: Observation
    legal: Array  # [A] bool
    live: Array  # [] bool: false at a terminal state and past the last layer


class Visit(NamedTuple):
    """One visited pair, and the `K` transitions drawn by resetting to it."""

    layer: Array  # [] int32
    here: View
    action: Array  # [] int32
    rewards: Array  # [K] float32
    after: View  # [K, ...]


class Allowance(NamedTuple):
    """How large a loss may be, in the units of the rewards."""

    beta: float | None  # the paper's fixed bound on a layer's sum of squares, or None for the three below
    error: float  # a Bellman error that is too small to matter
    span: float  # the most that one unlucky draw is taken to change a target by
    num_samples: int


class Optimist(NamedTuple):
    """The member of the version space that promises most."""

    params: PyTree  # [H, ...]: its greedy policy
    value: float  # the return that it promises
    has_preference: bool = False  # it was seen to value one legal action above another


class VersionSpace(Protocol):
    """A class of action-value functions. It is hashable; `at_start` and `at_visit` are compiled."""

    @property
    def name(self) -> str: ...

    @property
    def family(self) -> Any:
        """The class of its greedy policies."""

    def bytes_needed(self, num_samples: int, iterations: int) -> int:
        """The memory for the evidence, one visit and this many policies."""

    def at_start(self, starts: View) -> PyTree:
        """Summarise a batch of start states."""

    def at_visit(self, visit: Visit) -> PyTree:
        """Summarise one visit."""

    def begin(self, start: PyTree) -> Evidence: ...

    def update(self, evidence: Evidence, summaries: PyTree, live: np.ndarray, num_samples: int) -> None:
        """Add an episode's summaries `[H, ...]`, of which `live [H]` count."""

    def optimist(self, evidence: Evidence, allowance: Allowance) -> Optimist | None:
        """None if the version space is empty."""


def noise_bound(total: np.ndarray, squares: np.ndarray, peak: np.ndarray) -> np.ndarray:
    """What a sum of squared Gaussian errors stays below, but for a chance of `exp(-12)`.

    The arguments are the sum of their variances, the sum of the variances' squares and the largest one.
    """
    return total + 2 * np.sqrt(12 * squares) + 24 * peak
