"""Default settings on simulators unlike the built-in ones. `scripts/tables.py` runs more seeds."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rvfs_jax as rvfs
from suite import SUITE


@pytest.mark.parametrize("name", SUITE)
def test_defaults_come_within_two_percent_of_the_range(name, tmp_path):
    env = SUITE[name]()
    result = rvfs.train(jax.random.key(0), env)
    rvfs.save(tmp_path / "policy", result.policy)
    score = rvfs.evaluate(jax.random.key(1), env, rvfs.load(tmp_path / "policy"), episodes=20_000)
    allowed = 0.02 * min(env.optimal_return - env.worst_return, np.abs(env.optimal_return))
    assert result.status == "converged"
    assert score.mean >= env.optimal_return - allowed - 3 * score.stderr


def test_a_rare_prize_is_found_and_believed_on_every_seed():
    env = SUITE["jackpot"]()
    for seed in range(8):
        result = rvfs.train(jax.random.key(seed), env)
        path = [int(result.policy(env.observe(jnp.int32(layer)), layer)) for layer in range(6)]
        assert result.status == "converged" and env.CASH not in path, seed
