"""A first look at a simulator: how noisy it is, and which kind of class can see through the noise."""

from __future__ import annotations

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rvfs_jax.algorithms.base import Ledger
from rvfs_jax.features import fingerprint, flatten
from rvfs_jax.protocol import Fault, Simulator, State
from rvfs_jax.pytrees import storable, take
from rvfs_jax.values.whitening import noise_floor

DRAWS = 4
"""Draws for each pair when noise has to be told from signal."""

_SHARED = 16

MAX_WHITENED = 2048
"""The default tries no covariance matrix wider than this."""


@storable
@dataclasses.dataclass
class Pilot:
    """What a few random episodes, and then every action from some start states, have shown."""

    deterministic: bool  # a pair always gave the same reward and observation
    fixed_start: bool
    exact: bool  # observations repeat, so equal ones can be merged
    whole: bool  # observations hold whole numbers only
    random_return: float
    lowest: float  # of the returns seen so far, here and in later rounds
    highest: float
    moves: bool = True  # under the same random numbers, actions lead to different observations
    contrast: float = 0.0  # how far the most distinct pair stands out in distance, in deviations of the noise
    linear_signal: bool = False  # some direction's mean differs between pairs
    rare: bool = False  # its randomness showed only later, so its outcomes may be rare ones

    @property
    def span(self) -> float:
        return self.highest - self.lowest

    def describe(self) -> str:
        if self.deterministic:
            return "the simulator looks deterministic"
        if self.exact:
            return "the simulator is random and its observations repeat"
        linear = "a" if self.linear_signal else "no"
        return (
            f"observations do not repeat, states lie {self.contrast:.1f} deviations of noise apart, "
            f"and {linear} linear direction shows it"
        )


def _uniform(key: Array, sim: Simulator, state: State) -> Array:
    legal = sim.legal(state)
    return (jnp.cumsum(legal) <= jax.random.uniform(key) * legal.sum()).sum(dtype=jnp.int32)


@functools.partial(jax.jit, static_argnames="batch")
def _walk(key: Array, sim: Simulator, batch: int) -> dict[str, Array]:
    """Random episodes in which every step is drawn twice."""
    starting, moving = jax.random.split(key)
    states = jax.vmap(sim.init)(jax.random.split(starting, batch))

    def layer(states: State, key: Array) -> tuple[State, dict[str, Array]]:
        keys = jax.random.split(key, 3 * batch)
        actions = jax.vmap(_uniform, (0, None, 0))(keys[:batch], sim, states)
        twice = np.arange(2 * batch) // 2
        moved = sim.map(sim.step, keys[batch:], take(states, twice), actions[twice])
        found = {
            "prints": jax.vmap(fingerprint)(moved.observation).reshape(batch, 2, 2),
            "rewards": moved.reward.reshape(batch, 2),
            "live": moved.live.reshape(batch, 2),
            "faults": moved.fault.max(),
            "whole": jnp.array(
                [(x == x // 1).all() for x in jax.tree.leaves(moved.observation) if x.dtype != bool]
            ),
        }
        return take(moved.state, slice(None, None, 2)), found

    found = jax.lax.scan(layer, states, jax.random.split(moving, sim.horizon))[1]
    return {**found, "starts": jax.vmap(lambda x: fingerprint(sim.observe(x)))(states)}


@functools.partial(jax.jit, static_argnames="pairs")
def _fan(key: Array, sim: Simulator, pairs: int) -> dict[str, Array]:
    """`DRAWS` draws for each of `pairs` pairs, which go through the actions of one start state after another.

    The last few pairs repeat one state and one set of random numbers, under different actions.
    """
    starting, moving = jax.random.split(key)

    def one(item: Array) -> dict[str, Array]:
        pair, draw = jnp.divmod(item, DRAWS)
        shared = pair >= pairs - _SHARED
        state = sim.init(jax.random.fold_in(starting, jnp.where(shared, 0, pair // sim.num_actions)))
        legal = sim.legal(state)
        action = (jnp.cumsum(legal) <= pair % legal.sum()).sum(dtype=jnp.int32)
        moved = sim.step(
            jax.random.fold_in(moving, jnp.where(shared, pairs * DRAWS + draw, item)), state, action
        )
        seen = moved.observation
        return {
            "features": flatten(seen, sketch=_too_wide(seen)),
            "prints": fingerprint(seen),
            "live": moved.live,
            "faults": moved.fault,
        }

    return sim.map(one, jnp.arange(pairs * DRAWS, dtype=jnp.int32))


def _too_wide(observation: State) -> bool:
    return sum(leaf.size for leaf in jax.tree.leaves(observation)) > MAX_WHITENED


def run_pilot(ledger: Ledger, sim: Simulator, dimension: int) -> Pilot:
    """Spend a few steps on each layer and, if observations are noisy, about `8 * dimension` on the first."""
    batch = sim.round_up(int(np.clip(min(128, ledger.remaining // 40) // sim.horizon, 4, 64)))
    ledger.spend("pilot", 2 * batch * sim.horizon)
    walk = jax.device_get(_walk(ledger.next_key(), sim, batch))
    Fault.check_layers(walk["faults"])
    same = (walk["prints"][:, :, 0] == walk["prints"][:, :, 1]).all(-1)
    returns, both_live = walk["rewards"][..., 0].sum(0, dtype=np.float64), walk["live"].all(-1)
    steady = all((x[..., 0] == x[..., 1]).all() for x in (walk["rewards"], walk["live"]))
    # Continuous noise leaves twins equal too, wherever an action does nothing. Whole numbers need less proof.
    twins = same[both_live].mean() if both_live.sum() >= 16 else None
    repeats = twins is not None and twins > (0.1 if walk["whole"].all() else 0.7)
    pilot = Pilot(
        deterministic=bool(same.all() and steady),
        fixed_start=bool((walk["starts"] == walk["starts"][0]).all()),
        exact=bool(same.all() or repeats),
        whole=bool(walk["whole"].all()),
        random_return=float(returns.mean()),
        lowest=float(returns.min()),
        highest=float(returns.max()),
    )
    if not pilot.exact:
        pilot.exact = look_closer(pilot, ledger, sim, dimension) < 0.25 and (twins is None or twins > 0.04)
    return pilot


def look_closer(pilot: Pilot, ledger: Ledger, sim: Simulator, dimension: int) -> float:
    """Fill in what tells the classes apart. Returns the share of the draws that were seen only once."""
    wanted = max(2 * dimension if dimension <= MAX_WHITENED else 0, 8 * sim.num_actions, 96)
    pairs = sim.round_up(min(wanted, 4096, ledger.remaining // (8 * DRAWS) + 2) + _SHARED)
    ledger.spend("pilot", pairs * DRAWS)
    fan = jax.device_get(_fan(ledger.next_key(), sim, pairs))
    Fault.check(fan["faults"], 0)
    features, prints, live = (fan[name].reshape(pairs, DRAWS, -1) for name in ("features", "prints", "live"))
    shared, alive = prints[-_SHARED:, :, 0], live[-_SHARED:, :, 0]
    pilot.moves = any(len(set(shared[alive[:, j], j])) > 1 for j in range(DRAWS))
    whole = live[:-_SHARED].all((1, 2))
    if whole.sum() >= 4:
        x = features[:-_SHARED][whole].astype(np.float64)
        span = np.ptp(x, axis=(0, 1))
        x = (x - x.mean((0, 1)))[..., span > 0] / span[span > 0]
        pilot.contrast, pilot.linear_signal = _contrast(x), _linear_signal(x)
    counts = np.unique(prints[:-_SHARED][live[:-_SHARED, :, 0]], axis=0, return_counts=True)[1]
    return float((counts == 1).sum() / max(counts.sum(), 1))


def _contrast(x: np.ndarray) -> float:
    """From `[P, n, d]`: the spread, over pairs, of the distance to a few pairs' draws."""
    reference, rest = x[:2].reshape(-1, x.shape[2]), x[2:]
    distances = ((rest**2).sum(2)[..., None] - 2 * rest @ reference.T + (reference**2).sum(1)).min(2)
    means, noise = np.sort(distances.mean(1)), np.sqrt(np.median(distances.var(1, ddof=1)))
    edge = min(1 + len(means) // 100, len(means) - 1)
    return float((means[-1 - edge] - np.median(means[: 1 + len(means) // 2])) / max(noise, 1e-12))


def _linear_signal(x: np.ndarray) -> bool:
    pairs, draws, dimension = x.shape
    if dimension == 0 or dimension + pairs > 0.8 * pairs * draws:
        return False
    flat = x.reshape(-1, dimension)
    root = np.linalg.cholesky(flat.T @ flat / len(flat) + 1e-9 * np.eye(dimension))
    means = np.linalg.solve(root, x.mean(1).T)
    return bool(
        np.linalg.eigvalsh(means @ means.T / pairs)[-1] > noise_floor(dimension, pairs, pairs * draws)
    )
