"""Each simulator of the regression suite agrees with the model that gives its optimum."""

import jax
import numpy as np
import pytest

from suite import SUITE
from test_envs_support import assert_simulates

CLOSED_FORMS = {
    "pixel-lock": (1, 0.1),
    "cost-lock": (-12, -31),
    "rotating-lock": (1, 0.1),
    "jackpot": (2, 0),
    "late-gamble": (1.6, 0),
    "noisy-grid": (5, 0),
    "vector-and-scalar": (5, 0),
    "hashed-chain": (5, 0),
}


@pytest.mark.parametrize("name", SUITE)
def test_simulator_matches_its_model(name):
    env = SUITE[name]()
    assert_simulates(env, env.model(), env.index)
    assert jax.tree.leaves(jax.eval_shape(lambda key: env.observe(env.init(key)), jax.random.key(0)))


@pytest.mark.parametrize("name", CLOSED_FORMS)
def test_returns_match_closed_forms(name):
    env = SUITE[name]()
    assert (env.optimal_return, env.worst_return) == pytest.approx(CLOSED_FORMS[name], abs=1e-5)


def test_hashed_ids_are_distinct_only_as_integers():
    env = SUITE["hashed-chain"]()
    ids = np.asarray(env.observe(np.arange(env.num_states)))
    assert len(set(ids)) == env.num_states > len(set(ids.astype(np.float32)))
