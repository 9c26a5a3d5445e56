"""The stream's loss, term by term. docs/stream.md gives it as an equation."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from rvfs_jax.actions import Actions
from rvfs_jax.features import ratio, rms
from rvfs_jax.learners.stream import privileged
from rvfs_jax.learners.stream.advantages import Examples, Experience, paired
from rvfs_jax.learners.stream.units import Moments
from rvfs_jax.policies.actor import Actor, Heads
from rvfs_jax.policies.trunk import Params
from rvfs_jax.pytrees import take

_MOST_CORRELATION = 0.95
"""The value's errors are weighed as if a pair shared at most this much of its noise."""

_FARTHEST_ADVANTAGE = 1e3
"""In units of value. It keeps the gradient of a vast loss finite."""


class Weights(NamedTuple):
    """Of the terms of the loss, each `[]`."""

    policy: Array
    value: Array
    entropy: Array
    imitation: Array
    baseline: Array
    clip_range: Array


class Losses(NamedTuple):
    """Means over an iteration's gradient steps, each `[]`."""

    loss: Array
    policy_loss: Array  # the clipped objective, negated
    value_loss: Array  # half the square of the value's error, in units of its usual size
    td_error: Array  # the root mean square of that error, in the units of the return
    entropy: Array
    gradient_norm: Array


def loss(
    actor: Actor,
    params: Params,
    moments: Moments,
    weights: Weights,
    batch: Experience,
    hints: Examples | None,
) -> tuple[Array, Losses]:
    """On a minibatch of the environments' steps, and on `hints`, which are steps of paths."""
    kind = actor.kind
    examples = batch.examples
    count = len(batch.advantage)
    both = examples if hints is None else jax.tree.map(lambda *parts: jnp.concatenate(parts), examples, hints)
    outputs = _outputs(actor, params, both)
    heads: Heads = take(outputs, slice(count))
    values = privileged.values(params, batch.privileged, heads)
    unit = params["units"]["value"]

    objective = _policy_objective(kind, heads.distribution, batch, weights.clip_range)
    entropy = jax.vmap(kind.entropy)(heads.distribution).mean()
    errors = ratio(examples.target - values, jnp.maximum(moments.error, 0.02 * unit))

    total = weights.value * _value_loss(errors, moments.correlation)
    total -= weights.policy * objective
    total -= weights.entropy * kind.entropy_bonus(heads.distribution, entropy)
    if (penalty := kind.penalty(heads.distribution)) is not None:
        total += penalty
    if batch.privileged is not None:
        total += weights.value * _own_value_loss(examples.target - heads.value, moments)
    if heads.advantages is not None:
        total += weights.value * _advantage_loss(kind, heads.advantages, batch, unit)
    if batch.label is not None:
        cloning = kind.cloning_loss(heads.distribution, batch.label, examples.legal)
        total += weights.baseline * cloning.mean()
    if hints is not None:
        total += weights.imitation * _imitation_loss(kind, take(outputs, slice(count, None)), hints)
    return total, Losses(
        loss=total,
        policy_loss=-objective,
        value_loss=(errors**2).mean() / 2,
        td_error=rms(examples.target - values),
        entropy=entropy,
        gradient_norm=jnp.float32(0),
    )


def paths_loss(actor: Actor, params: Params, weights: Weights, hints: Examples) -> Array:
    """The term of the `hints` alone, where they are sequences of another length than the minibatch's."""
    return weights.imitation * _imitation_loss(actor.kind, _outputs(actor, params, hints), hints)


def _outputs(actor: Actor, params: Params, steps: Examples) -> Heads:
    seen = steps.observation, steps.layer, steps.legal
    if steps.carry is None or steps.follows is None:
        return jax.vmap(actor.heads, (None, 0, 0, 0, None, 0))(params, *seen, None, steps.caution)
    return actor.along(params, *seen, steps.carry, steps.follows, steps.caution)


def _clipped(log_ratio: Array, advantage: Array, clip_range: Array) -> Array:
    """PPO's objective, `min(r A, clip(r, 1 - e, 1 + e) A)` (Schulman et al. 2017)."""
    change = jnp.exp(log_ratio)
    return jnp.minimum(change * advantage, change.clip(1 - clip_range, 1 + clip_range) * advantage)


def _policy_objective(kind: Actions, distributions: Array, batch: Experience, clip_range: Array) -> Array:
    """Each part of an action has a ratio of its own, and so has each counterfactual choice."""
    log_probs = jax.vmap(kind.log_prob)(distributions, batch.examples.action)
    objective = _clipped(log_probs - batch.log_probs, batch.advantage[:, None], clip_range).sum(1).mean()
    if (others := batch.counterfactuals) is not None:
        log_prob = (distributions * (jnp.arange(kind.flags) == others.flag[:, None])).sum(1)
        log_ratio = jnp.where(others.backup == 0, 0, log_prob - others.log_prob)
        objective += _clipped(log_ratio, others.backup, clip_range).mean()
    return objective


def _value_loss(errors: Array, correlation: Array) -> Array:
    """Generalised least squares for errors that a pair shares in part: their difference weighs more."""
    correlation = jnp.minimum(correlation, _MOST_CORRELATION)
    return (errors * (errors - correlation * paired(errors))).mean() / (2 * (1 - correlation**2))


def _own_value_loss(errors: Array, moments: Moments) -> Array:
    """Beside a privileged value, whose errors may be far smaller. Searches and planners use this one."""
    size = jnp.maximum(jax.lax.stop_gradient(rms(errors)), moments.error)
    return (ratio(errors, size) ** 2).mean() / 2


def _advantage_loss(kind: Actions, predicted: Array, batch: Experience, unit: Array) -> Array:
    """For the head behind `policy.action_values`, weighted by importance so that rare actions count."""
    taken = (predicted * jax.vmap(kind.chosen)(batch.examples.action)).sum(1)
    importance = jnp.exp(-batch.log_probs.mean(1)).clip(max=20)
    target = ratio(batch.full_advantage, unit).clip(-_FARTHEST_ADVANTAGE, _FARTHEST_ADVANTAGE)
    return (importance * (ratio(taken, unit) - target) ** 2).mean() / 2


def _imitation_loss(kind: Actions, heads: Heads, hints: Examples) -> Array:
    """Self-imitation (Oh et al. 2018): a step weighs as much as the path from there beat the value."""
    lead = jax.lax.stop_gradient(hints.target - heads.value)
    distance = kind.imitation_loss(heads.distribution, hints.action)
    return (ratio(jnp.maximum(lead, 0), rms(lead)) * distance).mean()
