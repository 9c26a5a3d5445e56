"""A planner that improves on any policy, by playing it on from each action on common random numbers."""

from __future__ import annotations

import dataclasses
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from rvfs_jax.checks import check_key
from rvfs_jax.features import ratio
from rvfs_jax.kernels.backup import draw_shared
from rvfs_jax.kernels.keys import fork, forks
from rvfs_jax.kernels.rollout import act, have_met, seen_by, unroll
from rvfs_jax.policies.action_values import ActionValues
from rvfs_jax.policies.actor import Actor
from rvfs_jax.policies.base import Policy
from rvfs_jax.policies.inputs import check_values
from rvfs_jax.protocol import Observation, Simulator, State, as_arrays
from rvfs_jax.pytrees import Bundle, PyTree, repeat, select
from rvfs_jax.rules import first_carry, settled

_NETWORK_STEPS = 256

# Of the steps: backups of one step, for a policy with values; and rollouts that pick a challenger.
_SHALLOW = 0.15
_RACING = 0.45

# A rollout that may be cut short is cut so that a challenger gets this many, but at no less than this depth.
# The policy learnt from returns of several steps, so a shorter rollout knows less than it does.
_TRIALS = 8
_LEAST_DEPTH = 8

# A challenger must lead on fresh rollouts by `_ERRORS` standard errors, plus `_FEW` over their
# degrees of freedom. A few trials often agree by chance.
_ERRORS = 1.5
_FEW = 16

_LEAST_TRIALS = 6
"""In a random simulator. Fewer often agree exactly, and so show no error, where an outcome is missed."""

_UNSEEN = 3.0
"""A loss that `n` trials did not meet is rarer than this over `n`, at 95% confidence."""

_SURE = 3
"""A lead of this many times its bar is not in doubt for noise, only for the values at which it was cut."""


class _Root(NamedTuple):
    """Where a decision is made."""

    state: State
    layer: Array
    carry: PyTree  # the policy's, once it has stepped there


class _Trial(NamedTuple):
    """Each candidate, played on on one key."""

    returns: Array  # [K]
    rewards: Array  # [K]: the returns without the values at which they were cut
    length: Array
    whole: Array  # nothing that follows can differ


class _Leads(NamedTuple):
    """Of each candidate over the first, summed over trials."""

    trials: Array
    sums: Array  # [K]
    squares: Array  # [K]
    earned: Array  # [K]: the part of the sums that is rewards
    own: Array  # [2, 2]: products of the first's return and its length

    def add(self, trial: _Trial, counts: Array) -> _Leads:
        leads, earned = (jnp.where(counts, x - x[0], 0) for x in (trial.returns, trial.rewards))
        own = counts * jnp.stack([trial.returns[0], trial.length.astype(jnp.float32)])
        return jax.tree.map(jnp.add, self, _Leads(counts, leads, leads**2, earned, own[:, None] * own))

    @property
    def means(self) -> Array:
        return ratio(self.sums, self.trials)

    @property
    def bars(self) -> Array:
        """What a mean must pass: its error, and one outcome of the size of the noise that no trial met."""
        variances = ratio(jnp.maximum(self.squares - self.sums * self.means, 0), self.trials - 1)
        noise = ratio(
            jnp.maximum(self.own[0, 0] - ratio(self.own[0, 1] ** 2, self.own[1, 1]), 0), self.trials
        )
        errors = _ERRORS + _FEW / jnp.maximum(self.trials - 1, 1)
        return errors * jnp.sqrt(variances / self.trials) + jnp.sqrt(noise) / self.trials

    def passes(self, times: float = 1) -> Array:
        """Whether the second candidate leads by so many times its bar."""
        return self.means[1] > times * self.bars[1]

    @property
    def holds(self) -> Array:
        """Its lead passes the bar, and shows in the rewards too.

        A value errs alike in every trial, so by itself it could favour the same detour at every step.
        """
        return self.passes() & (self.earned[1] > 0)

    def are_enough(self, least_trials: ArrayLike, worst_loss: ArrayLike) -> Array:
        """Whether the lead would stand if a loss that these trials missed were as common as they allow."""
        return (self.trials >= least_trials) & (self.sums[1] >= _UNSEEN * worst_loss)

    def shown(self, least_trials: ArrayLike, worst_loss: ArrayLike) -> Array:
        return self.are_enough(least_trials, worst_loss) & self.holds


class _Rolling(NamedTuple):
    """Between two trials."""

    leads: _Leads
    spent: Array
    made: Array
    longest: Array  # of the trials so far
    outlasted: Array  # the latest was cut short, and had been longer than that


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Lookahead:
    """`planner(key, state, layer)` is an action, for at most `steps` steps. See `rvfs.lookahead`.

    For a policy with memory it is `carry, action = planner.step(key, carry, state, layer)`.
    """

    sim: Simulator
    policy: Bundle[Any]
    steps: int = dataclasses.field(metadata={"static": True})
    worst_loss: Any  # [] float32: of one step, if one far beyond the usual has been met; else 0
    is_random: Any  # [] bool: two draws of a step have differed

    uses_simulator: ClassVar[bool] = True

    @property
    def steps_per_call(self) -> int:
        return self.steps

    def __repr__(self) -> str:
        return f"Lookahead({self.policy.value!r}, steps={self.steps})"

    def initial_carry(self) -> PyTree:
        return first_carry(self.policy.value)

    def _no_carry(self) -> PyTree:
        if jax.tree.leaves(carry := self.initial_carry()):
            raise ValueError(
                "This planner's policy has memory. Begin each episode with carry = planner.initial_carry(), "
                "and at each step call carry, action = planner.step(key, carry, state, layer)."
            )
        return carry

    def _estimate(self, carry: PyTree, observation: Observation, layer: Array, legal: Array) -> Array | None:
        if not isinstance(policy := self.policy.value, Policy):
            return None
        return policy.value_of(carry, seen_by(self.sim, policy, observation), layer, legal)

    def _overruled(self, carry: PyTree, action: Array) -> PyTree:
        policy = self.policy.value
        return policy.overruled(carry, action) if isinstance(policy, Policy) else carry

    def value(self, observation: Observation, layer: ArrayLike = 0, carry: PyTree = None) -> Array:
        """The policy's estimate of the return, which is 0 at `layer = H`. It is no evidence of any."""
        policy = self.policy.value
        carry = self._no_carry() if carry is None else carry
        value = self._estimate(carry, observation, jnp.asarray(layer), self.sim.actions.joined(None))
        if value is None:
            raise ValueError(f"{policy!r} has no values.")
        return jnp.where((jnp.asarray(layer) < self.sim.horizon) | self.sim.endless, value, 0)

    @property
    def _discount(self) -> ArrayLike:
        policy = self.policy.value
        family = policy.family.value if isinstance(policy, Policy) else None
        return family.discount(policy.params) if isinstance(family, Actor | ActionValues) else 1.0

    def _value(self, carry: PyTree, state: State, layer: Array) -> Array | None:
        """The policy's own estimate, if it has one."""
        sim = self.sim
        value = self._estimate(carry, sim.observe(state), layer, sim.legal(state))
        return (
            None
            if value is None
            else jnp.where(sim.live(state) & ((layer < sim.horizon) | sim.endless), value, 0)
        )

    def _trial(self, key: Array, root: _Root, actions: Array, depth: Any) -> _Trial:
        """To `depth` steps, or until all have come to one state."""
        sim = self.sim
        layer = root.layer
        streams = jnp.zeros(len(actions), jnp.int32)
        carries = jax.vmap(self._overruled, (None, 0))(root.carry, actions)
        first, rest = forks(key, 2)
        moved = draw_shared(first, sim, repeat(root.state, len(actions)), actions, streams)
        ahead = jnp.zeros_like(moved.reward)
        last = moved.state
        reached = layer + 1
        if sim.endless and getattr(sim.env.value, "is_terminal", None) is not None:
            last = select(moved.live, last, repeat(sim.init(fork(rest, 4)), len(actions)))
            fresh = repeat(settled(self.initial_carry(), root.carry), len(actions))
            carries = select(moved.live, carries, fresh)
        if depth is not None:
            layers = layer + 1, layer + depth
            played = unroll(
                rest,
                sim,
                self.policy.value,
                last,
                streams,
                layers,
                discount=self._discount,
                until_met=True,
                carries=carries,
            )
            ahead = played.returns
            last = played.last
            carries = played.carries
            reached = played.layers
        rewards = (moved.reward + self._discount * ahead).astype(jnp.float32)
        if (values := jax.vmap(self._value, (0, 0, None))(carries, last, reached)) is not None:
            ahead += self._discount ** (reached - layer - 1.0) * values
        ended = ((reached >= sim.horizon) | ~jax.vmap(sim.live)(last).any()) & (not sim.endless)
        returns = (moved.reward + self._discount * ahead).astype(jnp.float32)
        return _Trial(returns, rewards, reached - layer, ended | have_met((last, carries)))

    def _rollouts(self, key: Array, root: _Root, actions: Array, steps: int, depth: ArrayLike) -> _Leads:
        """As many trials as the steps pay for. One that they cut short of `depth` does not count.

        None does if that one outlasted all the others, since what is slow to show may be what matters.
        """
        size = len(actions)
        sim = self.sim
        wanted = jnp.int32(depth)
        if not sim.endless:
            wanted = jnp.minimum(sim.horizon - root.layer, wanted)

        def trial(now: _Rolling) -> _Rolling:
            room = jnp.minimum(wanted, (steps - now.spent) // size)
            played = self._trial(fork(key, now.made), root, actions, room)
            counts = (room == wanted) | played.whole
            return _Rolling(
                leads=now.leads.add(played, counts),
                spent=now.spent + size * played.length,
                made=now.made + 1,
                longest=jnp.maximum(now.longest, played.length),
                outlasted=~counts & (played.length > now.longest),
            )

        zeros = jnp.zeros(size, jnp.float32)
        none = _Leads(jnp.float32(0), zeros, zeros, zeros, jnp.zeros((2, 2), jnp.float32))
        first = _Rolling(none, jnp.int32(0), jnp.int32(0), jnp.int32(0), jnp.array(False))
        last = jax.lax.while_loop(lambda now: now.spent + size <= steps, trial, first)
        return jax.tree.map(lambda x: jnp.where(last.outlasted, 0, x), last.leads)

    def _wins(self, key: Array, root: _Root, pair: Array, steps: int, depth: int) -> Array:
        """Whether the second of two actions is shown to be the better."""
        sim = self.sim
        demands = jnp.where(self.is_random, _LEAST_TRIALS, 2), self.worst_loss
        if (
            sim.endless and self._value(root.carry, root.state, root.layer) is None
        ):  # Only rollouts that have met tell the whole.
            return self._rollouts(key, root, pair, steps, steps).shown(*demands)
        if sim.endless or depth >= sim.horizon or steps < 8 * depth:
            return self._rollouts(key, root, pair, steps, depth).shown(*demands)
        # More trials would not mend a value's error. So once two agree, the rest of the steps go to depth.
        first, second = forks(key, 2)
        left = steps - 4 * depth
        early = self._rollouts(first, root, pair, 4 * depth, depth)
        sure = early.are_enough(*demands) & early.passes(_SURE)
        later = self._rollouts(second, root, pair, left, jnp.where(sure, left // 2, depth))
        return jnp.where(sure, later.holds, jax.tree.map(jnp.add, early, later).shown(*demands))

    def __call__(self, key: Array, state: State, layer: ArrayLike | None = None) -> Array:
        _, action = self.step(key, self._no_carry(), state, layer)
        return action

    def step(
        self, key: Array, carry: PyTree, state: State, layer: ArrayLike | None = None
    ) -> tuple[PyTree, Array]:
        """The carry for the episode's next step, and the action."""
        sim = self.sim
        state = as_arrays(state)
        check_key(key)
        check_values(None, layer, None, None if sim.endless else sim.horizon, sim.actions)
        given, wanted = (
            [x.shape for x in jax.tree.leaves(y)] for y in (state, Simulator.init.eval_shape(sim, key))
        )  # type: ignore[attr-defined]
        if given != wanted:
            raise ValueError(
                f"A planner takes one state, with leaves of shape {wanted}, not {given}. Pass what env.init "
                "or env.step returns, not its observation, and use jax.vmap for a batch."
            )
        return self._decide(key, carry, state, jnp.asarray(0 if layer is None else layer, jnp.int32))

    @jax.jit
    def _decide(self, key: Array, carry: PyTree, state: State, layer: Array) -> tuple[PyTree, Array]:
        sim = self.sim
        acting, choosing, shallow, racing, testing = forks(key, 5)
        stepped, own = act(acting, acting, sim, self.policy.value, carry, state, layer)
        root = _Root(state, layer, stepped)
        legal = sim.legal(state)
        others, allowed = sim.actions.neighbours(own, legal, sim.bounds)
        others = jnp.where(allowed.reshape(-1, *[1] * own.ndim), others, own)
        valued = self._value(carry, state, layer) is not None
        steps = self.steps

        order = jax.random.uniform(choosing, allowed.shape)
        trials = int(_SHALLOW * steps) // len(others) * valued
        if trials:
            backups = jax.lax.map(
                lambda key: self._trial(key, root, others, None).returns,
                forks(shallow, trials),
                batch_size=64,
            )
            order = backups.mean(0)
            steps = steps - trials * len(others)
        # With no end, both the depth and the number of trials must grow with the steps.
        cut = int(steps**0.75) if sim.endless else steps // (4 * _TRIALS)
        depth = max(cut, _LEAST_DEPTH) if valued or sim.endless else sim.horizon
        race = int(_RACING * self.steps)
        size = min(max(race // min(depth, sim.horizon), 2 + 2 * (not trials)), len(others))
        rows = jax.lax.top_k(jnp.where(allowed, order, -jnp.inf), size)[1]
        if race >= size > 1 and len(others) > 2:  # One challenger needs no race.
            leads = self._rollouts(racing, root, others[rows], race, depth)
            merits = jnp.where(allowed[rows], leads.means, -jnp.inf)
            steps = steps - race
            rows = rows[merits.argmax()][None]

        # The best of many noisy means is too large, so the challenger is tried afresh against the policy.
        action = own
        pair = jnp.stack([own, others[rows[0]]])
        if steps >= 2 * len(pair):
            action = jnp.where(self._wins(testing, root, pair, steps, depth), pair[1], own)
        return self._overruled(stepped, action), sim.actions.point(action, sim.action_points)


def planner_of(sim: Simulator, policy: Any, worst_loss: float = 0.0) -> Lookahead | None:
    """For the stream's policy; None for any other."""
    if not (isinstance(policy, Policy) and isinstance(policy.family.value, Actor | ActionValues)):
        return None
    return Lookahead(sim.for_users(), Bundle(policy), _NETWORK_STEPS, np.float32(worst_loss), np.True_)
