"""One iteration's calls of the simulator. Each steps every row of the batch: environments and searches alike.

Environments come in pairs, in neighbouring rows. A pair draws on common random numbers, and begins at one
start when it begins together, but each chooses its own actions. Where an action has parts, some environments
also get a counterfactual action at each step: the same state and key, with one part changed.

The last rows belong to the slots of searches. An environment whose row is lent waits until the search ends.
"""

from __future__ import annotations

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from rvfs_jax.actions import Actions
from rvfs_jax.kernels.backup import draw_shared
from rvfs_jax.kernels.beam import Draws
from rvfs_jax.kernels.extremes import Extremes, forgiven
from rvfs_jax.kernels.keys import forks
from rvfs_jax.kernels.risk import Risk
from rvfs_jax.learners.stream import privileged
from rvfs_jax.learners.stream.carries import Carries, Reading, Rememberers
from rvfs_jax.learners.stream.config import Config
from rvfs_jax.learners.stream.multipliers import Prices, cautions
from rvfs_jax.learners.stream.searches import Slots, Sources, Trail
from rvfs_jax.learners.stream.starts import Starts
from rvfs_jax.policies.actor import Heads
from rvfs_jax.policies.trunk import Params
from rvfs_jax.protocol import Fault, Observation, Simulator, State, Transition
from rvfs_jax.pytrees import PyTree, repeat, select, take

_FEATURE_ROWS = 128
"""The rows whose features are recorded. They are enough for a covariance, and a wide batch has many more."""


class Rows(NamedTuple):
    """`[N]` episodes under way, or a search's draws."""

    state: State
    carries: Carries
    layer: Array  # int32
    fresh: Array  # bool: it began at a fresh start, and not in a core set
    earned: Array  # float32: the return so far
    reward: Array  # float32: of the step that led here
    finite: Array  # bool: that step gave no NaN or infinity

    @staticmethod
    def at(states: State, carries: Carries, layer: Array, fresh: bool) -> Rows:
        zeros = jnp.zeros(len(layer), jnp.float32)
        return Rows(
            state=states,
            carries=carries,
            layer=layer,
            fresh=jnp.full(len(layer), fresh),
            earned=zeros,
            reward=zeros,
            finite=jnp.ones(len(layer), bool),
        )

    @staticmethod
    def starting(states: State, blank: Carries) -> Rows:
        count = len(jax.tree.leaves(states)[0])
        return Rows.at(states, repeat(blank, count), jnp.zeros(count, jnp.int32), fresh=True)


class Request(NamedTuple):
    """`[N]` steps to draw."""

    state: State
    reading: Reading
    action: Array
    layer: Array
    stream: Array  # int32: rows of one stream draw on common random numbers


class Counterfactuals(NamedTuple):
    """`[T, R]` draws beside those of the first `R` environments."""

    flag: Array  # the choice that took the place of the environment's own, in its part
    weight: Array  # the probability that the actor would have made some other choice there
    log_prob: Array  # of its choice
    backup: Array  # its reward, and the discounted value of where it led


class Charges(NamedTuple):
    """`[T, N]` draws, under limits on costs. `Steps.reward` is then what is left once those are paid for."""

    caution: Array  # [T, N, C]
    reward: Array  # the simulator's own
    costs: Array  # [T, N, C]
    totals: Array  # [T, N, C]: over the episode so far


class Steps(NamedTuple):
    """`[T, N]` draws."""

    on_policy: Array  # bool: an environment's, and not a search's. In each row those come last.
    observation: Observation
    privileged: Observation | None
    carries: Carries
    layer: Array
    legal: Array  # [T, N, A]
    action: Array  # as it was sampled: see `actions`
    log_probs: Array  # [T, N, P]: of each of its parts
    value: Array  # the privileged one, if there is one
    features: Array  # [T, R, F]: of the first rows. See `Heads`.
    reward: Array
    ended: Array
    fresh: Array  # bool: its episode began at a fresh start
    earned: Array  # the episode's return so far
    fault: Array
    glimpse: Array  # [T, 9]: of the state that gave the call's largest fault
    counterfactuals: Counterfactuals | None
    trail: Trail | None
    blowups: Array  # [T] int32: see `forgiven`
    charges: Charges | None


class Batch(NamedTuple):
    """All that passes from one call to the next."""

    rows: Rows
    starts: Starts
    slots: Slots | None


class _Sight(NamedTuple):
    """`[N]` states, as the networks see them."""

    observation: Observation
    privileged: Observation | None
    legal: Array
    heads: Heads
    value: Array  # as in `Steps`


class _Met(NamedTuple):
    """What one call must tell the driver."""

    extremes: Extremes | None
    blowups: Array


def counterfactual(
    kind: Actions, log_probs: Array, action: Array, noise: Array
) -> tuple[Array, Counterfactuals]:
    """The action with another choice in one part, and its record but for the backup. `noise` is Gumbel."""
    mine = kind.chosen(action)
    elsewhere = kind.by_part(jnp.exp(log_probs) * ~mine, 0).sum(1)
    # Parts take equal turns, however sure the actor is of each.
    turns = log_probs - jnp.log(jnp.maximum(elsewhere, 1e-30))[kind.owners]
    flag = jnp.where(mine, -1e8, turns + noise).argmax()
    part = jnp.asarray(kind.owners)[flag]
    changed = jnp.where(jnp.arange(len(action)) == part, flag - kind.offsets, action).astype(jnp.int32)
    weight = elsewhere[part] * (elsewhere > 1e-30).mean()
    return changed, Counterfactuals(flag, weight, log_prob=log_probs[flag], backup=jnp.float32(0))


def lent_rows(config: Config, slots: Array) -> Array:
    """`[N]` flags for the rows of the `slots [S]` that are marked."""
    return jnp.pad(jnp.repeat(slots, config.beam), (config.envs - config.search_rows, 0))


@dataclasses.dataclass(frozen=True)
class Collector:
    """What stays fixed through one iteration's calls."""

    sim: Simulator
    config: Config
    rememberers: Rememberers
    params: Params
    waiting: Rows  # for a lent row, the environment that waits for it; for another, a state of a core set
    restarting: (
        Array  # [N] bool: an episode that ends here goes on from `waiting`, and not from a fresh start
    )
    bar: Array  # what a search must find
    surprise: Array  # the TD error that a search draws again
    risk: Risk | None
    prices: Prices | None

    def collect(self, key: Array, batch: Batch) -> tuple[Batch, Steps, Heads, Extremes | None]:
        """`config.length` calls. It also gives outputs `[N]` where the rows stop, valued as in `Steps`."""
        config = self.config
        moving, acting, choosing = forks(key, 3)
        noise = self.sim.actions.noise(acting, config.length, config.envs + config.counterfactuals)
        drawn = forks(moving, config.length), forks(choosing, config.length), noise
        first = batch, Extremes.none(key, self.sim)
        (batch, extremes), steps = jax.lax.scan(lambda x, y: self._call(*x, *y), first, drawn)
        last = self._look(batch.rows.state, batch.rows.carries, batch.rows.layer, self._caution(batch.slots))
        return batch, steps, last.heads._replace(value=last.value), extremes

    def _caution(self, slots: Slots | None) -> Array | None:
        """`[N, C]`. A search's draws move among its rows, so those have none."""
        if self.prices is None:
            return None
        each = jnp.asarray(cautions(self.config.envs, len(self.prices.names)))
        return each if slots is None else jnp.where(lent_rows(self.config, slots.active)[:, None], 0, each)

    def _look(self, states: State, carries: Carries, layers: Array, caution: Array | None) -> _Sight:
        observation = jax.vmap(self.sim.observe)(states)
        legal = jax.vmap(self.sim.legal)(states)
        heads = jax.vmap(self.rememberers.actor.heads, (None, 0, 0, 0, 0, 0))(
            self.params, observation, layers, legal, carries.actor, caution
        )
        # Only the value reads it, so a reading that is missing need not stop the run.
        more = jax.tree.map(jnp.nan_to_num, jax.vmap(self.sim.observe_privileged)(states))
        return _Sight(observation, more, legal, heads, privileged.values(self.params, more, heads))

    def _by_slot(self, tree: PyTree) -> PyTree:
        """The last rows of `[N]`, as `[S, B]`."""
        config = self.config
        return jax.tree.map(
            lambda x: x[-config.search_rows :].reshape(config.slots, config.beam, *x.shape[1:]), tree
        )

    def _into(self, tree: PyTree, by_slot: PyTree) -> PyTree:
        """`[N]` rows, with the last ones from `[S, B]`."""
        count = self.config.search_rows
        return jax.tree.map(
            lambda x, y: jnp.concatenate([x[:-count], y.reshape(count, *x.shape[1:])]), tree, by_slot
        )

    def _search(self, key: Array, slots: Slots, rows: Rows, reading: Reading, sight: _Sight) -> Slots:
        reached = self._by_slot(Sources(rows.state, rows.carries, reading))
        heads = sight.heads

        def advance() -> Slots:
            draws = Draws(
                coordinates=None,  # type: ignore[arg-type]
                reward=rows.reward,
                value=heads.value,
                distribution=heads.distribution,
                legal=sight.legal,
                live=jax.vmap(self.sim.live)(rows.state),
                finite=rows.finite,
            )
            return slots.advance(
                key, self.sim, self.config, self.bar, self.surprise, reached, self._by_slot(draws)
            )

        if self.config.accelerated:  # There a branch waits for the host, and costs more than it saves.
            return advance()
        return jax.lax.cond(slots.active.any(), advance, lambda: slots.with_sources(reached))

    def _lend(self, slots: Slots, own: Request) -> Request:
        """The environments' `own` request, with the searches' in the rows that they have borrowed."""
        beam = slots.beam
        config = self.config
        retesting = jax.vmap(lambda x: x.retesting)(beam)
        streams = self._by_slot(config.envs + jnp.arange(config.envs, dtype=jnp.int32))
        theirs = Request(
            state=None,
            reading=slots.reading,
            action=beam.action,
            layer=beam.layer[:, None] - retesting,
            stream=jnp.where(retesting, streams, streams[:, -1:]),
        )
        usual = own._replace(state=None)
        both = select(lent_rows(config, slots.active), self._into(usual, theirs), usual)
        return both._replace(state=self._into(own.state, slots.stepped))

    def _call(
        self, batch: Batch, extremes: Extremes | None, moving: Array, choosing: Array, noise: Array
    ) -> tuple[tuple[Batch, Extremes | None], Steps]:
        sim = self.sim
        config = self.config
        kind = self.sim.actions
        rows = batch.rows
        slots = batch.slots
        caution = self._caution(slots)
        sight = self._look(rows.state, rows.carries, rows.layer, caution)
        heads = sight.heads
        reading = jax.vmap(self.rememberers.read)(
            rows.carries, heads.memory, sight.observation, rows.layer, sight.legal
        )
        sampled = jax.vmap(kind.sample)(heads.distribution, noise[: config.envs])
        request = Request(
            rows.state,
            reading,
            sim.actions.action_of(sampled, sim.bounds),
            rows.layer,
            jnp.asarray(config.pairs),
        )
        lent = returning = jnp.zeros(config.envs, bool)
        if slots is not None:
            slots = self._search(choosing, slots, rows, reading, sight)
            request = self._lend(slots, request)
            lent = lent_rows(config, slots.active)
            returning = lent_rows(config, slots.active & slots.beam.finished)
            slots = slots._replace(active=slots.active & ~slots.beam.finished)

        moved, counterfactuals, met = self._step(moving, request, rows, heads, sampled, noise, caution)
        carries = jax.vmap(self.rememberers.after)(request.reading, request.action)
        charges = None
        if self.prices is not None and caution is not None:
            costs, charged = self.prices.charge(sim, request.state, request.action, moved, caution)
            charges = Charges(
                caution, moved.reward, costs, totals=jax.tree.map(jnp.add, rows.carries.costs, costs)
            )
            carries = carries._replace(costs=charges.totals)
            moved = charged
        after = Rows(
            state=moved.state,
            carries=carries,
            layer=request.layer + 1,
            fresh=rows.fresh,
            earned=rows.earned + moved.reward,
            reward=moved.reward,
            finite=moved.fault == Fault.NONE,
        )
        out_of_time = (after.layer >= sim.horizon) & (not sim.endless)
        ended = ~lent & (~moved.live | ~after.finite | out_of_time)
        resumes = returning | (ended & self.restarting)
        # A search drops a faulty draw, and its row takes a start, so that the network reads no NaN.
        begins = ~resumes & (ended | ~after.finite)
        starts, fresh = batch.starts.hand_out(begins, config.pairs)
        fresh = Rows.starting(fresh, self.rememberers.blank())._replace(finite=after.finite)
        step = Steps(
            on_policy=~lent,
            observation=sight.observation,
            privileged=sight.privileged,
            carries=rows.carries,
            layer=request.layer,
            legal=sight.legal,
            action=sampled,
            log_probs=jax.vmap(kind.log_prob)(heads.distribution, sampled),
            value=sight.value,
            features=heads.features[:_FEATURE_ROWS],
            reward=moved.reward,
            ended=ended,
            fresh=rows.fresh,
            earned=after.earned,
            fault=moved.fault,
            glimpse=sim.glimpse(take(request.state, moved.fault.argmax())),
            counterfactuals=counterfactuals,
            trail=None if slots is None else Trail.of(slots),
            blowups=met.blowups,
            charges=charges,
        )
        batch = Batch(select(resumes, self.waiting, select(begins, fresh, after)), starts, slots)
        return (batch, extremes and met.extremes and extremes.joined(met.extremes)), step

    def _draw(self, key: Array, states: State, actions: Array, streams: Array) -> tuple[Transition, _Met]:
        sim = self.sim
        if self.risk is None:
            moved = draw_shared(key, sim, states, actions, streams)
            rewards = moved.reward
        else:
            moved, rewards = self.risk.draw(key, sim, states, actions, streams)
            key, streams = self.risk.safe_streams(key, streams)
        moved, blowups = forgiven(moved)
        counts = jax.vmap(sim.live)(states) & jnp.isfinite(rewards)
        extremes = None if sim.layout is None else Extremes.of(key, states, actions, streams, rewards, counts)
        return moved, _Met(extremes, blowups)

    def _step(
        self,
        key: Array,
        request: Request,
        rows: Rows,
        heads: Heads,
        sampled: Array,
        noise: Array,
        caution: Array | None,
    ) -> tuple[Transition, Counterfactuals | None, _Met]:
        """The one call of the simulator: the `request`, and the counterfactuals beside it."""
        sim = self.sim
        envs = self.config.envs
        count = self.config.counterfactuals
        asked = request.state, request.action, request.stream
        if count:
            others, record = jax.vmap(functools.partial(counterfactual, sim.actions))(
                heads.distribution[:count], sampled[:count], noise[envs:]
            )
            beside = take(rows.state, slice(count)), others, self.config.pairs[:count]
            asked = jax.tree.map(lambda *both: jnp.concatenate(both), asked, beside)
        moved, met = self._draw(key, *asked)
        moved = moved._replace(reward=jnp.where(moved.fault == Fault.NONE, moved.reward, 0))
        if not count:
            return moved, None, met
        other = take(moved, slice(envs, None))
        moved = take(moved, slice(envs))
        caution = take(caution, slice(count))
        if self.prices is not None and caution is not None:
            _, other = self.prices.charge(sim, beside[0], others, other, caution)
        layers = rows.layer[:count] + 1
        lasts = other.live & (other.fault == Fault.NONE) & ((layers < sim.horizon) | sim.endless)
        carries = jax.vmap(self.rememberers.after)(take(request.reading, slice(count)), others)
        values = self._look(other.state, carries, layers, caution).value
        ahead = jnp.where(lasts, self.params["discount"] * values, 0)
        # With no end, a terminal state leads to a start that no counterfactual draws.
        record = record._replace(
            weight=record.weight * (lasts | (not sim.endless)), backup=other.reward + ahead
        )
        return moved._replace(fault=moved.fault.at[:count].max(other.fault)), record, met
