"""PQN (Gallici et al. 2024) and PPO (Schulman et al. 2017): the peers that never reset a simulator.

Both obey masks and see the time. Each gives a function from a key to its trained policies.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from rvfs_jax.protocol import Simulator


class Settings(NamedTuple):
    envs: int
    steps: int
    epochs: int
    minibatches: int
    learning_rate: float
    lam: float
    hidden: tuple[int, ...]
    convolution: bool = False
    tanh: bool = False
    final_epsilon: float = 0.05
    epsilon_decay: float = 0.1  # the share of the run over which epsilon falls
    discount: float = 0.99
    standardise: bool = False  # observations and rewards, by their running statistics
    memory: int = 0  # the size of a GRU after the first hidden layer

    def smaller(self, times: int) -> "Settings":
        """Fewer environments, for a budget under the published one."""
        return self._replace(envs=self.envs // times, minibatches=max(self.minibatches // times, 4))


PQN = {  # purejaxql's settings for MinAtar, and for gymnax's vector tasks
    "grid": Settings(128, 32, 2, 32, 5e-4, 0.65, (128,), convolution=True),
    "vector": Settings(
        32, 64, 4, 16, 1e-4, 0.95, (256, 256), final_epsilon=0.2, epsilon_decay=0.2, standardise=True
    ),
}
PQN["window"] = PQN["grid"]
PPO = {  # PureJaxRL's settings for MinAtar, for vector tasks and for memory, and xminigrid's for one task
    "grid": Settings(64, 128, 4, 8, 5e-3, 0.95, (64, 64)),
    "vector": Settings(4, 128, 4, 4, 2.5e-4, 0.95, (64, 64), tanh=True, standardise=True),
    "window": Settings(8192, 16, 1, 16, 1e-3, 0.95, (256, 256), convolution=True, memory=1024),
    "memory": Settings(4, 128, 4, 4, 2.5e-4, 0.95, (128, 128), standardise=True, memory=128),  # with a GRU
    "crafting": Settings(1024, 64, 4, 8, 2e-4, 0.8, (512, 512, 512), tanh=True),  # Craftax's own baseline
}


class Network(nn.Module):
    """On a batch. It also gives its next memory.

    With `convolution`, 16 filters of 3 x 3 come first, or 64 of 2 x 2 on a small grid. Integers in a grid are
    one-hot. With `memory [B, size]`, the rows are steps of `B` environments, the earliest first.
    """

    settings: Settings
    outputs: int
    normalise: bool
    last_gain: float = 1.0

    @nn.compact
    def __call__(self, observation: Any, time: jax.Array, memory: jax.Array) -> tuple[jax.Array, jax.Array]:
        def layer(x: jax.Array, size: int) -> jax.Array:
            init = nn.initializers.he_normal() if self.normalise else nn.initializers.orthogonal(2**0.5)
            x = nn.Dense(size, kernel_init=init)(x)
            return (nn.tanh if self.settings.tanh else nn.relu)(nn.LayerNorm()(x) if self.normalise else x)

        parts = [time[:, None]]
        for x in jax.tree.leaves(observation):
            if x.ndim == 4 and jnp.issubdtype(x.dtype, jnp.integer):
                x = jax.nn.one_hot(x, 13).reshape(*x.shape[:3], -1)
            x = x.astype(jnp.float32)
            if x.ndim == 4 and self.settings.convolution:
                # As a product over patches, which a CPU differentiates seven times as fast as `nn.Conv`.
                side, filters = (3, 16) if min(x.shape[1:3]) >= 6 else (2, 64)
                rows, columns = x.shape[1] - side + 1, x.shape[2] - side + 1
                patches = [x[:, i : i + rows, j : j + columns] for i in range(side) for j in range(side)]
                x = layer(jnp.concatenate(patches, -1).reshape(len(x) * rows * columns, -1), filters)
            parts.append(x.reshape(len(time), -1))
        x = jnp.concatenate(parts, 1)
        for depth, size in enumerate(self.settings.hidden):
            x = layer(x, size)
            if self.settings.memory and not depth:
                steps = x.reshape(-1, len(memory), size), time.reshape(-1, len(memory), 1) > 0
                remember = nn.scan(
                    lambda cell, memory, step: cell(memory * step[1], step[0]),
                    variable_broadcast="params",
                    split_rngs={"params": False},
                )
                memory, x = remember(nn.GRUCell(self.settings.memory), memory, steps)
                x = x.reshape(len(time), -1)
        return nn.Dense(self.outputs, kernel_init=nn.initializers.orthogonal(self.last_gain))(x), memory


class Running(NamedTuple):
    """The mean and variance of all batches so far."""

    mean: jax.Array
    variance: jax.Array
    count: jax.Array

    @staticmethod
    def of(batch: jax.Array) -> "Running":
        return Running(jnp.zeros(batch.shape[1:]), jnp.ones(batch.shape[1:]), jnp.float32(1e-4))

    def add(self, batch: jax.Array) -> "Running":
        rate, shift = 1 / (self.count + 1), batch.mean(0) - self.mean
        variance = (1 - rate) * (self.variance + rate * shift**2) + rate * batch.var(0)
        return Running(self.mean + rate * shift, variance, self.count + 1)

    def scaled(self, x: jax.Array) -> jax.Array:
        return (x / jnp.sqrt(self.variance + 1e-8)).clip(-10, 10)


def _standard(scales: list[Running], observation: Any) -> Any:
    """With no scales, it is left as it is."""
    leaves = jax.tree.leaves(observation)
    return [one.scaled(x - one.mean) for one, x in zip(scales, leaves, strict=True)] if scales else leaves


class Steps(NamedTuple):
    observation: Any
    time: jax.Array
    legal: jax.Array
    memory: jax.Array
    action: jax.Array
    reward: jax.Array
    done: jax.Array
    value: jax.Array
    log_chance: jax.Array


class Where(NamedTuple):
    """The episodes under way."""

    states: Any
    layers: jax.Array
    memory: jax.Array  # [envs, networks, size]
    scales: list[Running]  # of each leaf of the observation
    earned: jax.Array  # the discounted return so far
    returns: Running  # of that


def _train(
    env: Any,
    budget: int,
    settings: Settings,
    reward_scale: float,
    networks: int,
    init: Callable[..., Any],
    act: Callable[..., tuple[jax.Array, ...]],
    loss: Callable[..., jax.Array],
    optimiser: Callable[[optax.Schedule], optax.GradientTransformation],
) -> tuple[Callable[[jax.Array], Any], int]:
    """The loop that both share: play, compute lambda-returns, and descend on shuffled minibatches."""
    sim, envs, batch = Simulator.of(env), settings.envs, settings.envs * settings.steps
    rounds = max(budget // batch, 1)
    descent = optimiser(
        optax.linear_schedule(settings.learning_rate, 0, rounds * settings.epochs * settings.minibatches)
    )

    def starts(key: jax.Array) -> Any:
        return jax.vmap(sim.init)(jax.random.split(key, envs))

    def see(where: Where) -> tuple[Any, jax.Array, jax.Array, jax.Array]:
        observation = _standard(where.scales, jax.vmap(sim.observe)(where.states))
        return observation, where.layers / sim.horizon, jax.vmap(sim.legal)(where.states), where.memory

    def one_round(carry: Any, given: tuple[jax.Array, jax.Array]) -> tuple[Any, None]:
        (params, moments, where), (key, progress) = carry, given

        def play(where: Where, key: jax.Array) -> tuple[Where, Steps]:
            acting, moving, starting = jax.random.split(key, 3)
            leaves = jax.tree.leaves(jax.vmap(sim.observe)(where.states))
            where = where._replace(scales=list(map(Running.add, where.scales, leaves)))
            seen = see(where)
            action, value, log_chance, memory = act(acting, params, *seen, progress)
            moved = jax.vmap(sim.step)(jax.random.split(moving, envs), where.states, action)
            done = ~moved.live | (where.layers + 1 == sim.horizon)
            pick = jax.vmap(lambda done, *both: jax.tree.map(lambda a, b: jnp.where(done, a, b), *both))
            states = jax.lax.cond(
                done.any(), lambda: pick(done, starts(starting), moved.state), lambda: moved.state
            )
            earned = settings.discount * where.earned + moved.reward
            returns = where.returns.add(earned)
            reward = returns.scaled(moved.reward) if settings.standardise else moved.reward * reward_scale
            layers, earned = jnp.where(done, 0, where.layers + 1), jnp.where(done, 0, earned)
            row = Steps(*seen, action, reward, done, value, log_chance)
            return Where(states, layers, memory, where.scales, earned, returns), row

        def back(later: tuple[jax.Array, jax.Array], row: Steps) -> tuple[Any, jax.Array]:
            onward = settings.lam * later[0] + (1 - settings.lam) * later[1]
            target = row.reward + settings.discount * jnp.where(row.done, 0, onward)
            return (target, row.value), target

        def descend(fit: Any, rows: jax.Array) -> tuple[Any, None]:
            count = len(rows)
            if settings.memory:  # The rows stand for whole environments.
                rows = (envs * jnp.arange(settings.steps)[:, None] + rows).ravel()
            steps, targets = jax.tree.map(lambda x: x[rows], data)
            gradient = jax.grad(loss)(fit[0], steps._replace(memory=steps.memory[:count]), targets)
            updates, moments = descent.update(gradient, fit[1])
            return (optax.apply_updates(fit[0], updates), moments), None

        playing, shuffling = jax.random.split(key)
        where, steps = jax.lax.scan(play, where, jax.random.split(playing, settings.steps))
        last = act(key, params, *see(where), progress)[1]
        targets = jax.lax.scan(back, (last, last), steps, reverse=True)[1]
        data = jax.tree.map(lambda x: x.reshape(batch, *x.shape[2:]), (steps, targets))
        count = envs if settings.memory else batch
        orders = jax.vmap(jax.random.permutation, (0, None))(
            jax.random.split(shuffling, settings.epochs), count
        )
        fit = jax.lax.scan(descend, (params, moments), orders.reshape(-1, count // settings.minibatches))[0]
        return (*fit, where), None

    @jax.jit
    def run(key: jax.Array) -> Any:
        drawing, starting, running = jax.random.split(key, 3)
        states, zeros = starts(starting), jnp.zeros(envs)
        scales = [
            Running.of(x) for x in jax.tree.leaves(jax.vmap(sim.observe)(states)) if settings.standardise
        ]
        memory = jnp.zeros((envs, networks, settings.memory))
        where = Where(states, jnp.zeros(envs, jnp.int32), memory, scales, zeros, Running.of(zeros))
        params = init(drawing, *see(where)[:2], memory[:, 0])
        given = jax.random.split(running, rounds), jnp.arange(rounds) / rounds
        params, _, where = jax.lax.scan(one_round, (params, descent.init(params), where), given)[0]
        return params, where.scales

    return run, rounds * batch


@dataclasses.dataclass(eq=False)
class Trained:
    """A peer's policy, whose carry is its memory."""

    sim: Simulator
    network: Network
    params: Any
    scales: list[Running]
    sampled: bool

    uses_simulator = True  # So that it is given a key.

    def initial_carry(self) -> jax.Array:
        return jnp.zeros(self.network.settings.memory)

    def step(self, key: jax.Array, memory: jax.Array, state: Any, layer: jax.Array) -> tuple[Any, jax.Array]:
        seen = _standard(self.scales, self.sim.observe(state)), layer / self.sim.horizon, memory
        scores, memory = self.network.apply(self.params, *jax.tree.map(lambda x: x[None], seen))
        scores = jnp.where(self.sim.legal(state), scores[0], -jnp.inf)
        return memory[0], jax.random.categorical(key, scores) if self.sampled else scores.argmax()


def pqn(env: Any, budget: int, settings: Settings, reward_scale: float = 1.0) -> Any:
    network = Network(settings, env.num_actions, normalise=True)

    def act(key: jax.Array, params: Any, obs: Any, time: Any, legal: Any, memory: Any, progress: Any) -> Any:
        q, memory = network.apply(params, obs, time, memory[:, 0])
        q = jnp.where(legal, q, -jnp.inf)
        epsilon = jnp.interp(
            progress, jnp.array([0, settings.epsilon_decay]), jnp.array([1, settings.final_epsilon])
        )
        whether, which = jax.random.split(key)
        random = jax.random.categorical(which, jnp.where(legal, 0, -jnp.inf))
        action = jnp.where(jax.random.uniform(whether, time.shape) < epsilon, random, q.argmax(1))
        return action, q.max(1), jnp.zeros_like(time), memory[:, None]

    def loss(params: Any, steps: Steps, targets: jax.Array) -> jax.Array:
        q = network.apply(params, steps.observation, steps.time, steps.memory[:, 0])[0]
        return optax.l2_loss((q * jax.nn.one_hot(steps.action, env.num_actions)).sum(1), targets).mean()

    def optimiser(rate: optax.Schedule) -> optax.GradientTransformation:
        return optax.chain(optax.clip_by_global_norm(10.0), optax.radam(rate))

    train, steps = _train(env, budget, settings, reward_scale, 1, network.init, act, loss, optimiser)

    def run(key: jax.Array) -> tuple[list[Any], int]:
        return [Trained(Simulator.of(env), network, *jax.block_until_ready(train(key)), False)], steps

    return run


def ppo(env: Any, budget: int, settings: Settings, reward_scale: float = 1.0) -> Any:
    """It gives both its greedy and its sampled policy."""
    actor, critic = Network(settings, env.num_actions, False, 0.01), Network(settings, 1, False)

    def init(key: jax.Array, *seen: Any) -> Any:
        return [net.init(k, *seen) for net, k in zip((actor, critic), jax.random.split(key), strict=True)]

    def apply(params: Any, obs: Any, time: jax.Array, legal: jax.Array, memory: jax.Array) -> Any:
        (logits, first), (value, second) = (
            net.apply(params[i], obs, time, memory[:, i]) for i, net in enumerate((actor, critic))
        )
        return jax.nn.log_softmax(jnp.where(legal, logits, -1e9)), value[:, 0], jnp.stack([first, second], 1)

    def act(key: jax.Array, params: Any, obs: Any, time: Any, legal: Any, memory: Any, progress: Any) -> Any:
        logits, value, memory = apply(params, obs, time, legal, memory)
        action = jax.random.categorical(key, logits)
        return action, value, (logits * jax.nn.one_hot(action, env.num_actions)).sum(1), memory

    def loss(params: Any, steps: Steps, targets: jax.Array) -> jax.Array:
        logits, value, _ = apply(params, *steps[:4])
        ratio = jnp.exp((logits * jax.nn.one_hot(steps.action, env.num_actions)).sum(1) - steps.log_chance)
        advantage = targets - steps.value
        advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
        gain = jnp.minimum(ratio * advantage, jnp.clip(ratio, 0.8, 1.2) * advantage)
        near = steps.value + jnp.clip(value - steps.value, -0.2, 0.2)
        error = jnp.maximum(optax.l2_loss(value, targets), optax.l2_loss(near, targets))
        return (0.5 * error - gain + 0.01 * (jnp.exp(logits) * logits).sum(1)).mean()

    def optimiser(rate: optax.Schedule) -> optax.GradientTransformation:
        return optax.chain(optax.clip_by_global_norm(0.5), optax.adam(rate, eps=1e-5))

    train, steps = _train(env, budget, settings, reward_scale, 2, init, act, loss, optimiser)

    def run(key: jax.Array) -> tuple[list[Any], int]:
        params, scales = jax.block_until_ready(train(key))
        return [Trained(Simulator.of(env), actor, params[0], scales, x) for x in (False, True)], steps

    return run
