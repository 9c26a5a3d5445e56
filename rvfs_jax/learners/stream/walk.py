"""The walk: each walker takes `length` steps by the actor, and starts again whenever its episode ends.

Walkers come as twins, in neighbouring slots. Twins draw on the same keys, and begin at the same start when
they begin together, but each chooses its own actions.
"""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from rvfs_jax.kernels.backup import draw_shared
from rvfs_jax.learners.stream.config import Config
from rvfs_jax.policies.actor import Actor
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
        states = jax.vmap(sim.init)(jax.random.split(key, count))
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


class Steps(NamedTuple):
    """`[T, W]` draws."""

    observation: Observation
    layer: Array
    legal: Array  # [T, W, A]
    action: Array
    log_chance: Array  # of that action
    value: Array
    reward: Array
    ended: Array
    whole: Array  # it ended an episode that began at a fresh start
    earned: Array  # the episode's return so far
    fault: Array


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
    streams = streams_of(config)

    def look(walkers: Walkers) -> tuple[Observation, Array, Array, Array]:
        observation, legal = jax.vmap(lambda x: (sim.observe(x), sim.legal(x)))(walkers.state)
        return (
            observation,
            legal,
            *jax.vmap(actor.heads, (None, 0, 0, 0))(params, observation, walkers.layer, legal),
        )

    def step(carry: tuple[Walkers, Starts], drawn: tuple[Array, ...]) -> tuple[tuple[Walkers, Starts], Steps]:
        (walkers, starts), (moving, starting, noise) = carry, drawn
        observation, legal, value, logits = look(walkers)
        action = (logits + noise).argmax(1).astype(jnp.int32)
        moved = draw_shared(moving, sim, walkers.state, action, streams)
        reward = jnp.where(moved.fault == 0, moved.reward, 0)
        ended = ~moved.live | (moved.fault != 0) | (walkers.layer + 1 >= sim.horizon)
        after = Walkers(moved.state, walkers.layer + 1, walkers.fresh, walkers.earned + reward)
        starts, fresh = starts.hand_out(starting, sim, ended & ~sent, streams)
        chosen = observation, walkers.layer, legal, action, logits[jnp.arange(len(action)), action], value
        row = Steps(*chosen, reward, ended, ended & walkers.fresh, after.earned, moved.fault)
        return (select(ended, select(sent, on_paths, fresh), after), starts), row

    moving, starting, acting = jax.random.split(key, 3)
    noise = jax.random.gumbel(acting, (config.length, config.walkers, sim.num_actions), jnp.float32)
    drawn = jax.random.split(moving, config.length), jax.random.split(starting, config.length), noise
    (walkers, starts), steps = jax.lax.scan(step, (walkers, starts), drawn)
    return walkers, starts, steps, look(walkers)[2]
