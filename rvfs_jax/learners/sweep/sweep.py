"""What every pass of a round works with."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from rvfs_jax.features import fingerprint
from rvfs_jax.kernels.backup import backed_up
from rvfs_jax.kernels.contest import Rounding
from rvfs_jax.kernels.core_set import CoreSet
from rvfs_jax.kernels.keys import fork
from rvfs_jax.kernels.pairs import draw_pairs
from rvfs_jax.kernels.width import width_of
from rvfs_jax.learners.sweep.config import Config, Shapes
from rvfs_jax.learners.sweep.pool import ENDED, Pool, Seen
from rvfs_jax.learners.sweep.state import Draws, State
from rvfs_jax.protocol import Observation, Simulator, Transition
from rvfs_jax.protocol import State as SimulatorState
from rvfs_jax.pytrees import Bundle, PyTree, T, dropping, take
from rvfs_jax.values.base import Traits


class Rows(NamedTuple):
    """A layer's regression states: the next states of its core pairs."""

    states: SimulatorState  # [M, ...]
    legal: Array  # [M, A] bool; all false for padding and at a terminal state
    pairs: Array  # [M] int32: the core pair that each came from


def note(state: State, layer: ArrayLike, **found: ArrayLike) -> State:
    """Set this layer's entry of some findings."""
    old = state.findings._asdict()
    new = {name: old[name].at[layer].set(jnp.asarray(x, old[name].dtype)) for name, x in found.items()}
    return state._replace(findings=state.findings._replace(**new))


def digest(*draws: PyTree) -> Array:
    """A hash of `[B]` draws, to be summed over chunks."""
    return jax.vmap(fingerprint)(draws)[:, 0].sum(dtype=jnp.uint32)


def from_previous(fit: Callable[[PyTree], T], family: Any, layers: PyTree, layer: Array) -> T:
    """`fit` of the previous entry of `layers` for a class that starts warm; else, and at layer 0, of None."""
    if layers is None or not Traits.of(family).warm_start:
        return fit(None)
    return jax.lax.cond(layer == 0, lambda: fit(None), lambda: fit(take(layers, layer - 1)))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Sweep:
    """A simulator, the two classes and the sizes. It is a pytree. `Table` and `Fitted` fill in the rest."""

    sim: Simulator
    value_class: Bundle[Any]
    policy_class: Bundle[Any]
    config: Config
    rounding: Rounding | None = None  # RVFS-exo's, with an offset `[H]`
    sign: Any = 1.0  # -1 fits the values of the worst policy

    @property
    def shapes(self) -> Shapes:
        return self.config.shapes

    @property
    def values(self) -> Any:
        return self.value_class.value

    @property
    def policies(self) -> Any:
        return self.policy_class.value

    def slot(self, layer: ArrayLike) -> Any:
        """Where this layer's core set is."""
        return 0 if self.shapes.shared else layer

    def deeper(self, layer: ArrayLike) -> Array:
        """The next layer. Past the last it is the last again, whose values are then masked."""
        return jnp.minimum(jnp.asarray(layer) + 1, self.sim.horizon - 1)

    def rounding_at(self, layer: ArrayLike) -> Rounding | None:
        return self.rounding and Rounding(self.rounding.size, jnp.asarray(self.rounding.offset)[layer])

    def threshold(self, state: State) -> Array:
        """The paper's `eps`, in the units of the rewards."""
        span = state.bounds[1] - state.bounds[0]
        return self.config.epsilon * jnp.where(span > 0, span, 1)

    def radius(self, state: State) -> Array:
        """The paper's `eps_reg`."""
        return self.threshold(state) / self.config.passing

    def width(self, state: State, params: PyTree, features: Array, live: Array) -> Array:
        """The width of a pair with draws `[n, d]`, in thresholds. It fails the test unless at most 1."""
        width = width_of(self.values, params, features, live, self.radius(state)) / self.threshold(state)
        return jnp.where(live.any(), jnp.nan_to_num(width, nan=1e6, posinf=1e6), 0)

    def legal(self, states: SimulatorState) -> Array:
        return jax.vmap(lambda x: self.sim.legal(x) & self.sim.live(x))(states)

    def names(self, states: SimulatorState) -> Array:
        return jax.vmap(lambda x: fingerprint(self.sim.observe(x)))(states)

    def rows(self, state: State, layer: Array | int) -> Rows:
        raise NotImplementedError

    def see(self, state: SimulatorState, observation: Observation, layer: Array | int) -> Seen:
        """What a pool holds of a state."""
        raise NotImplementedError

    def test(self, keys: Array, state: State, fitted: PyTree, layer: Array) -> State:
        """Add what fails among the draws that lead to this layer, then draw every action from its states.

        `fitted` is the last round's values, with their confidence sets, or None before the first.
        """
        raise NotImplementedError

    def grown(self, core: CoreSet, states: SimulatorState, pool: Pool, widths: Array) -> CoreSet:
        """A core set with what failed among the draws in `pool`, which are of every action of `states`."""
        raise NotImplementedError

    def wanted(self, state: State, rows: Rows, layer: Array) -> Array:
        """The pairs that the test draws at this layer. A shared core set draws each just once."""
        return rows.legal & (state.depths == layer)[:, None] if self.shapes.shared else rows.legal

    def features(self, family: Any, states: SimulatorState, used: Array, *layer: ArrayLike) -> Array:
        """`[M, d]`, in which a real row stands in for each that is not used."""
        features = jax.vmap(lambda x: family.features(self.sim.observe(x), *layer))(states)
        return jnp.where(used[:, None], features, jnp.where(used.any(), features[jnp.argmax(used)], 0))

    def back_up(self, layer: ArrayLike) -> Any:
        """`(transition, params)` to `r + V(x')`, for a draw made at this layer."""

        def value(moved: Transition, params: PyTree) -> Array:
            moved = moved._replace(
                reward=self.sign * moved.reward, live=moved.live & (jnp.asarray(layer) + 1 < self.sim.horizon)
            )
            values = self.values
            deeper = self.deeper(layer)
            return backed_up(moved, lambda x: values.predict(params, values.features(x, deeper))).astype(
                jnp.float32
            )

        return value

    def draw(
        self,
        key: Array,
        state: State,
        layer: Array,
        states: SimulatorState,
        wanted: Array,
        pool: Pool,
        n: int,
        alike: int = 0,
    ) -> tuple[State, Pool, Draws, Array]:
        """`n` draws of each wanted pair, whose next states join `pool`. The last result hashes them all.

        With `alike`, each row of `states` has that many, and the next states join `state.alike` too.
        """
        size = wanted.size * n

        def read(moved: Transition) -> tuple[Seen, Array, Array]:
            return self.see(moved.state, moved.observation, self.deeper(layer)), moved.reward, moved.live

        def gather(result: PyTree, pairs: Array, numbers: Array, found: tuple[Seen, Array, Array]) -> PyTree:
            pool, rewards, rows, outcomes, sample = result
            seen, reward, live = found
            places = jnp.where(numbers < n, pairs * n + numbers, size)
            pool, landed = pool.add(seen, live & (numbers < n), places)
            if alike:
                sample = sample.add(fork(key, -1 - places[0]), seen.states, landed)
            if self.shapes.deterministic:
                outcomes += digest(seen.names, reward, live, pairs)
            rewards = dropping(rewards, places).set(reward, mode="drop")
            rows = dropping(rows, places).set(landed, mode="drop")
            return pool, rewards, rows, outcomes, sample

        blank = pool, jnp.zeros(size, jnp.float32), jnp.full(size, ENDED, jnp.int32), jnp.uint32(0)
        (pool, rewards, rows, outcomes, sample), count = draw_pairs(
            *(key, self.sim, state.spent, layer, states, wanted, n, read, gather, (*blank, state.alike)),
            chunk=self.shapes.chunk,
            alike=alike,
            # Whitening tells signal from noise by comparing pairs, so theirs must be independent.
            shared_key=self.shapes.exact,
        )
        draws = Draws(
            rewards.reshape(*wanted.shape, n), rows.reshape(*wanted.shape, n), pool.seen.features, pool.size
        )
        return state._replace(spent=count, alike=sample), pool, draws, outcomes
