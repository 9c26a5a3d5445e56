"""The walk: each walker takes `length` steps, and starts again whenever its episode ends.

Each slot has a role for the whole run. For an iteration, the last few slots may instead shadow the first few:
from its leader's state and on its leader's key, a shadow draws a rival action.
"""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rvfs_jax.features import fingerprint
from rvfs_jax.kernels.backup import draw_shared, greedy
from rvfs_jax.learners.stream import trials
from rvfs_jax.learners.stream.config import Config
from rvfs_jax.learners.stream.core import Places
from rvfs_jax.policies.action_values import EXPLORING, ActionValues, Params, contrast
from rvfs_jax.protocol import Observation, Simulator
from rvfs_jax.pytrees import select, take

FRESH, SURPRISING, WIDE = range(3)
"""Where a walker starts."""

_ROLES = "fwsef0s1f2sfwsfe"
"""By slot. `f` starts afresh, `s` at a surprise and `w` at a wide state. `e` starts afresh and seeks width.
A digit plays whole episodes as that candidate of the trials."""

_MEMORY = 32
"""A walker shuns what it has tried at the same observation within this many steps, so it does not circle."""

_TEMPERATURE, _RIVAL_TEMPERATURE, _SOFTNESS = 0.2, 0.5, 0.3
"""In units of the spread of a state's advantages: for acting, for choosing a rival, and for the backup."""

_RANDOMNESS, _WIDE_RANDOMNESS = 0.02, 0.3

_WARM_UP = 0.03
"""The share of a run in which play goes from uniform to the above."""


class Roles(NamedTuple):
    """`[W]`: how each slot behaves."""

    origin: Array
    explores: Array
    candidate: np.ndarray  # -1 for none
    temperature: np.ndarray
    randomness: Array  # the chance of a uniform action

    @staticmethod
    def of(config: Config, exploring: Array) -> Roles:
        """Once `exploring` is false, those who sought width start afresh and follow the policy."""
        role = np.resize(np.array(list(_ROLES)), config.walkers)
        origin = (
            jnp.select([role == "s", exploring & (role == "w")], [SURPRISING, WIDE], FRESH) * config.resets
        )
        candidate = np.array([int(x) if x.isdigit() else -1 for x in role], np.int32)
        # Slots range from a third of these settings to three times them, so that some suit any task.
        ladder = 3 ** (2 * (np.arange(config.walkers) * 0.618 % 1) - 1).astype(np.float32)
        randomness = jnp.where(exploring & (role == "w"), _WIDE_RANDOMNESS * ladder, np.float32(_RANDOMNESS))
        return Roles(
            origin.astype(np.int32), exploring & (role == "e"), candidate, _TEMPERATURE * ladder, randomness
        )


class Walkers(NamedTuple):
    """`[W]` episodes under way."""

    places: Places
    earned: Array  # float32, since the walker last started
    last_reward: Array  # float32
    names: Array  # [W, memory] uint32: fingerprints of the latest observations
    actions: Array  # [W, memory] int32: what was done at each; -1 for nothing

    @staticmethod
    def at(places: Places) -> Walkers:
        zeros, shape = jnp.zeros(len(places.layer), jnp.float32), (len(places.layer), _MEMORY)
        return Walkers(places, zeros, zeros, jnp.zeros(shape, jnp.uint32), jnp.full(shape, -1, jnp.int32))


class Steps(NamedTuple):
    """`[T, W]` draws. A shadow's rows hold its own action and what came of it, and no state of interest."""

    places: Places  # before the step
    observation: Observation
    legal: Array  # [T, W, A]
    action: Array
    estimate: Array  # [T, W, heads]: Q of that action
    value: Array  # [T, W, heads]: V before the step
    reward: Array
    reached: Observation
    next_value: Array  # [T, W, heads]: V of the state reached or, if the episode ended, of the next start
    ended: Array
    earned: Array  # the episode's return so far
    repeated: Array  # the walker has seen this observation lately
    fault: Array


class _View(NamedTuple):
    observation: Observation
    legal: Array
    values: Array  # [W, heads]
    advantages: Array  # [W, heads, A]

    def soft_value(self, softness: Array) -> Array:
        """`[W, heads]`: near the largest Q, with less of the upward bias that noise gives a maximum."""
        legal = self.legal[:, None]
        weights = jax.nn.softmax(contrast(self.advantages, legal) / softness, where=legal)
        return self.values + (weights * self.advantages).sum(2)


def leaders(walkers: int, pairs: Array) -> Array:
    """`[W]`: whom each slot shadows, which is itself if nobody."""
    slots = jnp.arange(walkers, dtype=jnp.int32)
    return jnp.where(slots >= walkers - pairs, walkers - 1 - slots, slots)


def walk(
    key: Array,
    sim: Simulator,
    config: Config,
    network: ActionValues,
    params: Params,
    roles: Roles,
    walkers: Walkers,
    starts: Places,
    pairs: Array,
    progress: Array,
) -> tuple[Walkers, Steps]:
    """`starts [3, P]` are what each kind of walker starts from. `progress` runs from 0 to 1."""
    slots = jnp.arange(config.walkers, dtype=jnp.int32)
    leader, pool = leaders(config.walkers, pairs), starts.layer.shape[1]
    shadow, on_trial = leader != slots, roles.candidate >= 0
    head = jnp.where(on_trial, jnp.array(trials.HEADS, jnp.int32)[roles.candidate], params["head"])
    head = jnp.where(roles.explores, EXPLORING, head)
    dither = jnp.array(trials.DITHERS, jnp.float32)[roles.candidate]
    cooling = 1 - 0.5 * progress
    randomness = jnp.maximum(roles.randomness, 1 - progress / _WARM_UP)
    softness = _SOFTNESS * cooling

    def look(places: Places) -> _View:
        observation, legal = jax.vmap(lambda x: (sim.observe(x), sim.legal(x)))(places.state)
        heads = jax.vmap(network.heads, (None, 0, 0, 0))(params, observation, places.layer, legal)
        return _View(observation, legal, *heads)

    def choose(
        noise: Array, chance: Array, walkers: Walkers, view: _View, name: Array
    ) -> tuple[Array, Array]:
        advantages, layer = view.advantages[slots, head], walkers.places.layer
        seen = (walkers.names == name[:, None]) & (walkers.actions >= 0)
        tried = (seen[:, :, None] & (walkers.actions[:, :, None] == jnp.arange(sim.num_actions))).any(1)
        merit = contrast(advantages, view.legal)
        scores = merit - tried + (cooling * roles.temperature)[:, None] * noise
        scores = select(chance < randomness, noise, scores)
        trial = jax.vmap(network.dithered)(advantages, view.legal, dither, name, layer)
        action = jax.vmap(greedy)(select(jnp.asarray(on_trial), trial, scores), view.legal)
        others = view.legal & (jnp.arange(sim.num_actions) != action[:, None])
        rival = jax.vmap(greedy)(merit[leader] + _RIVAL_TEMPERATURE * noise, others[leader])
        rival = jnp.where(others.any(1)[leader], rival, action[leader])
        return jnp.where(shadow, rival, action), seen.any(1)

    def step(carry: tuple[Walkers, _View, Array], drawn: tuple[Array, ...]) -> tuple[tuple, Steps]:
        (walkers, view, started), (key, noise, chance) = carry, drawn
        name = jax.vmap(fingerprint)(view.observation)[:, 0]
        action, repeated = choose(noise, chance, walkers, view, name)
        here = take(walkers.places, leader)
        moved = draw_shared(key, sim, here.state, action, leader if config.shared_key else slots)
        sound = moved.fault == 0
        reward = jnp.where(sound, moved.reward, 0)
        ended = ~(moved.live & sound) | (here.layer + 1 >= sim.horizon)
        # The same observation with another reward is progress, and no loop.
        actions = select(reward == walkers.last_reward, walkers.actions, jnp.full_like(walkers.actions, -1))
        after = Walkers(
            Places(moved.state, here.layer + 1, here.lineage),
            walkers.earned + reward,
            reward,
            jnp.concatenate([name[:, None], walkers.names[:, :-1]], 1),
            jnp.concatenate([action[:, None], actions[:, :-1]], 1),
        )
        turns = started + jnp.cumsum(ended, dtype=jnp.int32)
        following = select(ended, Walkers.at(take(starts, (roles.origin, turns % pool))), after)
        ahead = look(following.places)
        steps = Steps(
            here,
            view.observation,
            view.legal,
            action,
            view.values[leader] + view.advantages[leader, :, action],
            view.soft_value(softness),
            reward,
            select(sound, moved.observation, ahead.observation),
            ahead.soft_value(softness),
            ended,
            after.earned,
            repeated,
            moved.fault,
        )
        return (following, ahead, turns[-1]), steps

    moving, acting, daring = jax.random.split(key, 3)
    drawn = (
        jax.random.split(moving, config.length),
        jax.random.gumbel(acting, (config.length, config.walkers, sim.num_actions), jnp.float32),
        jax.random.uniform(daring, (config.length, config.walkers), jnp.float32),
    )
    (after, _, _), steps = jax.lax.scan(
        step, (walkers, look(walkers.places), jnp.int32(config.walkers)), drawn
    )
    return select(shadow, walkers, after), steps
