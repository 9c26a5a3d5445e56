"""Would a policy gain by memory? It may if, on its own episodes, the past predicts what the present does not.

The return, and features of the past, are each regressed on features of the present. What is left of the
return is then regressed on what is left of the past (Robinson 1988). Every fit is judged on other episodes.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.signal
from jax import Array

from rvfs_jax.compiling import Program
from rvfs_jax.features import flatten
from rvfs_jax.kernels.rollout import play
from rvfs_jax.ledger import Ledger
from rvfs_jax.policies.base import Policy, observation_size
from rvfs_jax.protocol import Simulator
from rvfs_jax.pytrees import Bundle, nbytes
from rvfs_jax.scores import Score

PHASE = "hindsight"

WARNING = (
    "The observation may hide state: on the policy's own episodes, the past predicts the return better than "
    "the present does. If so, a policy with memory may return more: set Stream(recurrent=True) "
    "(--recurrent), or add what is missing to observe."
)

_MOST_ENTRIES = 1024
"""Of an observation. A wider one would have to be cut, and the past would then stand in for what was."""

_ENDLESS_STEPS = 200
_LEAST_EPISODES = 16
_MOST_ROWS = 20_000
_FOLDS = 4

_DISCOUNTS = 0.8, 0.98
_DECAYS = 0.0, 0.5, 0.8, 0.95
_LAGS = 1, 2, 3, 4
_COMPONENTS = 8
"""The past is read as these averages and lags of the observation's chief components, and of the actions."""

_RANDOM_FEATURES = 256
_RIDGES = np.geomspace(1e-4, 10, 6)

_ERRORS = 3.5
_LEAST_SHARE = 0.005
"""The past must explain this share of the return's variance, and lie so many standard errors above 0."""

_MISFIT = 0.012
"""Nor does it count up to this share of what the present explains: a fit to that misses a little, which the
past can make up for even where nothing is hidden."""


Rows = tuple[np.ndarray, np.ndarray]
"""The layer and the episode of each of `[N]` steps."""


class Played(NamedTuple):
    """`[H, episodes]` steps."""

    readings: Any  # [H, episodes, d]
    actions: Any  # [H, episodes, k]
    values: Any  # the policy's, or 0
    rewards: Any
    live: Any


@functools.partial(Program, static_argnames="batch", brief=True)
def _play(key: Array, sim: Simulator, policy: Bundle[Policy], batch: int) -> tuple[Played, Array]:
    episodes = play(key, sim, policy, batch, kept=batch)
    rows = episodes.kept
    carry = policy.value.initial_carry()

    def read(state: Any, action: Array, layer: Array) -> tuple[Array, Array, Array]:
        observation = sim.observe(state)
        value = policy.value.value_of(carry, observation, layer, sim.legal(state))
        taken = sim.actions.encoded(sim.actions.sample_of(action, sim.bounds))
        return flatten(observation), taken, jnp.float32(0) if value is None else value

    seen = jax.vmap(jax.vmap(read, (0, 0, None)))(rows.states, rows.actions, jnp.arange(sim.horizon))
    return Played(*seen, rows.rewards, rows.live), episodes.layers


def past_predicts(ledger: Ledger, sim: Simulator, policy: Policy, steps: int, memory: int) -> bool:
    """The test, within `steps`. False if they pay for too few episodes."""
    sim = sim.lasting(_ENDLESS_STEPS)
    steps = min(steps, ledger.remaining)
    room = memory // (8 * nbytes(jax.eval_shape(Simulator.init, sim, ledger.key)) + 1)
    batch = min(steps // 4, room) // (sim.horizon * sim.num_devices) * sim.num_devices
    if 4 * batch < _LEAST_EPISODES or observation_size(ledger.key, sim) + sim.num_actions > _MOST_ENTRIES:
        return False
    batches = []
    for _ in range(4):
        played, layers = jax.device_get(_play(ledger.next_key(), sim, Bundle(policy), batch))
        ledger.spend(PHASE, batch * int(layers), int(layers))
        batches.append(played)
    played = jax.tree.map(lambda *parts: np.concatenate(parts, 1), *batches)
    return is_shown(ledger.next_rng(), played)


def _standard(x: np.ndarray, live: np.ndarray) -> np.ndarray:
    x = np.nan_to_num(x.astype(np.float64), posinf=0, neginf=0)
    deviation = x[live].std(0)
    return ((x - x[live].mean(0)) / np.where(deviation > 0, deviation, 1)).clip(-5, 5) * live[..., None]


def _components(x: np.ndarray, live: np.ndarray) -> np.ndarray:
    axes = np.linalg.eigh(x[live].T @ x[live])[1]
    return x @ axes[:, -_COMPONENTS:]


def _lagged(x: np.ndarray, lag: int) -> np.ndarray:
    return np.pad(x, ((lag, 0), (0, 0), (0, 0)))[: len(x)]


def _random_features(rng: np.random.Generator, x: np.ndarray) -> np.ndarray:
    """Of `[N, n]` standardised rows. Each reads about three entries."""
    shape = x.shape[1], _RANDOM_FEATURES
    weights = rng.normal(size=shape) * (rng.random(shape) < 3 / x.shape[1])
    return np.maximum(x @ weights / 3**0.5 + rng.normal(size=_RANDOM_FEATURES) / 2, 0)


def _held_out_errors(inputs: np.ndarray, targets: np.ndarray, folds: np.ndarray) -> np.ndarray:
    """`[N, m]`: of ridge regressions on the other folds, at the ridge that suits each column best."""
    inputs = inputs - inputs.mean(0)
    errors = np.zeros((len(_RIDGES), *targets.shape), np.float32)
    whole = inputs.T @ inputs
    for fold in range(_FOLDS):
        held = folds == fold
        centred = targets - targets[~held].mean(0)
        spectrum, axes = np.linalg.eigh(whole - inputs[held].T @ inputs[held])
        moments = axes.T @ (inputs[~held].T @ centred[~held])
        turned = inputs[held] @ axes
        for index, ridge in enumerate(_RIDGES * len(inputs)):
            errors[index, held] = centred[held] - turned @ (moments / (spectrum + ridge)[:, None])
    return np.take_along_axis(errors, (errors**2).sum(1).argmin(0)[None, None], 0)[0].astype(np.float64)


def _features(rng: np.random.Generator, played: Played, rows: Rows) -> tuple[np.ndarray, list[np.ndarray]]:
    """Of the present, and three views of the past: its averages, some of its steps, and the last move."""
    live = played.live
    layers, _ = rows
    time = np.broadcast_to(np.arange(len(live))[:, None], live.shape)
    readings = _standard(played.readings, live)
    actions = _standard(played.actions, live)
    clock = _standard(np.stack([time, played.values], -1), live)
    chief = _components(readings, live)
    both = np.concatenate([chief, _components(actions, live)], -1)

    def joined(*parts: np.ndarray) -> np.ndarray:
        return np.concatenate([part[rows] for part in parts], 1)

    hats = np.maximum(1 - np.abs(16 * layers[:, None] / (layers.max() + 1) - np.arange(17)), 0)
    now = joined(readings, actions, clock)
    present = now, hats, _random_features(rng, now), _random_features(rng, joined(both, clock))

    has_past = (time > 0)[..., None]
    averages = joined(*(_lagged(scipy.signal.lfilter([1 - x], [1, -x], both, 0), 1) for x in _DECAYS))
    steps = joined(*(_lagged(both, lag) for lag in _LAGS), chief[:1] * has_past)
    move = _standard((chief - _lagged(chief, 1)) * has_past, live)
    return np.concatenate(present, 1), [averages, steps, _random_features(rng, joined(chief, move))]


def _returns(played: Played, rows: Rows) -> np.ndarray:
    """`[N, m]`: those that vary, less each layer's mean, and of variance 1."""
    layers, _ = rows
    backward = np.where(played.live, played.rewards, 0).astype(np.float64)[::-1]
    returns = np.stack([scipy.signal.lfilter([1], [1, -x], backward, 0)[::-1][rows] for x in _DISCOUNTS], 1)
    means = np.stack([np.bincount(layers, x) for x in returns.T], 1) / np.bincount(layers).clip(1)[:, None]
    centred = returns - means[layers]
    varies = centred.std(0) > 1e-5 * np.abs(returns).max(0)
    return centred[:, varies] / centred.std(0)[varies]


def is_shown(rng: np.random.Generator, played: Played) -> bool:
    """Whether some view of the past explains enough of some return."""
    layers, episodes = np.nonzero(played.live)
    totals = np.where(played.live, played.rewards, 0).sum(0)
    if len(np.unique(episodes[layers > 0])) < _LEAST_EPISODES or not np.ptp(totals):
        return False
    chosen = rng.permutation(len(layers))[:_MOST_ROWS]
    rows = layers[chosen], episodes[chosen]
    episodes = episodes[chosen]
    if not (returns := _returns(played, rows)).size:
        return False
    present, views = _features(rng, played, rows)
    folds = episodes % _FOLDS
    left = _held_out_errors(present, np.concatenate([returns, *views], 1), folds)
    before, *unforeseen = np.split(left, np.cumsum([x.shape[1] for x in (returns, *views[:-1])]), 1)
    least_shares = np.maximum(_LEAST_SHARE, _MISFIT * (1 - (before**2).mean(0)))
    count = played.live.shape[1]
    for view in unforeseen:
        explained = before**2 - _held_out_errors(view, before, folds) ** 2
        for by_row, least in zip(explained.T, least_shares, strict=True):
            share = Score.of(np.bincount(episodes, by_row, count) * count / len(episodes))
            if share.mean > max(least, _ERRORS * share.stderr):
                return True
    return False
