"""A planner that improves on any policy, by playing it on from each action under the same luck."""

from __future__ import annotations

import dataclasses
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from rvfs_jax.features import ratio
from rvfs_jax.kernels.backup import draw_shared
from rvfs_jax.kernels.keys import fork, forks
from rvfs_jax.kernels.rollout import act, unroll
from rvfs_jax.policies.action_values import ActionValues
from rvfs_jax.policies.actor import Actor
from rvfs_jax.policies.base import Policy
from rvfs_jax.protocol import Simulator, State, as_arrays
from rvfs_jax.pytrees import Bundle, repeat, select

_SHALLOW = 0.25
"""For a policy with values, the share of the steps that goes to backups of one step."""

_LEAST_TRIALS = 2
"""Fewer rollouts of each action say nothing of their own error."""

_TRIALS = 4
"""A rollout that may be cut short is cut so that there are this many."""


class _Leads(NamedTuple):
    """Of each candidate over the first, summed over trials."""

    trials: Array
    sums: Array  # [K]
    squares: Array  # [K]

    def add(self, returns: Array, counts: ArrayLike = True) -> _Leads:
        leads = jnp.where(counts, returns - returns[0], 0)
        return _Leads(self.trials + counts, self.sums + leads, self.squares + leads**2)

    @property
    def means(self) -> Array:
        return ratio(self.sums, self.trials)

    @property
    def variances(self) -> Array:
        """Of the means."""
        return ratio(jnp.maximum(self.squares - self.sums * self.means, 0), self.trials * (self.trials - 1))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Lookahead:
    """`planner(key, state, layer)` is an action, for at most `steps` steps. See `rvfs.lookahead`."""

    sim: Simulator
    policy: Bundle[Any]
    steps: int = dataclasses.field(metadata={"static": True})

    uses_simulator: ClassVar[bool] = True

    @property
    def steps_per_call(self) -> int:
        return self.steps

    def __repr__(self) -> str:
        return f"Lookahead({self.policy.value!r}, steps={self.steps})"

    @property
    def _discount(self) -> ArrayLike:
        policy = self.policy.value
        family = policy.family.value if isinstance(policy, Policy) else None
        return family.discount(policy.params) if isinstance(family, Actor | ActionValues) else 1.0

    def _value(self, state: State, layer: Array) -> Array | None:
        """The policy's own estimate, if it has one."""
        sim, policy = self.sim, self.policy.value
        if not isinstance(policy, Policy):
            return None
        seen, legal = sim.observe(state), sim.legal(state)
        value = policy.value_of(seen, layer, legal)
        return (
            None
            if value is None
            else jnp.where(sim.live(state) & ((layer < sim.horizon) | sim.endless), value, 0)
        )

    def _trial(self, key: Array, state: State, layer: Array, actions: Array, depth: Any) -> tuple[Array, ...]:
        """Each action's return under one luck, to `depth` steps: that, its cost, and whether all ended."""
        sim, streams, (first, rest) = self.sim, jnp.zeros(len(actions), jnp.int32), forks(key, 2)
        moved = draw_shared(first, sim, repeat(state, len(actions)), actions, streams)
        ahead, last, reached = jnp.zeros_like(moved.reward), moved.state, layer + 1
        if sim.endless and getattr(sim.env.value, "is_terminal", None) is not None:
            last = select(moved.live, last, repeat(sim.init(fork(rest, 4)), len(actions)))
        if depth is not None:
            layers = layer + 1, layer + depth
            played = unroll(rest, sim, self.policy.value, last, streams, layers, discount=self._discount)
            ahead, last, reached = played.returns, played.last, played.layers
        if (values := jax.vmap(self._value, (0, None))(last, reached)) is not None:
            ahead += self._discount ** (reached - layer - 1.0) * values
        ended = (reached >= sim.horizon) | ~jax.vmap(sim.live)(last).any()
        return moved.reward + self._discount * ahead, (reached - layer) * len(actions), ended

    def _rollouts(
        self, key: Array, state: State, layer: Array, actions: Array, steps: int, cuts: bool
    ) -> _Leads:
        """As many trials as the steps pay for. Unless it `cuts` them short, only whole episodes count."""
        size, sim = len(actions), self.sim
        # With no end, both the depth and the number of trials must grow with the steps.
        depth = int((steps / size) ** 0.75) if sim.endless else max(steps // (size * _TRIALS), 1)
        left = jnp.int32(depth if sim.endless else sim.horizon) - layer * (not sim.endless)
        wanted = jnp.minimum(left, depth) if cuts else left

        def trial(carry: tuple[_Leads, Array, Array]) -> tuple[_Leads, Array, Array]:
            leads, spent, index = carry
            room = jnp.minimum(wanted, (steps - spent) // size)
            returns, cost, ended = self._trial(fork(key, index), state, layer, actions, room)
            return leads.add(returns, (room == wanted) | (ended & (not sim.endless))), spent + cost, index + 1

        zeros = jnp.zeros(size, jnp.float32)
        first = _Leads(jnp.float32(0), zeros, zeros), jnp.int32(0), jnp.int32(0)
        return jax.lax.while_loop(lambda carry: carry[1] + size <= steps, trial, first)[0]

    @jax.jit
    def __call__(self, key: Array, state: State, layer: ArrayLike = 0) -> Array:
        sim, state, layer = self.sim, as_arrays(state), jnp.asarray(layer, jnp.int32)
        acting, choosing, shallow, deep = forks(key, 4)
        own, legal = act(acting, acting, sim, self.policy.value, state, layer), sim.legal(state)
        others, allowed = sim.actions.near(own, legal, sim.bounds)
        actions = jnp.concatenate([own[None], jnp.where(allowed.reshape(-1, *[1] * own.ndim), others, own)])
        allowed, steps = jnp.append(True, allowed), self.steps

        valued = self._value(state, layer) is not None and _SHALLOW * steps >= _LEAST_TRIALS * len(actions)
        prior, order = jnp.zeros(len(actions), jnp.float32), jax.random.uniform(choosing, allowed.shape)
        if valued:
            trials = int(_SHALLOW * steps) // len(actions)
            backups = jax.lax.map(
                lambda key: self._trial(key, state, layer, actions, None)[0],
                forks(shallow, trials),
                batch_size=64,
            )
            leads, steps = backups - backups[:, :1], steps - trials * len(actions)
            # A lead counts for less by its error, since the largest of several is taken.
            order = leads.mean(0)
            prior = order * ratio(order**2, order**2 + leads.var(0, ddof=1) / trials)

        # The policy's own action, and as many of the likeliest others as can be played to the end.
        room = steps // (_LEAST_TRIALS * (int(steps**0.5) if sim.endless else sim.horizon))
        size = min(max(room, 2 + 2 * valued), len(actions) - sim.actions.single)
        rows = jax.lax.top_k(jnp.where(allowed, order, -jnp.inf).at[0].set(jnp.inf), size)[1]
        actions, allowed, prior = actions[rows], allowed[rows], prior[rows]
        if size > 1 and steps >= _LEAST_TRIALS * size:
            found = self._rollouts(deep, state, layer, actions, steps, cuts=valued)
            prior = _believed(found, prior, allowed & (rows > 0), valued)
        action = actions[jnp.where(allowed, prior, -jnp.inf).argmax()]
        return action if sim.action_points is None else sim.action_points[action]


def _believed(found: _Leads, prior: Array, rivals: Array, valued: bool) -> Array:
    """The leads, moved from `prior` toward those of the rollouts as far as these pass their own noise."""
    gaps = found.means - prior
    # A few trials may agree by chance, so each action's noise is taken as at least half the mean.
    noise = found.variances + found.variances.mean(where=rivals)
    if valued:
        spread = jnp.maximum((gaps**2 - noise).mean(where=rivals), 0)
        leads = prior + gaps * ratio(spread, spread + noise / 2)
    else:  # All that is known is that the policy chose its action, so another must lead by its error.
        leads = gaps - jnp.sqrt(noise / 2) * (1 + 2 / found.trials)
    return jnp.where(rivals & (found.trials >= _LEAST_TRIALS) & jnp.isfinite(leads), leads, prior)
