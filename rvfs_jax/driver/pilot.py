"""A first look at a simulator: how noisy it is, and which kind of class can see through the noise."""

from __future__ import annotations

import functools
import math
from typing import TypedDict

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rvfs_jax.driver import probe, subspace
from rvfs_jax.driver.base import Ledger
from rvfs_jax.driver.compiling import Program
from rvfs_jax.features import fingerprint
from rvfs_jax.kernels import draw_shared
from rvfs_jax.kernels.keys import forks
from rvfs_jax.policies.base import observation_spec
from rvfs_jax.protocol import Fault, Simulator, State
from rvfs_jax.pytrees import take
from rvfs_jax.values.whitening import noise_floor

DRAWS = 4
"""Draws for each pair when noise has to be told from signal."""

CLEAR, VISIBLE = 7.2, 3.0
"""The contrast at which distances can be relied on at every layer, and at which they show anything."""

LOW_DIMENSION = 6
"""Up to this many coordinates, distances tell states apart with no whitening."""

_WALK_STEPS = 256
"""Random episodes go on until about this many steps are made, and at least one batch is played."""

_TWINS_IF_WHOLE, _TWINS_IF_REAL, _TWINS_AT_LEAST = 0.1, 0.7, 0.04
"""The share of equal twins that shows observations to repeat. Real noise leaves twins equal too, wherever an
action does nothing, so whole numbers need less proof. The last is what a second look still asks for."""

_SEEN_ONCE = 0.25
"""On a second look, observations repeat if less than this share of the draws was seen only once."""


class Pilot(TypedDict):
    """What a few random episodes, and then every action from some start states, have shown."""

    deterministic: bool  # a pair always gave the same reward and observation
    fixed_start: bool
    exact: bool  # observations repeat, so equal ones can be merged
    whole: bool  # observations hold whole numbers only
    random_return: float
    lowest: float  # of the returns seen so far, here and in later rounds
    highest: float
    moves: bool  # under the same random numbers, actions lead to different observations
    contrast: float  # how far the most distinct pair stands out in distance, in deviations of the noise
    linear_signal: bool  # some direction's mean differs between pairs
    rare: bool  # its randomness showed only later, so its outcomes may be rare ones
    hidden: bool  # the observation has proved to hide state
    basis: np.ndarray | None  # [d, k]: directions that actions move, in which the contrast is clear


def dimension(ledger: Ledger, sim: Simulator) -> int:
    """The entries of an observation."""
    return sum(math.prod(shape) for shape, _ in observation_spec(ledger.key, sim))


def span(pilot: Pilot) -> float:
    return pilot["highest"] - pilot["lowest"]


def describe(pilot: Pilot) -> str:
    if pilot["deterministic"]:
        return "the simulator looks deterministic"
    if pilot["exact"]:
        return "the simulator is random and its observations repeat"
    sign = f"{'a' if pilot['linear_signal'] else 'no'} linear direction shows it"
    if pilot["basis"] is not None:
        sign = "actions move only {1} of their {0} directions".format(*pilot["basis"].shape)
    apart = f"states lie {pilot['contrast']:.1f} deviations of noise apart"
    return f"observations seldom repeat, {apart}, and {sign}"


def run_pilot(ledger: Ledger, sim: Simulator, dimension: int) -> Pilot:
    """Play random episodes that draw each step twice and, if observations are noisy, look closer."""
    walk = _walk(
        ledger, sim, int(np.clip(min(_WALK_STEPS, ledger.remaining // 20) // (2 * sim.horizon), 4, 64))
    )
    same = (walk["prints"][:, :, 0] == walk["prints"][:, :, 1]).all(-1)
    returns, both_live = walk["rewards"][..., 0].sum(0, dtype=np.float64), walk["live"].all(-1)
    steady = all((x[..., 0] == x[..., 1]).all() for x in (walk["rewards"], walk["live"]))
    twins, whole = same[both_live].mean() if both_live.sum() >= 16 else None, bool(walk["whole"].all())
    repeats = twins is not None and twins > (_TWINS_IF_WHOLE if whole else _TWINS_IF_REAL)
    pilot = Pilot(
        deterministic=bool(same.all() and steady),
        fixed_start=probe.all_equal(probe.starts(ledger, sim, probe.BATCH).states),
        exact=bool(same.all() or repeats),
        whole=whole,
        random_return=float(returns.mean()),
        lowest=float(returns.min()),
        highest=float(returns.max()),
        moves=True,
        contrast=0.0,
        linear_signal=False,
        rare=False,
        hidden=False,
        basis=None,
    )
    if not pilot["exact"]:
        once = look_closer(pilot, ledger, sim, dimension)
        pilot["exact"] = once < _SEEN_ONCE and (twins is None or bool(twins > _TWINS_AT_LEAST))
    return pilot


def look_closer(pilot: Pilot, ledger: Ledger, sim: Simulator, dimension: int) -> float:
    """Fill in what tells the classes apart, for about `8 * dimension` steps at the first layer.

    Returns the share of the draws that were seen only once.
    """
    wanted = max(2 * dimension if dimension <= probe.MAX_WHITENED else 0, 8 * sim.num_actions, 96)
    pairs = np.arange(min(wanted, 4096, ledger.remaining // (8 * DRAWS) + 2)).repeat(DRAWS)
    here = take(probe.starts(ledger, sim, pairs[-1] // sim.num_actions + 1), pairs // sim.num_actions)
    fan = probe.step(ledger, sim, 0, here.states, probe.nth_actions(here.legal, pairs))

    one, group = take(here, np.zeros(2 * probe.BATCH, int)), probe.BATCH // 2
    shared = probe.step(
        ledger, sim, 0, one.states, probe.nth_actions(one.legal, np.arange(len(one.legal))), group
    )
    groups = zip(shared.names.reshape(-1, group), shared.live.reshape(-1, group), strict=True)
    pilot["moves"] = any(len(set(names[live])) > 1 for names, live in groups)

    counts = np.unique(fan.names[fan.live], return_counts=True)[1]
    once = float((counts == 1).sum() / max(counts.sum(), 1))
    x = fan.features.reshape(len(pairs) // DRAWS, DRAWS, -1)[fan.live.reshape(-1, DRAWS).all(1)].astype(
        np.float64
    )
    if len(x) >= 4:
        pilot["contrast"], pilot["linear_signal"] = _contrast(x), _linear_signal(_scaled(x))
        hidden = pilot["contrast"] < CLEAR and LOW_DIMENSION < dimension <= probe.MAX_WHITENED
        if hidden and once >= _SEEN_ONCE and pilot["moves"] and ledger.remaining > 8 * subspace.MOST_STEPS:
            pilot["basis"] = _clearest(subspace.controlled(ledger, sim), x)
    return once


def _clearest(basis: np.ndarray | None, x: np.ndarray) -> np.ndarray | None:
    """`basis` or, if noise leaks into it, Fisher's discriminant for it; None if neither shows the states."""
    if basis is None:
        return None
    if _contrast(x @ basis) < 2 * CLEAR:
        noise = (x - x.mean(1, keepdims=True)).reshape(-1, x.shape[2])
        covariance = noise.T @ noise
        ridge = np.diag(1e-6 * np.diag(covariance) + 1e-12 * covariance.trace() + 1e-300)
        fisher = np.linalg.solve(covariance + ridge, basis)
        basis = max(basis, fisher / np.linalg.norm(fisher, axis=0), key=lambda b: _contrast(x @ b))
    return basis.astype(np.float32) if _contrast(x @ basis) >= 2 * CLEAR else None


def _scaled(x: np.ndarray) -> np.ndarray:
    extent = np.ptp(x, axis=(0, 1))
    return (x - x.mean((0, 1)))[..., extent > 0] / extent[extent > 0]


def _contrast(x: np.ndarray) -> float:
    """From `[P, n, d]`: the spread, over pairs, of the distance to the draws of one pair, or of two.

    One pair may be the odd one out, and two may cover every state that there is.
    """
    scaled = _scaled(x)
    return max(_contrast_from(scaled, count) for count in (1, 2))


def _contrast_from(x: np.ndarray, count: int) -> float:
    reference, rest = x[:count].reshape(count * DRAWS, -1), x[count:]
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


def _walk(ledger: Ledger, sim: Simulator, episodes: int) -> dict[str, np.ndarray]:
    episodes = sim.round_up(episodes)
    ledger.spend("pilot", 2 * episodes * sim.horizon, sim.horizon)
    found = jax.device_get(_twin_episodes(ledger.next_key(), sim, episodes))
    Fault.check_layers(found["faults"], found["glimpses"])
    return found


@functools.partial(Program, brief=True, static_argnames="batch")
def _twin_episodes(key: Array, sim: Simulator, batch: int) -> dict[str, Array]:
    starting, moving, acting = forks(key, 3)
    twice = np.arange(2 * batch) // 2

    def layer(states: State, randomness: tuple[Array, Array]) -> tuple[State, dict[str, Array]]:
        drawing, noise = randomness
        actions = (jax.vmap(sim.legal)(states) + noise).argmax(1)
        moved = draw_shared(drawing, sim, take(states, twice), actions[twice], jnp.arange(2 * batch))
        found = {
            "prints": jax.vmap(fingerprint)(moved.observation).reshape(batch, 2, 2),
            "rewards": moved.reward.reshape(batch, 2),
            "live": moved.live.reshape(batch, 2),
            "faults": moved.fault.max(),
            "glimpses": sim.glimpse(take(states, moved.fault.argmax() // 2)),
            "whole": jnp.array(
                [
                    (x == x // 1).all()
                    for x in jax.tree.leaves(moved.observation)
                    if jnp.issubdtype(x.dtype, jnp.floating)
                ]
            ),
        }
        return take(moved.state, slice(None, None, 2)), found

    states = jax.vmap(sim.init)(forks(starting, batch))
    noise = jax.random.uniform(acting, (sim.horizon, batch, sim.num_actions), jnp.float32)
    return jax.lax.scan(layer, states, (forks(moving, sim.horizon), noise))[1]
