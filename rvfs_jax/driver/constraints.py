"""Limits on costs: whether a score keeps within them, and what is said of that."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from rvfs_jax.scores import Score

NONE_KEPT = "No policy was shown to keep within the limits."
BROKEN_HELD_OUT = "On the held-out simulator the policy's mean costs pass their limits."

_ROUNDING = 1e-6

CostLimits = Mapping[str, float]


def bounds_of(limits: CostLimits) -> np.ndarray:
    """Raised by what float32 may have added to a cost that lies just at its limit."""
    bounds = np.array(list(limits.values()), float)
    return bounds + _ROUNDING * np.abs(bounds)


def means_of(costs: Mapping[str, Score], limits: CostLimits) -> np.ndarray:
    return np.array([costs[name].mean for name in limits])


def excess(costs: Mapping[str, Score], limits: CostLimits) -> float:
    """By how much the means pass their limits, each in units of its own limit. It is 0 within them."""
    bounds = bounds_of(limits)
    return float(
        (np.maximum(means_of(costs, limits) - bounds, 0) / np.where(bounds, np.abs(bounds), 1)).sum()
    )


def are_kept(costs: Mapping[str, Score], limits: CostLimits) -> bool:
    """Whether each cost's 95% interval lies within its limit."""
    return bool(([costs[name].interval[1] for name in limits] <= bounds_of(limits)).all())


def text(costs: Mapping[str, Score], limits: CostLimits) -> str:
    return "; ".join(
        f"{name} {costs[name].mean:.4g} +/- {costs[name].stderr:.2g}, against a limit of {bound:.4g}"
        for name, bound in limits.items()
    )


def none_kept(costs: Mapping[str, Score], limits: CostLimits) -> str:
    least = f" The least cost reached is {text(costs, limits)}." if costs else ""
    return f"{NONE_KEPT}{least} Loosen a limit, or raise max_steps (--max-steps)."
