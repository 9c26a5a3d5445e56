"""The fit: a clipped policy gradient and lambda-returns from a walk, and imitation of the paths."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from rvfs_jax import encoding
from rvfs_jax.features import ratio, rms
from rvfs_jax.kernels.returns import lambda_returns
from rvfs_jax.learners.stream.config import Config
from rvfs_jax.learners.stream.effort import Effort
from rvfs_jax.learners.stream.muon import optimiser
from rvfs_jax.learners.stream.units import Moments
from rvfs_jax.learners.stream.walk import Steps
from rvfs_jax.policies.actor import Actor
from rvfs_jax.policies.trunk import Params, time_left
from rvfs_jax.protocol import Observation
from rvfs_jax.pytrees import T, take

_LEARNING_RATE, _CLIP, _ENTROPY, _VALUE_WEIGHT = 6e-3, 0.2, 0.02, 0.1

_LAMBDA, _SPARSE_LAMBDA = 0.8, 0.95
"""A long trace carries a rare reward far, and past hidden state. Where rewards are frequent it adds noise."""


class Examples(NamedTuple):
    """`[N]` steps, each with the return that followed."""

    observation: Observation
    layer: Array
    legal: Array  # [N, A]
    action: Array
    target: Array


class Model(NamedTuple):
    """All that the fit changes."""

    params: Params
    momenta: optax.OptState
    moments: Moments

    @staticmethod
    def of(params: Params) -> Model:
        return Model(params, optimiser().init(params["weights"]), Moments.zeros())


def rows(tree: T) -> T:
    """`[T, W, ...]` as `[T * W, ...]`."""
    return jax.tree.map(lambda x: x.reshape(x.shape[0] * x.shape[1], *x.shape[2:]), tree)


def _beside_twins(x: Array) -> Array:
    """`[T, W]` as `[T * W, 2]`."""
    return jnp.stack([x.ravel(), x.reshape(-1, 2)[:, ::-1].ravel()], 1)


def prepare(
    actor: Actor, model: Model, steps: Steps, last: Array, effort: Effort, progress: Array
) -> tuple[Model, Examples, Array]:
    """The walk as examples with their advantages `[N]`, and a model whose units have followed them."""
    params, moments = model.params, model.moments
    values, discounts = jnp.concatenate([steps.value, last[None]]), params["discount"] * ~steps.ended
    # Values begin as if the usual reward came at every step, or an offset would drown all else for long.
    usual = jnp.where(moments.batches == 0, jnp.median(steps.reward[0]), moments.usual)
    layers = jnp.concatenate([steps.layer, steps.layer[-1:] + 1])
    blank = (moments.batches == 0) & (params["units"]["value"] == 0)  # and not inherited
    values += blank * usual * time_left(params["discount"], actor.horizon - layers)
    params = params | {"units": params["units"] | {"slope": params["units"]["slope"] + blank * usual}}
    # A goal stays sparse once the policy has learnt to reach it, and has no need of paths.
    sparse = 1 - 100 * ((steps.reward != usual) & ~steps.ended).mean(dtype=jnp.float32)
    traces = (_LAMBDA + jnp.maximum(effort.need, sparse) * (_SPARSE_LAMBDA - _LAMBDA)) * discounts
    surprises = steps.reward + discounts * values[1:] - values[:-1]
    moments = moments._replace(usual=usual, least=effort.need * effort.gain / 100)
    moments, surprises = moments.bound(surprises, jnp.exp(steps.log_chance) * steps.legal.sum(-1))
    errors = lambda_returns(surprises, jnp.zeros_like(traces), traces)
    errors, surprises, actions = map(_beside_twins, (errors, surprises, steps.action))
    moments = moments.measure(errors, surprises, actions[:, 0] != actions[:, 1])
    targets = values[:-1].ravel() + moments.within_reach(errors[:, 0])
    data = Examples(*rows((steps.observation, steps.layer, steps.legal, steps.action)), targets)
    advantages = ratio(moments.without_luck(errors), moments.advantage)
    moments, params = moments.rescale(params, data.target, data.layer, actor.horizon)
    # The scales of the inputs settle as the learning rate falls.
    rate = jnp.maximum(1 / moments.batches, moments.rate * (1 - progress) ** 2 / 2)
    leaves = jax.tree.leaves(data.observation)
    for name, follow in (("scales", encoding.measure), ("knots", encoding.follow_knots)):
        params[name] = [follow(*pair, rate) for pair in zip(params[name], leaves, strict=True)]
    return Model(params, model.momenta, moments), data, advantages


def descend(
    key: Array,
    config: Config,
    actor: Actor,
    model: Model,
    walked: tuple[Examples, Array, Array],
    shown: Examples,
    imitation: Array,
    progress: Array,
) -> Model:
    """`config.updates` gradient steps, at a learning rate that falls to 0 with `progress`.

    `walked` holds examples, their advantages and the logarithms of the chances that their actions had.
    `shown` holds steps of paths, an equal number for each gradient step.
    """
    params, unit = model.params, model.moments.error

    def loss(weights: Params, walked: tuple[Examples, Array, Array], shown: Examples) -> Array:
        (x, advantage, before), count = walked, len(walked[1])
        x = jax.tree.map(lambda *both: jnp.concatenate(both), x, shown)
        heads = jax.vmap(actor.heads, (None, 0, 0, 0))
        value, logits = heads(params | {"weights": weights}, x.observation, x.layer, x.legal)
        own, lead = (logits * (jnp.arange(actor.num_actions) == x.action[:, None])).sum(1), x.target - value
        change = jnp.exp(own[:count] - before)
        gain = jnp.minimum(change * advantage, change.clip(1 - _CLIP, 1 + _CLIP) * advantage)
        entropy = -(jnp.exp(logits) * logits)[:count].sum(1)
        errors = ratio(lead[:count], jnp.maximum(unit, 0.02 * params["units"]["value"])) ** 2 / 2
        walking = _VALUE_WEIGHT * errors - gain - (1 - progress) * _ENTROPY * entropy
        if not len(shown.layer):
            return walking.mean()
        # A step of a path is imitated by how far the path from there beat the policy's own value.
        lead = jax.lax.stop_gradient(lead[count:])
        return walking.mean() - imitation * (ratio(jnp.maximum(lead, 0), rms(lead)) * own[count:]).mean()

    def update(carry: tuple[Params, optax.OptState], given: tuple[Array, Examples]) -> tuple[tuple, None]:
        gradient = jax.grad(loss)(carry[0], take(walked, given[0]), given[1])
        direction, momenta = optimiser().update(gradient, carry[1])
        weights = {
            name: optax.tree.add_scale(x, -rates[name], direction[name]) for name, x in carry[0].items()
        }
        return (weights, momenta), None

    # A long run is held back by the noise of its steps, and not by their number.
    rate = _LEARNING_RATE * (1 - progress) * min(2e6 / max(config.iterations * config.batch, 1), 1) ** 0.5
    rates = dict.fromkeys(params["weights"], rate * model.moments.calm) | {"heads": rate}
    order = jnp.resize(jax.random.permutation(key, config.batch), (config.updates, config.minibatch))
    shown = jax.tree.map(lambda x: x.reshape(config.updates, len(x) // config.updates, *x.shape[1:]), shown)
    (weights, momenta), _ = jax.lax.scan(update, (params["weights"], model.momenta), (order, shown))
    return model._replace(params=params | {"weights": weights}, momenta=momenta)
