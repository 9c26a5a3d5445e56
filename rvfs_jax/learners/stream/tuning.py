"""The stream's constants. `scripts/constants.py` changes each in turn."""

from __future__ import annotations

from typing import Any, NamedTuple


class Tuning(NamedTuple):
    """They are leaves of the learner, so a change compiles nothing. What holds "at first" falls to 0."""

    learning_rate: Any = 6e-3
    """At first, in a run of up to `steady_updates` gradient steps."""

    steady_updates: Any = 8000
    """A run of more gradient steps is held back by their noise, so its rate falls as their square root."""

    discount_horizon: Any = 100
    """`1 / (1 - discount)`. A task whose horizon is within this is not discounted, nor one with no end."""

    delay_horizons: Any = 1.0
    """It is raised to this many times the wait for a path's reward: see `searches.Paths.delay`."""

    discount_stall: Any = 0.7
    """A stall that lasts, from 0 to 1, past which no discount is tried: see `schedule.DiscountTrial`."""

    gae_lambda: Any = 0.65
    """Where rewards are frequent, a longer trace only adds noise."""

    slow_gae_lambda: Any = 0.8
    """In its place for real actions, and with no end, since a body or a queue answers slowly."""

    sparse_gae_lambda: Any = 0.95
    """In place of either, to carry a rare reward far, and past hidden state."""

    clip_range: Any = 0.2
    value_weight: Any = 0.5

    entropy_weight: Any = 0.02
    """At first."""

    dense_entropy_weight: Any = 0.1
    """In its place where frequent rewards would settle a choice too soon, or parts must act as one."""

    imitation_weight: Any = 0.3
    """Of the paths, at first, for a policy that needs them and is far behind them."""

    dense_share: Any = 0.1
    """Of the steps: with a reward of note this often, a policy follows only paths that hold a large one."""

    least_deviation: Any = 0.4
    """Of a real action's noise at first, while paths are far ahead, so that a cost cannot still the actor."""

    waiver: Any = 1.0
    """The share of small costs that is waived while paths are far ahead: see `waiver.refunds`."""

    least_search_share: Any = 0.04
    """Of the steps at first, for a policy that improves quickly."""

    most_search_share: Any = 0.5
    """What a need of 1 adds to that."""

    path_margin: Any = 0.5
    """A path must beat the policy's mean return by this many of its standard deviations."""

    far_restart_share: Any = 0.5
    """Of the environments halfway through a run, while no path is ahead: they begin at a far state."""

    trend_window: Any = 0.06
    """The share of the run over which the trend of the returns is measured."""
