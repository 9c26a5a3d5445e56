"""PPO on Gymnasium's control tasks, at CleanRL's published settings for real actions. It has no resets."""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import optax

LENGTH, EPOCHS, MINIBATCHES, RATE, DISCOUNT, LAMBDA, CLIP = 2048, 10, 32, 3e-4, 0.99, 0.95, 0.2


def _layers(key, sizes, last):
    gains = [2**0.5] * (len(sizes) - 2) + [last]
    shapes = zip(jax.random.split(key, len(gains)), gains, sizes, sizes[1:], strict=False)
    return [(jax.nn.initializers.orthogonal(g)(k, (m, n)), jnp.zeros(n)) for k, g, m, n in shapes]


def _apply(layers, x, tanh=jnp.tanh):
    for kernel, bias in layers[:-1]:
        x = tanh(x @ kernel + bias)
    return x @ layers[-1][0] + layers[-1][1]


def _log_chance(params, seen, action):
    normal = (action - _apply(params["actor"], seen)) * jnp.exp(-params["spread"])
    return -(normal**2 / 2 + params["spread"]).sum(-1)


def _loss(params, seen, action, before, value, advantage):
    change = jnp.exp(_log_chance(params, seen, action) - before)
    scaled = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
    gain = jnp.minimum(change * scaled, change.clip(1 - CLIP, 1 + CLIP) * scaled)
    moved = _apply(params["critic"], seen)[:, 0] - value
    error = jnp.maximum((moved - advantage) ** 2, (moved.clip(-CLIP, CLIP) - advantage) ** 2)
    return (error / 4 - gain).mean()


def train(seed, env_id, steps, episodes=30):
    """The returns of fresh episodes: of the mean action, and of drawn ones."""
    wrappers, rng, key = gymnasium.wrappers, np.random.default_rng(seed), jax.random.key(seed)
    scaled = wrappers.NormalizeObservation(wrappers.ClipAction(gymnasium.make(env_id)))
    env = wrappers.NormalizeReward(scaled, DISCOUNT)
    inputs, outputs = env.observation_space.shape[0], env.action_space.shape[0]
    params = {
        "actor": _layers(jax.random.fold_in(key, 0), (inputs, 64, 64, outputs), 0.01),
        "critic": _layers(jax.random.fold_in(key, 1), (inputs, 64, 64, 1), 1.0),
        "spread": jnp.zeros(outputs),
    }
    rates = optax.linear_schedule(RATE, 0, steps // LENGTH * EPOCHS * MINIBATCHES)
    optimiser = optax.chain(optax.clip_by_global_norm(0.5), optax.adam(rates, eps=1e-5))

    @jax.jit
    def fit(params, momenta, seen, action, reward, ended, order):
        value, goes_on = _apply(params["critic"], seen)[:, 0], DISCOUNT * ~ended
        surprise = reward + goes_on * value[1:] - value[:-1]
        back = lambda later, x: (x[0] + LAMBDA * x[1] * later,) * 2  # noqa: E731
        advantage = jax.lax.scan(back, 0.0, (surprise, goes_on), reverse=True)[1]
        data = seen[:-1], action, _log_chance(params, seen[:-1], action), value[:-1], advantage

        def update(carry, rows):
            change, momenta = optimiser.update(jax.grad(_loss)(carry[0], *(x[rows] for x in data)), carry[1])
            return (optax.apply_updates(carry[0], change), momenta), None

        return jax.lax.scan(update, (params, momenta), order)[0]

    def act(held, seen, noise):
        mean = _apply(held["actor"], seen.clip(-10, 10), np.tanh)
        return mean + noise * np.exp(held["spread"]) * rng.standard_normal(outputs)

    momenta, seen = optimiser.init(params), env.reset(seed=seed)[0]
    for _ in range(steps // LENGTH):
        held, rows = jax.device_get(params), []
        for _ in range(LENGTH):
            after, reward, *ends, _ = env.step(action := act(held, seen, 1))
            rows.append((seen, action, np.clip(reward, -10, 10), any(ends)))
            seen = env.reset()[0] if any(ends) else after
        walked, *rest = map(np.array, zip(*rows, strict=True))
        order = np.concatenate([rng.permutation(LENGTH) for _ in range(EPOCHS)])
        walked = np.vstack([walked, seen]).clip(-10, 10)
        params, momenta = fit(params, momenta, walked, *rest, order.reshape(EPOCHS * MINIBATCHES, -1))

    def episode(noise):
        seen, total, ends = scaled.reset()[0], 0.0, [False]
        while not any(ends):
            seen, reward, *ends, _ = scaled.step(act(held, seen, noise))
            total += reward
        return total

    held, scaled.update_running_mean = jax.device_get(params), False
    return [np.array([episode(noise) for _ in range(episodes)]) for noise in (0, 1)]
