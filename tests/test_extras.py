"""Each extra builds its simulator. CI also runs this on the oldest versions that are allowed."""

import importlib.util

import jax
import numpy as np
import pytest

import rvfs_envs


@pytest.mark.parametrize(
    ("package", "name", "args"),
    [
        ("gymnax", "gymnax:CartPole-v1", {}),
        ("pgx", "pgx:minatar-breakout", {}),
        ("jumanji", "jumanji:Snake-v1", {}),
        ("xminigrid", "xminigrid:MiniGrid-Empty-5x5", {}),
        ("craftax", "craftax:Craftax-Classic-Symbolic-v1", {}),
        ("minigrid", "gymnasium:MiniGrid-Empty-5x5-v0", {}),
        ("ale_py", "gymnasium:ALE/Pong-v5", {"obs_type": "ram"}),
        ("sklearn", "image-lock", {}),
    ],
)
def test_a_step_keeps_the_shapes_of_a_start(package, name, args):
    if not importlib.util.find_spec(package):  # One that is there but cannot be imported must fail.
        pytest.skip(f"{package} is not installed")
    env, key = rvfs_envs.make(name, 3, **args), jax.random.key(0)
    state = jax.eval_shape(env.init, key)
    after, reward = jax.eval_shape(env.step, key, state, np.int32(0))
    assert reward.shape == () and [x.shape for x in jax.tree.leaves(after)] == [
        x.shape for x in jax.tree.leaves(state)
    ]
