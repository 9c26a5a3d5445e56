"""The compiled parts of SimGolf."""

from __future__ import annotations

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from rvfs_jax.kernels import draw_shared
from rvfs_jax.kernels.rollout import act
from rvfs_jax.learners.simgolf.space import VersionSpace, View, Visit
from rvfs_jax.policies.base import Policy
from rvfs_jax.protocol import Simulator, State
from rvfs_jax.pytrees import PyTree, repeat, take
from rvfs_jax.rules import first_carry

STARTS = 1024
"""The start states that optimism is averaged over. They cost no simulator step."""


class Episode(NamedTuple):
    """One episode with its resets. Each field leads with the layer."""

    summaries: PyTree
    live: Array  # [H] bool
    rewards: Array  # [H]: of the episode's own moves
    drawn: Array  # [H, 3]: the least, the mean and the largest reward among the resets
    faults: Array  # [H] int32
    glimpses: Array  # [H, ...]: of the state that was stepped


def _view(sim: Simulator, state: State) -> View:
    return View(sim.observe(state), sim.legal(state), sim.live(state))


@functools.partial(jax.jit, static_argnames="space")
def starts(key: Array, sim: Simulator, space: VersionSpace) -> PyTree:
    return space.at_start(jax.vmap(lambda k: _view(sim, sim.init(k)))(jax.random.split(key, STARTS)))


@functools.partial(jax.jit, static_argnames=("space", "num_samples"))
def episode(
    key: Array, sim: Simulator, space: VersionSpace, policy: Policy, audit: Array, num_samples: int
) -> Episode:
    """Follow `policy`, and reset to each pair on the way. With `audit`, the resets take random actions.

    It costs `H * sim.round_up(num_samples + 1)` simulator steps: the last draw of a batch is the move.
    """
    starting, moving = jax.random.split(key)
    batch = sim.round_up(num_samples + 1)

    def step(now: tuple[PyTree, State], layer: Array) -> tuple[tuple[PyTree, State], Episode]:
        carry, state = now
        choosing, drawing = jax.random.split(jax.random.fold_in(moving, layer))
        here = _view(sim, state)
        carry, action = act(key, key, sim, policy, carry, state, layer)
        random = jax.random.categorical(choosing, jnp.where(here.legal, 0.0, -jnp.inf)).astype(jnp.int32)
        tested = jnp.where(audit, random, action)
        actions = jnp.where(jnp.arange(batch) < num_samples, tested, action)
        copies = jax.tree.map(lambda x: jnp.broadcast_to(x, (batch, *x.shape)), state)
        moved = draw_shared(drawing, sim, copies, actions, jnp.arange(batch))
        drawn = jax.tree.map(lambda x: x[:num_samples], moved)
        after = View(
            drawn.observation, jax.vmap(sim.legal)(drawn.state), drawn.live & (layer + 1 < sim.horizon)
        )
        summary = space.at_visit(Visit(layer, here, tested, drawn.reward, after))
        rewards = jnp.stack([drawn.reward.min(), drawn.reward.mean(), drawn.reward.max()])
        row = Episode(summary, here.live, moved.reward[-1], rewards, moved.fault.max(), sim.glimpse(state))
        return (carry, take(moved.state, -1)), row

    return jax.lax.scan(
        step, (first_carry(policy), sim.init(starting)), jnp.arange(sim.horizon, dtype=jnp.int32)
    )[1]


@jax.jit
def returns(key: Array, sim: Simulator, policies: Policy) -> tuple[Array, Array, Array]:
    """One episode of each of `B` policies, for `B * H` steps: returns `[B]`, and faults `[H]` with glimpses.

    The members are drawn on the host, so this compiles once however the mixture grows.
    """

    batch = len(jax.tree.leaves(policies.params)[0])
    starting, moving = jax.random.split(key)

    def step(now: tuple[PyTree, State], layer: Array) -> tuple[tuple[PyTree, State], tuple[Array, ...]]:
        def choose(params: PyTree, carry: PyTree, state: State) -> tuple[PyTree, Array]:
            return act(key, key, sim, dataclasses.replace(policies, params=params), carry, state, layer)

        carries, states = now
        carries, actions = jax.vmap(choose)(policies.params, carries, states)
        moved = draw_shared(jax.random.fold_in(moving, layer), sim, states, actions, jnp.arange(batch))
        glimpse = sim.glimpse(take(states, moved.fault.argmax()))
        return (carries, moved.state), (moved.reward, moved.fault.max(), glimpse)

    first = repeat(first_carry(policies), batch), jax.vmap(sim.init)(jax.random.split(starting, batch))
    rewards, faults, glimpses = jax.lax.scan(step, first, jnp.arange(sim.horizon, dtype=jnp.int32))[1]
    return rewards.sum(0), faults, glimpses
