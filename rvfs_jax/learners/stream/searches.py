"""The stream's searches: a fixed number of slots, each of which may borrow some of the batch's rows.

A search begins between two iterations, advances one layer with each call of the simulator, and may last
for several iterations. Its trail keeps the states that it stepped, so its path needs no replay.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rvfs_jax.features import ratio
from rvfs_jax.kernels.beam import Beam, Draws, End, Settings, ancestry, read
from rvfs_jax.kernels.keys import forks
from rvfs_jax.kernels.returns import lambda_returns
from rvfs_jax.learners.stream.carries import Carries, Reading
from rvfs_jax.learners.stream.config import Config
from rvfs_jax.learners.stream.core import Entries
from rvfs_jax.protocol import Simulator, State
from rvfs_jax.pytrees import repeat, select, take


class Plan(NamedTuple):
    """`[S]`: how each slot's search goes about its work."""

    hold: Array  # int32: an index of `Config.holds`
    guided: Array  # bool: it follows the actor and prefers a high return. Otherwise it seeks only novelty.


class Sources(NamedTuple):
    """States to step, with what is remembered at each."""

    state: State
    carries: Carries
    reading: Reading


class Slots(NamedTuple):
    """`[S]` searches."""

    active: Array  # bool
    plan: Plan
    beam: Beam
    stepped: State  # [S, B, ...]: what the last call stepped, from which a retest draws again
    carries: Carries  # [S, B, ...]: at those states
    reading: Reading

    @property
    def sources(self) -> Sources:
        return Sources(self.stepped, self.carries, self.reading)

    def with_sources(self, sources: Sources) -> Slots:
        return self._replace(stepped=sources.state, carries=sources.carries, reading=sources.reading)

    @staticmethod
    def idle(sim: Simulator, config: Config, source: Sources) -> Slots:
        state = source.state
        start = jax.tree.map(jnp.zeros_like, jax.eval_shape(lambda x: read(sim, config.sees, x), state))
        one = Slots(
            active=jnp.array(False),
            plan=Plan(hold=jnp.int32(0), guided=jnp.array(False)),
            beam=Beam.begin(sim, start, 0, config.beam),
            stepped=repeat(state, config.beam),
            carries=repeat(source.carries, config.beam),
            reading=repeat(source.reading, config.beam),
        )
        return repeat(one, config.slots)

    def launch(self, sim: Simulator, chosen: Array, plan: Plan) -> Slots:
        """Begin a search in each `chosen [S]` slot. Its rows must all be given one start."""
        blank = Beam.begin(sim, take(self.beam.novelty.start, 0), 0, self.beam.parent.shape[1])
        return self._replace(
            active=self.active | chosen,
            plan=select(chosen, plan, self.plan),
            beam=select(chosen, repeat(blank, len(chosen)), self.beam),
        )

    def advance(
        self,
        key: Array,
        sim: Simulator,
        config: Config,
        enough: Array,
        surprise: Array,
        reached: Sources,
        draws: Draws,
    ) -> Slots:
        """One layer of every search, from the `[S, B]` states that its rows reached.

        `enough` and `surprise` are as in `beam.Settings`. The states to step next are `stepped`.
        """

        def advance_one(key: Array, slot: Slots, reached: Sources, draws: Draws) -> Slots:
            coordinates = jax.vmap(functools.partial(read, sim, config.sees))(reached.state)
            beam = slot.beam
            guided = slot.plan.guided
            start = jax.tree.map(
                lambda now, kept: jnp.where(beam.age < 0, now[0], kept), coordinates, beam.novelty.start
            )
            beam = beam._replace(novelty=beam.novelty._replace(start=start))
            settings = Settings(
                width=config.beam,
                hold=jnp.asarray(config.holds, jnp.int32)[slot.plan.hold],
                greed=guided.astype(jnp.float32),
                enough=enough,
                surprise=surprise,
            )
            distribution = sim.actions.flattened(draws.distribution, draws.legal, keep=guided)
            after = beam.advance(
                key, sim, settings, draws._replace(coordinates=coordinates, distribution=distribution)
            )
            # An idle slot's rows are environments, so what it makes of them must not touch its result.
            best, age = jax.tree.map(
                lambda new, old: jnp.where(slot.active, new, old),
                (after.best, after.age),
                (beam.best, beam.age),
            )
            stepped = jax.tree.map(
                lambda new, old: jnp.where(slot.active, new, old),
                after.states(reached, slot.sources),
                reached,
            )
            return slot._replace(beam=after._replace(best=best, age=age)).with_sources(stepped)

        return jax.vmap(advance_one)(forks(key, config.slots), self, reached, draws)


class Trail(NamedTuple):
    """`[calls, S, B]`: a ring of what the slots have drawn.

    `state` and `carries` have one call in every `Config.stride`.
    """

    state: State
    carries: Any
    parent: Array
    action: Array
    earned: Array  # the return before the step, less known luck

    @staticmethod
    def of(slots: Slots) -> Trail:
        """`[S, B]`: the draws of one call."""
        return Trail(slots.stepped, slots.carries, slots.beam.parent, slots.beam.action, slots.beam.earned)

    @staticmethod
    def blank(slots: Slots, config: Config, horizon: int) -> Trail:
        calls = config.trail_calls(horizon)
        one = Trail.of(slots)
        states, carries = repeat((one.state, one.carries), calls // config.stride)
        return repeat(one._every_call, calls)._replace(state=states, carries=carries)

    @property
    def _every_call(self) -> Trail:
        return self._replace(state=None, carries=None)

    def extended(self, calls: Trail, place: Array, stride: int) -> Trail:
        """With the `[T, S, B]` draws of an iteration, from this `place` in the ring."""

        def write(tree: State, new: State, place: Array) -> State:
            return jax.tree.map(lambda x, y: jax.lax.dynamic_update_slice_in_dim(x, y, place, 0), tree, new)

        kept = take((calls.state, calls.carries), np.s_[::stride])
        states, carries = write((self.state, self.carries), kept, place // stride)
        return write(self._every_call, calls._every_call, place)._replace(state=states, carries=carries)


class Paths(NamedTuple):
    """The best episode of each slot."""

    entries: Entries  # [S, layers / stride]
    live: Array  # [S, layers / stride] bool: the entry is a step of that episode
    delay: Array  # [S]: its steps for each reward of note; its length, if one step holds all of its worth
    peak: Array  # [S]: by how much its best step passed its mean step


def trace_paths(slots: Slots, trail: Trail, began: Array, discount: Array, stride: int) -> Paths:
    """Walk back along each trail from its best end. `began [S]` are the places of the first calls."""
    layers = jnp.arange(len(trail.parent), dtype=jnp.int32)

    def trace(slot: Array, end: End, began: Array) -> Paths:
        places = (began + layers) % len(layers)
        rows = ancestry(trail.parent[places, slot], end)
        live = layers <= end.layer
        earned = trail.earned[places, slot, rows]
        rewards = jnp.where(live, jnp.where(layers == end.layer, end.worth, jnp.roll(earned, -1)) - earned, 0)
        worths = lambda_returns(rewards, jnp.zeros_like(rewards), discount)
        length = live.sum(dtype=jnp.float32)
        unusual = live * (rewards - ratio(rewards.sum(), length))
        delay = ratio(length, (ratio(unusual, jnp.abs(unusual).max()) ** 2).sum())
        kept = layers[::stride]
        states, carries = take((trail.state, trail.carries), (places[kept] // stride, slot, rows[kept]))
        entries = Entries(
            state=states,
            carries=carries,
            layer=kept,
            action=trail.action[places[kept], slot, rows[kept]],
            worth=worths[kept],
        )
        return Paths(entries, live[kept], delay, peak=unusual.max())

    return jax.vmap(trace)(jnp.arange(len(began)), slots.beam.best, began)
