"""What a first look at a simulator can tell a learner. `probe` finds it out."""

from __future__ import annotations

from typing import NamedTuple, Protocol

import numpy as np

from rvfs_jax.ledger import Ledger
from rvfs_jax.protocol import Simulator, State

DRAWS = 4
"""Draws for each pair when noise has to be told from signal."""

CLEAR = 7.2
"""The contrast at which distances can be relied on at every layer."""

VISIBLE = 3.0
"""The contrast at which they show anything."""

LOW_DIMENSION = 6
"""Up to this many coordinates, distances tell states apart with no whitening."""

MAX_WHITENED = 2048
"""The default tries no covariance matrix wider than this, so a wider observation is seen as a sketch."""


class Facts(NamedTuple):
    """What a few random episodes, and then every action from some start states, have shown."""

    deterministic: bool  # a pair always gave the same reward and observation
    fixed_start: bool
    exact: bool  # observations repeat, so equal ones can be merged
    whole: bool  # observations hold whole numbers only
    random_return: float
    lowest: float  # of the returns seen so far, here and in later rounds
    highest: float
    moves: bool = True  # on common random numbers, actions lead to different observations
    contrast: float = 0.0  # how far the most distinct pair stands out in distance, in deviations of the noise
    linear_signal: bool = False  # some direction's mean differs between pairs
    rare: bool = False  # its randomness showed only later, so its outcomes may be rare ones
    hidden: bool = False  # the observation has proved to hide state
    basis: np.ndarray | None = None  # [d, k]: directions that actions move, in which the contrast is clear
    too_many: str | None = None  # what shows that the states are too many to list

    @property
    def span(self) -> float:
        return self.highest - self.lowest

    def note(self, chosen: str | None) -> str:
        """For the caller, with the value class that was chosen for them."""
        return f"The pilot found that {self._finding()}." + (f" It chose {chosen}." if chosen else "")

    def _finding(self) -> str:
        if self.deterministic:
            return "the simulator looks deterministic"
        if self.exact:
            return "the simulator is random and its observations repeat"
        sign = f"{'a' if self.linear_signal else 'no'} linear direction shows it"
        if self.basis is not None:
            sign = "actions move only {1} of their {0} directions".format(*self.basis.shape)
        apart = f"states lie {self.contrast:.1f} deviations of noise apart"
        return f"observations seldom repeat, {apart}, and {sign}"

    def after_two_draws_differed(self, layer: int) -> tuple[Facts, str]:
        """For a simulator that had looked deterministic; with a note."""
        note = f"A pair at layer {layer} gave two different draws, so each now gets several."
        return self._replace(deterministic=False, rare=True), note


class Experiments(Protocol):
    """The parts of the probe that a sweep may ask for again, on what its rounds have met."""

    def look_closer(self, ledger: Ledger, sim: Simulator, facts: Facts) -> Facts:
        """Fill in what tells the classes apart where observations are noisy."""

    def hides_state(self, ledger: Ledger, sim: Simulator, states: State, layers: np.ndarray) -> bool:
        """Whether look-alikes near these states part. False if too few steps are left to tell."""
