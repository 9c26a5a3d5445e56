"""The tasks in which no state is met twice, against answers worked out apart from their code."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from rvfs_envs import make
from rvfs_envs.microgrid import USUAL_LOADS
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


def test_t_maze_pays_for_the_cue_alone():
    env = make("t-maze", corridor=5)

    def walk(arm):
        return lambda key, state, layer: jnp.where(state.place == 5, arm(state), 1)

    assert (returns(env, walk(lambda state: state.cue), 100) == env.optimal_return).all()
    assert_mean(returns(env, walk(lambda state: 2), 2000), 0.5)
    assert (returns(make("t-maze", 6, corridor=5), walk(lambda state: state.cue), 10) == 0).all()
    start = env.init(jax.random.key(0))
    for first, second in itertools.product(range(4), repeat=2):  # No action keeps the cue in view or in time.
        inside = env.step(None, start, first)[0]
        assert inside.place == 0 and not env.observe(env.step(None, inside, second)[0]).any()


def test_microgrid_has_the_stated_optimum_and_pays_it():
    """The charge moves in quarters, and the belief before each price lies on a grid."""
    env, priors = make("microgrid"), np.linspace(0, 1, 41)
    likelihoods = stats.binom.pmf(np.arange(9) - np.array([[0], [2]]), 6, 0.5)
    chances = np.stack([1 - priors, priors], 1) @ likelihoods
    posteriors = np.divide(priors[:, None] * likelihoods[1], chances, out=0 * chances, where=chances > 0)
    spreads = np.maximum(1 - 40 * np.abs((0.05 + 0.9 * posteriors)[..., None] - priors), 0)
    shocks, powers = np.array([-0.5, 0, 0.5, 1.5]), np.arange(-8, 9) / 4
    level, shock, charge, was_on, asked, on = np.ix_(
        range(9), shocks, np.arange(25) / 4, [0, 1], powers, [0, 1]
    )
    value, table = np.zeros((41, 25, 2)), []
    for hour in reversed(range(48)):
        sun = np.sin((hour - 12) * np.pi / 12)
        price, load = 55 + 20 * sun + 25 * (level - 3), USUAL_LOADS[hour % 24] / 4 + shock
        supply = 3 + 2 * on
        power = np.clip(np.minimum(asked, np.maximum(supply - load, 0)), -charge, 6 - charge)
        served = np.minimum(load + power, supply)
        cost = price * (served - 2 * on) + 200 * on + 150 * (on > was_on) + 6 * np.abs(power)
        cost = cost + 100 * (load + power - served)
        ahead = np.tensordot(spreads, value, 1)[:, level, np.rint(4 * (charge + power)).astype(int), on]
        q = (ahead - cost).reshape(41, 9, 4, 25, 2, -1)
        table.insert(0, q.argmax(-1))
        value = np.einsum("blscg,bl,s->bcg", q.max(-1), chances, [0.3, 0.35, 0.25, 0.1])
    assert value[20, 12, 0] == pytest.approx(env.optimal_return, abs=1)
    table, posteriors = jnp.asarray(np.array(table), jnp.int8), jnp.asarray(posteriors)

    def best(key, state, layer):
        prior = jnp.abs(posteriors[:, state.level] - state.belief)[1:-1].argmin() + 1
        place = jnp.abs(shocks - state.shock).argmin(), jnp.int32(jnp.round(4 * state.charge))
        power, on = jnp.divmod(table[layer, prior, state.level, *place, jnp.int32(state.running)], 2)
        return on, power / 4 - 2

    assert_mean(returns(env, best, 40_000), value[20, 12, 0])
