"""The Gymnasium adapter, against the real package and against environments as users write them."""

import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

from rvfs_envs import GymnasiumAdapter, make
from test_envs_support import assert_mean, keys

gymnasium = pytest.importorskip("gymnasium")


def assert_same(left, right):
    jax.tree.map(np.testing.assert_array_equal, left, right)


class Vault(gymnasium.Env):
    """Twenty 2s in a row fetch a key, which random play never does. Actions start at 1."""

    action_space = gymnasium.spaces.Discrete(2, start=1)
    observation_space = gymnasium.spaces.Dict(
        {"place": gymnasium.spaces.Box(0, 99, (1,), np.float64), "key": gymnasium.spaces.Discrete(2)}
    )
    calls = 0

    def __init__(self):
        self.place, self.items = np.zeros(1), {"key": False}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place[:], self.items["key"] = 0, False
        return {"place": self.place, "key": 0}, {}

    def step(self, action):
        Vault.calls += 1
        self.place[:] = (self.place + 1) * (action == 2)
        self.items["key"] |= bool(self.place[0] == 20)
        done = bool(self.place[0] == 21)
        return {"place": self.place, "key": int(self.items["key"])}, self.bonus(), done, False, {}

    def bonus(self):
        return self.np_random.random()


@pytest.mark.parametrize(
    ("name", "horizon", "args", "optimum"),
    [
        ("FrozenLake-v1", 20, {}, 0.1991),
        ("FrozenLake-v1", None, {}, 0.7442),
        ("FrozenLake8x8-v1", 100, {}, 0.6407),
        ("FrozenLake8x8-v1", None, {}, 0.9132),
        ("Taxi-v4", 30, {}, 7.93),
        ("Taxi-v4", 30, {"is_rainy": True}, 3.8112),
        ("CliffWalking-v1", 13, {}, -13),
        ("CliffWalkingSlippery-v1", 100, {}, -63.0134),
    ],
)
def test_toy_text_optima(name, horizon, args, optimum):
    env = make(f"gymnasium:{name}", horizon, **args)
    assert env.optimal_return == pytest.approx(optimum, abs=5e-5)
    assert env.host and env.stationary


def test_taxi_mask_is_passed_only_where_it_is_known_to_be_free():
    taxi, fickle = make("gymnasium:Taxi-v4", 30), make("gymnasium:Taxi-v4", 30, fickle_passenger=True)
    states = jax.vmap(taxi.init)(keys(20))
    original = gymnasium.make("Taxi-v4").unwrapped
    assert_same(states.legal, np.array([original.action_mask(s) for s in states.observation.tolist()]))
    assert fickle.optimal_return is None
    assert fickle.legal_actions(fickle.init(jax.random.key(0))).all()


def test_resets_draw_afresh_from_the_key_in_any_adapter_and_thread():
    env, other = make("gymnasium:FrozenLake-v1"), make("gymnasium:FrozenLake-v1")
    state, many = jax.device_get(env.init(jax.random.key(0))), keys(3000)
    step = jax.jit(jax.vmap(lambda key: env.step(key, state, 1)))
    after = jax.device_get(step(many))
    for cell in (0, 1, 4):
        assert_mean(after[0].observation == cell, 1 / 3)
    elsewhere = jax.vmap(lambda key: other.step(key, state, 1))(many[::-1])
    assert_same(after, jax.tree.map(lambda x: np.asarray(x)[::-1], elsewhere))
    with ThreadPoolExecutor(4) as pool:
        for result in pool.map(lambda _: jax.device_get(step(many)), range(4)):
            assert_same(after, result)


@pytest.mark.parametrize("name", ["CartPole-v1", "MountainCar-v0", "Acrobot-v1"])
def test_classic_control_follows_the_original_exactly(name):
    env, original = make(f"gymnasium:{name}"), gymnasium.make(name).unwrapped
    state, step = env.init(jax.random.key(0)), jax.jit(env.step)
    original.reset(seed=0)
    env._simulator._snapshots.restore(np.asarray(state.inner.data)[: state.inner.size].tobytes())
    original.state = env._simulator.env.state.copy()
    ended = False
    for key in keys(20):
        before, (state, reward) = state, step(key, state, 0)
        if ended:
            assert_same((state, reward), (before, 0))
        else:
            observation, paid, ended, _, _ = original.step(0)
            assert_same((state.observation, reward, state.done), (observation, paid, ended))
    assert ended == (name == "CartPole-v1")


def test_blackjack_hands_of_any_length_are_restored():
    env = make("gymnasium:Blackjack-v1", 12)
    states, step = jax.vmap(env.init)(keys(200)), jax.jit(jax.vmap(lambda k, s: env.step(k, s, 1)))
    totals = 0
    for seed in range(1, 21):
        states, rewards = step(keys(200, seed), states)
        totals += np.asarray(rewards)
    assert (totals == -1).all()
    assert (states.observation[0] > 21).all()


def test_nested_batches_in_a_loop_make_one_callback_a_step(monkeypatch):
    monkeypatch.setitem(
        gymnasium.registry, "Vault-v0", gymnasium.envs.registration.EnvSpec("Vault-v0", Vault)
    )
    env, batches = make("gymnasium:Vault-v0", 30), []
    inner = env._simulator.step
    monkeypatch.setattr(env._simulator, "step", lambda *args: batches.append(len(args[0])) or inner(*args))
    step = jax.vmap(jax.vmap(env.step, (None, 0, 0)), (0, 0, None))

    @jax.jit
    def run(steps):
        def body(carry):
            return carry[0] + 1, step(keys(3), carry[1], np.array([1, 0]))[0]

        states = jax.vmap(jax.vmap(env.init))(keys(6).reshape(3, 2))
        return jax.lax.while_loop(lambda carry: carry[0] < steps, body, (0, states))[1]

    before = Vault.calls
    states = jax.device_get(run(23))
    assert batches == [6] * 21 + [3] * 2
    assert Vault.calls - before == sum(batches)
    assert_same(states.observation, {"place": np.array([[[21], [0]]] * 3), "key": np.array([[1, 0]] * 3)})
    assert not env.stationary


def test_wrappers_apply_and_the_users_object_is_untouched():
    lake = gymnasium.make("CliffWalking-v1", max_episode_steps=2)
    env = GymnasiumAdapter(gymnasium.wrappers.TransformReward(lake, lambda reward: 3 * reward))
    state = env.init(jax.random.key(0))
    for key in keys(2):
        state, reward = env.step(key, state, 0)
    assert (env.horizon, env.optimal_return, reward, state.observation) == (2, None, -3, 12)
    assert lake._elapsed_steps is None


class HiddenObject(Vault):
    def __init__(self):
        super().__init__()
        self.engine = threading.Lock()


class GlobalState(Vault):
    def bonus(self):
        return Vault.calls


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (HiddenObject, "'engine'"),
        (GlobalState, "different results"),
    ],
)
def test_what_cannot_be_snapshotted_is_refused(env, message):
    with pytest.raises(ValueError, match=message):
        GymnasiumAdapter(env(), 10)


def test_a_snapshot_that_outgrows_its_room_names_the_setting():
    with pytest.raises(ValueError, match="snapshot_bytes="):
        GymnasiumAdapter(Vault(), 10, snapshot_bytes=4)
