"""The backward pass, which fits the values, and the cloning pass, which fits the policy."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rvfs_jax.algorithms.sweep.bench import Bench, padded
from rvfs_jax.algorithms.sweep.plan import Plan
from rvfs_jax.algorithms.sweep.race import Tally, contenders, race
from rvfs_jax.algorithms.sweep.state import Layer, Round
from rvfs_jax.kernels import batches
from rvfs_jax.kernels.backup import greedy
from rvfs_jax.policies.base import Examples
from rvfs_jax.protocol import Simulator, State
from rvfs_jax.pytrees import Bundle, PyTree, pad, take
from rvfs_jax.values.base import Regression


@jax.jit
def _fit_values(
    key: Array, sim: Simulator, values: Bundle[Any], layer: Array, states: State, data: Regression
) -> tuple[PyTree, Array]:
    family = values.value
    features = jax.vmap(lambda x: family.features(sim.observe(x), layer))(states)
    features = jnp.where(data.weights[:, None] > 0, features, features[jnp.argmax(data.weights)])
    params = family.fit(key, data._replace(features=features))
    if getattr(family, "pointwise", False):  # It reproduces its targets, so there is nothing to compute.
        return params, data.targets
    return params, jax.vmap(lambda x: family.predict(params, x))(features)


@functools.partial(jax.jit, static_argnames="act")
def _fit_policy(
    key: Array,
    sim: Simulator,
    policies: Bundle[Any],
    states: State,
    examples: Examples,
    previous: PyTree,
    act: bool,
) -> tuple[PyTree, Array | None]:
    family = policies.value
    features = jax.vmap(lambda x: family.features(sim.observe(x)))(states)
    params = family.fit(key, examples._replace(features=features), previous)
    if not act:
        return params, None
    return params, jax.vmap(lambda f, x: greedy(family.scores(params, f), sim.legal(x)))(features, states)


def _regression(bench: Bench, here: Layer, targets: np.ndarray) -> tuple[State, Regression]:
    sites, weights = bench.plan.sites, here.legal.any(1) / np.bincount(here.pairs)[here.pairs]
    columns = (
        padded(targets, sites, np.float32),
        padded(weights, sites, np.float32),
        padded(here.pairs, sites, np.int32),
    )
    return pad(here.states, sites), Regression(None, *columns, np.float32(bench.plan.caution), here.frame)  # type: ignore[arg-type]


def ahead(bench: Bench, sweep: Round, layer: int) -> PyTree:
    """The next layer's value parameters. Past the last, any of the right shape, as the kernels mask them."""
    if layer + 1 < bench.sim.horizon:
        return sweep.values[layer + 1]
    if sweep.values[layer] is not None:
        return sweep.values[layer]
    here = sweep.layer(layer)
    data = _regression(bench, here, np.zeros(len(here.pairs)))
    shapes = _fit_values.eval_shape(bench.ledger.key, bench.sim, bench.values, np.int32(layer), *data)[0]
    return jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)


def affordable(bench: Bench, pairs: int, layers_left: int, share: float) -> int:
    """The most draws for a pair in doubt, cut so that this share of the steps left lasts for the pass."""
    return int(min(bench.plan.most, share * bench.ledger.remaining / (layers_left * max(pairs, 1))))


def _relative(tally: Tally) -> np.ndarray:
    return np.where(tally.legal, tally.means() - tally.best()[:, None], 0)


def backward(bench: Bench, sweep: Round, layer: int) -> None:
    """Back up the next layer's values to this layer's states, and fit."""
    plan, here, params = bench.plan, sweep.layer(layer), ahead(bench, sweep, layer)
    tally = bench.tally(layer, here.legal, here.archive, params)
    sampler = bench.sampler("backward", layer, here.states, params, plan.sites, bench.sizes.chunk)
    most = max(affordable(bench, int(here.legal.sum()), layer + 1, 0.6), plan.least)
    if not plan.shared:
        race(tally, sampler, plan.least, most, sweep.tolerance)
        here.archive = None
    actions, targets = tally.means().argmax(1), tally.best()
    errors = tally.errors(actions)
    if not (plan.deterministic or plan.shared):
        # The largest of noisy means is too large, and that would compound. Value the winner on fresh draws.
        unsure = here.legal.any(1) & (errors > 1e-7 * np.abs(targets))
        winners = (np.arange(bench.sim.num_actions) == actions[:, None]) & unsure[:, None]
        targets = np.where(unsure, sampler(winners, 0, most, targets).sum((1, 2)) / most, targets)

    data = _regression(bench, here, targets)
    sweep.values[layer], fitted = _fit_values(
        bench.ledger.next_key(), bench.sim, bench.values, np.int32(layer), *data
    )
    if bench.recipe.direct:
        scores, known = padded(_relative(tally), plan.sites, np.float32), padded(here.legal, plan.sites)
        examples = Examples(None, scores, known, here.frame)  # type: ignore[arg-type]
        sweep.policies[layer], _ = _fit_policy(
            bench.ledger.next_key(), bench.sim, bench.policies, data[0], examples, None, False
        )
    else:
        sweep.contenders[layer] = contenders(tally)
    sweep.losses[layer] = tally.loss(actions)
    _note_residuals(sweep, here, (targets - np.asarray(fitted)[: len(targets)]) * here.legal.any(1), errors)


def _note_residuals(sweep: Round, here: Layer, residuals: np.ndarray, errors: np.ndarray) -> None:
    """A backup asks only for means over a pair's next states, so those are what a fit has to get right."""
    sizes = np.maximum(np.bincount(here.pairs), 1)
    means = np.bincount(here.pairs, residuals) / sizes
    scatter = ((residuals - means[here.pairs]) ** 2).sum() / max(len(residuals) - len(sizes), 1)
    variances = (np.bincount(here.pairs, errors**2) / sizes + scatter) / sizes
    sweep.residual = max(sweep.residual, float((np.abs(means) - 5 * np.sqrt(variances)).max()))
    if not sweep.plan.exact:
        sweep.variance += float(variances.mean())


def _frugal(plan: Plan) -> bool:
    """Whether cloning draws only the actions that won somewhere."""
    return plan.index == 0 and not plan.exact


def plan_cloning(bench: Bench, sweep: Round) -> Plan:
    """The round's plan, with no more episodes than the steps left can label."""
    plan, each = bench.plan, 0
    for layer, actions in enumerate(sweep.contenders):
        legal = sweep.layer(layer).legal
        unmasked = (legal == legal[:, :1]).all()
        each += 1 + (int(actions.sum()) if _frugal(plan) and unmasked else len(actions))
    episodes = int(np.clip(0.7 * bench.ledger.remaining / each, 1, plan.episodes))
    return dataclasses.replace(plan, episodes=bench.sim.round_up(episodes))


def clone(bench: Bench, sweep: Round, layer: int) -> None:
    """Label the clone's own states with backups, fit this layer's rule, and move on under that rule."""
    plan, sim = bench.plan, bench.sim
    if sweep.cloning is None:
        sweep.cloning = jax.device_get(batches.starts(bench.ledger.next_key(), sim, plan.episodes))
    assert sweep.cloning is not None
    live = np.flatnonzero(sweep.cloning[1].any(1))
    states, legal = (
        take(sweep.cloning, pad(live, plan.episodes)) if 0 < len(live) < plan.episodes else sweep.cloning
    )

    known = legal & sweep.contenders[layer] if _frugal(plan) else legal
    known = np.where(known.any(1, keepdims=True), known, legal)
    wanted = max(plan.least // 4, 1) if not plan.exact else min(plan.least, 64)
    draws = int(np.clip(affordable(bench, int(known.sum()), sim.horizon - layer, 0.7), 1, wanted))
    chunk = sim.round_up(-(-plan.episodes // -(-plan.episodes // bench.widest)))
    sampler = bench.sampler("clone", layer, states, ahead(bench, sweep, layer), plan.episodes, chunk)
    tally = Tally.empty(known)
    tally.add(known, sampler(known & (known.sum(1) > 1)[:, None], 0, draws, np.zeros(plan.episodes)), draws)

    warm = layer > 0 and getattr(bench.recipe.policies, "warm_start", False)
    examples = Examples(None, _relative(tally).astype(np.float32), known)  # type: ignore[arg-type]
    previous = sweep.policies[layer - 1] if warm else None
    sweep.policies[layer], actions = _fit_policy(
        bench.ledger.next_key(), sim, bench.policies, states, examples, previous, True
    )
    if layer + 1 < sim.horizon and len(live):
        sweep.cloning = bench.advance("clone", layer, states, np.asarray(actions))
