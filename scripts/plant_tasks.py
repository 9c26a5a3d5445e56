"""Tasks with mixed actions or with costs, whose optima are known exactly."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from scipy.optimize import linprog

import rvfs_jax as rvfs


@dataclasses.dataclass(frozen=True)
class Tools:
    """Each of three tools works best at a setting of its own. The best is masked at odd steps."""

    horizon: int | None = 6
    num_actions = 3
    action_bounds = (np.float32([0]), np.float32([10]))
    optimal_return = 3 * 1 + 3 * 0.7

    def init(self, key):
        return jnp.int32(0)

    def step(self, key, time, action):
        tool, setting = action
        miss = setting[0] - jnp.array([2.0, 8.0, 5.0])[tool]
        return time + 1, jnp.array([0.7, 1.0, 0.4])[tool] - 0.03 * miss**2

    def legal_actions(self, time):
        return jnp.array([True, time % 2 == 0, True])

    def observe(self, time):
        return (time % 2).astype(jnp.float32)


@dataclasses.dataclass(frozen=True)
class Engine:
    """Power `a` earns `a x` at a price `x` from 0 to 1, and wears the engine by `a ** 2`."""

    horizon: int | None = 10
    action_bounds = (np.float32([0]), np.float32([2]))

    def init(self, key):
        return jax.random.uniform(key)

    def step(self, key, price, action):
        return jax.random.uniform(key), action[0] * price

    def costs(self, price, action, next_price):
        return {"wear": action[0] ** 2, "hours": 1}

    def observe(self, price):
        return price

    def optimum(self, wear):
        """Power in proportion to the price."""
        return np.sqrt((self.horizon or 1) * wear / 3)


@dataclasses.dataclass(frozen=True)
class Shortcut:
    """Every step is alike, so at the right price for its cost the shortcut is neither better nor worse."""

    chance: float = 1.0
    horizon = 10
    num_actions = 2

    def init(self, key):
        return jnp.float32(0)

    def step(self, key, state, action):
        return (action * jax.random.bernoulli(key, self.chance)).astype(jnp.float32), action

    def costs(self, state, action, fined):
        return {"fines": fined}

    def observe(self, state):
        return jnp.zeros(1)


class Tap:
    """Flow earns what it costs, so every policy that just meets the limit is optimal."""

    horizon = 4
    action_bounds = (np.float32([0]), np.float32([10]))

    def init(self, key):
        return jnp.float32(0)

    def step(self, key, state, flow):
        return state, flow[0]

    def costs(self, state, flow, next_state):
        return {"water": flow[0]}

    def observe(self, state):
        return state


class Chain:
    """A random MDP with two costs."""

    horizon = 8
    num_actions = 3

    def __init__(self, seed=0, states=6):
        rng = np.random.default_rng(seed)
        self.moves = rng.dirichlet(np.full(states, 0.3), (states, 3))
        self.rewards = rng.random((states, 3))
        self.table = {name: 0.6 * self.rewards + 0.6 * rng.random((states, 3)) for name in ("heat", "noise")}

    def init(self, key):
        return jnp.int32(0)

    def step(self, key, state, action):
        after = jax.random.categorical(key, jnp.log(jnp.asarray(self.moves))[state, action])
        return after.astype(jnp.int32), jnp.asarray(self.rewards)[state, action]

    def costs(self, state, action, after):
        return {name: jnp.asarray(table)[state, action] for name, table in self.table.items()}

    def observe(self, state):
        return jax.nn.one_hot(state, len(self.moves))

    def optimum(self, limits):
        """The linear program over how often each step, state and action occurs."""
        states = len(self.moves)
        leaving = np.kron(np.eye(self.horizon * states), np.ones(3))
        arriving = np.kron(np.eye(self.horizon, k=-1), self.moves.reshape(-1, states).T)
        costs = [np.tile(self.table[name].ravel(), self.horizon) for name in limits]
        rewards = np.tile(self.rewards.ravel(), self.horizon)
        return -linprog(
            -rewards, costs, list(limits.values()), leaving - arriving, np.eye(len(leaving))[0]
        ).fun


def price_table(days, seed):
    """`[days, 24]`: a daily shape, noise that lasts a few hours, and rare spikes."""
    rng = np.random.default_rng(seed)
    noise = [rng.normal(0, 20, days)]
    for _ in range(23):
        noise.append(0.8 * noise[-1] + rng.normal(0, 12, days))
    spikes = rng.exponential(150, (days, 24)) * (rng.random((days, 24)) < 0.02)
    return jnp.float32(55 - 15 * np.sin(np.arange(24) * np.pi / 12) + np.transpose(noise) + spikes)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Days:
    """A battery of 4 MWh that trades on one day of a table, and sees the last four prices."""

    prices: jax.Array
    horizon = 24
    action_bounds = (np.float32([-1]), np.float32([1]))

    def start(self, day):
        return {"day": day, "hour": jnp.int32(0), "charge": jnp.float32(0)}

    def init(self, key):
        return self.start(jax.random.randint(key, (), 0, len(self.prices)))

    def every_start(self):
        return jax.vmap(self.start)(jnp.arange(len(self.prices)))

    def step(self, key, state, action):
        power = action[0].clip(-state["charge"], 4 - state["charge"])
        paid = self.prices[state["day"], state["hour"]] * power + 4 * jnp.abs(power)
        return state | {"hour": state["hour"] + 1, "charge": state["charge"] + power}, -paid

    def observe(self, state):
        recent = self.prices[state["day"], (state["hour"] - jnp.arange(4)).clip(0, 23)]
        return jnp.append(state["charge"], recent)


def thresholds(obs, layer, legal=None):
    charge, price = obs[:2]
    buys = (price < 45) & (layer < 18)
    return jnp.where((price > 70) | (charge >= 24 - layer), -1.0, 1.0 * buys)[None]


def untrained(key, env, stream):
    """A policy of the stream with random weights and noise, on inputs that are scaled as in a run."""
    learner = rvfs.learner(env, dataclasses.replace(stream, search=False), max_steps=10_000)

    @jax.jit
    def policy(key):
        fresh = learner.policy(learner.init(key)).with_temperature(1)
        play = jax.vmap(lambda key: rvfs.rollout(key, env, fresh, steps=20).observations)
        seen = jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), play(jax.random.split(key, 8)))
        params = learner.actor.follow(fresh.params, seen, 1.0)
        weights = jax.tree.map(lambda x: x + 0.05 * jax.random.normal(key, x.shape), params["weights"])
        return dataclasses.replace(fresh, params=params | {"weights": weights})

    return policy(key).with_temperature(1 if stream.temperature is None else stream.temperature)
