"""The peers that search. From a simulator and a budget, each gives a function from a key to an `Outcome`."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import mctx
import numpy as np

import rvfs_jax as rvfs

Outcome = tuple[rvfs.Score, int]
EPISODES = 1000


def is_terminal(env: Any, state: Any) -> jax.Array:
    return env.is_terminal(state) if hasattr(env, "is_terminal") else jnp.array(False)


def flat(observation: Any) -> jax.Array:
    return jnp.concatenate([jnp.ravel(x).astype(jnp.float32) for x in jax.tree.leaves(observation)])


def tree_search(env: Any, budget: int) -> Any:
    """mctx's Gumbel MuZero on the true simulator, with no prior and no values.

    It learns nothing, and spends its steps while it plays. So it plays at least 8 episodes, and as many
    more as the budget pays for, with up to 512 simulations a move.
    """
    simulations = int(np.clip(budget // env.horizon - 1, 2, 512))
    episodes = max(8, budget // (env.horizon * (simulations + 1)))
    logits = jnp.zeros((episodes, env.num_actions))

    def move(key: jax.Array, state: Any, layer: jax.Array, action: jax.Array) -> tuple[Any, ...]:
        over = is_terminal(env, state) | (layer >= env.horizon)
        after, reward = env.step(key, state, action)
        after = jax.tree.map(lambda old, new: jnp.where(over, old, new), state, after)
        return after, layer + 1, jnp.where(over, 0.0, reward), 1.0 - over

    def expand(params: Any, key: jax.Array, actions: jax.Array, nodes: Any) -> tuple[Any, Any]:
        states, layers, rewards, discounts = jax.vmap(move)(jax.random.split(key, episodes), *nodes, actions)
        found = {"reward": rewards, "discount": discounts, "prior_logits": logits, "value": 0 * rewards}
        return mctx.RecurrentFnOutput(**found), (states, layers)

    def play(nodes: Any, key: jax.Array) -> tuple[Any, jax.Array]:
        planning, moving = jax.random.split(key)
        root = mctx.RootFnOutput(prior_logits=logits, value=jnp.zeros(episodes), embedding=nodes)
        plan = mctx.gumbel_muzero_policy(None, planning, root, expand, simulations, max_depth=env.horizon)
        moved, nodes = expand(None, moving, plan.action, nodes)
        return nodes, moved.reward

    @jax.jit
    def returns(key: jax.Array) -> jax.Array:
        starting, moving = jax.random.split(key)
        nodes = (jax.vmap(env.init)(jax.random.split(starting, episodes)), jnp.zeros(episodes, jnp.int32))
        return jax.lax.scan(play, nodes, jax.random.split(moving, env.horizon))[1].sum(0)

    return lambda key: (rvfs.Score.of(np.asarray(returns(key))), episodes * env.horizon * (simulations + 1))


@dataclasses.dataclass(eq=False)
class Told:
    """A simulator that shows its latent state."""

    env: Any

    def __getattr__(self, name: str) -> Any:
        return getattr(self.env, name)

    def observe(self, state: Any) -> jax.Array:
        return state.latent


def name_of(observation: Any) -> jax.Array:
    """A 32-bit hash."""
    bits = jax.lax.bitcast_convert_type(flat(observation), jnp.uint32)
    odd = np.random.default_rng(0).integers(2**32, size=len(bits), dtype=np.uint32) | 1
    return ((bits ^ bits >> 23) * odd).sum(dtype=jnp.uint32)


def distinct_search(env: Any, budget: int) -> Any:
    """Try every action from every distinct observation, layer by layer, and solve the table.

    It is tuned in its favour: of 1, 2, 4, 8 and 16 draws a pair it gets the fewest that do best, and
    is charged for that run alone. It is not charged for padding either.
    """
    actions, horizon = env.num_actions, env.horizon
    describe = jax.vmap(lambda state: (name_of(env.observe(state)), ~is_terminal(env, state)))

    @jax.jit
    def step(key: jax.Array, states: Any, chosen: jax.Array) -> tuple[Any, ...]:
        after, rewards = jax.vmap(env.step)(jax.random.split(key, len(chosen)), states, chosen)
        return after, rewards, *describe(after)

    def solve(key: jax.Array, draws: int) -> Outcome:
        width, layers, steps = budget // (horizon * actions * draws), [], 0
        keys = jax.random.split(key, horizon + 2)
        states = jax.device_get(jax.vmap(env.init)(jax.random.split(keys[-1], 256)))
        names, live = jax.device_get(describe(states))
        for layer in range(horizon):
            first = np.sort(np.flatnonzero(live)[np.unique(names[live], return_index=True)[1]])[:width]
            if not len(first):
                break
            count, here = len(first) * actions * draws, names[first]
            items = np.arange(max(1 << (count - 1).bit_length(), 256)) % count
            sources = jax.tree.map(lambda x, rows=first[items // (actions * draws)]: x[rows], states)
            moved = jax.device_get(step(keys[layer], sources, items // draws % actions))
            states, rewards, names, live = jax.tree.map(lambda x, count=count: x[:count], moved)
            layers.append((here, rewards, names, live))
            steps += count
        known = np.zeros((horizon, max(len(here) for here, *_ in layers)), np.uint32)
        best, ahead = np.zeros(known.shape, np.int32), {}
        for layer, (here, rewards, names, live) in reversed(list(enumerate(layers))):
            onward = live * np.array([ahead.get(name, 0.0) for name in names])
            q = (rewards + onward).reshape(len(here), actions, draws).mean(2)
            known[layer, : len(here)], best[layer, : len(here)] = here, q.argmax(1)
            ahead = dict(zip(here, q.max(1), strict=True))

        def policy(obs: Any, layer: jax.Array, legal: Any = None) -> jax.Array:
            return jnp.asarray(best)[layer, jnp.argmax(jnp.asarray(known)[layer] == name_of(obs))]

        return rvfs.evaluate(keys[-2], env, policy, EPISODES), steps

    def run(key: jax.Array) -> Outcome:
        tries = [solve(key, draws) for draws in (1, 2, 4, 8, 16) if draws * horizon * actions <= budget]
        return max(tries, key=lambda outcome: outcome[0].mean)

    return run
