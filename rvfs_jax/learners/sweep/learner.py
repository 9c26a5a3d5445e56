"""A round of the sweep, and of RVFS-exo, as one pure function."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from rvfs_jax.checks import check_key
from rvfs_jax.kernels.core_set import CoreSet
from rvfs_jax.kernels.extremes import Extremes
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

PHASES = "forward", "audit", "backward", "clone", "score", "verify"

_VISITED = 16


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
    steps_by_phase: Array  # [6] int32, in the order of `PHASES`
    audits: Array  # [] int32: how many more times each pair of a deterministic simulator was drawn
    simulator_calls: Array  # [] int32: the batched calls that made the steps, one after another


def _each(one: Callable[..., State], key: Array, state: State, count: ArrayLike, stops: Any = None) -> State:
    """`one(key, state, index)`, `count` times, or until `stops(state)`."""

    def goes_on(carry: tuple[State, Array]) -> Array:
        # Under `vmap`, a loop that ends alike for all seeds is far cheaper.
        return carry[1] < count if stops is None else (carry[1] < count) & ~stops(carry[0])

    def step(carry: tuple[State, Array]) -> tuple[State, Array]:
        return one(fork(key, carry[1]), *carry), carry[1] + 1

    return jax.lax.while_loop(goes_on, step, (state, jnp.int32(0)))[0]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Learner(Sweep):
    """`init(key)`, `step(key, state)` and `policy(state)`. A run is `iterations` steps, each of one round."""

    spec: Spec = dataclasses.field(default=(), metadata={"static": True})
    iterations: int = dataclasses.field(default=0, metadata={"static": True})
    allowance: Any = 0  # of simulator steps, for a round

    @jax.jit
    def step(self, key: Array, state: State) -> tuple[State, Info]:
        """Test, add the pairs that fail, fit, clone; then test along the new policy's episodes."""
        check_key(key)
        keys = forks(key, 7)
        horizon = self.sim.horizon
        shapes = self.shapes
        audits = jnp.int32(0)
        fitted = state.values if state.earlier is None else state.earlier[0]
        stops = None if self.config.stops_when_full is None else self._stops
        limit = self.allowance - shapes.episodes * horizon  # One score is held back.
        spent = StepCount.up_to(limit, Extremes.none(key, self.sim))
        state = forward.begin(keys[0], self, state._replace(spent=spent))
        steps = {}

        state = _each(lambda k, x, h: self.test(forks(k, 2), x, fitted, h), keys[1], state, horizon, stops)
        steps["forward"] = state.spent.steps
        if shapes.deterministic:
            state, audits = forward.audit(keys[2], self, state, ~_overflowed(state))
        steps["audit"] = state.spent.steps
        state = self._framed(keys[3], state)
        state = _each(
            lambda k, x, i: backward.fit(k, self, x, horizon - 1 - i), keys[4], state, horizon, stops
        )
        steps["backward"] = state.spent.steps
        if not shapes.direct:
            turns = self.config.clone_batches * horizon
            state = _each(lambda k, x, i: cloning.clone(k, self, x, i), keys[5], state, turns, stops)
        steps["clone"] = state.spent.steps
        state, scoring = self._score_and_verify(keys[6], state, True if stops is None else ~stops(state))
        steps["score"] = steps["clone"] + scoring
        steps["verify"] = state.spent.steps
        return state, _info(state, jnp.diff(jnp.stack([steps[x] for x in PHASES]), prepend=0), audits)

    def _stops(self, state: State) -> Array:
        return (
            state.spent.starved
            | (state.spent.fault != 0)
            | (self.config.stops_when_full & _overflowed(state))
        )

    def _framed(self, key: Array, state: State) -> State:
        """A shared core set is measured once, on all the states that the round has met."""
        if not self.shapes.shared or state.frames is None:
            return state
        known = state.pool._replace(used=jnp.arange(self.shapes.pool) < state.pool.size)
        frame = forward.cover(key, self, state._replace(pool=known), None).frame
        return state._replace(frames=put(state.frames, 0, frame))

    def _score_and_verify(self, key: Array, state: State, wanted: ArrayLike) -> tuple[State, Array]:
        """Play batches of fresh episodes, and test along the first few. Also gives the episodes' steps."""
        shapes = self.shapes
        config = self.config
        policy = Bundle(self.policy(state))
        most = shapes.episodes * self.sim.horizon
        spent = state.spent._replace(limit=state.spent.limit + most)
        affordable = jnp.minimum(config.scoring * spent.steps, (spent.limit - spent.steps) / 2) // most
        batches = wanted * jnp.clip(affordable.astype(jnp.int32), config.scores, shapes.batches)

        def goes_on(carry: tuple[State, Array]) -> Array:
            returns, played = carry[0].returns
            count = carry[0].spent
            agree = shapes.deterministic & (played >= config.scores) & (returns[0] == returns[0, 0]).all()
            return (played < batches) & ~agree & (count.steps + most <= count.limit)

        def batch(carry: tuple[State, Array]) -> tuple[State, Array]:
            state = carry[0]
            index = carry[0].returns[1]
            playing, choosing, testing = forks(fork(key, index), 3)
            played = play(playing, self.sim, policy, shapes.episodes, shapes.kept)
            state, before = _after(state, played), state.findings
            tested = verify.sample(choosing, played.returns[: shapes.kept], shapes.tested)
            layers = self.sim.horizon * (index < config.tests)
            state = _each(
                lambda k, x, h: verify.verify(k, self, x, played, tested, h), testing, state, layers
            )
            found = jax.tree.map(
                lambda *x: jnp.where(layers > 0, *x), _joined(before, state.findings, index), before
            )
            return state._replace(findings=found), carry[1] + played.layers * shapes.episodes

        first = state._replace(spent=spent, returns=jax.tree.map(jnp.zeros_like, state.returns)), jnp.int32(0)
        return jax.lax.while_loop(goes_on, batch, first)

    def policy(self, state: State) -> Policy:
        """The executable policy of the last round."""
        sizes = self.sim.horizon, self.sim.own_actions.num_actions
        window = self.sim.history_window
        return Policy(self.policy_class, state.policy, *sizes, self.spec, history_window=window).acting_in(
            self.sim
        )

    @jax.jit
    def init(self, key: Array) -> State:
        """Empty core sets, and zeros of the shapes that a round fills in. It makes no simulator step."""
        check_key(key)
        shapes = self.shapes
        horizon = self.sim.horizon
        actions = self.sim.num_actions
        layers = 1 if shapes.shared else horizon
        rows = shapes.rows
        start = jax.eval_shape(self.sim.init, key)
        seen = jax.eval_shape(lambda x: self.see(x, self.sim.observe(x), 0), start)
        pool = Pool.empty(seen, shapes.pool)
        none = jnp.zeros((), jnp.int32)
        draws = jnp.zeros((rows, actions, shapes.draws), jnp.float32)
        state = State(
            core=_zeros(
                CoreSet(_zeros(start, shapes.pairs), _zeros(none, shapes.pairs), none, none > 0), layers
            ),
            depths=_zeros(none, rows),
            values=None,
            policy=None,
            bounds=jnp.array([jnp.inf, -jnp.inf], jnp.float32),
            spent=StepCount.up_to(0, Extremes.none(key, self.sim)),
            findings=Findings.none(horizon),
            regression=None if shapes.keeps_states else _zeros(start, horizon, rows),
            frames=None,
            pool=pool,
            kept=_zeros(Draws(draws, draws.astype(jnp.int32), pool.seen.features, none), layers)
            if shapes.keeps_draws
            else None,
            losses=jnp.zeros((horizon, rows), jnp.float32),
            contenders=jnp.zeros((horizon, actions), bool),
            clone_states=None if shapes.direct else _zeros(start, shapes.clone_batch),
            alike=Alike.empty(start, shapes.pool, shapes.alike) if shapes.alike else None,
            returns=(jnp.zeros((shapes.batches, shapes.episodes, 2), jnp.float32), none),
            visited=_zeros((start, none > 0), horizon, min(shapes.kept, _VISITED)),
        )
        frame, values, policy = jax.eval_shape(functools.partial(self._fits, key), state)
        return state._replace(
            frames=_zeros(frame, layers), values=_zeros(values, horizon), policy=_zeros(policy, horizon)
        )

    def _fits(self, key: Array, state: State) -> tuple[PyTree, PyTree, PyTree]:
        """One layer's frame, values and rule, which `init` reads for their shapes."""
        frame = forward.cover(key, self, state, None).frame
        rows = self.rows(state, 0)
        used = rows.legal.any(1)
        blank = used.astype(jnp.float32)
        features = self.features(self.values, rows.states, used, 0)
        data = Regression(features, blank, blank, rows.pairs, frame)
        states = rows.states if self.shapes.direct else state.clone_states
        legal = self.legal(states)
        examples = Examples(self.features(self.policies, states, legal.any(1)), legal * jnp.float32(0), legal)
        examples = examples._replace(frame=frame, values=blank) if self.shapes.direct else examples
        policy = backward.fit_policy(key, self.policy_class, examples)
        return frame, backward.fit_values(key, self.value_class, data), policy


def _zeros(tree: PyTree, *lead: int) -> PyTree:
    return jax.tree.map(lambda x: jnp.zeros((*lead, *x.shape), x.dtype), tree)


def _overflowed(state: State) -> Array:
    return (state.findings.full | state.findings.crowded).any()


def _after(state: State, played: Episodes) -> State:
    """Count the episodes and their steps, and let their returns widen the range."""
    returns, index = state.returns
    low, high = state.bounds
    count = state.spent._replace(
        steps=state.spent.steps + played.layers * len(played.returns), calls=state.spent.calls + played.layers
    )
    return state._replace(
        spent=count.with_fault(*played.fault).having_met(played.extremes, played.blowups),
        bounds=jnp.stack([jnp.minimum(low, played.returns.min()), jnp.maximum(high, played.returns.max())]),
        returns=(put(returns, index, jnp.stack([played.returns, played.residues], 1)), index + 1),
        visited=take((played.kept.states, played.kept.live), np.s_[:, :_VISITED]),
    )


def _joined(old: Findings, new: Findings, index: Array) -> Findings:
    """The findings of one more batch of tests, with those of the `index` before it."""
    means = ("shortfall", "clear_shortfall")
    return new._replace(
        noisy=old.noisy | new.noisy,
        widths=jnp.maximum(old.widths, new.widths),
        failures=old.failures + new.failures,
        estimate=jnp.where(index == 0, new.estimate, old.estimate),
        **{x: (index * getattr(old, x) + getattr(new, x)) / (index + 1) for x in means},
    )


def _info(state: State, steps: Array, audits: Array) -> Info:
    found = state.findings
    returns, batches = state.returns
    returns, played = returns.sum(2), (jnp.arange(len(returns)) < batches)[:, None]
    return Info(
        simulator_steps=state.spent.steps,
        return_mean=returns.mean(where=played),
        return_stderr=returns.std(ddof=1, where=played)
        / jnp.sqrt(batches * returns.shape[1]).astype(jnp.float32),
        core_pairs=jnp.broadcast_to(state.core.size, found.full.shape),
        widths=found.widths,
        failures=found.failures.sum(dtype=jnp.int32),
        full=_overflowed(state),
        starved=state.spent.starved,
        fault=state.spent.fault,
        fault_layer=state.spent.fault_layer,
        steps_by_phase=steps,
        audits=audits,
        simulator_calls=state.spent.calls,
    )
