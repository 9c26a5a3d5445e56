"""RVFS-exo.bc and its rounding."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import paper_table
import rvfs_envs
import rvfs_jax as rvfs
from exbmdp_support import (
    BIT,
    DECODERS,
    MERGED,
    STATES,
    STEPS,
    TRUE,
    compilations,
    drive,
    problem,
    share_of_range,
)

KEY = jax.random.key(0, impl=paper_table.KEY_KIND)
EXO = rvfs.RVFSExo(DECODERS, STATES)


def test_opens_the_stochastic_exo_lock():
    env = rvfs_envs.make("exo-lock", 4, stochastic=True, num_decoders=6)
    result = rvfs.train(KEY, env, rvfs.RVFSExo(env.decoders, env.num_latents))
    assert result.status == "converged"
    assert rvfs.evaluate(jax.random.fold_in(KEY, 1), env, result.policy, 512).mean >= 0.95


@pytest.mark.parametrize(
    "settings",
    [{}, {"scale": 1e-12}, {"scale": 1e12, "shift": -2}, {"masks": True}, {"masks": True, "shift": -1}],
)
def test_is_near_optimal_at_any_scale_and_counts_every_step(settings):
    env = problem(1, **settings)
    STEPS.clear()
    result = rvfs.train(KEY, env, EXO)
    assert result.simulator_steps == sum(STEPS)
    assert result.status == "converged"
    assert share_of_range(env, result.policy) >= 1 - EXO.epsilon


def test_the_planner_rounds_by_a_share_of_the_range():
    env = problem(scale=100)
    result = rvfs.train(KEY, env, EXO)
    size, zeta = result.planner.rounding
    span = env.model.optimal_return - env.model.worst_return
    assert size == pytest.approx(EXO.epsilon * span / env.horizon, rel=0.25)
    assert 0 <= zeta.min() < zeta.max() <= 0.5
    assert rvfs.evaluate(KEY, env, result.planner, 256).mean >= env.model.optimal_return - 0.15 * span


def test_rounding_ignores_the_exogenous_bit_on_a_near_tie():
    plain, rounded = paper_table.share_that_reacts(KEY, error=0.0009, bin_size=0.03, trials=2000)
    chance = 2 * 0.0009 / 0.03 / 0.5  # that zeta puts a bin's edge between the two backups
    assert plain == 1
    assert abs(rounded - chance) < 4 * np.sqrt(chance / 2000)


@pytest.mark.parametrize("labels", [(BIT, MERGED, MERGED), (BIT * 0,) * 3])
def test_without_a_true_decoder_no_member_fits(labels):
    result = rvfs.train(KEY, problem(labels=labels), EXO)
    assert result.status == "no_member_fits"
    assert "decoder" in result.message


def test_a_problem_that_shows_no_reward_is_not_converged():
    assert rvfs.train(KEY, problem(scale=0), EXO).status == "stalled"


def test_a_full_core_set_says_so():
    result = rvfs.train(KEY, problem(), rvfs.RVFSExo(DECODERS, STATES, core_size=1, epsilon=0.01))
    assert result.status == "core_full"
    assert "core_size" in result.message


def test_bad_decoders_and_rewards_raise():
    with pytest.raises(ValueError, match=r"Decoder 1 returned 6 at layer \d"):
        rvfs.train(KEY, problem(labels=(TRUE, TRUE + 1, BIT)), EXO)
    with pytest.raises(ValueError, match="non-finite reward at layer 0"):
        rvfs.train(KEY, problem(spoilt=np.nan), EXO)


@pytest.mark.parametrize("budget", [1, 20_000, 45_000])
@pytest.mark.filterwarnings("ignore:The run ended before")
def test_stops_within_the_budget(budget):
    STEPS.clear()
    result = rvfs.train(KEY, problem(), EXO, max_steps=budget)
    assert result.status == "step_budget"
    assert sum(STEPS) == result.simulator_steps <= budget


def test_a_second_run_compiles_nothing_and_checkpoints_change_nothing():
    plain = drive(KEY, problem(), EXO, store=False)
    env, other = problem(3), jax.random.fold_in(KEY, 5)
    with compilations() as found:
        drive(other, env, rvfs.RVFSExo(DECODERS, STATES), store=False)
    assert not found
    np.testing.assert_equal(*jax.device_get((plain, drive(KEY, problem(), EXO, store=True))))


def test_refuses_what_cannot_fit_in_memory():
    STEPS.clear()
    with pytest.raises(ValueError, match="memory limit"):
        rvfs.train(KEY, problem(), rvfs.RVFSExo(DECODERS, STATES, core_size=10**9))
    assert not STEPS


@pytest.mark.parametrize("bad", [{"decoders": []}, {"epsilon": 0}, {"runs": 0}, {"core_size": 1.5}])
def test_bad_settings_are_refused(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        rvfs.RVFSExo(**{"decoders": DECODERS, "num_latents": 3, **bad})


class NearTie:
    """Two actions whose means differ by 0.002, one way or the other with an exogenous bit, and a bad one.

    Their noise is their own, so no shared key cancels it. Only the second decoder sees the bit.
    """

    horizon, num_actions = 1, 3

    def init(self, key):
        return jax.random.bernoulli(key).astype(jnp.int32)

    def step(self, key, bit, action):
        noise = 0.05 * jax.random.normal(key, (3,))[action]
        return bit, (action < 2) * (1 + 0.002 * (action == bit)) + noise

    def observe(self, bit):
        return bit


def test_a_trained_policy_ignores_the_exogenous_bit():
    env, algorithm = NearTie(), rvfs.RVFSExo([lambda bit: 0, lambda bit: bit], 2, epsilon=0.1, runs=1)
    policies = [rvfs.train(jax.random.fold_in(KEY, seed), env, algorithm).policy for seed in range(40)]
    actions = np.array([[policy(np.int32(bit), 0) for bit in (0, 1)] for policy in policies])
    # An edge falls within the tie's errors for about one zeta in five. With 8 draws, half of all react.
    assert (actions < 2).all() and (actions == 0).all(1).mean() >= 0.75
