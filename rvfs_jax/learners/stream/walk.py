"""The walk: each walker takes `length` steps by the actor, and starts again whenever its episode ends.

Walkers come as twins, in neighbouring slots. Twins draw on the same keys, and begin at the same start when
they begin together, but each chooses its own actions. Where an action has parts, some walkers also have a
rival at each step: the same state and key, with one part changed.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from rvfs_jax.actions import Actions
from rvfs_jax.kernels import sampling
from rvfs_jax.kernels.backup import draw_shared
from rvfs_jax.kernels.keys import forks
from rvfs_jax.learners.stream.config import Config
from rvfs_jax.policies.actor import Actor, Heads
from rvfs_jax.policies.trunk import Params
from rvfs_jax.protocol import Observation, Simulator, State, all_finite
from rvfs_jax.pytrees import select, take


class Walkers(NamedTuple):
    """`[W]` episodes under way."""

    state: State
    layer: Array  # int32
    fresh: Array  # bool: it began at a fresh start, and not on a path
    earned: Array  # float32

    @staticmethod
    def at(states: State, layers: Array, fresh: bool) -> Walkers:
        return Walkers(states, layers, jnp.full(len(layers), fresh), jnp.zeros(len(layers), jnp.float32))


class Starts(NamedTuple):
    """`[W]` fresh starts. They are drawn anew only once used up, since a start may cost many steps' time."""

    state: State
    used: Array  # [] int32
    fault: Array  # [] bool: some start has had an observation that is not finite

    @staticmethod
    def draw(key: Array, sim: Simulator, count: int, fault: Array) -> Starts:
        states = jax.vmap(sim.init)(forks(key, count))
        finite = jax.vmap(lambda x: all_finite(sim.observe(x)))(states)
        states = take(states, jnp.where(finite, jnp.arange(count), finite.argmax()))
        return Starts(states, jnp.int32(0), fault | ~finite.all())

    def hand_out(self, key: Array, sim: Simulator, asks: Array, streams: Array) -> tuple[Starts, Walkers]:
        """A start for each walker that `asks [W]`, and the same one for neighbours on one stream."""
        follows = jnp.roll(asks, 1) & (jnp.roll(streams, 1) == streams)
        turns = jnp.cumsum(asks & ~follows, dtype=jnp.int32)
        starts = jax.lax.cond(
            self.used + turns[-1] > len(asks),
            lambda: Starts.draw(key, sim, len(asks), self.fault),
            lambda: self,
        )
        walkers = Walkers.at(take(starts.state, starts.used + turns - 1), jnp.zeros_like(turns), fresh=True)
        return starts._replace(used=starts.used + turns[-1]), walkers


class Rivals(NamedTuple):
    """`[T, R]` draws beside those of the first `R` walkers."""

    flag: Array  # the choice that took the place of the walker's own, in its part
    weight: Array  # the chance that the actor would have made some other choice there
    log_chance: Array  # that its choice had
    backup: Array  # its reward, and the discounted value of where it led


class Steps(NamedTuple):
    """`[T, W]` draws."""

    observation: Observation
    layer: Array
    legal: Array  # [T, W, A]
    action: Array  # as it was picked: see `kernels.sampling`
    log_chances: Array  # [T, W, P]: of each of its parts
    value: Array
    reward: Array
    ended: Array
    whole: Array  # it ended an episode that began at a fresh start
    earned: Array  # the episode's return so far
    fault: Array
    rivals: Rivals | None


def _rival(kind: Actions, law: Array, picked: Array, noise: Array) -> tuple[Array, ...]:
    """The action with another choice in one part, and the first fields of `Rivals`. `noise` is Gumbel."""
    mine = kind.chosen(picked)
    elsewhere = kind.by_part(jnp.exp(law) * ~mine, 0).sum(1)
    # Parts take equal turns, however sure the actor is of each.
    turns = law - jnp.log(jnp.maximum(elsewhere, 1e-30))[kind.owners]
    flag = jnp.where(mine, -1e8, turns + noise).argmax()
    part = jnp.asarray(kind.owners)[flag]
    changed = jnp.where(jnp.arange(len(picked)) == part, flag - kind.offsets, picked).astype(jnp.int32)
    return changed, flag, elsewhere[part] * (elsewhere > 1e-30).mean(), law[flag]


def streams_of(config: Config) -> Array:
    """`[W]`: walkers of one number are twins."""
    return jnp.arange(config.walkers, dtype=jnp.int32) // (1 + config.shared_key)


def walk(
    key: Array,
    sim: Simulator,
    config: Config,
    actor: Actor,
    params: Params,
    walkers: Walkers,
    starts: Starts,
    on_paths: Walkers,
    sent: Array,
) -> tuple[Walkers, Starts, Steps, Array]:
    """A walker that `sent [W]` marks starts again from its row of `on_paths`. Also gives the last values."""
    streams, kind, count = streams_of(config), sim.actions, config.rivals

    def look(states: State, layers: Array) -> tuple[Observation, Array, Heads]:
        observation, legal = jax.vmap(lambda x: (sim.observe(x), sim.legal(x)))(states)
        return observation, legal, jax.vmap(actor.heads, (None, 0, 0, 0))(params, observation, layers, legal)

    def step(carry: tuple[Walkers, Starts], drawn: tuple[Array, ...]) -> tuple[tuple[Walkers, Starts], Steps]:
        (walkers, starts), (moving, starting, noise) = carry, drawn
        observation, legal, heads = look(walkers.state, walkers.layer)
        picked = jax.vmap(functools.partial(sampling.pick, kind))(heads.law, noise[count:])
        pairs, rivals = (walkers.state, sampling.as_action(picked, sim.bounds), streams), None
        if count:
            others, *rest = jax.vmap(functools.partial(_rival, kind))(
                *take((heads.law, picked, noise), slice(count))
            )
            beside = take(walkers.state, slice(count)), others, streams[:count]
            pairs = jax.tree.map(lambda *both: jnp.concatenate(both), pairs, beside)
        moved = draw_shared(moving, sim, *pairs)
        moved = moved._replace(reward=jnp.where(moved.fault == 0, moved.reward, 0))
        if count:
            rival, moved = take(moved, slice(config.walkers, None)), take(moved, slice(config.walkers))
            layers = walkers.layer[:count] + 1
            lasts = rival.live & (rival.fault == 0) & ((layers < sim.horizon) | sim.endless)
            ahead = jnp.where(lasts, params["discount"] * look(rival.state, layers)[2].value, 0)
            # With no end, a terminal state leads to a start that no rival draws.
            rivals = Rivals(rest[0], rest[1] * (lasts | (not sim.endless)), rest[2], rival.reward + ahead)
            moved = moved._replace(fault=moved.fault.at[:count].max(rival.fault))
        ended = ~moved.live | (moved.fault != 0) | ((walkers.layer + 1 >= sim.horizon) & (not sim.endless))
        after = Walkers(moved.state, walkers.layer + 1, walkers.fresh, walkers.earned + moved.reward)
        starts, fresh = starts.hand_out(starting, sim, ended & ~sent, streams)
        chances = jax.vmap(functools.partial(sampling.log_chances, kind))(heads.law, picked)
        chosen = observation, walkers.layer, legal, picked, chances, heads.value
        row = Steps(*chosen, moved.reward, ended, ended & walkers.fresh, after.earned, moved.fault, rivals)
        return (select(ended, select(sent, on_paths, fresh), after), starts), row

    moving, starting, acting = forks(key, 3)
    noise = sampling.noise(acting, kind, config.length, config.walkers + count)
    drawn = forks(moving, config.length), forks(starting, config.length), noise
    (walkers, starts), steps = jax.lax.scan(step, (walkers, starts), drawn)
    return walkers, starts, steps, look(walkers.state, walkers.layer)[2].value
