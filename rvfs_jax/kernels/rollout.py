"""Episodes of a policy or a planner."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from rvfs_jax.checks import check_count, check_key
from rvfs_jax.features import flatten
from rvfs_jax.kernels.backup import draw_shared
from rvfs_jax.kernels.extremes import Extremes, forgiven
from rvfs_jax.kernels.keys import fork, forks
from rvfs_jax.protocol import Environment, Fault, Observation, Simulator, State, as_arrays, is_key
from rvfs_jax.pytrees import Bundle, PyTree, put, repeat, select, take
from rvfs_jax.rules import ask_with, check_form, first_carry, settled

BLOCKS = 12
"""With no end, the equal parts of a run, after its first quarter, whose mean rewards are kept."""


_MOST_ENTRIES = 512


class Trajectory(NamedTuple):
    """One episode. Row `h` holds the state at layer `h` and what was done there."""

    states: State  # [H, ...]
    observations: Observation  # [H, ...]
    actions: Any  # [H, ...], as `step` takes them
    rewards: Array  # [H] float32, 0 where not live
    live: Array  # [H] bool: the episode has begun and has not ended


def _added(total: Array, residue: Array, more: ArrayLike) -> tuple[Array, Array]:
    """A sum, and what rounding has taken from it. Knuth's two-sum gives that exactly."""
    new = total + more
    added = new - total
    return new, residue + ((total - (new - added)) + (more - added))


def _exact(total: ArrayLike, residue: ArrayLike) -> np.ndarray:
    return np.asarray(total, np.float64) + np.nan_to_num(np.asarray(residue))


class Episodes(NamedTuple):
    """A batch of episodes."""

    returns: Array  # [B] float32; with no end, the mean reward after the run's first quarter
    residues: Array  # [B] float32: what rounding took from each return
    layers: Array  # []: the layer reached, at a cost of B steps for each; less than H if all ended early
    last: State  # [B, ...]
    carries: PyTree  # [B, ...]: the policy's, before it reads those
    kept: Trajectory  # [H, kept, ...], with no observations
    breach: Array  # [] int32, the worst choice in a live state: see `Actions.breach`
    fault: tuple[Array, Array, Array]  # the first one's code, layer and glimpse
    travel: Array | None  # [2, B, n], with no end: how far each reading is from its first, early and late
    blocks: Array | None  # [BLOCKS, B], with no end
    blowups: Array  # [] int32: see `forgiven`
    extremes: Extremes | None
    costs: dict[str, tuple[Array, Array]]  # [B] each: as `returns` and `residues`
    starts: Any = None  # [B, n], from `play`: see `state_entries`
    shifts: Any = None  # [B, n]: how far each of those had moved by the end

    def totals(self) -> np.ndarray:
        """On the host: the returns `[B]` with all their digits, or the error of a fault."""
        Fault.check(self.fault[0], int(self.fault[1]), self.fault[2])
        return _exact(self.returns, self.residues)

    def cost_totals(self) -> dict[str, np.ndarray]:
        totals = {name: _exact(*parts) for name, parts in self.costs.items()}
        for name, each in totals.items():
            Fault.check_cost(name, np.isfinite(each).all())
        return totals


def act(
    key: Array, member: Array, sim: Simulator, policy: Any, carry: PyTree, state: State, layer: Array
) -> tuple[PyTree, Array]:
    """The next carry and the action of anything that can play. Every episode loop calls a policy here.

    `member` is the key by which a mixture picks one.
    """
    policy = policy.for_episode(member) if hasattr(policy, "for_episode") else policy
    if not getattr(policy, "uses_simulator", False):
        return step_on(sim, policy, carry, sim.observe(state), layer, sim.mask(state))
    if hasattr(policy, "initial_carry"):
        carry, action = policy.step(key, carry, sim.unpack(state), layer)
    else:
        action = policy(key, sim.unpack(state), layer)
    return carry, sim.index_of(action)


def seen_by(sim: Simulator, policy: Any, observation: Observation) -> Observation:
    """A trained policy of another window, or of none, gets the present observation alone."""
    window = getattr(policy, "history_window", sim.history_window)
    return observation["now"] if sim.history_window not in (0, window) else observation


def step_on(
    sim: Simulator, policy: Any, carry: PyTree, observation: Observation, layer: Array, mask: Any
) -> tuple[PyTree, Array]:
    """`act`, for a policy or a rule that needs only the simulator's observation."""
    carry, action = ask_with(policy, carry, seen_by(sim, policy, observation), layer, mask)
    return carry, sim.index_of(action, by_value=not hasattr(policy, "points"))


def first_action(key: Array, sim: Simulator, policy: Any, state: State, layer: Array) -> Array:
    """What a policy does in a state that it meets with no past."""
    _, action = act(key, key, sim, policy, first_carry(policy), state, layer)
    return action


class _Playing(NamedTuple):
    """A batch of episodes between two layers."""

    episodes: Episodes
    live: Array  # [B]
    origin: Array | None  # [B, n], with no end: the first readings


def have_met(states: State) -> Array:
    """Whether `[B]` states are all one."""
    return jnp.array([(x == x[:1]).all() for x in jax.tree.leaves(states)]).all()


def unroll(
    key: Array,
    sim: Simulator,
    policy: Any,
    states: State,
    streams: Array,
    layers: tuple[ArrayLike, ArrayLike],
    kept: int = 0,
    stops_early: bool = True,
    discount: ArrayLike | None = None,
    until_met: bool = False,
    carries: PyTree = None,
) -> Episodes:
    """Play on from `[B]` states, between two layers. Rows of one stream draw on common random numbers.

    Where the task has no end, a run that meets a terminal state goes on from a fresh start. With a
    `discount`, returns are discounted sums, whether or not the task has an end. `carries [B]` are
    the policy's, if it does not begin there.
    """
    _, choosing, moving, planning, starting = forks(key, 5)  # The move is apart, so no planner sees its key.
    members = fork(choosing, streams)
    batch = len(streams)
    long_run = sim.endless and discount is None
    first, until = (jnp.asarray(x, jnp.int32) for x in layers)

    def readings(observation: Observation, reward: Array) -> Array:
        return jnp.append(flatten(observation, sketch=True), reward)

    fresh = first_carry(policy)
    if jax.tree.leaves(fresh):
        stepped, _ = jax.eval_shape(lambda: act(key, key, sim, policy, fresh, take(states, 0), first))
        fresh = settled(fresh, stepped)
    fresh_carries = repeat(fresh, batch)
    if carries is None:
        carries = fresh_carries
    carries = jax.vmap(lambda x: settled(x, fresh), axis_size=batch)(carries)

    def step(now: _Playing) -> _Playing:
        done = now.episodes
        live = now.live
        origin = now.origin
        h = now.episodes.layers

        def choose(key: Array, member: Array, carry: PyTree, state: State) -> tuple[PyTree, Array, Array]:
            carry, action = act(key, member, sim, policy, carry, state, h)
            return carry, action, sim.actions.breach(action, sim.legal(state), sim.bounds)

        keys = fork(fork(planning, h), streams)
        carries, actions, breaches = sim.map(choose, keys, members, done.carries, done.last)
        moved, blowups = forgiven(draw_shared(fork(moving, h), sim, done.last, actions, streams))
        extremes = done.extremes and done.extremes.joined(
            Extremes.of(fork(moving, h), done.last, actions, streams, moved.reward, live)
        )
        blocks = done.blocks
        after = moved.state
        travel = done.travel
        weight: ArrayLike = 1
        if discount is not None:
            weight = jnp.asarray(discount, jnp.float32) ** (h - first).astype(jnp.float32)
        if long_run:
            weight = (h >= until // 4) / (until - until // 4).astype(jnp.float32)
            assert travel is not None and origin is not None and blocks is not None
            length = jnp.maximum((until - until // 4) // BLOCKS, 1)
            blocks += ((h - until // 4) // length == np.arange(BLOCKS))[:, None] * (moved.reward / length)
            read = jax.vmap(readings)(moved.observation, moved.reward)
            origin = jnp.where(h == first, read, origin)
            quarter = h // jnp.maximum(until // 4, 1)
            travel += (quarter == np.array([1, 3]))[:, None, None] * jnp.abs(read - origin)
        if sim.endless:
            after = jax.lax.cond(
                moved.live.all(),
                lambda: after,
                lambda: select(moved.live, after, jax.vmap(sim.init)(fork(fork(starting, h), streams))),
            )
            carries = select(moved.live, carries, fresh_carries)
        returns, residues = _added(done.returns, done.residues, weight * moved.reward)
        costs = jax.vmap(sim.costs)(done.last, actions, moved)
        costs = {name: _added(*done.costs[name], weight * paid) for name, paid in costs.items()}
        row = take(Trajectory(done.last, None, actions, moved.reward, live), slice(kept))
        fault = moved.fault.max(), h, sim.glimpse(take(done.last, moved.fault.argmax()))
        fault = jax.tree.map(lambda new, old: jnp.where(done.fault[0] > 0, old, new), fault, done.fault)
        breach = jnp.maximum(done.breach, (breaches * live).max()).astype(jnp.int32)
        rows = put(done.kept, h, row) if kept else done.kept
        done = Episodes(
            returns=returns,
            residues=residues,
            layers=h + 1,
            last=after,
            carries=carries,
            kept=rows,
            breach=breach,
            fault=fault,
            travel=travel,
            blocks=blocks,
            blowups=done.blowups + blowups,
            extremes=extremes,
            costs=costs,
        )
        return _Playing(done, moved.live | sim.endless, origin)

    zeros = jnp.zeros(batch, jnp.float32)
    none = jnp.int32(0)
    row = Trajectory(states, None, repeat(sim.actions.blank(), batch), zeros, zeros > 0)
    origin = jax.vmap(lambda x: readings(sim.observe(x), zeros[0]))(states) if long_run else None
    fault = none, none, jnp.zeros(Fault.SHOWN + 1, jnp.float32)
    travel = None if origin is None else repeat(jnp.zeros_like(origin), 2)
    rows = repeat(take(row, slice(kept)), sim.horizon)
    blocks = repeat(zeros, BLOCKS) if long_run else None
    blank = Episodes(
        returns=zeros,
        residues=zeros,
        layers=first,
        last=states,
        carries=carries,
        kept=rows,
        breach=none,
        fault=fault,
        travel=travel,
        blocks=blocks,
        blowups=none,
        extremes=Extremes.none(key, sim),
        costs=dict.fromkeys(sim.cost_names, (zeros, zeros)),
    )

    def goes_on(now: _Playing) -> Array:
        # Under `vmap`, a loop that ends alike for all is far cheaper.
        going = (now.episodes.layers < until) & (now.live.any() if stops_early else True)
        return going & ~have_met((now.episodes.last, now.episodes.carries)) if until_met else going

    start = _Playing(blank, jax.vmap(sim.live)(states), origin)
    return jax.lax.while_loop(goes_on, step, start).episodes


def rollout(
    key: Array,
    env: Environment | Simulator,
    policy: Any,
    state: State | None = None,
    layer: ArrayLike = 0,
    steps: int = 1000,
    carry: PyTree = None,
) -> Trajectory:
    """Run one episode: `a_h = policy(x_h, h)`, `(x_{h+1}, r_h) ~ T(. | x_h, a_h)` for `h = layer .. H-1`.

    Args:
        key: the random key.
        env: the environment.
        policy: a function `(obs, layer, legal)`, an object with `initial_carry` and `step`, a
            mixture or a planner.
        state: where to start; by default a fresh start state.
        layer: the layer of `state`. It may be traced.
        steps: `H`, if the task has no end.
        carry: what a policy with memory holds at `state`; by default its `initial_carry()`.

    Returns:
        A `Trajectory` of `H` rows, whose return is `rewards.sum()`. The call costs `H - layer` simulator
        steps, and a planner's own draws. Rows before `layer` repeat `state` and are not live.

    >>> import jax, rvfs_envs
    >>> env = rvfs_envs.make("lock", horizon=4)
    >>> rollout(jax.random.key(0), env, lambda obs, layer, legal=None: 0).rewards.shape
    (4,)
    """
    check_key(key)
    check_count("steps", steps)
    sim = dataclasses.replace(Simulator.of(env).lasting(steps), mesh=None)
    starting, playing = forks(key, 2)
    states = repeat(sim.init(starting) if state is None else as_arrays(state), 1)
    if carry is not None:
        check_form(carry, first_carry(policy), "carry")
    carries = None if carry is None else repeat(as_arrays(carry), 1)
    layers = layer, sim.horizon
    played = unroll(
        playing, sim, policy, states, jnp.arange(1), layers, 1, stops_early=False, carries=carries
    )
    if not isinstance(played.breach, jax.core.Tracer):
        sim.own_actions.refuse(played.breach, "policy")
    rows = take(played.kept, np.s_[:, 0])
    return rows._replace(
        observations=jax.vmap(sim.observe)(rows.states), actions=sim.actions.unpacked(rows.actions)
    )


def state_entries(sim: Simulator, state: State) -> Array:
    """A state's first numbers as one vector, from its smallest arrays up."""
    leaves = sorted((x for x in jax.tree.leaves(sim.unpack(state)) if not is_key(x)), key=jnp.size)
    parts = [jnp.real(x).ravel()[:_MOST_ENTRIES].astype(jnp.float32) for x in leaves]
    return jnp.nan_to_num(jnp.concatenate([*parts, jnp.zeros(0, jnp.float32)])[:_MOST_ENTRIES])


def play(
    key: Array, sim: Simulator, policy: Bundle[Any], batch: int, kept: int = 0, states: State = None
) -> Episodes:
    """Run `batch` episodes side by side until all have ended, and keep the rows of the first `kept`.

    They begin at `states [batch]`, or at fresh starts.
    """
    if states is None:
        states = jax.vmap(sim.init)(forks(fork(key, 0), batch))
    played = unroll(key, sim, policy.value, states, jnp.arange(batch), (0, sim.horizon), kept)
    starts, ends = (jax.vmap(state_entries, (None, 0))(sim, x) for x in (states, played.last))
    return played._replace(last=None, carries=None, starts=starts, shifts=ends - starts)
