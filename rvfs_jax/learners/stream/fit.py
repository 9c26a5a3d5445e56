"""The fit: a clipped policy gradient and lambda-returns from a walk, and imitation of paths and of a rule."""

from __future__ import annotations

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from rvfs_jax.actions import Actions
from rvfs_jax.features import ratio, rms
from rvfs_jax.kernels import sampling
from rvfs_jax.kernels.returns import lambda_returns
from rvfs_jax.learners.stream.config import Config
from rvfs_jax.learners.stream.effort import Effort
from rvfs_jax.learners.stream.units import Moments
from rvfs_jax.learners.stream.walk import Steps
from rvfs_jax.policies.actor import Actor, Heads
from rvfs_jax.policies.trunk import Params
from rvfs_jax.protocol import Observation
from rvfs_jax.pytrees import T, take

_CLIP, _VALUE_WEIGHT = 0.2, 0.1

_LAMBDA, _SPARSE_LAMBDA = 0.8, 0.95
"""A long trace carries a rare reward far, and past hidden state. Where rewards are frequent it adds noise."""

_MOST_SHARED = 0.95
"""The value's errors are weighed as if twins shared at most this much of their luck."""

_STRAYING, _NEAR = 0.05, 0.25
"""A clone of a rule takes other choices this often, or has this deviation, so that it can still learn."""


class Examples(NamedTuple):
    """`[N]` steps, each with the return that followed."""

    observation: Observation
    layer: Array
    legal: Array  # [N, A]
    action: Array  # as picked
    target: Array


class Walked(NamedTuple):
    """`[N]` steps of a walk, with twins side by side."""

    examples: Examples
    advantage: Array
    log_chances: Array  # [N, P]: that the action's parts had
    rival: tuple[Array, ...] | None  # its flag, its weighted lead over the walker's choice, its log chance
    label: Array | None = None  # what the baseline would have picked


class Weights(NamedTuple):
    """Of the terms of the loss, each `[]`."""

    gain: Array
    entropy: Array
    paths: Array
    baseline: Array


class Losses(NamedTuple):
    """Means over an iteration's gradient steps, each `[]`."""

    loss: Array
    policy_loss: Array  # the clipped objective, negated
    value_loss: Array  # half the square of the value's error, in units of its usual size
    td_error: Array  # the root mean square of that error, in the units of the return
    entropy: Array
    gradient_norm: Array


class Model(NamedTuple):
    """All that the fit changes."""

    params: Params
    momenta: optax.OptState
    moments: Moments


def rows(tree: T) -> T:
    """`[T, W, ...]` as `[T * W, ...]`."""
    return jax.tree.map(lambda x: x.reshape(x.shape[0] * x.shape[1], *x.shape[2:]), tree)


def _twins(x: Array) -> Array:
    """Each row's twin, of `[N, ...]`."""
    return x.reshape(-1, 2, *x.shape[1:])[:, ::-1].reshape(x.shape)


def prepare(
    actor: Actor, model: Model, steps: Steps, last: Array, effort: Effort, progress: Array
) -> tuple[Model, Walked]:
    """The walk as examples, and a model whose units have followed them."""
    params, moments, kind, endless = model.params, model.moments, actor.kind, actor.horizon is None
    values = jnp.concatenate([steps.value, last[None]])
    discounts = params["discount"] * (~steps.ended | endless)
    # Values begin as if the usual reward came at every step, or an offset would drown all else for long.
    usual = jnp.where(moments.batches == 0, jnp.median(steps.reward[0]), moments.usual)
    blank = (moments.batches == 0) & (params["units"]["value"] == 0)  # and not inherited
    values += blank * usual * actor.time_left(params, jnp.concatenate([steps.layer, steps.layer[-1:] + 1]))
    params = params | {"units": params["units"] | {"slope": params["units"]["slope"] + blank * usual}}
    # A goal stays sparse once the policy has learnt to reach it, and has no need of paths.
    sparse = 1 - 100 * ((steps.reward != usual) & ~steps.ended).mean(dtype=jnp.float32)
    traces = (_LAMBDA + jnp.maximum(effort.need, sparse) * (_SPARSE_LAMBDA - _LAMBDA)) * discounts
    backups = steps.reward + discounts * values[1:]
    surprises = backups - values[:-1]
    if endless:  # Poisson's equation: V(x) = r - gain + V(x'). Any states at all measure the gain.
        surprises, traces = surprises - surprises.mean(), _LAMBDA * discounts
    moments = moments._replace(usual=usual, least=effort.need * effort.gain / 100)
    favour = jnp.exp(steps.log_chances[..., 0]) * steps.legal.sum(-1) if kind.single else jnp.inf
    moments, surprises = moments.bound(surprises, jnp.asarray(favour))
    errors = lambda_returns(surprises, jnp.zeros_like(traces), traces)
    errors, surprises = (jnp.stack([x, _twins(x)], 1) for x in rows((errors, surprises)))
    actions = rows(steps.action).reshape(len(errors), -1)
    moments = moments.measure(errors, surprises, (actions != _twins(actions)).any(1))
    targets = values[:-1].ravel() + moments.within_reach(errors[:, 0])
    data = Examples(*rows((steps.observation, steps.layer, steps.legal, steps.action)), targets)
    advantages, rival = ratio(moments.without_luck(errors), moments.advantage), None
    if steps.rivals is not None:
        (flags, weights, had, others), walkers = steps.rivals, len(last)
        leads = (others - backups[:, : flags.shape[1]]) * (moments.batches > 1)
        leads = (
            weights
            * ratio(leads, moments.advantage).clip(-10, 10)
            * len(kind.sizes)
            * walkers
            / flags.shape[1]
        )
        rival = rows(tuple(jnp.pad(x, ((0, 0), (0, walkers - x.shape[1]))) for x in (flags, leads, had)))
    moments, params = moments.rescale(actor, params, data.target, data.layer)
    # The scales of the inputs settle as the learning rate falls.
    rate = jnp.maximum(1 / moments.batches, moments.rate * (1 - progress) ** 2 / 2)
    model = Model(actor.follow(params, data.observation, rate), model.momenta, moments)
    return model, Walked(data, advantages, rows(steps.log_chances), rival)  # type: ignore[arg-type]


def _departure(kind: Actions, law: Array, label: Array, legal: Array) -> Array:
    """How far a law is from a rule's pick, blurred a little."""
    if kind.real:
        return ((law[0] - label) ** 2 / _NEAR**2 + (law[1] - jnp.log(_NEAR)) ** 2).sum() / 2
    even = legal / kind.by_part(legal, False).sum(1)[kind.owners]
    return -(((1 - _STRAYING) * (kind.chosen(label) & legal) + _STRAYING * even) * law).sum()


def _clipped(log_ratio: Array, advantage: Array) -> Array:
    """PPO's objective. Without the clip, a choice that was once worse is pushed down for ever."""
    change = jnp.exp(log_ratio)
    return jnp.minimum(change * advantage, change.clip(1 - _CLIP, 1 + _CLIP) * advantage)


def _loss(
    actor: Actor, model: Model, weights: Weights, trained: Params, walked: Walked, shown: Examples
) -> tuple[Array, Losses]:
    (params, _, moments), kind, count = model, actor.kind, len(walked.advantage)
    x = jax.tree.map(lambda *both: jnp.concatenate(both), walked.examples, shown)
    every = jax.vmap(actor.heads, (None, 0, 0, 0))(params | {"weights": trained}, *x[:3])
    own, lead = (
        jax.vmap(functools.partial(sampling.log_chances, kind))(every.law, x.action),
        x.target - every.value,
    )
    heads: Heads = take(every, slice(count))

    gain = _clipped(own[:count] - walked.log_chances, walked.advantage[:, None]).sum(1).mean()
    if walked.rival is not None:
        flags, leads, had = walked.rival
        chances = (heads.law * (jnp.arange(kind.flags) == flags[:, None])).sum(1)
        gain += _clipped(jnp.where(leads == 0, 0, chances - had), leads).mean()
    entropy = jax.vmap(functools.partial(sampling.entropy, kind))(heads.law).mean()

    # Least squares for errors that twins share in part. Their difference is the surer, and weighs more.
    errors, shared = (
        ratio(lead[:count], jnp.maximum(moments.error, 0.02 * params["units"]["value"])),
        jnp.minimum(moments.correlation, _MOST_SHARED),
    )
    misfit = (errors * (errors - shared * _twins(errors))).mean() / (2 * (1 - shared**2))
    total = _VALUE_WEIGHT * misfit - weights.gain * gain - weights.entropy * entropy

    if kind.real:  # A mean far past a bound would give one action for ever, and never learn of another.
        total += (jnp.maximum(jnp.abs(heads.law[:, 0]) - 1.25, 0) ** 2).sum() / count
    if heads.advantages is not None:
        taken = (heads.advantages * jax.vmap(kind.chosen)(walked.examples.action)).sum(1)
        missed = ratio(taken - moments.advantage * walked.advantage, params["units"]["value"])
        rarity = jnp.exp(-walked.log_chances.mean(1)).clip(max=20)  # Rare actions have values too.
        total += _VALUE_WEIGHT * (rarity * missed**2).mean() / 2
    if walked.label is not None:
        departures = jax.vmap(functools.partial(_departure, kind))(heads.law, walked.label, x.legal[:count])
        total += weights.baseline * departures.mean()
    if len(
        shown.layer
    ):  # A step of a path is imitated by how far the path from there beat the policy's value.
        ahead = jax.lax.stop_gradient(lead[count:])
        likeness = own[count:].sum(1)
        if kind.real:  # The chance of a far action under a narrow normal law would drown all else.
            likeness = -((every.law[count:, 0] - shown.action) ** 2).reshape(len(ahead), -1).sum(1) / (
                2 * _NEAR
            )
        total -= weights.paths * (ratio(jnp.maximum(ahead, 0), rms(ahead)) * likeness).mean()
    return total, Losses(total, -gain, (errors**2).mean() / 2, rms(lead[:count]), entropy, total)


def descend(
    key: Array,
    config: Config,
    actor: Actor,
    model: Model,
    walked: Walked,
    shown: Examples,
    weights: Weights,
    optimiser: optax.GradientTransformation,
) -> tuple[Model, Losses]:
    """`config.updates` gradient steps. `shown` holds steps of paths, an equal number for each."""

    def update(carry: tuple[Params, optax.OptState], given: tuple[Array, Examples]) -> tuple[tuple, Losses]:
        loss = functools.partial(_loss, actor, model, weights)
        gradient, losses = jax.grad(loss, has_aux=True)(carry[0], take(walked, given[0]), given[1])
        change, momenta = optimiser.update(gradient, carry[1], carry[0])
        losses = losses._replace(gradient_norm=optax.tree.norm(gradient))
        return (optax.apply_updates(carry[0], change), momenta), losses

    pairs = jax.random.permutation(key, len(walked.advantage) // 2)
    order = jnp.resize(2 * pairs[:, None] + jnp.arange(2), (config.updates, config.minibatch))
    shown = jax.tree.map(lambda x: x.reshape(config.updates, len(x) // config.updates, *x.shape[1:]), shown)
    (trained, momenta), losses = jax.lax.scan(
        update, (model.params["weights"], model.momenta), (order, shown)
    )
    model = model._replace(params=model.params | {"weights": trained}, momenta=momenta)
    return model, jax.tree.map(lambda x: x.mean().astype(jnp.float32), losses)
