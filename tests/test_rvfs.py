import os
import subprocess
import sys

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rvfs_envs
import rvfs_jax as rvfs
from exbmdp_support import compilations
from small_envs import Counted, Fork, Tree, Wrapper, policy_table

KEY, FRESH = jax.random.key(0), jax.random.key(1)


def score(env, policy):
    return rvfs.evaluate(FRESH, env, policy, episodes=500).mean


@pytest.fixture(scope="module")
def lock():
    env = Counted(rvfs_envs.make("lock", horizon=10))
    result = rvfs.train(KEY, env)
    return env, result, env.transitions, env.traces


def test_the_lock_opens_and_every_step_is_counted(lock):
    env, result, transitions, _ = lock
    assert result.status == "converged" and "Nearest" in result.notes[0]
    assert type(result.simulator_steps) is int and result.simulator_steps == transitions
    assert score(env, result.policy) >= 0.95
    assert rvfs.evaluate(FRESH, env, result.planner, episodes=50).mean >= 0.95


def test_a_second_run_compiles_nothing_and_progress_changes_nothing(lock):
    env, result, *_ = lock
    seen = []
    with compilations() as compiled:
        again = rvfs.train(KEY, env, progress=seen.append)
        rvfs.train(FRESH, env)
    assert not compiled and again.simulator_steps == result.simulator_steps
    chex.assert_trees_all_equal(again.policy, result.policy)
    assert [update.phase for update in seen] == ["pilot", "round"]


def test_the_horizon_adds_no_trace_and_no_return_to_the_host(lock):
    env, short, long = Counted(rvfs_envs.make("lock", horizon=200)), [], []
    rvfs.train(KEY, lock[0], progress=short.append)
    result = rvfs.train(KEY, env, progress=long.append)
    assert env.traces == lock[3] and env.transitions == result.simulator_steps
    assert len(short) == len(long) == 2
    assert score(env, result.policy) >= 0.95


def test_a_policy_works_under_jit_and_vmap_and_obeys_a_mask(lock):
    env, result, *_ = lock
    seen = jax.vmap(lambda k: env.observe(env.init(k)))(jax.random.split(KEY, 4))
    actions = jax.jit(jax.vmap(result.policy, (0, None)))(seen, 0)
    assert [result.policy(np.asarray(obs, np.float64), 0) for obs in seen] == list(actions)
    assert result.policy(seen[0], 0, np.arange(10) != actions[0]) != actions[0]
    with pytest.raises(ValueError, match="vmap"):
        result.policy(seen, 0)


@pytest.mark.parametrize("scale", [1e-4, 1e4])
def test_rewards_of_any_scale(scale):
    env = rvfs_envs.make("lock", horizon=6, reward_scale=scale)
    assert score(env, rvfs.train(KEY, env).policy) >= 0.95 * scale


def test_distractors_send_the_default_to_the_directions_that_actions_move(tmp_path):
    env = Counted(rvfs_envs.make("lock", horizon=8, distractors=30))
    result = rvfs.train(KEY, env)
    assert (result.values, result.status, result.simulator_steps) == (
        "Projected",
        "converged",
        env.transitions,
    )
    rvfs.save(tmp_path / "policy", result.policy)
    loaded = rvfs.load(tmp_path / "policy")
    chex.assert_trees_all_equal(loaded, result.policy)
    assert score(env, loaded) >= 0.95


def test_a_sure_thing_beats_a_worse_gamble():
    env = Fork()
    assert rvfs.train(KEY, env).policy(0, 0) == 0


def test_random_tabular_mdps_come_within_two_percent():
    for seed in range(20):
        env = rvfs_envs.make("random-mdp", horizon=6, seed=seed)
        result = rvfs.train(jax.random.key(seed), env)
        found = env.policy_value(policy_table(result.policy, env)).expected_return
        assert env.optimal_return - found <= 0.02 * (env.optimal_return - env.worst_return)


def test_shared_draws_do_not_grow_with_the_horizon():
    steps = []
    for horizon in (5, 40):
        env = rvfs_envs.make("random-mdp", horizon=horizon, stationary=True)
        result = rvfs.train(KEY, env, rvfs.RVFS(num_samples=256))
        found = env.policy_value(policy_table(result.policy, env)).expected_return
        assert env.optimal_return - found <= 0.02 * (env.optimal_return - env.worst_return)
        steps.append(result.steps_by_phase["forward"] / len(result.rounds))
    assert steps[1] <= 1.2 * steps[0]


@pytest.mark.parametrize("values", [None, rvfs.values.Linear()])
def test_a_deterministic_simulator_gets_one_draw_a_pair(values):
    env = rvfs_envs.make("deep-sea", horizon=30)
    result = rvfs.train(KEY, env, rvfs.RVFS(values))
    assert result.status == "converged" and score(env, result.policy) == pytest.approx(0.99)
    assert result.steps_by_phase["forward"] <= 30 * 31 + 30 * 16 and "backward" not in result.steps_by_phase


def test_a_full_core_set_is_reported_and_the_best_policy_returned():
    result = rvfs.train(KEY, Tree(), rvfs.RVFS(core_size=10))
    assert result.status == "core_full" and "core_size" in result.message
    assert 8 <= max(result.rounds[-1]["core_pairs"]) <= 10  # A quarter is kept for the policy's own states.
    assert score(Tree(), result.policy) == max(row["return_mean"] for row in result.rounds) >= 0.5


@pytest.mark.filterwarnings("ignore:The run ended before")
def test_a_budget_is_never_passed():
    env = Counted(Tree())
    for budget in (1, 100, 400):
        env.transitions = 0
        result = rvfs.train(KEY, env, max_steps=budget)
        assert result.status == "step_budget" and "max_steps" in result.message
        assert env.transitions == result.simulator_steps <= budget
        assert result.policy(1, 0) in (0, 1)
    assert score(env, result.policy) >= 0.5


def test_a_budget_that_is_enough_does_not_cut_the_cloning():
    env, algorithm = rvfs_envs.make("lock", horizon=20, distractors=30), rvfs.RVFS(rvfs.values.Linear())
    free, tight = (rvfs.train(KEY, env, algorithm, max_steps=budget) for budget in (None, 100_000))
    assert tight.steps_by_phase == free.steps_by_phase and score(env, tight.policy) >= 0.95


def test_a_full_pool_trades_draws_for_states():
    env = rvfs_envs.make("random-mdp", horizon=8, num_states=200, stationary=True)
    result = rvfs.train(KEY, env)
    first, second = result.rounds[:2]
    assert first["failed"] == "full" and second["num_samples"] < first["num_samples"]
    value = env.policy_value(policy_table(result.policy, env)).expected_return
    assert value >= env.optimal_return - 0.02 * (env.optimal_return - env.worst_return)


def test_a_class_that_sees_nothing_does_not_converge():
    env = rvfs_envs.make("lock", horizon=4, negate=True)
    result = rvfs.train(KEY, env, rvfs.RVFS(rvfs.values.Linear(), max_rounds=2))
    assert result.status != "converged" and [found["failed"] for found in result.rounds] == ["blind"] * 2
    assert score(env, result.policy) < 0.5


def test_a_class_that_cannot_fit_does_not_converge():
    result = rvfs.train(KEY, Tree(), rvfs.RVFS(rvfs.values.Linear()))
    assert result.status == "poor_fit" and "values" in result.message


def test_the_neural_class_opens_a_lock_that_neither_means_nor_distances_open():
    env = rvfs_envs.make("lock", horizon=3, num_actions=4, negate=True, distractors=10)
    result = rvfs.train(KEY, env, rvfs.RVFS(rvfs.values.Neural(hidden=64)), max_steps=100_000)
    assert score(env, result.policy) >= 0.9


def test_a_clone_far_under_its_planner_brings_a_warning(tmp_path):
    class Hidden(Wrapper):
        """The action that pays is drawn at the start, and never shown."""

        horizon, num_actions = 2, 4

        def init(self, key):
            return jax.random.randint(key, (), 0, 4)

        def step(self, key, state, action):
            return state, state == action

        def observe(self, state):
            return jnp.int32(0)

    with pytest.warns(UserWarning, match="planner.*may hide state"):
        result = rvfs.train(KEY, Hidden(Fork()), run_dir=tmp_path)
    assert result.planner_score.mean == 2
    assert abs(result.score.mean - 0.5) < 4 * result.score.stderr


def test_x64_a_legacy_key_and_warnings_as_errors():
    code = """
import jax, rvfs_jax as rvfs, rvfs_envs
env, key = rvfs_envs.make("lock", horizon=3), jax.random.PRNGKey(0)
for values in (None, rvfs.values.Linear()):
    print(rvfs.evaluate(key, env, rvfs.train(key, env, rvfs.RVFS(values)).policy).mean >= 0.95)
"""
    command = [sys.executable, "-W", "error::DeprecationWarning", "-W", "error::FutureWarning", "-c", code]
    ran = subprocess.run(command, env={**os.environ, "JAX_ENABLE_X64": "1"}, capture_output=True, text=True)
    assert ran.stdout == "True\nTrue\n", ran.stderr
