"""Rollouts for the environment tests, written without the learner's package."""

import jax
import jax.numpy as jnp
import numpy as np


def keys(count, seed=0):
    return jax.random.split(jax.random.key(seed), count)


def episode(env, act, key):
    """The return and last state of `act(key, state, layer)`; `scan` fails if the state's types change."""

    def advance(state, inputs):
        key, layer = inputs
        act_key, step_key = jax.random.split(key)
        after, reward = env.step(step_key, state, act(act_key, state, layer))
        done = env.is_terminal(state) if hasattr(env, "is_terminal") else False
        return jax.tree.map(lambda a, b: jnp.where(done, a, b), state, after), jnp.where(done, 0, reward)

    init_key, key = jax.random.split(key)
    layers = jnp.arange(env.horizon or 10)  # A task with no end is cut short.
    last, rewards = jax.lax.scan(advance, env.init(init_key), (jax.random.split(key, len(layers)), layers))
    return rewards.sum(), last


def returns(env, act, episodes):
    return np.asarray(jax.jit(jax.vmap(lambda key: episode(env, act, key)[0]))(keys(episodes)), np.float64)


def assert_mean(sample, expected):
    stderr = np.std(sample) / np.sqrt(len(sample))
    assert abs(np.mean(sample) - expected) <= 4.5 * stderr + 1e-5 * max(abs(expected), 1e-2)


def assert_simulates(env, model, index, episodes=2000):
    """The best policy, a noisy copy of it and the uniform one earn in `env` what `model` says."""
    best = np.eye(env.num_actions)[model.solve().greedy]
    uniform = np.broadcast_to(model.legal / model.legal.sum(-1, keepdims=True), best.shape)
    tables = np.stack([best, 0.9 * best + 0.1 * uniform, uniform])

    def run(table, key):
        def act(key, state, layer):
            cumulative = table[layer, index(state)]
            return jnp.argmax(cumulative > jax.random.uniform(key) * cumulative[-1])

        return episode(env, act, key)[0]

    which = np.arange(3 * episodes) % 3
    cumulative = jnp.asarray(tables.cumsum(-1))
    samples = np.asarray(jax.jit(jax.vmap(lambda i, key: run(cumulative[i], key)))(which, keys(len(which))))
    for i, table in enumerate(tables):
        sample, expected = samples[which == i].astype(np.float64), model.policy_value(table).expected_return
        # An outcome too rare to be drawn is missing from the standard error, so allow for a few.
        unseen = 5 * (model.optimal_return - model.worst_return) / episodes
        assert abs(sample.mean() - expected) <= 4.5 * sample.std() / np.sqrt(episodes) + unseen
