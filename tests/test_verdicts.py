"""Rare events, hidden state and lost digits must not make a run say what is not so."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rvfs_envs
import rvfs_jax as rvfs
from rvfs_jax.driver import comparing
from rvfs_jax.ledger import Ledger
from rvfs_jax.policies.base import Constant
from rvfs_jax.scores import Score, pooled

KEY = jax.random.key(0)


class OneStep:
    horizon, num_actions = 1, 2

    def init(self, key):
        return jnp.int32(0)

    def observe(self, state):
        return state


class Gamble(OneStep):
    """0.5 for sure, or 1 with a loss of 200 one time in fifty, which is worth -3."""

    def step(self, key, state, action):
        return state, jnp.where(action == 0, 0.5, 1 - 200.0 * jax.random.bernoulli(key, 0.02))


GAMBLE = Gamble()


def test_a_rare_loss_is_seen_on_every_seed():
    for seed in range(8):
        assert rvfs.train(jax.random.key(seed), GAMBLE).policy(0, 0) == 0


def test_fresh_episodes_unseat_a_lucky_best_policy():
    sim = rvfs.Simulator.of(GAMBLE)
    safe, lucky = (rvfs.Policy.of(KEY, sim, Constant(), np.float32([x])) for x in ([1, 0], [0, 1]))
    ledger, scores = Ledger(KEY, 10**6), (Score(1.0, 0.0, 16), Score(0.5, 0, 2048))
    assert comparing.stays_best(ledger, sim, (lucky, safe), scores, 1, 2048) is None
    assert comparing.stays_best(ledger, sim, (safe, lucky), scores, 1, 2048) == (0.5, 0, 2048)


def test_pooled_scores_are_those_of_the_joined_returns():
    first, second = np.random.default_rng(0).normal([[0], [5]], size=(2, 9))
    assert pooled(Score.of(first[:4]), Score.of(second)) == pytest.approx(Score.of(np.r_[first[:4], second]))


class Coin:
    """The first step tosses a coin that is never shown. The second takes 0.4, or calls it for 1 or -1."""

    horizon, num_actions = 2, 3

    def init(self, key):
        return jnp.int32(0)

    def step(self, key, state, action):
        paid = jnp.where(action == 0, 0.4, jnp.where(action == state, 1.0, -1.0))
        return jax.random.randint(key, (), 1, 3, jnp.int32), jnp.where(state == 0, 0, paid)

    def observe(self, state):
        return state > 0


def test_backups_are_averaged_over_states_that_look_alike():
    env = Coin()
    for seed in range(4):
        result = rvfs.train(jax.random.key(seed), env)
        assert any("proved to look alike" in note for note in result.notes)
        assert not result.warnings  # No memory would show the coin.
        assert (result.status, result.policy(True, 1)) == ("converged", 0)
        assert result.rounds[-1]["value_estimate"] == pytest.approx(0.4)


class Needle(OneStep):
    """One start in 25,000 looks different, and only there does action 1 pay."""

    def init(self, key):
        return jax.random.bernoulli(key, 4e-5)

    def step(self, key, state, action):
        return state, jnp.where(state, 1e6 * action, 1.0 - action)


def test_converged_says_what_it_may_have_missed_and_that_remedy_finds_it():
    env = Needle()
    missed = next(r for r in (rvfs.train(jax.random.key(s), env) for s in range(8)) if not r.policy(True, 0))
    chance, drawn = re.search(
        r"start with a chance under (\S+),.*num_test\D*([\d,]+)", missed.message
    ).groups()
    assert missed.status == "converged" and float(chance) > 4e-5
    assert rvfs.train(KEY, env, rvfs.RVFS(num_test=16 * int(drawn.replace(",", "")))).policy(True, 0) == 1


class Cliff(OneStep):
    horizon = 9

    def step(self, key, state, action):
        return state + 7, jnp.where(state == 21, jnp.nan, 0)


def test_a_fault_names_the_observation():
    with pytest.raises(
        rvfs.SimulatorError, match=r"layer 3, action 0, from the state with observation \[21\]"
    ):
        rvfs.evaluate(KEY, Cliff(), lambda obs, layer, legal=None: 0)
    with pytest.raises(rvfs.SimulatorError, match=r"layer 3, action \d, .* \[21\]"):
        rvfs.train(KEY, Cliff(), rvfs.SimGolf([lambda obs, layer: jnp.zeros(2)]))


def test_returns_keep_their_digits():
    class Salary(OneStep):
        horizon = 30

        def step(self, key, state, action):
            return state, 1_000_001.0

    assert rvfs.evaluate(KEY, Salary(), lambda obs, layer, legal=None: 0, 4).mean == 30_000_030


@pytest.mark.parametrize("args", [{}, {"distractors": 3}, {"horizon": 600}])
def test_the_locks_products_are_in_full_precision(args):
    env = rvfs_envs.make("lock", **args)
    program = jax.jit(lambda key: env.observe(env.step(key, env.init(key), 0)[0])).lower(KEY).as_text()
    products = re.findall(r"dot_general.*", program)
    assert products and all("HIGHEST" in line for line in products)
