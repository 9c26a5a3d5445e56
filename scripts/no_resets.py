"""PQN (Gallici et al. 2024) and PPO (Schulman et al. 2017): the peers that never reset a simulator.

Both obey masks and see the time. Each gives a function from a key to its trained policies.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from rvfs_jax.protocol import Simulator

DISCOUNT = 0.99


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

    def smaller(self, times: int) -> "Settings":
        """Fewer environments, for a budget under the published one."""
        return self._replace(envs=self.envs // times, minibatches=max(self.minibatches // times, 4))


PQN = {  # purejaxql's settings for MinAtar, and for gymnax's vector tasks
    "grid": Settings(128, 32, 2, 32, 5e-4, 0.65, (128,), convolution=True),
    "vector": Settings(32, 64, 4, 16, 1e-4, 0.95, (256, 256), final_epsilon=0.2, epsilon_decay=0.2),
}
PQN["window"] = PQN["grid"]
PPO = {  # PureJaxRL's settings for MinAtar and for vector tasks, and xminigrid's for one task, with no memory
    "grid": Settings(64, 128, 4, 8, 5e-3, 0.95, (64, 64)),
    "vector": Settings(4, 128, 4, 4, 2.5e-4, 0.95, (64, 64), tanh=True),
    "window": Settings(8192, 16, 1, 16, 1e-3, 0.95, (256,), convolution=True),
    "crafting": Settings(1024, 64, 4, 8, 2e-4, 0.8, (512, 512, 512), tanh=True),  # Craftax's own baseline
}


class Network(nn.Module):
    """On a batch. With `convolution`, 16 filters of 3 x 3 come first. Integers in a grid are one-hot."""

    settings: Settings
    outputs: int
    normalise: bool
    last_gain: float = 1.0

    @nn.compact
    def __call__(self, observation: Any, time: jax.Array) -> jax.Array:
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
                rows, columns = x.shape[1] - 2, x.shape[2] - 2
                patches = [x[:, i : i + rows, j : j + columns] for i in range(3) for j in range(3)]
                x = layer(jnp.concatenate(patches, -1).reshape(len(x) * rows * columns, -1), 16)
            parts.append(x.reshape(len(time), -1))
        x = jnp.concatenate(parts, 1)
        for size in self.settings.hidden:
            x = layer(x, size)
        return nn.Dense(self.outputs, kernel_init=nn.initializers.orthogonal(self.last_gain))(x)


class Steps(NamedTuple):
    observation: Any
    time: jax.Array
    legal: jax.Array
    action: jax.Array
    reward: jax.Array
    done: jax.Array
    value: jax.Array
    log_chance: jax.Array


def _train(
    env: Any,
    budget: int,
    settings: Settings,
    reward_scale: float,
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

    def see(states: Any, layers: jax.Array) -> tuple[Any, jax.Array, jax.Array]:
        return jax.vmap(sim.observe)(states), layers / sim.horizon, jax.vmap(sim.legal)(states)

    def one_round(carry: Any, given: tuple[jax.Array, jax.Array]) -> tuple[Any, None]:
        (params, moments, where), (key, progress) = carry, given

        def play(where: Any, key: jax.Array) -> tuple[Any, Steps]:
            acting, moving, starting = jax.random.split(key, 3)
            seen = see(*where)
            action, value, log_chance = act(acting, params, *seen, progress)
            moved = jax.vmap(sim.step)(jax.random.split(moving, envs), where[0], action)
            done = ~moved.live | (where[1] + 1 == sim.horizon)
            pick = jax.vmap(lambda done, *both: jax.tree.map(lambda a, b: jnp.where(done, a, b), *both))
            states = jax.lax.cond(
                done.any(), lambda: pick(done, starts(starting), moved.state), lambda: moved.state
            )
            row = Steps(*seen, action, moved.reward * reward_scale, done, value, log_chance)
            return (states, jnp.where(done, 0, where[1] + 1)), row

        def back(later: tuple[jax.Array, jax.Array], row: Steps) -> tuple[Any, jax.Array]:
            onward = settings.lam * later[0] + (1 - settings.lam) * later[1]
            target = row.reward + DISCOUNT * jnp.where(row.done, 0, onward)
            return (target, row.value), target

        def descend(fit: Any, rows: jax.Array) -> tuple[Any, None]:
            gradient = jax.grad(loss)(fit[0], *jax.tree.map(lambda x: x[rows], data))
            updates, moments = descent.update(gradient, fit[1])
            return (optax.apply_updates(fit[0], updates), moments), None

        playing, shuffling = jax.random.split(key)
        where, steps = jax.lax.scan(play, where, jax.random.split(playing, settings.steps))
        last = act(key, params, *see(*where), progress)[1]
        targets = jax.lax.scan(back, (last, last), steps, reverse=True)[1]
        data = jax.tree.map(lambda x: x.reshape(batch, *x.shape[2:]), (steps, targets))
        orders = jax.vmap(jax.random.permutation, (0, None))(
            jax.random.split(shuffling, settings.epochs), batch
        )
        fit = jax.lax.scan(descend, (params, moments), orders.reshape(-1, batch // settings.minibatches))[0]
        return (*fit, where), None

    @jax.jit
    def run(key: jax.Array) -> Any:
        drawing, starting, running = jax.random.split(key, 3)
        where = starts(starting), jnp.zeros(envs, jnp.int32)
        params = init(drawing, *see(*where)[:2])
        given = jax.random.split(running, rounds), jnp.arange(rounds) / rounds
        return jax.lax.scan(one_round, (params, descent.init(params), where), given)[0][0]

    return run, rounds * batch


def _policies(env: Any, scores: Callable[..., jax.Array], sampled: bool) -> list[Any]:
    sim = Simulator.of(env)

    def of_one(obs: Any, layer: jax.Array, legal: jax.Array) -> jax.Array:
        found = scores(*jax.tree.map(lambda x: x[None], (obs, layer / sim.horizon)))[0]
        return jnp.where(legal, found, -jnp.inf)

    def greedy(obs: Any, layer: jax.Array, legal: Any = None) -> jax.Array:
        return of_one(obs, layer, legal).argmax()

    def random(key: jax.Array, state: Any, layer: jax.Array) -> jax.Array:
        return jax.random.categorical(key, of_one(sim.observe(state), layer, sim.legal(state)))

    random.uses_simulator = True  # So that it is given a key.
    return [greedy, random] if sampled else [greedy]


def pqn(env: Any, budget: int, settings: Settings, reward_scale: float = 1.0) -> Any:
    network = Network(settings, env.num_actions, normalise=True)

    def act(key: jax.Array, params: Any, obs: Any, time: Any, legal: Any, progress: Any) -> Any:
        q = jnp.where(legal, network.apply(params, obs, time), -jnp.inf)
        epsilon = jnp.interp(
            progress, jnp.array([0, settings.epsilon_decay]), jnp.array([1, settings.final_epsilon])
        )
        whether, which = jax.random.split(key)
        random = jax.random.categorical(which, jnp.where(legal, 0, -jnp.inf))
        action = jnp.where(jax.random.uniform(whether, time.shape) < epsilon, random, q.argmax(1))
        return action, q.max(1), jnp.zeros_like(time)

    def loss(params: Any, steps: Steps, targets: jax.Array) -> jax.Array:
        q = network.apply(params, steps.observation, steps.time)
        return optax.l2_loss((q * jax.nn.one_hot(steps.action, env.num_actions)).sum(1), targets).mean()

    def optimiser(rate: optax.Schedule) -> optax.GradientTransformation:
        return optax.chain(optax.clip_by_global_norm(10.0), optax.radam(rate))

    train, steps = _train(env, budget, settings, reward_scale, network.init, act, loss, optimiser)

    def run(key: jax.Array) -> tuple[list[Any], int]:
        params = jax.block_until_ready(train(key))
        return _policies(env, lambda *x: network.apply(params, *x), False), steps

    return run


def ppo(env: Any, budget: int, settings: Settings, reward_scale: float = 1.0) -> Any:
    """It gives both its greedy and its sampled policy."""
    actor, critic = Network(settings, env.num_actions, False, 0.01), Network(settings, 1, False)

    def init(key: jax.Array, *seen: Any) -> Any:
        return [net.init(k, *seen) for net, k in zip((actor, critic), jax.random.split(key), strict=True)]

    def apply(params: Any, obs: Any, time: jax.Array, legal: jax.Array) -> tuple[jax.Array, jax.Array]:
        logits = jnp.where(legal, actor.apply(params[0], obs, time), -1e9)
        return jax.nn.log_softmax(logits), critic.apply(params[1], obs, time)[:, 0]

    def act(key: jax.Array, params: Any, obs: Any, time: Any, legal: Any, progress: Any) -> Any:
        logits, value = apply(params, obs, time, legal)
        action = jax.random.categorical(key, logits)
        return action, value, (logits * jax.nn.one_hot(action, env.num_actions)).sum(1)

    def loss(params: Any, steps: Steps, targets: jax.Array) -> jax.Array:
        logits, value = apply(params, steps.observation, steps.time, steps.legal)
        ratio = jnp.exp((logits * jax.nn.one_hot(steps.action, env.num_actions)).sum(1) - steps.log_chance)
        advantage = targets - steps.value
        advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
        gain = jnp.minimum(ratio * advantage, jnp.clip(ratio, 0.8, 1.2) * advantage)
        near = steps.value + jnp.clip(value - steps.value, -0.2, 0.2)
        error = jnp.maximum(optax.l2_loss(value, targets), optax.l2_loss(near, targets))
        return (0.5 * error - gain + 0.01 * (jnp.exp(logits) * logits).sum(1)).mean()

    def optimiser(rate: optax.Schedule) -> optax.GradientTransformation:
        return optax.chain(optax.clip_by_global_norm(0.5), optax.adam(rate, eps=1e-5))

    train, steps = _train(env, budget, settings, reward_scale, init, act, loss, optimiser)

    def run(key: jax.Array) -> tuple[list[Any], int]:
        params = jax.block_until_ready(train(key))
        return _policies(env, lambda *x: actor.apply(params[0], *x), True), steps

    return run
