"""A model in onnxruntime acts as its policy does, along real episodes."""

import dataclasses
import subprocess
import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rvfs_envs
import rvfs_jax as rvfs
from plant_tasks import Engine, Tools, untrained
from rvfs_jax import cli
from rvfs_jax.policies.intake import as_policy
from rvfs_jax.policies.mixture import Mixture
from rvfs_jax.pytrees import by_name, take
from rvfs_jax.run.onnx import plain, rewrites

onnxruntime = pytest.importorskip("onnxruntime")
KEY = jax.random.key(0)
make = rvfs_envs.make


class Board:
    """A grid of symbols, and a reading whose name an input has."""

    horizon, num_actions = 10, 4

    def init(self, key):
        return {
            "cells": jax.random.randint(key, (6, 6), 0, 5).astype(jnp.uint8),
            "layer": jax.random.normal(key),
        }

    def step(self, key, state, action):
        return self.init(key), 0.0

    def observe(self, state):
        return state


class Pooling(nn.Module):
    @nn.compact
    def __call__(self, obs):
        x = nn.gelu(nn.Conv(4, (3, 3))(obs["cells"][..., None]))
        x = nn.max_pool(x, (3, 3), (2, 2), "SAME") + nn.avg_pool(x, (2, 2), (2, 2))
        return nn.LayerNorm(epsilon=0.1)(nn.SelfAttention(2)(x.reshape(-1, 4))).ravel()


class Counting:
    """Its carry begins away from 0, and holds more digits than a float32."""

    def initial_carry(self):
        return {"count": 2**30 + 1, "mean": 0.5}

    def step(self, carry, obs, layer, legal=None):
        action = carry["mean"] + carry["count"] % 2
        return {"count": carry["count"] + 1, "mean": 0.5 * (carry["mean"] + obs)}, action[None]


def assert_alike(path, env, policy, episodes=20, **more):
    """Returns the names of the model's inputs."""
    steps = min(env.horizon or 20, 20)
    played = jax.vmap(lambda key: rvfs.rollout(key, env, policy, steps=steps))(
        jax.random.split(KEY, episodes)
    )
    played = jax.device_get(take(played, np.s_[:, :steps]))
    rvfs.export(path / "policy.onnx", policy, take(played.observations, (0, 0)))
    session = onnxruntime.InferenceSession(path / "policy.onnx")
    shapes = {value.name: value.shape for value in session.get_inputs()}
    masks = np.asarray(jax.vmap(jax.vmap(rvfs.Simulator.of(env).legal))(played.states))
    for episode in range(episodes):
        given = more | {"carry": np.zeros(shapes.get("carry", ()), np.float32)}
        for layer in np.flatnonzero(played.live[episode]):
            for name, leaf in by_name(take(played.observations, (episode, layer))).items():
                given[{"": "observation", "layer": "observation/layer"}.get(name, name)] = leaf
            given |= {"layer": np.int32(layer), "legal": masks[episode, layer]}
            action, *carry = session.run(None, {name: np.asarray(given[name]) for name in shapes})
            given["carry"] = carry and carry[0]
            expected = np.hstack(jax.tree.leaves(take(played.actions, (episode, layer))))
            np.testing.assert_allclose(np.ravel(action), expected, 0, 1e-4)
    return list(shapes)


@pytest.mark.parametrize(
    ("env", "settings", "inputs"),
    [
        (make("lock", 10), {}, ["observation", "layer"]),
        (make("replenish"), {}, ["observation", "layer", "legal"]),
        (make("knapsack"), {}, ["packed", "room", "values", "weights", "layer", "legal"]),
        (make("criss-cross"), {"temperature": 0}, ["observation", "legal"]),
        (Engine(), {}, ["observation", "layer"]),
        (Tools(), {"recurrent": True}, ["observation", "layer", "legal", "carry"]),
        (Board(), {}, ["cells", "observation/layer", "layer"]),
        (Board(), {"network": Pooling()}, ["cells", "observation/layer", "layer"]),
    ],
)
def test_each_kind_of_action_and_network(env, settings, inputs, tmp_path):
    assert assert_alike(tmp_path, env, untrained(KEY, env, rvfs.Stream(**settings))) == inputs


def test_a_window_is_kept_in_the_carry(tmp_path):
    env = make("lost-sales")
    policy = untrained(KEY, rvfs_envs.with_history(env, 3), rvfs.Stream())
    assert assert_alike(tmp_path, env, policy) == ["observation", "layer", "carry"]


def test_a_rule_with_a_carry_begins_from_zeros(tmp_path):
    assert "carry" in assert_alike(
        tmp_path, Engine(), as_policy(KEY, rvfs.Simulator.of(Engine()), Counting())
    )


@pytest.mark.parametrize("values", [None, rvfs.values.Linear(), rvfs.values.Neural()])
@pytest.mark.filterwarnings("ignore:The (executable )?policy")
def test_the_sweeps_classes(values, tmp_path):
    env = make("lock", 3)
    result = rvfs.train(KEY, env, rvfs.RVFS(schedule="sweep", values=values, max_rounds=1))
    assert_alike(tmp_path, env, result.policy)


def test_a_mixture_takes_a_draw_and_a_batch_has_any_size(tmp_path):
    env = make("lock", 3)
    constant = rvfs.train(KEY, env, max_steps=1).policy
    members = dataclasses.replace(constant, params=jnp.eye(10)[np.array([[2] * 3, [7] * 3])])
    observation = np.asarray(env.observe(env.init(KEY)))
    rvfs.export(tmp_path / "a.onnx", Mixture(members, jnp.array([0.25, 0.75])), observation, batch=True)
    given = {"observation": np.tile(observation, (4, 1)), "layer": np.zeros(4, np.int32)}
    session = onnxruntime.InferenceSession(tmp_path / "a.onnx")
    assert session.run(None, given | {"draw": np.float32([0, 0.24, 0.26, 1])})[0].tolist() == [2, 2, 7, 7]


def test_the_bits_of_a_float_come_from_arithmetic():
    powers = np.float32(2.0 ** np.arange(-125, 128))
    x = np.r_[powers, np.nextafter(powers, 0), -powers * np.float32(1.4142), np.finfo(np.float32).max]
    bits = plain.simplified(lambda x: [jax.lax.bitcast_convert_type(x, jnp.uint32)], {"x": x}, None)
    np.testing.assert_array_equal(bits(jnp.asarray(x))[0], x.view(np.uint32))


def test_a_model_that_disagrees_is_not_written(tmp_path, monkeypatch):
    monkeypatch.setitem(rewrites.REWRITES, "sin", lambda equation, x: jnp.cos(x))
    policy = as_policy(KEY, rvfs.Simulator.of(Engine()), lambda obs, layer, legal=None: 1 + jnp.sin(obs))
    (tmp_path / "a.onnx").write_text("the last good one")
    with pytest.raises(ValueError, match="was not written"):
        rvfs.export(tmp_path / "a.onnx", policy, np.float32(0.5))
    assert (tmp_path / "a.onnx").read_text() == "the last good one"


def test_the_command_writes_what_runs_with_no_jax(tmp_path):
    env = make("lock", 3)
    policy = rvfs.train(KEY, env, run_dir=tmp_path / "run").policy
    assert cli.main(["export", str(tmp_path / "run"), "--out", str(tmp_path / "a.onnx")]) == 0
    observation = env.observe(env.init(KEY))
    program = f"""
import sys; sys.modules["jax"] = sys.modules["rvfs_jax"] = None
import numpy as np, onnxruntime
given = {{"observation": np.float32({observation.tolist()}), "layer": np.array(0, np.int32)}}
print(onnxruntime.InferenceSession("a.onnx").run(["action"], given)[0])
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == (f"{policy(observation, 0)}\n", "")
    assert cli.main(["export", str(tmp_path / "run"), "--out", str(tmp_path / "run" / "run.json")]) == 2
