"""Episodes of a policy or a planner."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from rvfs_jax.checks import check_key
from rvfs_jax.kernels.keys import fork, forks
from rvfs_jax.protocol import Environment, Fault, Observation, Simulator, State, Transition, as_arrays
from rvfs_jax.pytrees import Bundle, take


class Trajectory(NamedTuple):
    """One episode. Row `h` holds the state at layer `h` and what was done there."""

    states: State  # [H, ...]
    observations: Observation  # [H, ...]
    actions: Array  # [H] int32
    rewards: Array  # [H] float32, 0 where not live
    live: Array  # [H] bool: the episode has begun and has not ended


class Episodes(NamedTuple):
    """A batch of episodes."""

    returns: Array  # [B] float32
    layers: Array  # []: the layers stepped, each at a cost of B steps; fewer than H if all ended early
    faults: Array  # [H] int32
    states: State  # [H, kept, ...]
    live: Array  # [H, kept] bool
    breach: Array  # [] int32, the worst choice in a live state: 0 legal, 1 masked, 2 out of range
    residues: Array  # [B] float32: what rounding took from each return
    glimpses: Array  # [H, ...]: of the state with the layer's worst fault

    def totals(self) -> np.ndarray:
        """On the host: the returns `[B]` with all their digits, or the error of a fault."""
        Fault.check_layers(self.faults, self.glimpses)
        return np.asarray(self.returns, np.float64) + np.nan_to_num(np.asarray(self.residues))


def _member(key: Array, policy: Any) -> Any:
    return policy.for_episode(key) if hasattr(policy, "for_episode") else policy


def _move(key: Array, sim: Simulator, policy: Any, state: State, layer: Array) -> tuple[Array, Transition]:
    if getattr(policy, "uses_simulator", False):
        key, planning = jax.random.split(key)  # The move is a draw of its own, so no planner picks its luck.
        action = policy(planning, sim.unpack(state), layer)
    else:
        action = policy(sim.observe(state), layer, sim.legal(state))
    action = sim.index_of(action)
    return action, sim.step(key, state, action)


def rollout(
    key: Array, env: Environment | Simulator, policy: Any, state: State | None = None, layer: ArrayLike = 0
) -> Trajectory:
    """Run one episode: `a_h = policy(x_h, h)`, `(x_{h+1}, r_h) ~ T(. | x_h, a_h)` for `h = layer .. H-1`.

    Args:
        key: the random key.
        env: the environment.
        policy: a function `(obs, layer, legal)`, a mixture or a planner.
        state: where to start; by default a fresh start state.
        layer: the layer of `state`. It may be traced.

    Returns:
        A `Trajectory` of `H` rows, whose return is `rewards.sum()`. The call costs `H - layer` simulator
        steps, and a planner's own draws. Rows before `layer` repeat `state` and are not live.

    >>> import jax, rvfs_envs
    >>> env = rvfs_envs.make("lock", horizon=4)
    >>> rollout(jax.random.key(0), env, lambda obs, layer, legal=None: 0).rewards.shape
    (4,)
    """
    check_key(key)
    sim = Simulator.of(env)
    starting, choosing, moving = jax.random.split(key, 3)
    state = sim.init(starting) if state is None else as_arrays(state)
    policy = _member(choosing, policy)

    def step(h: Array, carry: tuple[State, Any]) -> tuple[State, Any]:
        state, rows = carry
        action, moved = _move(jax.random.fold_in(moving, h), sim, policy, state, h)
        row = (state, action, moved.reward, sim.live(state))
        return moved.state, jax.tree.map(lambda all_, one: all_.at[h].set(one), rows, row)

    blank = (state, jnp.int32(0), jnp.float32(0), jnp.array(False))
    rows = jax.tree.map(lambda x: jnp.broadcast_to(x, (sim.horizon, *x.shape)), blank)
    first = jnp.asarray(layer, jnp.int32)
    _, (states, actions, rewards, live) = jax.lax.fori_loop(
        first, jnp.int32(sim.horizon), step, (state, rows)
    )
    return Trajectory(states, jax.vmap(sim.observe)(states), actions, rewards, live)


@functools.partial(jax.jit, static_argnames=("batch", "kept"))
def play(key: Array, sim: Simulator, policy: Bundle[Any], batch: int, kept: int = 0) -> Episodes:
    """Run `batch` episodes side by side until all have ended, and keep the states of the first `kept`."""
    starting, choosing, moving = forks(key, 3)
    members, states = forks(choosing, batch), jax.vmap(sim.init)(forks(starting, batch))

    def step(carry: tuple[State, Array, Episodes]) -> tuple[State, Array, Episodes]:
        states, live, done = carry
        h = done.layers

        def move(key: Array, member: Array, state: State) -> tuple[Transition, Array]:
            action, moved = _move(key, sim, _member(member, policy.value), state, h)
            breach = jnp.where((action < 0) | (action >= sim.num_actions), 2, ~sim.legal(state)[action])
            return moved._replace(observation=None), breach.astype(jnp.int32)

        moved, breaches = sim.map(move, forks(fork(moving, h), batch), members, states)
        seen, alive = jax.tree.map(
            lambda all_, x: all_.at[h].set(x[:kept]), (done.states, done.live), (states, live)
        )
        faults = done.faults.at[h].set(moved.fault.max())
        breach = jnp.maximum(done.breach, (breaches * live).max())
        glimpses = done.glimpses.at[h].set(sim.glimpse(take(states, moved.fault.argmax())))
        returns = done.returns + moved.reward
        added = returns - done.returns  # Knuth's two-sum gives the rounding error exactly.
        residues = done.residues + ((done.returns - (returns - added)) + (moved.reward - added))
        return (
            moved.state,
            moved.live,
            Episodes(returns, h + 1, faults, seen, alive, breach, residues, glimpses),
        )

    blank = Episodes(
        jnp.zeros(batch, jnp.float32),
        jnp.int32(0),
        jnp.zeros(sim.horizon, jnp.int32),
        jax.tree.map(lambda x: jnp.broadcast_to(x[:kept], (sim.horizon, kept, *x.shape[1:])), states),
        jnp.zeros((sim.horizon, kept), bool),
        jnp.int32(0),
        jnp.zeros(batch, jnp.float32),
        jnp.zeros((sim.horizon, Fault.SHOWN + 1), jnp.float32),
    )
    first = (states, jax.vmap(sim.live)(states), blank)
    return jax.lax.while_loop(lambda c: (c[2].layers < sim.horizon) & c[1].any(), step, first)[2]
