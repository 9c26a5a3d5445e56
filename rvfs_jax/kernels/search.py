"""A beam search from one start, which finds rewards that chance does not. See docs/search.md."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from rvfs_jax.checks import check_choice, check_count, check_key
from rvfs_jax.features import fingerprint
from rvfs_jax.kernels import sampling
from rvfs_jax.kernels.backup import draw_shared
from rvfs_jax.kernels.keys import fork, forks
from rvfs_jax.kernels.novelty import Coordinates, Novelty
from rvfs_jax.protocol import Environment, Fault, Observation, Simulator, State, as_arrays, steady_key
from rvfs_jax.pytrees import put, repeat, take

Guide = Callable[[Observation, Array, Array], tuple[ArrayLike, ArrayLike]]
"""From an observation, its layer and its mask to a value and an actor's logits `[A]`.

For parts, masks and logits lie end to end. For real actions, see `kernels.sampling`.
"""

Sees = Literal["state", "observation"]

BATCH, _REPLAYS = 16, 4
"""The draws that are made at a time, and the draws of each step when a path is replayed."""

_OFFERED = 16
"""Where actions have parts or are real, each state offers this many, drawn from the guide."""

_MOST_BEAM, _MOST_STEPS = 4096, 1 << 30
"""Merging compares every two draws of a layer, and steps are counted in 32 bits."""

_PRIOR, _LEAST_LOGIT, _TRIED, _NOISE = 0.5, -6.0, 10.0, 0.3
"""In a pair's merit: the weight and the floor of the actor's logit, and the weights of tries and noise."""


class Path(NamedTuple):
    """What a search found. Row `h` holds the state at layer `h` and what was done there."""

    states: State  # [H, ...]
    actions: Array  # [H, ...]
    rewards: Array  # [H] float32, on the search's own keys; 0 where not live
    luck: Array  # [H] float32: by how much the step's backup passed the mean of fresh draws of it
    live: Array  # [H] bool: the row is a step of the path
    rest: Array  # [] float32: the guide's value of where the path stops, if that is no end
    finished: Array  # [] bool: false if `max_steps` stopped it before its last layer
    simulator_steps: Array  # [] int32, with padding, fresh draws and the replay
    read_state: Array  # [] bool: the search looked at more than observations
    fault: Array  # [] int32: not 0 if the simulator gave a NaN or an infinity. That draw was dropped.
    fault_layer: Array  # [] int32
    fault_observation: Array  # [9] float32: the first entries of the stepped state's

    @property
    def worth(self) -> Array:
        """The return less its luck. It is a hint, and no evidence of what any policy returns."""
        return (self.rewards - self.luck).sum(-1) + self.rest


class _Draws(NamedTuple):
    state: State
    reward: Array
    value: Array  # the guide's, and 0 at an end
    offers: Array  # [..., A, ...]: the actions to choose among
    logits: Array  # [..., A]: normalised, and -inf for an illegal action
    live: Array
    fault: Array

    @property
    def backup(self) -> Array:
        return self.reward + self.value


class _Beam(NamedTuple):
    """The draws that led to one layer."""

    draws: _Draws
    name: Array
    newness: Array
    earned: Array  # less the luck that was found; -inf for a row that holds no draw

    @property
    def promise(self) -> Array:
        """-inf where the search cannot go on."""
        return jnp.where(self.draws.live, self.earned + self.draws.value, -jnp.inf)


class _Progress(NamedTuple):
    layer: Array
    beam: _Beam
    novelty: Novelty
    trail: tuple[Array, ...]  # [H, beam]: each draw's parent, action and luck, which is NaN if not tested
    best: tuple[Array, Array, Array]  # the return, the last layer and the row of the best end
    steps: Array  # [H, 2] int32: on the beam, and on surprises
    fault: tuple[Array, Array, Array]


def search(
    key: Array,
    env: Environment | Simulator,
    state: State,
    layer: ArrayLike = 0,
    *,
    beam: int = 128,
    narrowed: ArrayLike | None = None,
    enough: ArrayLike = float("inf"),
    max_steps: ArrayLike | None = None,
    guide: Guide | None = None,
    surprise: ArrayLike = 0.0,
    sees: Sees = "state",
    axis_name: Hashable | None = None,
) -> Path:
    """Look for the episode of highest return, layer by layer, keeping the draws that are newest.

    All draws of a layer share one key, so what differs between them is the doing of actions. A draw that
    gains much is drawn again on fresh keys, and is credited with their mean.

    Args:
        key: the random key.
        env: the environment.
        state: where to start: a state that `init` or `step` returned.
        layer: the layer of `state`.
        beam: the most pairs of a state and an action to draw at a layer, rounded up to a multiple of 16.
        narrowed: a smaller beam, which may be traced.
        enough: stop at the first episode that ends with more than this.
        max_steps: the most simulator steps. A search that they cut short gives its most promising draw.
        guide: `(observation, layer, legal) -> (value, logits)`, which leans the beam toward high values and
            likely actions. By default every value is 0 and all actions are alike.
        surprise: the gain, in reward plus value, above which a draw is tested on fresh keys.
        sees: "state" counts the state's own arrays. "observation" forbids that.
        axis_name: that of a `vmap` around this call. Searches side by side all run as long as the longest,
            and with it each counts those steps too, which may pass `max_steps`.

    Returns:
        A `Path` of `H` rows. All arguments but `env`, `beam`, `guide`, `sees` and `axis_name` may be traced.

    >>> import jax, rvfs_envs
    >>> env, key = rvfs_envs.make("rooms"), jax.random.key(0)
    >>> float(search(key, env, env.init(key), enough=0.5).worth)
    1.0
    """
    check_key(key)
    check_count("beam", beam, _MOST_BEAM, usual=128)
    check_choice("sees", sees, ("state", "observation"))
    if (sim := Simulator.of(env)).endless:
        raise ValueError("A search compares whole episodes, and this task has no end. Give it a horizon.")
    batch = sim.round_up(BATCH)
    beam = -(-beam // batch) * batch
    size = jnp.asarray(beam if narrowed is None else narrowed, jnp.int32).clip(1, beam)
    keys = dict(zip(("moving", "choosing", "offering"), forks(steady_key(key), 3), strict=True))
    most = _MOST_STEPS if max_steps is None else max_steps
    most = jnp.minimum(most, _MOST_STEPS) if isinstance(most, Array) else np.minimum(most, _MOST_STEPS)
    limits = jnp.asarray(layer, jnp.int32), size, enough, jnp.asarray(most).astype(jnp.int32), surprise
    searcher, state = _Searcher(sim, guide, sees, batch, keys, *limits), as_arrays(state)
    return searcher.path(
        jax.lax.while_loop(searcher.going, searcher.deepen, searcher.begin(state, beam)), state, axis_name
    )


def _larger(new: tuple[Array, ...], old: Any) -> Any:
    """Whichever has the larger first entry."""
    return jax.tree.map(lambda x, y: jnp.where(new[0] > old[0], x.astype(y.dtype), y), new, old)


@dataclasses.dataclass(frozen=True)
class _Searcher:
    """The arguments of one search. A pair is a row of the beam times A, plus an action."""

    sim: Simulator
    guide: Guide | None
    sees: Sees
    batch: int
    keys: dict[str, Array]
    first: Array
    size: Array
    enough: ArrayLike
    max_steps: Array
    surprise: ArrayLike

    def _key(self, use: str, index: Array) -> Array:
        return fork(self.keys[use], index)

    def _read(self, state: State) -> Coordinates:
        return Coordinates.of(self.sim.describe(state) if self.sees == "state" else self.sim.observe(state))

    def _look(self, state: State, layer: Array, row: Array) -> tuple[Array, Array, Array, Array]:
        """A state's value, the actions that it offers with their logits, and whether it is live."""
        sim, legal, kind = self.sim, self.sim.legal(state), self.sim.actions
        said = (0, 0) if self.guide is None else self.guide(sim.observe(state), layer, legal)
        value, logits = (jnp.asarray(x, jnp.float32) for x in said)
        live, law = sim.live(state) & (layer < sim.horizon), sampling.law_of(kind, logits, legal)
        if kind.single:
            offers = jnp.arange(sim.num_actions, dtype=jnp.int32)
            logits = jnp.where(legal, jnp.maximum(law, _LEAST_LOGIT), -jnp.inf)
        else:  # The later offers are bolder.
            noise = sampling.noise(fork(self._key("offering", layer), row), kind, _OFFERED)
            boldness = jnp.geomspace(0.5, 4, _OFFERED, dtype=jnp.float32)
            offers = jax.vmap(lambda x, bold: sampling.pick(kind, law, bold * x))(noise, boldness)
            offers, logits = sampling.as_action(offers, sim.bounds), -jnp.log(boldness)
        return jnp.where(live, value, 0), offers, logits, live

    def _draw(self, streams: Array, states: State, actions: Array, layer: Array) -> _Draws:
        """Stream 0 is the search's own luck at this layer."""
        moved = draw_shared(self._key("moving", layer), self.sim, states, actions, streams)
        look = jax.vmap(self._look, (0, None, 0))
        value, offers, logits, live = look(moved.state, layer + 1, jnp.arange(len(streams)))
        sound = moved.fault == Fault.NONE
        reward, value = (jnp.where(sound, x, 0) for x in (moved.reward, value))
        return _Draws(moved.state, reward, value, offers, logits, live & sound, moved.fault)

    def _numbers(self, actions: Array) -> Array:
        """`[N]`: equal for equal actions."""
        return actions if self.sim.actions.single else jax.vmap(fingerprint)(actions)[:, 0]

    def _spare(self, now: _Progress) -> Array:
        """The steps left once a path through this layer has been replayed."""
        return (
            self.max_steps
            - now.steps.sum(dtype=jnp.int32)
            - self.sim.round_up(_REPLAYS) * (now.layer + 1 - self.first)
        )

    def _wants_more(self, now: _Progress) -> Array:
        return (now.beam.promise.max() > -jnp.inf) & (now.best[0] <= self.enough)

    def going(self, now: _Progress) -> Array:
        return self._wants_more(now) & (self._spare(now) >= self.batch)

    def begin(self, state: State, beam: int) -> _Progress:
        zero, nothing = jnp.float32(0), jnp.int32(0)
        root = _Beam(
            _Draws(state, zero, *self._look(state, self.first, nothing), nothing), jnp.uint32(0), zero, zero
        )
        return _Progress(
            self.first,
            repeat(root, beam)._replace(earned=jnp.full(beam, -jnp.inf, jnp.float32).at[0].set(0)),
            Novelty.around(self._read(state)),
            repeat(repeat((nothing, self.sim.actions.blank(), zero), beam), self.sim.horizon),
            (zero - jnp.inf, self.first - 1, nothing),
            jnp.zeros((self.sim.horizon, 2), jnp.int32),
            (nothing, nothing, jnp.zeros(Fault.SHOWN + 1, jnp.float32)),
        )

    def _choose(self, now: _Progress) -> tuple[Array, Array]:
        """The pairs to draw, best first, and how many of them are real."""
        beam, promise, rows = now.beam, now.beam.promise, jnp.arange(len(now.beam.name))
        ahead = (promise > promise[:, None]) | ((promise == promise[:, None]) & (rows < rows[:, None]))
        kept = (promise > -jnp.inf) & ~(ahead & (beam.name == beam.name[:, None])).any(1)
        # By rank, so that the scale of rewards does not matter.
        lead = (kept & (promise < promise[:, None])).sum(1, dtype=jnp.float32) / kept.sum(
            dtype=jnp.float32
        ).clip(1)
        tries = now.novelty.tries(beam.name[:, None], jax.vmap(self._numbers)(beam.draws.offers))
        noise = jax.random.gumbel(self._key("choosing", now.layer), tries.shape, jnp.float32)
        merit = _PRIOR * beam.draws.logits - _TRIED * jnp.log1p(tries) + _NOISE * noise
        allowed = kept[:, None] & (beam.draws.logits > -jnp.inf)
        merit = jnp.where(allowed, merit + (beam.newness + lead)[:, None], -jnp.inf)
        return jax.lax.top_k(merit.ravel(), len(rows))[1], allowed.sum(dtype=jnp.int32)

    def _expand(self, now: _Progress, parents: Array, actions: Array, count: Array) -> tuple[_Beam, Novelty]:
        """Draw the first `count` pairs, a batch at a time. `earned` is still the old beam's."""
        own = jnp.zeros(self.batch, jnp.int32)

        def draw(
            index: Array, carry: tuple[_Beam, Novelty, Coordinates]
        ) -> tuple[_Beam, Novelty, Coordinates]:
            (beam, novelty, other), rows = carry, index * self.batch + jnp.arange(self.batch)
            draws = self._draw(own, take(now.beam.draws.state, parents[rows]), actions[rows], now.layer)
            met = jax.vmap(self._read)(draws.state)
            other = jax.tree.map(lambda x, old: jnp.where(index == 0, x[0], old), met, other)
            novelty, *found = novelty.meet(met, other, rows < count)
            written = jax.tree.map(
                lambda x, y: jax.lax.dynamic_update_slice_in_dim(x, y, rows[0], 0), beam[:3], (draws, *found)
            )
            return _Beam._make((*written, beam.earned)), novelty, other

        novelty = now.novelty.tried(
            now.beam.name[parents], self._numbers(actions), jnp.arange(len(parents)) < count
        )
        return jax.lax.fori_loop(0, -(-count // self.batch), draw, (now.beam, novelty, novelty.start))[:2]

    def _test(self, now: _Progress, parents: Array, actions: Array, gains: Array, count: Array) -> Array:
        """The luck of the `count` largest gains, from a batch of fresh draws each, and NaN for the others."""

        def test(index: Array, luck: Array) -> Array:
            row = jnp.where(jnp.isnan(luck), gains, -jnp.inf).argmax()
            streams = (index + 1) * self.batch + jnp.arange(self.batch)
            before, action = take(now.beam.draws, parents[row]), actions[row]
            fresh = self._draw(streams, *repeat((before.state, action), self.batch), now.layer)
            return luck.at[row].set((gains[row] - (fresh.backup - before.value)).mean())

        return jax.lax.fori_loop(0, count, test, jnp.full_like(gains, jnp.nan))

    def deepen(self, now: _Progress) -> _Progress:
        (pairs, count), before, h = self._choose(now), now.beam, now.layer
        # Under `vmap` a finished search is still run, and must not make the others wait.
        batches = self._spare(now) // self.batch * self.going(now)
        count = jnp.minimum(jnp.minimum(count, self.size), batches * self.batch)
        real, used = jnp.arange(len(pairs)) < count, -(-count // self.batch)
        pairs = jnp.where(real, pairs, pairs[0])
        parents, offered = jnp.divmod(pairs, before.draws.logits.shape[1])
        actions = before.draws.offers[parents, offered]
        beam, novelty = self._expand(now, parents, actions, count)

        draws, faults = beam.draws, real * beam.draws.fault
        gains = jnp.where(real & (faults == Fault.NONE), draws.backup - before.draws.value[parents], -jnp.inf)
        # Tests may double the cost of a layer. A surprise that is left untested counts as luck.
        tests = jnp.minimum((gains > self.surprise).sum(dtype=jnp.int32), jnp.minimum(used, batches - used))
        luck = self._test(now, parents, actions, gains, tests)
        doubt = jnp.where(jnp.isnan(luck), jnp.where(gains > self.surprise, gains, 0), luck)
        earned = jnp.where(gains > -jnp.inf, before.earned[parents] + draws.reward - doubt, -jnp.inf)

        ends = jnp.where(draws.live, -jnp.inf, earned)
        fault = faults.max(), h, self.sim.glimpse(take(before.draws.state, parents[faults.argmax()]))
        return _Progress(
            h + 1,
            beam._replace(earned=earned),
            novelty,
            put(now.trail, h, (parents, actions, luck)),
            _larger((ends.max(), h, ends.argmax()), now.best),
            put(now.steps, h, self.batch * jnp.stack([used, tests])),
            _larger(fault, now.fault),
        )

    def path(self, now: _Progress, start: State, axis_name: Hashable | None) -> Path:
        """Walk back from the best end, and replay its actions on the search's keys and on fresh ones."""
        sim, replays, cut = self.sim, self.sim.round_up(_REPLAYS), self._wants_more(now)
        promise = jnp.where(cut, now.beam.promise, -jnp.inf)
        _, last, row = _larger((promise.max(), now.layer - 1, promise.argmax()), now.best)
        rest = jnp.where(promise.max() > now.best[0], now.beam.draws.value[row], 0)
        live = (self.first <= jnp.arange(sim.horizon)) & (jnp.arange(sim.horizon) <= last)

        def back(row: Array, layer: tuple[Array, ...]) -> tuple[Array, tuple[Array, Array]]:
            parents, actions, luck, live = layer
            return jnp.where(live, parents[row], row), (live * actions[row], luck[row])

        actions, tested = jax.lax.scan(back, row, (*now.trail, live), reverse=True)[1]

        def replay(h: Array, carry: tuple[State, Any]) -> tuple[State, Any]:
            state, rows = carry
            draws = self._draw(jnp.arange(replays), *repeat((state, actions[h]), replays), h)
            luck = (draws.backup[0] - draws.backup[1:]).mean()
            luck = jnp.where(jnp.isnan(tested[h]), luck, tested[h])
            return take(draws.state, 0), put(rows, h, (state, draws.reward[0], luck))

        blank = repeat((start, jnp.float32(0), jnp.float32(0)), sim.horizon)
        states, rewards, luck = jax.lax.fori_loop(self.first, last + 1, replay, (start, blank))[1]
        steps = jnp.append(now.steps, replays * (last + 1 - self.first))
        steps = (steps if axis_name is None else jax.lax.pmax(steps, axis_name)).sum(dtype=jnp.int32)
        return Path(
            states,
            actions,
            rewards,
            luck,
            live,
            rest,
            ~cut,
            steps,
            jnp.array(self.sees == "state"),
            *now.fault,
        )
