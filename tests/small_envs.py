"""Tiny simulators, and wrappers that watch a simulator."""

import dataclasses
import threading

import jax
import jax.numpy as jnp
import numpy as np


class Fork:
    """Action 0 leads to a state worth 0.6; action 1 evenly to states worth 1 and 0."""

    horizon, num_actions = 2, 2
    WORTH = (0.0, 0.6, 1.0, 0.0)

    def init(self, key):
        return jnp.int32(0)

    def step(self, key, state, action):
        fork = jnp.where(action == 0, 1, 2 + jax.random.bernoulli(key)).astype(jnp.int32)
        return jnp.where(state == 0, fork, state), self.value(state)

    def observe(self, state):
        return state

    def value(self, state):
        return jnp.array(self.WORTH, jnp.float32)[state]


class KeepsPaying:
    """The first step pays 1 and ends the episode, but the raw step would go on paying."""

    horizon, num_actions = 5, 2

    def init(self, key):
        return 0

    def step(self, key, state, action):
        return state + 1, 1

    def observe(self, state):
        return state

    def is_terminal(self, state):
        return state >= 1


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Offers:
    """Three uniform offers come in turn, and action 1 takes one. Action 2 would pay more, but is illegal."""

    scale: float = 1.0

    horizon, num_actions = 3, 3
    optimal_return = (1 + ((1 + 0.5**2) / 2) ** 2) / 2

    def init(self, key):
        offer, name = jax.random.uniform(key, (2,), jnp.float32)
        return offer, jnp.array(False), name

    def step(self, key, state, action):
        return (self.init(key)[0], action == 1, state[2]), self.scale * action * state[0]

    def observe(self, state):
        return {"offer": 5000 + 100 * state[0], "taken": state[1], "episode": state[2]}

    def is_terminal(self, state):
        return state[1]

    def legal_actions(self, state):
        return jnp.arange(3) < 2


class Wrapper:
    """Another environment, with whatever a subclass changes."""

    def __init__(self, env):
        self.env = env

    def __getattr__(self, name):
        return getattr(self.env, name)


class Counted(Wrapper):
    """Counts the transitions that are really computed, and the traces of `step`."""

    def __init__(self, env):
        super().__init__(env)
        self.transitions, self.traces, self._lock = 0, 0, threading.Lock()

    def _count(self, bits):
        with self._lock:
            self.transitions += bits.size
        return np.zeros(bits.shape, np.float32)

    def step(self, key, state, action):
        self.traces += 1
        # It depends on the action, or XLA would count once for all the batches that share a key.
        bits = jax.random.bits(key, (), jnp.uint32) + jnp.sum(action).astype(jnp.uint32)
        zero = jax.pure_callback(
            self._count, jax.ShapeDtypeStruct((), jnp.float32), bits, vmap_method="expand_dims"
        )
        state, reward = self.env.step(key, state, action + zero.astype(jnp.int32))
        return state, reward + zero


@dataclasses.dataclass(frozen=True)
class Tree:
    """A deterministic binary tree, seen as the node's number. The leftmost leaf pays 0.5, the rightmost 1."""

    horizon: int = 6
    num_actions: int = 2

    def init(self, key):
        return jnp.int32(1)

    def step(self, key, state, action):
        node = 2 * state + action
        return node, (node == 2 ** (self.horizon + 1) - 1) + 0.5 * (node == 2**self.horizon)

    def observe(self, state):
        return state


@dataclasses.dataclass(frozen=True)
class Drift:
    """A point that actions push about a line, and `noise` too. It is paid at the end for nearing 0.3."""

    noise: float = 0.0
    horizon: int = 3
    num_actions: int = 3

    def init(self, key):
        return jax.random.uniform(key, (), jnp.float32, -1, 1), jnp.int32(0)

    def step(self, key, state, action):
        x = state[0] + 0.2 * (action - 1) + self.noise * jax.random.normal(key, (), jnp.float32)
        return (x, state[1] + 1), -jnp.abs(x - 0.3) * (state[1] == self.horizon - 1)

    def observe(self, state):
        return state[0]

    def optimal_values(self, x):
        """At the first layer, with no noise."""
        moves = 0.2 * np.arange(-self.horizon, self.horizon + 1)
        return -np.abs(x[:, None] + moves - 0.3).min(1)


def policy_table(policy, model):
    """`[H, S]`: what a policy does in a tabular MDP that is seen as its state's number."""
    act = jax.vmap(jax.vmap(policy, (0, None, 0)), (None, 0, None))
    return np.asarray(act(jnp.arange(model.num_states), jnp.arange(model.horizon), model.legal))
