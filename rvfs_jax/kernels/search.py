"""A beam search from one start, which finds rewards that chance does not. See docs/search.md."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from rvfs_jax.checks import check_choice, check_count, check_key
from rvfs_jax.kernels.backup import draw_shared
from rvfs_jax.kernels.beam import MOST_ROWS, Beam, Draws, Sees, Settings, ancestry, read
from rvfs_jax.kernels.keys import fork, forks
from rvfs_jax.protocol import Environment, Fault, Observation, Simulator, State, as_arrays, steady_key
from rvfs_jax.pytrees import put, repeat, take

Guide = Callable[[Observation, Array, Array], tuple[ArrayLike, ArrayLike]]
"""From an observation, its layer and its mask to a value and an actor's logits `[A]`.

For parts, masks and logits lie end to end. For real and mixed actions, see `Actions.distribution`.
"""

_CHUNK = 16
"""The rows that are drawn at a time by a search that must spare steps."""

_REPLAYS = 4
"""The draws of each step when the path is replayed: one on the search's key, and the rest on fresh ones."""

_MOST_STEPS = 1 << 30
"""Steps are counted in 32 bits."""


class Path(NamedTuple):
    """What a search found. Row `h` holds the state at layer `h` and what was done there.

    Attributes:
        states: `[H, ...]`.
        actions: `[H, ...]`.
        rewards: `[H]`, on the search's own keys; 0 where not live.
        luck: `[H]`: by how much the step's backup passed the mean of fresh draws of it.
        live: `[H]`: whether the row is a step of the path.
        rest: the guide's value of where the path stops, if that is no end.
        finished: false if `max_steps` stopped it before its last layer.
        simulator_steps: with padding, fresh draws and the replay.
        read_state: whether the search looked at more than observations.
        fault: not 0 if the simulator gave the beam a NaN or an infinity. That draw was dropped.
        fault_layer: where.
        fault_observation: `[9]`: the first entries of the stepped state's observation.
    """

    states: State
    actions: Any
    rewards: Array
    luck: Array
    live: Array
    rest: Array
    finished: Array
    simulator_steps: Array
    read_state: Array
    fault: Array
    fault_layer: Array
    fault_observation: Array

    @property
    def worth(self) -> Array:
        """The return less its luck. It is a hint, and no evidence of what any policy returns."""
        return (self.rewards - self.luck).sum(-1) + self.rest


class _Trail(NamedTuple):
    """What was drawn at each layer."""

    parent: Array  # [H, B]
    action: Array  # [H, B, ...]
    retested: Array  # [H] int32: the row whose luck is known, or -1
    luck: Array  # [H]


class _Faulty(NamedTuple):
    code: Array
    layer: Array
    observation: Array


class _Progress(NamedTuple):
    beam: Beam
    states: State  # [B, ...]: those that the beam is to step
    trail: _Trail
    steps: Array  # [H + 1] int32
    fault: _Faulty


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
    hold: ArrayLike = 1,
) -> Path:
    """Look for the episode of highest return, layer by layer, keeping the draws that are newest.

    All draws of a layer share one key, so what differs between them is the doing of actions. A draw that
    gains much is drawn again on fresh keys, and is credited with their mean. A layer is one call of the
    simulator. With `narrowed` or `max_steps` it is drawn 16 rows at a time instead, which spares padding.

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
        hold: the steps for which each action is repeated. A heavy body needs 4 to 16.

    Returns:
        A `Path` of `H` rows. All arguments but `env`, `beam`, `guide`, `sees` and `axis_name` may be traced.

    >>> import jax, rvfs_envs
    >>> env, key = rvfs_envs.make("rooms"), jax.random.key(0)
    >>> float(search(key, env, env.init(key), enough=0.5).worth)
    1.0
    """
    check_key(key)
    check_count("beam", beam, MOST_ROWS, usual=128)
    check_choice("sees", sees, ("state", "observation"))
    if not isinstance(hold, Array):
        check_count("hold", hold, usual=8)
    if (sim := Simulator.of(env)).endless:
        raise ValueError("A search compares whole episodes, and this task has no end. Give it a horizon.")
    chunk = sim.round_up(_CHUNK)
    beam = -(-beam // chunk) * chunk
    most = _MOST_STEPS if max_steps is None else max_steps
    most = jnp.minimum(most, _MOST_STEPS) if isinstance(most, Array) else np.minimum(most, _MOST_STEPS)
    moving, choosing = forks(steady_key(key), 2)
    searcher = _Searcher(
        sim=sim,
        guide=guide,
        sees=sees,
        rows=beam,
        chunk=beam if narrowed is None and max_steps is None else chunk,
        moving=moving,
        choosing=choosing,
        start=as_arrays(state),
        first=jnp.asarray(layer, jnp.int32),
        max_steps=jnp.asarray(most).astype(jnp.int32),
        settings=Settings(
            width=jnp.asarray(beam if narrowed is None else narrowed, jnp.int32).clip(1, beam),
            hold=jnp.asarray(hold, jnp.int32).clip(1),
            greed=1.0,
            enough=enough,
            surprise=surprise,
        ),
    )
    return searcher.path(jax.lax.while_loop(searcher.going, searcher.deepen, searcher.begin()), axis_name)


@dataclasses.dataclass(frozen=True)
class _Searcher:
    """The arguments of one search."""

    sim: Simulator
    guide: Guide | None
    sees: Sees
    rows: int
    chunk: int  # the rows of one call of the simulator
    moving: Array  # the key of the simulator's draws
    choosing: Array
    start: State
    first: Array  # the start's layer
    max_steps: Array
    settings: Settings

    def _look(self, state: State, layer: Array, reward: Array, finite: Array) -> Draws:
        sim = self.sim
        legal = self.sim.legal(state)
        said = (0, 0) if self.guide is None else self.guide(sim.observe(state), layer, legal)
        value, logits = (jnp.asarray(x, jnp.float32) for x in said)
        live = sim.live(state) & (layer < sim.horizon) & finite
        return Draws(
            coordinates=read(sim, self.sees, state),
            reward=jnp.where(finite, reward, 0),
            value=jnp.where(live, value, 0),
            distribution=sim.actions.distribution(logits, legal),
            legal=legal,
            live=live,
            finite=finite,
        )

    def _draw(
        self, layer: Array, states: State, actions: Array, streams: Array, layers: Array
    ) -> tuple[State, Draws, Array]:
        """The next states, what they look like, and their faults. Stream 0 is the search's own."""
        moved = draw_shared(fork(self.moving, layer), self.sim, states, actions, streams)
        draws = jax.vmap(self._look)(moved.state, layers + 1, moved.reward, moved.fault == Fault.NONE)
        return moved.state, draws, moved.fault

    def _advance(self, beam: Beam, draws: Draws) -> Beam:
        return beam.advance(fork(self.choosing, beam.layer), self.sim, self.settings, draws)

    def _cost(self, beam: Beam) -> Array:
        return -(-beam.rows_used // self.chunk) * self.chunk

    def going(self, now: _Progress) -> Array:
        replay = self.sim.round_up(_REPLAYS) * (now.beam.layer + 1 - self.first)
        steps = now.steps.sum(dtype=jnp.int32) + self._cost(now.beam) + replay
        return ~now.beam.finished & (steps <= self.max_steps)

    def begin(self) -> _Progress:
        horizon = self.sim.horizon
        root = self._look(self.start, self.first, jnp.float32(0), jnp.array(True))
        beam = Beam.begin(self.sim, root.coordinates, self.first, self.rows)
        # Two more layers, for the retest of a last step and the rows that wait on it.
        trail = repeat(_Trail(beam.parent, beam.action, jnp.int32(-1), jnp.float32(0)), horizon + 2)
        return _Progress(
            beam=self._advance(beam, repeat(root, self.rows)),
            states=repeat(self.start, self.rows),
            trail=trail,
            steps=jnp.zeros(horizon + 1, jnp.int32),
            fault=_Faulty(jnp.int32(0), jnp.int32(0), jnp.zeros(Fault.SHOWN + 1, jnp.float32)),
        )

    def _expand(self, now: _Progress, steps: Array) -> tuple[State, Draws, Array]:
        beam = now.beam
        streams = jnp.where(beam.retesting, _REPLAYS + jnp.arange(self.rows), 0)
        asked = now.states, beam.action, streams, beam.layer - beam.retesting
        if self.chunk == self.rows:
            return self._draw(beam.layer, *asked)

        def draw_chunk(index: Array, results: tuple[State, Draws, Array]) -> tuple[State, Draws, Array]:
            first = index * self.chunk
            some = self._draw(beam.layer, *take(asked, first + jnp.arange(self.chunk)))
            return jax.tree.map(
                lambda x, y: jax.lax.dynamic_update_slice_in_dim(x, y, first, 0), results, some
            )

        blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(self._draw, beam.layer, *asked)[1:])
        return jax.lax.fori_loop(0, steps // self.chunk, draw_chunk, (now.states, *blank))

    def deepen(self, now: _Progress) -> _Progress:
        before = now.beam
        layer = now.beam.layer
        # Under `vmap` a finished search is still run, and must not make the others wait.
        steps = self._cost(before) * self.going(now)
        reached, draws, faults = self._expand(now, steps)
        beam = self._advance(before, draws)

        faults = jnp.where(before.earned > -jnp.inf, faults, Fault.NONE)
        fault = _Faulty(faults.max(), layer, self.sim.glimpse(take(now.states, faults.argmax())))
        retested = jnp.where(beam.retest.rows > 0, beam.retest.row, -1)
        trail = put(now.trail, layer, _Trail(before.parent, before.action, retested, jnp.float32(jnp.nan)))
        return _Progress(
            beam=beam,
            states=beam.states(reached, now.states),
            trail=trail._replace(luck=trail.luck.at[layer - 1].set(beam.luck)),
            steps=put(now.steps, layer, steps),
            fault=jax.tree.map(lambda x, y: jnp.where(fault.code > now.fault.code, x, y), fault, now.fault),
        )

    def path(self, now: _Progress, axis_name: Hashable | None) -> Path:
        """Walk back from the best end, and replay its actions on the search's keys and on fresh ones."""
        sim = self.sim
        beam = now.beam
        replays = self.sim.round_up(_REPLAYS)
        cut_short = ~beam.finished & (beam.promising.worth > beam.best.worth)
        end = jax.tree.map(lambda x, y: jnp.where(cut_short, x, y), beam.promising, beam.best)
        layers = jnp.arange(sim.horizon)
        live = (self.first <= layers) & (layers <= end.layer)
        rows = ancestry(now.trail.parent, end)[: sim.horizon]
        actions = jax.vmap(jnp.multiply)(live, now.trail.action[layers, rows])
        retested = (now.trail.retested[layers] == rows) & ~jnp.isnan(now.trail.luck[layers])

        def replay(layer: Array, carry: tuple[State, Array, tuple]) -> tuple[State, Array, tuple]:
            state, _, steps = carry
            states, taken, where = repeat((state, actions[layer], layer), replays)
            reached, draws, _ = self._draw(layer, states, taken, jnp.arange(replays), where)
            backups = draws.reward + draws.value
            luck = jnp.where(retested[layer], now.trail.luck[layer], (backups[0] - backups[1:]).mean())
            return take(reached, 0), draws.value[0], put(steps, layer, (state, draws.reward[0], luck))

        zero = jnp.float32(0)
        blank = (
            self.start,
            jnp.where(cut_short, end.worth, zero),
            repeat((self.start, zero, zero), sim.horizon),
        )
        _, rest, (states, rewards, luck) = jax.lax.fori_loop(self.first, end.layer + 1, replay, blank)
        steps = jnp.append(now.steps, replays * (end.layer + 1 - self.first))
        if axis_name is not None:
            steps = jax.lax.pmax(steps, axis_name)
        return Path(
            states=states,
            actions=self.sim.actions.unpacked(actions),
            rewards=rewards,
            luck=luck,
            live=live,
            rest=rest,
            finished=beam.finished,
            simulator_steps=steps.sum(dtype=jnp.int32),
            read_state=jnp.array(self.sees == "state"),
            fault=now.fault.code,
            fault_layer=now.fault.layer,
            fault_observation=now.fault.observation,
        )
