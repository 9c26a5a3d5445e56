"""Scoring a round's policy on fresh episodes, and testing every action along them."""

from __future__ import annotations

from typing import Any

import jax
import numpy as np
from jax import Array

from rvfs_jax.algorithms.scoring import run_episodes
from rvfs_jax.algorithms.sweep.archive import Archive, locate
from rvfs_jax.algorithms.sweep.backward import affordable, ahead
from rvfs_jax.algorithms.sweep.bench import Bench
from rvfs_jax.algorithms.sweep.forward import outcomes, varies
from rvfs_jax.algorithms.sweep.race import race
from rvfs_jax.algorithms.sweep.state import Round, Visits
from rvfs_jax.kernels import batches
from rvfs_jax.kernels.backup import greedy
from rvfs_jax.policies.base import Policy
from rvfs_jax.protocol import Simulator, State
from rvfs_jax.pytrees import Bundle, PyTree, pad, stack, take
from rvfs_jax.values.base import PASS

_AUDIT_STEPS, _AUDIT_PAIRS = 8000, 400
"""An audit draws each pair once more. With fewer pairs than this, a rare outcome would slip through
and draws are cheap, so it spends up to this many steps."""


@jax.jit
def _act(sim: Simulator, policies: Bundle[Any], params: PyTree, states: State) -> Array:
    family = policies.value
    return jax.vmap(lambda x: greedy(family.scores(params, family.features(sim.observe(x))), sim.legal(x)))(
        states
    )


@jax.jit
def _estimate(sim: Simulator, values: Bundle[Any], params: PyTree, states: State) -> Array:
    return jax.vmap(lambda x: values.value.predict(params, values.value.features(sim.observe(x), 0)))(states)


def score(bench: Bench, sweep: Round) -> None:
    """Play episodes for about a tenth of what the round has cost, or one batch if their returns agree."""
    ledger, sim, sizes = bench.ledger, bench.sim, bench.sizes
    sweep.policy = stack(sweep.policies)
    policy = Policy.of(ledger.key, sim, bench.recipe.policies, sweep.policy)
    allowance = min(
        max((ledger.steps - sweep.began) / 10 / sim.horizon, 128), ledger.remaining / 2 / sim.horizon
    )
    first = run_episodes(ledger, sim, policy, sizes.batch, sizes.kept)
    returns, sweep.visits = [first.returns], Visits(first.states, np.asarray(first.live))
    if np.ptp(first.returns) > 0:
        for _ in range(int(min(allowance, 1 << 15)) // sizes.batch - 1):
            returns.append(run_episodes(ledger, sim, policy, sizes.batch, sizes.kept).returns)
    sweep.returns = np.concatenate(returns).astype(np.float64)

    # Half the tests go to episodes with unusual returns, where a rare mistake would be. Weights undo that.
    kept = sweep.returns[: sizes.kept]
    oddness = np.abs(kept - np.median(kept))
    chances = 1 / len(kept) + (oddness / oddness.sum() if oddness.any() else 1 / len(kept) + oddness)
    points = (np.arange(sizes.tested) + ledger.next_rng().random()) * 2 / sizes.tested
    picks = np.minimum(np.searchsorted(np.cumsum(chances), points), len(kept) - 1)
    sweep.tested = (picks, 2 / (chances[picks] * len(kept) * sizes.tested))
    values = np.asarray(_estimate(sim, bench.values, sweep.values[0], take(first.states, 0)))
    sweep.estimate = float(np.where(first.live[0], values, 0).mean() + sweep.returns.mean() - kept.mean())


def verify(bench: Bench, sweep: Round, layer: int) -> None:
    """Test every action's width at some of the policy's states, and its own action against their backups."""
    assert sweep.visits is not None and sweep.tested is not None
    plan, sizes, (picks, weights) = bench.plan, bench.sizes, sweep.tested
    live = sweep.visits.live[layer]
    sweep.widths.append(0.0)
    tabular = plan.exact and bench.recipe.direct
    if tabular and not plan.deterministic and live.any():
        # The policy's states are core states, whose own draws say how sure their actions are.
        rows = np.flatnonzero(live)[: plan.sites]
        found = locate(sweep.layer(layer).ids, bench.layer_of(take(sweep.visits.states, (layer, rows))).ids)
        sweep.shortfall += float(np.where(found >= 0, sweep.losses[layer][found], 0).mean() * live.mean())
    picks, weights = picks[live[picks]], weights[live[picks]]
    if not len(picks):
        return
    here = bench.layer_of(take(sweep.visits.states, (layer, picks)))
    _, first, copies = np.unique(here.ids, return_index=True, return_inverse=True)
    states, legal, weights = take(here.states, first), here.legal[first], np.bincount(copies, weights)
    pairs, params = np.flatnonzero(legal), ahead(bench, sweep, layer)
    draws = bench.expand("verify", layer, states, pairs)
    if layer + 1 < bench.sim.horizon:
        found = batches.widths(
            bench.values, params, draws.features, draws.live, np.int32(len(pairs)), bench.radius, sizes.shape
        )
        widths = np.asarray(found)[: len(pairs)] / (PASS * bench.radius)
        sweep.widths[-1] = float(np.nan_to_num(widths.max(), nan=1e6, posinf=1e6))
        sweep.tests, sweep.failures = sweep.tests + len(pairs), sweep.failures + int((~(widths <= 1)).sum())
    if plan.deterministic:
        sweep.noisy |= varies(bench, draws, outcomes(draws)[: len(pairs)])
    if sweep.full or (tabular and not plan.deterministic):
        return
    archive = Archive.empty(legal.size, sizes.shape.draws)
    archive.add(draws, pairs, sizes.shape.draws)
    tally = bench.tally(layer, legal, archive, params)
    sampler = bench.sampler("verify", layer, states, params, plan.sites, sizes.chunk)
    most = affordable(bench, len(pairs), bench.sim.horizon - layer, 0.8)
    race(tally, sampler, min(plan.least, most), most, sweep.tolerance)
    actions = np.asarray(_act(bench.sim, bench.policies, sweep.policies[layer], pad(states, sizes.tested)))[
        : len(first)
    ]
    gaps, errors = tally.gaps(actions)
    sweep.shortfall += float(weights @ tally.loss(actions))
    sweep.clear_shortfall += float(weights @ np.maximum(-gaps - 4 * errors, 0).max(1))


def audit(bench: Bench, sweep: Round, layer: int) -> None:
    """Draw a layer's pairs again before trusting that one draw each was enough."""
    here = sweep.layers[layer]
    pairs, chunk = np.flatnonzero(here.legal), bench.sizes.shape.chunk
    if here.outcomes is not None:
        steps = sum(-(-int(x.legal.sum()) // chunk) * chunk for x in sweep.layers)
        allowance = _AUDIT_STEPS * (1 - sum(int(x.legal.sum()) for x in sweep.layers) / _AUDIT_PAIRS)
        for _ in range(int(np.clip(min(allowance, bench.ledger.max_steps / 4) // steps, 1, 512))):
            sweep.noisy |= varies(
                bench, bench.expand("verify", layer, here.states, pairs), here.outcomes[pairs]
            )
