"""Taking in a run's limits on costs, and its held-out simulator."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax import Array

from rvfs_jax.checks import check_costs_are_called, check_start, checked_simulator
from rvfs_jax.policies.base import observation_shapes
from rvfs_jax.protocol import Simulator
from rvfs_jax.pytrees import by_name


def checked_limits(sim: Simulator, limits: Any, name: str = "The environment") -> dict[str, float] | None:
    """In the order of their names."""
    if not isinstance(limits, Mapping | None):
        raise ValueError(f'limits must be a dict such as {{"unserved": 0.5}}, not {limits!r:.80}.')
    if not limits:
        return None
    check_costs_are_called(sim.env.value)
    if not (known := sim.cost_names):
        raise ValueError(
            f"{name} has no costs to limit. Give it costs(state, action, next_state), which returns a dict "
            'of scalars, or in Gymnasium give info["cost"] at every step.'
        )
    for cost, bound in limits.items():
        if cost not in known:
            raise ValueError(f"{name} has no cost {cost!r}. Limit one of {', '.join(map(repr, known))}.")
        number = bound.item() if isinstance(bound, np.ndarray | Array) and bound.size == 1 else bound
        if isinstance(number, bool) or not isinstance(number, numbers.Real) or not math.isfinite(number):
            raise ValueError(f"The limit on {cost!r} must be one finite number, not {bound!r}.")
    return {cost: float(np.asarray(limits[cost]).item()) for cost in sorted(limits)}


def checked_held_out(key: Array, sim: Simulator, eval_env: Any, limits: Any) -> Simulator | None:
    """`eval_env`, or else the environment's own held-out form. It must take the policy that `sim` trains."""
    if eval_env is None and hasattr(sim.env.value, "for_evaluation"):
        eval_env = sim.env.value.for_evaluation()
    if eval_env is None:
        return None
    try:
        held_out = checked_simulator(key, eval_env)
        check_start(key, held_out)
    except ValueError as error:
        raise ValueError(f"In eval_env: {error}") from error
    checked_limits(held_out, limits, "eval_env")
    if held_out.endless != sim.endless or held_out.horizon > sim.horizon:
        raise ValueError(
            f"eval_env has the horizon {eval_env.horizon}, and env {sim.env.value.horizon}. Make them one."
        )
    ours, theirs = _interface(key, sim), _interface(key, held_out)
    for what in (what for what in ours if ours[what] != theirs[what]):
        raise ValueError(f"eval_env has {what} {theirs[what]}, and env {ours[what]}. Give them the same.")
    return held_out


def _interface(key: Array, sim: Simulator) -> dict[str, Any]:
    """All that a policy of it depends on."""
    observation = by_name(observation_shapes(key, sim.without_history()))
    return {
        "the actions": sim.actions,
        "action_bounds": jax.tree.map(lambda x: x.tolist(), sim.bounds),
        "action_points": jax.tree.map(lambda x: x.tolist(), sim.action_points),
        "observations of shapes": {name: leaf.shape for name, leaf in observation.items()},
        "legal_actions": sim.is_masked,
    }
