"""The fit: targets from a walk, units in which they are of size 1, and gradient steps toward them."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from rvfs_jax import encoding
from rvfs_jax.kernels.returns import lambda_returns
from rvfs_jax.learners.stream.config import Config
from rvfs_jax.learners.stream.muon import optimiser
from rvfs_jax.learners.stream.walk import Steps, leaders
from rvfs_jax.policies.action_values import EXPLORING, ActionValues, Params
from rvfs_jax.protocol import Observation
from rvfs_jax.pytrees import T, take

_LEARNING_RATE = 3e-3

_LAMBDA, _DENSE_LAMBDA = 0.95, 0.8
"""A long trace carries a rare reward far, and past hidden state. Where rewards are frequent it adds noise."""

_FORGETTING = 0.02
"""What a running mean forgets in an iteration. Those of the inputs settle as the learning rate falls."""

_OTHER_HEADS = 0.3
"""The weight in the loss of a head that the policy does not follow."""


class Examples(NamedTuple):
    """`[N]` pairs to fit. A shadow's rows repeat its leader's."""

    observation: Observation
    layer: Array
    legal: Array  # [N, A]
    action: Array
    target: Array  # [N, heads]: the lambda-return
    error: Array  # [N, heads]: by how much it passed the estimate
    paired: Array
    rival: Array
    gap: Array  # [N, heads]: the backup of `action`, less that of `rival` on the same key
    surprises: Array  # [N, 2, heads]: by how much each of those two passed its estimate


class Moments(NamedTuple):
    """Running means, each `[heads]`."""

    target: Array
    time: Array  # of `time_left`
    time_variance: Array
    covariance: Array  # of the target and the time left
    variance: Array  # of the target about its line in the time left
    error: Array  # squared
    gap_error: Array  # squared
    surprise: Array  # squared, of either backup of a pair

    @staticmethod
    def zeros(heads: int) -> Moments:
        return Moments(*(jnp.zeros(heads, jnp.float32) for _ in Moments._fields))

    @property
    def correlation(self) -> Array:
        """Of the two backups of a pair. It is near 1 where most noise is luck that both actions meet."""
        return jnp.where(self.surprise > 0, 1 - self.gap_error / (2 * self.surprise), 0)


def rows(tree: T) -> T:
    """`[T, W, ...]` as `[T * W, ...]`."""
    return jax.tree.map(lambda x: x.reshape(x.shape[0] * x.shape[1], *x.shape[2:]), tree)


def examples(network: ActionValues, steps: Steps, bonus: Array, pairs: Array, density: Array) -> Examples:
    """`bonus [T, W]` is the reward of the exploring head, which looks past the end of an episode."""
    exploring, walkers = np.arange(len(network.discounts)) == EXPLORING, bonus.shape[1]
    discounts = np.array(network.discounts, np.float32) * (exploring | ~steps.ended[..., None])
    backups = jnp.where(exploring, bonus[..., None], steps.reward[..., None]) + discounts * steps.next_value
    # Peng's Q(lambda), but a move that ends the episode passes on only its surprise, so that trying it does
    # not lower the values before it. Done at every move, that makes values diverge where state is hidden.
    baselines = jnp.where(discounts == 0, steps.estimate, steps.value)
    targets = lambda_returns(
        backups, baselines, jnp.maximum(_LAMBDA - 2 * density, _DENSE_LAMBDA) * discounts
    )
    leader = leaders(walkers, pairs)
    mirror, surprise = walkers - 1 - leader, backups - steps.estimate
    own = take(steps, np.s_[:, leader])
    return rows(
        Examples(
            observation=own.observation,
            layer=own.places.layer,
            legal=own.legal,
            action=own.action,
            target=targets[:, leader],
            error=targets[:, leader] - own.estimate,
            paired=(leader < pairs) & (own.action != steps.action[:, mirror]),
            rival=steps.action[:, mirror],
            gap=backups[:, leader] - backups[:, mirror],
            surprises=jnp.stack([surprise[:, leader], surprise[:, mirror]], 2),
        )
    )


def _ratio(top: Array, bottom: Array) -> Array:
    return jnp.where(bottom > 0, top / jnp.where(bottom > 0, bottom, 1), 0)


def rescale(
    network: ActionValues, params: Params, moments: Moments, data: Examples, iteration: Array, progress: Array
) -> tuple[Params, Moments]:
    """Follow the size of the inputs and the targets. The last layer undoes a change of units, as in PopArt.

    Values lie about a line in the time left. Where rewards come steadily that line is most of them, and the
    network needs its precision for the rest.
    """
    settling = 1 / (iteration.astype(jnp.float32) + 1)
    rate, time = jnp.maximum(settling, _FORGETTING), network.time_left(data.layer)

    def follow(old: Array, new: Array, where: Array | None = None) -> Array:
        return old + rate * jnp.nan_to_num(jnp.mean(new, 0, where=where) - old)

    target, middle = follow(moments.target, data.target), follow(moments.time, time)
    time_variance = follow(moments.time_variance, (time - middle) ** 2)
    covariance = follow(moments.covariance, (time - middle) * (data.target - target))
    # Only as far as the walkers have covered the horizon: the line must hold at layers not yet seen.
    slope = covariance / (time_variance + (network.time_left(jnp.int32(0)) / 10) ** 2)
    moments = Moments(
        target,
        middle,
        time_variance,
        covariance,
        follow(moments.variance, (data.target - target - slope * (time - middle)) ** 2),
        follow(moments.error, data.error**2),
        follow(moments.gap_error, (data.surprises[:, 0] - data.surprises[:, 1]) ** 2, data.paired[:, None]),
        follow(moments.surprise, (data.surprises**2).mean(1), data.paired[:, None]),
    )
    old, spread = params["units"], jnp.sqrt(moments.variance)
    units = {
        "mean": target - slope * middle,
        "slope": slope,
        "value": spread,
        "advantage": jnp.maximum(jnp.sqrt(moments.error), 0.02 * spread),
    }
    is_value = np.arange(1 + network.num_actions) == 0
    shrink = {name: _ratio(old[name], units[name])[:, None] for name in ("value", "advantage")}
    factor = jnp.where(is_value, shrink["value"], shrink["advantage"]).ravel()
    shift = (_ratio(old["mean"] + old["slope"] * middle - target, spread)[:, None] * is_value).ravel()
    last = params["weights"]["heads"]
    heads = {"kernel": last["kernel"] * factor, "bias": last["bias"] * factor + shift}
    leaves = jax.tree.leaves(data.observation)
    scales = [
        encoding.measure(*pair, jnp.maximum(settling, _FORGETTING * (1 - progress) ** 2))
        for pair in zip(params["scales"], leaves, strict=True)
    ]
    weights = {**params["weights"], "heads": heads}
    return {**params, "scales": scales, "units": units, "weights": weights}, moments


def descend(
    key: Array,
    config: Config,
    network: ActionValues,
    params: Params,
    momenta: optax.OptState,
    moments: Moments,
    data: Examples,
    progress: Array,
) -> tuple[Params, optax.OptState]:
    """`config.updates` gradient steps, at a learning rate that falls to 0 with `progress`."""
    unit = params["units"]["advantage"]
    emphasis = jnp.where(jnp.arange(len(unit)) == params["head"], 1, jnp.float32(_OTHER_HEADS))
    # Where most pairs have a rival, their gaps teach the advantages, and a return would only add its noise.
    trust = (data.paired.mean(dtype=jnp.float32) < 0.5).astype(jnp.float32)
    gap_unit = jnp.where(trust, unit, jnp.maximum(jnp.sqrt(moments.gap_error), unit / 4))

    def loss(weights: Params, x: Examples) -> Array:
        values, advantages = network.heads({**params, "weights": weights}, x.observation, x.layer, x.legal)
        own, rival = ((advantages * (jnp.arange(len(x.legal)) == a)).sum(1) for a in (x.action, x.rival))
        estimate = values + trust * own + (1 - trust) * jax.lax.stop_gradient(own)
        errors = (
            _ratio(estimate - x.target, unit) ** 2 + x.paired * _ratio(own - rival - x.gap, gap_unit) ** 2
        )
        return (emphasis * errors).sum() / 2

    def update(carry: tuple[Params, optax.OptState], chosen: Array) -> tuple[tuple, None]:
        (weights, momenta), batch = carry, take(data, chosen)
        gradient = jax.grad(lambda w: jax.vmap(loss, (None, 0))(w, batch).mean())(weights)
        direction, momenta = optimiser().update(gradient, momenta)
        return (jax.tree.map(lambda w, d: w - rate * d, weights, direction), momenta), None

    rate = _LEARNING_RATE * (1 - progress)
    order = jnp.resize(jax.random.permutation(key, config.batch), (config.updates, config.minibatch))
    (weights, momenta), _ = jax.lax.scan(update, (params["weights"], momenta), order)
    return {**params, "weights": weights}, momenta
