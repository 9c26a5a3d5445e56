"""The researcher's own network, optimiser and numbers, and `train` on a pure learner."""

import dataclasses
import json

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import rvfs_envs
import rvfs_jax as rvfs
from rvfs_jax import encoding
from rvfs_jax.cli import main

KEY = jax.random.key(0)


class Patience:
    """Action 1 costs 1 now and pays 2 at the next step. The readings are noise on awkward scales."""

    horizon, num_actions = 2, 2

    def init(self, key):
        return {"owed": jnp.float32(0), "noise": 1e4 + 1e3 * jax.random.normal(key, (2, 3), jnp.float32)}

    def step(self, key, state, action):
        return state | {"owed": 2 * action.astype(jnp.float32)}, state["owed"] - action

    def observe(self, state):
        return state


ENV = Patience()


class Torso(nn.Module):
    @nn.compact
    def __call__(self, obs):
        assert obs["noise"].shape == (2, 3) and obs["owed"].shape == ()
        return nn.tanh(nn.Dense(8)(jnp.append(obs["noise"], obs["owed"])))


def test_a_network_and_an_optimiser_of_ones_own(tmp_path):
    stream = rvfs.Stream(network=Torso(), hidden=16, optimizer=optax.adamw(1e-2), num_envs=7, search=False)
    result = rvfs.train(KEY, ENV, stream, max_steps=10_000, run_dir=tmp_path)
    assert result.score.mean > 0.98 and result.policy.params["weights"]["hidden0"]["bias"].shape == (16,)
    assert all(np.isfinite(row["loss"]) and row["gradient_norm"] > 0 for row in result.rounds)
    for like in (stream, Torso()):
        chex.assert_trees_all_equal(rvfs.load(tmp_path, like=like).params, result.policy.params)
    for like in (None, nn.Dense(3)):
        with pytest.raises(ValueError, match="your own network"):
            rvfs.load(tmp_path, like=like)
    with pytest.raises(ValueError, match="optimizer has changed"):
        faster = dataclasses.replace(stream, optimizer=optax.adamw(2e-2))
        rvfs.train(KEY, ENV, faster, max_steps=10_000, run_dir=tmp_path, resume=True)
    assert main(["report", str(tmp_path)]) == 0 and (tmp_path / "report" / "report-losses.png").exists()


def scanned(learner, key):
    """With the keys that `train` gives a learner."""
    keys = jax.vmap(jax.random.fold_in, (None, 0))(jax.random.fold_in(key, 2), jnp.arange(learner.iterations))
    return jax.lax.scan(lambda x, k: learner.step(k, x), learner.init(jax.random.fold_in(key, 1)), keys)


def test_the_rate_and_the_discount_go_under_vmap():
    def run(rate, discount, key):
        stream = rvfs.Stream(
            learning_rate=rate, discount=discount, optimizer=optax.adam, hidden=16, search=False
        )
        learner = rvfs.learner(ENV, stream, max_steps=20_000)
        policy, start = learner.policy(scanned(learner, key)[0]), ENV.init(KEY)
        return policy.action_values(start, 0), policy.params["weights"]["heads"]["kernel"]

    over_seeds = jax.jit(jax.vmap(jax.vmap(run, (0, 0, None)), (None, None, 0)))
    rates, discounts = jnp.array([1e-2, 1e-2, 1e-9]), jnp.array([1, 0.25, 1])
    values, kernels = over_seeds(rates, discounts, jax.random.split(KEY, 4))
    # An action that the actor has given up is seldom drawn, so one run's value of it is rough.
    np.testing.assert_allclose(values.mean(0)[:2], [[0, 1], [0, -0.5]], atol=0.25)
    assert np.abs(kernels[:, 2, :, 1:]).max() < 1e-5 < np.abs(kernels[0, 0, :, 1:]).max()


@pytest.mark.parametrize(
    "algorithm",
    # Two compilations may round otherwise, and Muon magnifies that where a gradient is of low rank.
    [
        rvfs.Stream(hidden=16, optimizer=optax.sgd),
        rvfs.RVFS(rvfs.values.Nearest(), schedule="sweep", max_rounds=2),
    ],
    ids=["stream", "sweep"],
)
def test_train_gives_the_arrays_of_a_scan(algorithm):
    learner = rvfs.learner(ENV, algorithm, max_steps=10_000)
    result, (state, infos) = rvfs.train(KEY, ENV, learner), scanned(learner, KEY)
    assert result.rounds[-1]["best"] and result.steps_by_phase["learner"] == infos.simulator_steps.sum()
    chex.assert_trees_all_close(result.policy.params, learner.policy(state).params, atol=1e-5)


def test_train_on_the_streams_settings_gives_the_arrays_of_a_scan():
    stream = rvfs.Stream(hidden=16, optimizer=optax.sgd, temperature=1.0)
    result = rvfs.train(KEY, ENV, stream, max_steps=12_000)
    steps = result.steps_by_phase["stream"] + result.steps_by_phase["search"]
    learner = rvfs.learner(ENV, stream, max_steps=steps)
    state, infos = scanned(learner, KEY)
    assert result.rounds[-1]["best"] and steps == infos.simulator_steps.sum()
    chex.assert_trees_all_close(result.policy.params, learner.policy(state).params, atol=1e-5)


@pytest.mark.parametrize("shape", [(), (5,), (4, 3), (3, 6, 7), (6, 7, 2)])
def test_a_network_gets_each_leaf_scaled_and_in_its_own_shape(shape):
    leaves = 100 + 10 * jax.random.normal(KEY, (500, *shape))
    scales = encoding.measure(encoding.blank_scales(leaves[0]), leaves, 1.0)
    found = encoding.scaled(scales, leaves[0])
    assert found.shape == shape
    np.testing.assert_array_less(np.abs(found - (leaves[0] - 100) / 17), 0.8)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"network": Torso}, "an instance"),
        ({"learning_rate": -1}, "learning_rate must be"),
        ({"discount": 1.5}, "discount must be"),
        ({"num_envs": 0}, "num_envs must be"),
        ({"optimizer": "adam"}, "one of optax"),
        ({"optimizer": optax.adam(1e-3), "learning_rate": 1e-3}, "of its own"),
        ({"network": nn.Sequential([lambda obs: obs["noise"]])}, "one vector of features"),
        ({"num_envs": 1 << 22}, "Raise memory"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        rvfs.train(KEY, ENV, rvfs.Stream(**settings), max_steps=10**9)


def test_the_numbers_are_flags_and_can_be_studied(capsys):
    words = (
        "scale put --horizon 3 --over learning_rate=1e-9,1e-2 --seeds 1 --max-steps 5000 --no-search --json"
    )
    assert main([*words.split(), "--hidden", "8", "--quiet"]) == 0
    slow, fast = json.loads(capsys.readouterr().out)["rows"]
    assert fast["schedule"] == "stream" and fast["return_mean"] != slow["return_mean"]
    assert main(["train", "put", "--discount", "0.9", "--schedule", "sweep"]) == 2
    assert "--discount is a setting of the stream" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("optimizer", "same"),
    [
        (optax.inject_hyperparams(optax.sgd), optax.sgd),
        (optax.MultiSteps(optax.sgd(1e-2), 1), optax.sgd(1e-2)),
        (optax.chain(optax.sgd(1e-2), optax.contrib.reduce_on_plateau(patience=10**6)), optax.sgd(1e-2)),
    ],
)
def test_optaxs_wrappers_work_as_the_optimiser_inside(optimizer, same):
    def weights(optimizer):
        stream = rvfs.Stream(hidden=4, search=False, optimizer=optimizer)
        learner = rvfs.learner(rvfs_envs.make("put", 3), stream, max_steps=512)
        state = learner.init(KEY)
        for key in jax.random.split(KEY, learner.iterations):
            state, _ = learner.step(key, state)
        return learner.policy(state).params["weights"]

    chex.assert_trees_all_close(weights(optimizer), weights(same), atol=1e-5)
