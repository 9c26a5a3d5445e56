"""A round of the sweep, and of RVFS-exo, as one pure function."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from rvfs_jax.checks import check_key
from rvfs_jax.kernels.core_set import CoreSet
from rvfs_jax.kernels.keys import fork, forks
from rvfs_jax.kernels.pairs import StepCount
from rvfs_jax.kernels.rollout import Episodes, play
from rvfs_jax.learners.sweep import backward, cloning, forward, verify
from rvfs_jax.learners.sweep.alike import Alike
from rvfs_jax.learners.sweep.pool import Pool
from rvfs_jax.learners.sweep.state import Draws, Findings, State
from rvfs_jax.learners.sweep.sweep import Sweep
from rvfs_jax.policies.base import Examples, Policy, Spec
from rvfs_jax.pytrees import Bundle, PyTree, put, take
from rvfs_jax.values.base import Regression


class Info(NamedTuple):
    """What one round did."""

    simulator_steps: Array  # [] int32
    return_mean: Array  # [] of the round's policy, on fresh episodes
    return_stderr: Array  # []
    core_pairs: Array  # [H] int32
    widths: Array  # [H]: the widest test along those episodes, which fails above 1
    failures: Array  # [] int32: the tests that failed there
    full: Array  # [] bool: a core set had no room for a pair that failed
    starved: Array  # [] bool: the round left some draws out, to stay within its share of `max_steps`
    fault: Array  # [] int32: 0, or the `Fault` of a non-finite draw
    fault_layer: Array  # [] int32


class Stretch(NamedTuple):
    """The part of a pass to make in one call. Keys follow the layer, so cuts do not change a result."""

    first: ArrayLike
    last: ArrayLike
    until_full: ArrayLike | None = None  # whether to stop early once a core set or the pool has overflowed


def _each(one: Callable[..., State], key: Array, state: State, stretch: Stretch) -> tuple[State, Array]:
    """`one(key, state, index)` along the stretch, and the index reached."""

    def goes_on(carry: tuple[State, Array]) -> Array:
        if stretch.until_full is None:  # Under `vmap`, a loop that ends alike for all seeds is far cheaper.
            return carry[1] < stretch.last
        found = carry[0].findings
        return (carry[1] < stretch.last) & ~(stretch.until_full & (found.full | found.crowded).any())

    def step(carry: tuple[State, Array]) -> tuple[State, Array]:
        return one(fork(key, carry[1]), *carry), carry[1] + 1

    return jax.lax.while_loop(goes_on, step, (state, jnp.asarray(stretch.first, jnp.int32)))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Learner(Sweep):
    """`init(key)`, `step(key, state)` and `policy(state)`. A run is `iterations` steps, each of one round."""

    spec: Spec = dataclasses.field(default=(), metadata={"static": True})
    iterations: int = dataclasses.field(default=0, metadata={"static": True})
    allowance: int = dataclasses.field(
        default=0, metadata={"static": True}
    )  # of simulator steps, for a round

    @jax.jit
    def step(self, key: Array, state: State) -> tuple[State, Info]:
        """Test, add the pairs that fail, fit, clone; then test along the new policy's episodes."""
        check_key(key)
        keys, layers = forks(key, 5), Stretch(0, self.sim.horizon)
        state = state._replace(
            spent=StepCount.up_to(self.allowance - self.shapes.episodes * self.sim.horizon)
        )
        state, _ = self.test(keys[0], state, layers, state.values)
        state, _ = self.fit(keys[1], state, layers)
        if not self.shapes.direct:
            state, _ = self.clone(keys[2], state, Stretch(0, self.config.clone_batches * self.sim.horizon))
        played = play(keys[3], self.sim, Bundle(self.policy(state)), self.shapes.episodes, self.shapes.kept)
        state, _ = self.verify(keys[4], _after(state, played), layers, played)
        return state, _info(state, played)

    def test(self, key: Array, state: State, stretch: Stretch, fitted: PyTree) -> tuple[State, Array]:
        """The forward pass, against the confidence sets of `fitted`, which may be None."""
        starting, key = forks(key, 2)
        state = jax.lax.cond(stretch.first == 0, lambda: forward.begin(starting, self, state), lambda: state)
        return _each(lambda k, state, h: forward.test(k, self, state, fitted, h), key, state, stretch)

    def fit(self, key: Array, state: State, stretch: Stretch) -> tuple[State, Array]:
        """The backward pass, whose stretches count from the last layer."""
        if self.shapes.shared and state.frames is not None:
            known = state.pool._replace(used=jnp.arange(self.shapes.pool) < state.pool.size)
            frame = forward.cover(key, self, state._replace(pool=known), None).frame
            state = state._replace(frames=put(state.frames, 0, frame))
        last = self.sim.horizon - 1
        return _each(lambda k, state, i: backward.fit(k, self, state, last - i), key, state, stretch)

    def clone(self, key: Array, state: State, stretch: Stretch) -> tuple[State, Array]:
        return _each(lambda k, state, i: cloning.clone(k, self, state, i), key, state, stretch)

    def verify(self, key: Array, state: State, stretch: Stretch, played: Episodes) -> tuple[State, Array]:
        choosing, key = forks(key, 2)
        tested = verify.sample(choosing, played.returns[: self.shapes.kept], self.shapes.tested)
        return _each(
            lambda k, state, h: verify.verify(k, self, state, played, tested, h), key, state, stretch
        )

    def policy(self, state: State) -> Policy:
        """The executable policy of the last round."""
        return Policy(
            self.policy_class, state.policy, self.sim.horizon, self.sim.num_actions, self.spec
        ).acting_in(self.sim)

    @jax.jit
    def init(self, key: Array) -> State:
        """Empty core sets, and zeros of the shapes that a round fills in. It makes no simulator step."""
        check_key(key)
        shapes, horizon, actions = self.shapes, self.sim.horizon, self.sim.num_actions
        layers, rows = 1 if shapes.shared else horizon, shapes.rows
        start = jax.eval_shape(self.sim.init, key)
        seen = jax.eval_shape(lambda x: self.see(x, self.sim.observe(x), 0), start)
        pool, none = Pool.empty(seen, shapes.pool), jnp.zeros((), jnp.int32)
        draws = jnp.zeros((rows, actions, shapes.draws), jnp.float32)
        state = State(
            core=_zeros(
                CoreSet(_zeros(start, shapes.pairs), _zeros(none, shapes.pairs), none, none > 0), layers
            ),
            depths=_zeros(none, rows),
            values=None,
            policy=None,
            bounds=jnp.array([jnp.inf, -jnp.inf], jnp.float32),
            spent=StepCount.up_to(0),
            findings=Findings.none(horizon),
            regression=None if shapes.keeps_states else _zeros(start, horizon, rows),
            frames=None,
            pool=pool,
            kept=_zeros(Draws(draws, draws.astype(jnp.int32), pool.seen.features, none), layers)
            if shapes.keeps_draws
            else None,
            losses=jnp.zeros((horizon, rows), jnp.float32),
            contenders=jnp.zeros((horizon, actions), bool),
            walkers=None if shapes.direct else _zeros(start, shapes.clone_batch),
            alike=Alike.empty(start, shapes.pool, shapes.alike) if shapes.alike else None,
        )
        frame, values, policy = jax.eval_shape(functools.partial(self._fits, key), state)
        return state._replace(
            frames=_zeros(frame, layers), values=_zeros(values, horizon), policy=_zeros(policy, horizon)
        )

    def _fits(self, key: Array, state: State) -> tuple[PyTree, PyTree, PyTree]:
        """One layer's frame, values and rule, which `init` reads for their shapes."""
        frame, rows = forward.cover(key, self, state, None).frame, self.rows(state, 0)
        used = rows.legal.any(1)
        blank = used.astype(jnp.float32)
        features = self.features(self.values, rows.states, used, 0)
        data = Regression(features, blank, blank, rows.pairs, self.config.pessimism, frame)
        states = rows.states if self.shapes.direct else state.walkers
        legal = self.legal(states)
        examples = Examples(self.features(self.policies, states, legal.any(1)), legal * jnp.float32(0), legal)
        examples = examples._replace(frame=frame if self.shapes.direct else None)
        policy = backward.fit_policy(key, self.policy_class, examples)
        return frame, backward.fit_values(key, self.value_class, data), policy


def _zeros(tree: PyTree, *lead: int) -> PyTree:
    return jax.tree.map(lambda x: jnp.zeros((*lead, *x.shape), x.dtype), tree)


def _after(state: State, played: Episodes) -> State:
    """Count the episodes' steps, and let their returns widen the range."""
    layer = jnp.argmax(played.faults > 0).astype(jnp.int32)
    steps = played.layers * len(played.returns)  # They were held back from the limit.
    count = state.spent._replace(steps=state.spent.steps + steps, limit=state.spent.limit + steps)
    low, high = (
        jnp.minimum(state.bounds[0], played.returns.min()),
        jnp.maximum(state.bounds[1], played.returns.max()),
    )
    count = count.with_fault(take(played.faults, layer), layer, take(played.glimpses, layer))
    return state._replace(spent=count, bounds=jnp.stack([low, high]))


def _info(state: State, played: Episodes) -> Info:
    found, returns = state.findings, played.returns
    return Info(
        simulator_steps=state.spent.steps,
        return_mean=returns.mean() + played.residues.mean(),
        return_stderr=returns.std(ddof=1) / len(returns) ** 0.5,
        core_pairs=jnp.broadcast_to(state.core.size, found.full.shape),
        widths=found.widths,
        failures=found.failures.sum(dtype=jnp.int32),
        full=(found.full | found.crowded).any(),
        starved=state.spent.starved,
        fault=state.spent.fault,
        fault_layer=state.spent.fault_layer,
    )
