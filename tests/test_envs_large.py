"""The tasks in which no state is met twice, against answers worked out apart from their code."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from rvfs_envs import make
from test_envs_support import assert_mean, keys, returns


def test_lost_sales_has_the_stated_optimum_and_pays_it():
    env, most, orders = make("lost-sales"), 45, np.arange(11)
    stock, demand = np.arange(most), np.arange(40)
    left = np.maximum(stock[:, None] - demand, 0)
    law = stats.poisson.pmf(demand, 5)
    cost = (left + 9 * np.maximum(demand - stock[:, None], 0)) @ law / 100
    moves = np.zeros((most, 11, most))  # stock, the order that arrives, the next stock
    for order in orders:
        np.add.at(moves[:, order], (stock[:, None], np.minimum(left + order, most - 1)), law)
    value, table = np.zeros((most, 11, 11, 11)), []
    for _ in range(100):
        q = np.tensordot(moves, value, 1)
        value = q.max(-1) - cost[:, None, None, None]
        table.insert(0, q.argmax(-1))
    assert value[8, 5, 5, 5] == pytest.approx(env.optimal_return, abs=6e-4)
    table = jnp.asarray(np.array(table))
    assert_mean(returns(env, lambda key, state, layer: table[layer, *state], 4000), value[8, 5, 5, 5])


def test_put_has_the_stated_optimum_and_pays_it():
    env, logs = make("put"), np.log(36) + np.linspace(-1.2, 1.2, 1601)
    weights = stats.norm.pdf(logs - logs[:, None], 0.04 / 50, 0.2 / 50**0.5)
    weights /= weights.sum(1, keepdims=True)
    hold, bounds = np.zeros_like(logs), []
    for date in range(50, 0, -1):
        payoff = np.exp(-0.06 * date / 50) * np.maximum(40 - np.exp(logs), 0)
        bounds.insert(0, np.exp(logs[payoff > hold].max()))
        hold = weights @ np.maximum(payoff, hold)
    assert hold[800] == pytest.approx(env.optimal_return, abs=1e-3)
    bounds = jnp.asarray(bounds)
    assert_mean(returns(env, lambda key, state, layer: 1 * (state.price <= bounds[layer]), 50_000), hold[800])


def test_knapsack_has_the_stated_optimum_and_pays_it():
    env, subsets = make("knapsack"), jnp.array(list(itertools.product([0.0, 1.0], repeat=10)))

    def best(state):
        fits = (subsets @ state.weights <= state.room) & (subsets @ state.packed == 0)
        return subsets[jnp.argmax(jnp.where(fits, subsets @ state.values, -1))]

    assert_mean(returns(env, lambda key, state, layer: best(state).argmax(), 20_000), env.optimal_return)


def test_walkers_pays_the_goal_and_the_decoy():
    env = make("walkers")
    assert set(returns(env, lambda key, state, layer: 1 + (layer < 9), 20)) == {1}
    assert returns(env, lambda key, state, layer: 1, 20) == pytest.approx(0.1)
    assert len(np.unique(jax.vmap(env.init)(keys(100)), axis=0)) == 100


def test_rooms_opens_only_at_the_doors_that_it_shows():
    env = make("rooms")

    def to_the_door(key, state, layer):
        seen = env.observe(state)
        row, door = seen[:5].argmax(), seen[40:].argmax()
        return jnp.select([(row == door) | (seen[40:].sum() == 0), row < door], [1, 2], 0)

    assert set(returns(env, to_the_door, 200)) == {1}
    assert_mean(returns(make("rooms", rooms=3), lambda key, state, layer: 1, 2000), 1 / 25)
