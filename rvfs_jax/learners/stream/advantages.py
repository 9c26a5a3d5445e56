"""From an iteration's steps to value targets and advantages, by generalised advantage estimation (GAE)."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from rvfs_jax.features import ratio
from rvfs_jax.kernels.returns import lambda_returns
from rvfs_jax.learners.stream.collect import Counterfactuals, Steps
from rvfs_jax.learners.stream.pooling import Devices
from rvfs_jax.learners.stream.tuning import Tuning
from rvfs_jax.learners.stream.units import Moments
from rvfs_jax.policies.actor import Actor
from rvfs_jax.policies.trunk import Params
from rvfs_jax.protocol import Observation
from rvfs_jax.pytrees import T

_NOTABLE = 0.01
"""A reward under this share of a path's largest, such as a cost on force, leaves the rewards sparse."""


class Examples(NamedTuple):
    """`[N]` steps, each with the return that followed."""

    observation: Observation
    layer: Array
    legal: Array  # [N, A]
    action: Array  # as it was sampled
    target: Array
    carry: Array | None  # the actor's
    follows: Array | None = None  # [T, B], with memory: these steps are sequences. See `Actor.along`.
    caution: Array | None = None  # [N, C]: see `multipliers`


class Experience(NamedTuple):
    """`[N]` steps of an iteration, with each pair of environments side by side."""

    examples: Examples
    advantage: Array  # in units of its usual size, with vast losses cut
    full_advantage: Array  # in the units of the return, with the step's own loss in full
    log_probs: Array  # [N, P]: that the action's parts had
    counterfactuals: Counterfactuals | None  # with the weighted advantage over the action as `backup`
    privileged: Observation | None
    label: Array | None = None  # what the baseline would have done


def flat(tree: T) -> T:
    """`[T, N, ...]` as `[T * N, ...]`."""
    return jax.tree.map(lambda x: x.reshape(x.shape[0] * x.shape[1], *x.shape[2:]), tree)


def paired(x: Array) -> Array:
    """For each of `[N, ...]` rows, that of the other environment in its pair."""
    return x.reshape(-1, 2, *x.shape[1:])[:, ::-1].reshape(x.shape)


def is_notable(rewards: Array, usual: Array, peak: Array) -> Array:
    return jnp.abs(rewards - usual) > _NOTABLE * peak


def estimate(
    actor: Actor,
    params: Params,
    moments: Moments,
    steps: Steps,
    last_values: Array,
    peak: Array,
    refunds: Array,
    tuning: Tuning,
    devices: Devices,
) -> tuple[Params, Moments, Experience]:
    """The experience, with moments and units of value that have followed it. Searches' rows do not count.

    `peak` is the largest reward of a usual path, or 0. `refunds [T, N]` are added to the rewards.
    """
    kind = actor.kind
    endless = actor.horizon is None
    mask = steps.on_policy.ravel()
    values = jnp.concatenate([steps.value, last_values[None]])

    # Values begin as if the usual reward came at every step, or an offset would drown all else for long.
    first = moments.batches == 0
    usual = jnp.where(first, devices.mean(_usual_reward(steps)), moments.usual)
    offset = usual * (first & (params["units"]["value"] == 0))  # unless the policy is inherited
    values += offset * actor.time_left(params, jnp.concatenate([steps.layer, steps.layer[-1:] + 1]))
    params = params | {"units": params["units"] | {"slope": params["units"]["slope"] + offset}}
    rewarded = devices.average((is_notable(steps.reward, usual, peak) & ~steps.ended).ravel(), mask)
    moments = moments._replace(usual=usual, batches=moments.batches + 1).with_rewarded(rewarded)

    discounts = params["discount"] * (~steps.ended | endless)
    backups = steps.reward + discounts * values[1:]
    td_errors = jnp.where(mask, (backups - values[:-1] + refunds).ravel(), 0)
    gae_lambda = tuning.slow_gae_lambda if kind.real or endless else tuning.gae_lambda
    if endless:  # The average-reward equation, V(x) = r - gain + V(x'). Any states at all measure the gain.
        td_errors -= devices.mean(td_errors.mean())
    else:
        gae_lambda += moments.sparsity * (tuning.sparse_gae_lambda - gae_lambda)
    favour = jnp.exp(steps.log_probs[..., 0]) * steps.legal.sum(-1) if kind.single else jnp.array(jnp.inf)
    uncut = td_errors
    moments, td_errors = moments.bound(uncut, favour.ravel(), mask, devices)
    errors = lambda_returns(td_errors.reshape(discounts.shape), 0 * discounts, gae_lambda * discounts).ravel()

    actions = flat(steps.action).reshape(len(mask), -1)
    differ = mask & (actions != paired(actions)).any(1)
    moments = moments.follow_pairs(td_errors, paired(td_errors), differ, devices)
    advantages = errors - moments.correlation * paired(errors)  # The other's error is a control variate.
    moments = moments.follow_errors(errors, advantages, mask, devices)
    examples = Examples(
        observation=flat(steps.observation),
        layer=steps.layer.ravel(),
        legal=flat(steps.legal),
        action=flat(steps.action),
        target=values[:-1].ravel() + moments.within_reach(errors),
        carry=flat(steps.carries.actor),
        caution=steps.charges and flat(steps.charges.caution),
    )
    experience = Experience(
        examples=examples,
        advantage=ratio(advantages, moments.advantage),
        full_advantage=advantages + (uncut - td_errors),
        log_probs=flat(steps.log_probs),
        counterfactuals=steps.counterfactuals
        and _weigh(steps.counterfactuals, backups, moments, len(kind.sizes)),
        privileged=flat(steps.privileged),
    )
    moments, params = moments.rescale(actor, params, examples.target, examples.layer, mask, devices)
    return params, moments, experience


def _usual_reward(steps: Steps) -> Array:
    """The median of the first call. A payment for stopping does not recur, so it counts only if all stop."""
    stopped = steps.ended[0] & ~steps.ended[0].all()
    return jnp.nanmedian(jnp.where(stopped, jnp.nan, steps.reward[0]))


def _weigh(others: Counterfactuals, backups: Array, moments: Moments, parts: int) -> Counterfactuals:
    """One row for each step, weighted so that their mean is the gradient of trying every other choice."""
    envs = backups.shape[1]
    count = others.flag.shape[1]
    # The first batch's values have no scale yet.
    advantages = ratio(others.backup - backups[:, :count], moments.advantage) * (moments.batches > 1)
    others = others._replace(backup=others.weight * advantages.clip(-10, 10) * parts * envs / count)
    return flat(jax.tree.map(lambda x: jnp.pad(x, ((0, 0), (0, envs - count))), others))
