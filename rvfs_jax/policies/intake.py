"""The one way in which a caller's policy, planner or rule enters a run or a score."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rvfs_jax import rules, windows
from rvfs_jax.checks import tracing
from rvfs_jax.kernels.rollout import first_action
from rvfs_jax.policies.base import Policy, observation_shapes
from rvfs_jax.policies.rule import Rule
from rvfs_jax.programs import SCALARS
from rvfs_jax.protocol import Observation, Simulator
from rvfs_jax.pytrees import Bundle, PyTree

_LAYER = jax.ShapeDtypeStruct((), jnp.int32)


def _is_arrays(value: Any) -> bool:
    return all(isinstance(leaf, Array | np.ndarray | np.generic) for leaf in jax.tree.leaves(value))


def _apart(function: Any) -> tuple[Rule, PyTree]:
    """A function's code, and the arrays that are bound to it, which a file can hold."""
    traced = isinstance(function, jax.tree_util.Partial)
    if not (traced or (isinstance(function, functools.partial) and not function.args)):
        return Rule(function), ()
    plain = {name: x for name, x in function.keywords.items() if isinstance(x, SCALARS)}
    arrays = {name: x for name, x in function.keywords.items() if name not in plain and _is_arrays(x)}
    others = {name: x for name, x in function.keywords.items() if name not in plain | arrays}
    code = functools.partial(function.func, **others) if others else function.func
    params = {"args": function.args, "keywords": arrays} if arrays else function.args
    return Rule(code, tuple(plain.items())), params


def _observation_for(key: Array, sim: Simulator, policy: Policy) -> Observation:
    """The shapes of what the policy's rule is given."""
    if policy.history_window == sim.history_window:
        return observation_shapes(key, sim)
    own = observation_shapes(key, sim.without_history())
    if not policy.history_window:
        return own
    past = windows.blank(jax.tree.leaves(own), policy.kind, policy.history_window)
    return jax.eval_shape(windows.view, past, own)


def as_policy(key: Array, sim: Simulator, given: Any, name: str = "policy") -> Any:
    """A rule as a `Policy`, which no later change to the rule can alter. Anything else stays as it is."""
    if hasattr(given, "for_episode") or _plans(given):
        return given
    if not isinstance(given, Policy):
        given = Policy.of(key, sim, *_apart(given))
    rule = given.family.value
    if not isinstance(rule, Rule) or isinstance(rule.function, rules.Frozen):
        return given
    kind = sim.own_actions
    legal = jax.ShapeDtypeStruct((kind.flags,), bool)
    with tracing(f"{name}'s initial_carry", "episode"):
        carry = rule.initial_carry()
    shapes = given.params, carry, _observation_for(key, sim, given), _LAYER, legal
    if given.history_window:
        name += ", which is given a window as a dict of now, earlier and actions,"
    frozen = rules.Frozen(name, rule.function, functools.partial(rule.call, kind), *shapes)
    return dataclasses.replace(given, family=Bundle(Rule(frozen, rule.keywords))).acting_in(sim)


def as_baseline(key: Array, sim: Simulator, given: Any) -> Any:
    """A baseline is written for the caller's own simulator, so it is shown no window."""
    return as_policy(key, sim.without_history(), given, "baseline")


def as_deployable(key: Array, sim: Simulator, given: Any, name: str) -> Any:
    """`as_policy`, for one that a run may return."""
    policy = as_policy(key, sim, given, name)
    rule = policy.family.value if isinstance(policy, Policy) else None
    if sim.endless and isinstance(rule, Rule) and rule.function.reads_layer:
        raise ValueError(
            f"{name} reads the layer, but a policy for a task with no end is deployed without one. Keep its "
            "clock in a carry, by initial_carry and step, or in the simulator's state and observation."
        )
    return policy


def _plans(policy: Any) -> bool:
    return bool(getattr(policy, "uses_simulator", False))


def bundled(key: Array, sim: Simulator, given: Any, name: str = "policy") -> Bundle[Any]:
    """Anything that can play, checked, and as the argument of a compiled function."""
    check_playable(sim, given, name)
    policy = as_policy(key, sim, given, name)
    if isinstance(policy, Policy) or type(policy).__module__.startswith("rvfs_jax."):
        return Bundle(policy)

    def call(key: Array, sim: Simulator, policy: Bundle[Any], layer: Array) -> Array:
        return first_action(key, sim, policy.value, sim.init(key), layer)

    _, revision = rules.steady_trace(name, policy, call, key, sim, Bundle(policy), _LAYER)
    return Bundle(policy, revision)


def check_playable(sim: Simulator, policy: Any, name: str = "policy") -> None:
    """Raise unless this is a policy, a mixture, a planner or a rule that fits the simulator."""
    if hasattr(policy, "initial_carry") and (inspect.isclass(policy) or not hasattr(policy, "step")):
        raise ValueError(
            f"To keep state, {name} must be an object, and not its class, with both initial_carry() and "
            "step(carry, observation, layer, legal=None)."
        )
    if not (callable(policy) or hasattr(policy, "for_episode") or rules.has_carry(policy)):
        raise ValueError(
            f"{name} must be a function such as result.policy, not a {type(policy).__name__}. To keep state, "
            "give it initial_carry and step."
        )
    single = getattr(policy, "members", policy)
    if isinstance(single, Policy) and (
        (single.horizon is not None and (sim.endless or single.horizon < sim.horizon))
        or single.kind != sim.own_actions
    ):
        horizon = "no end" if sim.endless else f"horizon {sim.horizon}"
        raise ValueError(
            f"{policy!r} does not fit an environment of {horizon} with {sim.own_actions}. Use it on the "
            "environment that it was trained on, or on one with the same actions and no longer horizon."
        )
    if inspect.isfunction(policy) and not (sim.endless or _plans(policy)):
        parameters = inspect.signature(policy).parameters.values()
        if len(parameters) < 3 and not any(x.kind is x.VAR_POSITIONAL for x in parameters):
            raise ValueError(f"{name} must take (obs, layer, legal=None). Add what is missing.")
