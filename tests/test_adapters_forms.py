"""Masks, actions, time limits and state in the forms that other libraries' users give them."""

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

import rvfs_envs
import rvfs_jax as rvfs
from gym_support import Echo
from rvfs_envs.continuing import without_end
from toy_algorithm import Fixed, constant

KEY = jax.random.key(0)


def legal(env):
    return [np.asarray(x, int).tolist() for x in jax.tree.leaves(env.legal_actions(env.init(KEY)))]


ROWS = np.int8([1, 1, 0]), np.int8([1, 0, 0, 1])


@pytest.mark.parametrize(
    ("space", "mask", "flags"),
    [
        (spaces.Dict(a=spaces.Discrete(3), b=spaces.Discrete(4)), {"b": ROWS[1], "a": ROWS[0]}, ROWS),
        (spaces.MultiBinary(3), np.int8([0, 1, 2]), [[1, 0], [0, 1], [1, 1]]),
        (spaces.MultiDiscrete([2, 2]), (np.int8([0, 1]), np.int8([1, 0])), [[0, 1], [1, 0]]),
        (spaces.MultiDiscrete([2, 3]), np.eye(2, 3, dtype=bool), [[1, 0, 0, 0, 1, 0]]),
    ],
)
def test_a_mask_may_have_any_form_that_its_space_takes(space, mask, flags):
    assert legal(rvfs_envs.GymnasiumAdapter(Echo(space, mask), 1)) == [list(x) for x in flags]


@pytest.mark.parametrize("mask", [np.array([ROWS[0], ROWS[0]]), ROWS])
def test_a_mask_for_each_part_may_be_in_the_observation(mask):
    class Shown(Echo):
        observation_space = spaces.Dict(action_mask=spaces.Tuple([spaces.MultiBinary(len(x)) for x in mask]))

        def reset(self, *, seed=None, options=None):
            return {"action_mask": mask}, {}

        def step(self, action):
            return {"action_mask": mask}, 0.0, False, False, {}

    env = rvfs_envs.GymnasiumAdapter(Shown(spaces.MultiDiscrete([len(x) for x in mask])), 1)
    assert legal(env) == [x.tolist() for x in mask]


def test_a_joint_mask_of_two_by_two_must_be_declared():
    echo = Echo(spaces.MultiDiscrete([2, 2]), ~np.eye(2, dtype=bool))
    with pytest.raises(ValueError, match="joint=True"):
        rvfs_envs.GymnasiumAdapter(echo, 1)
    env = rvfs_envs.GymnasiumAdapter(echo, 1, joint=True)
    policy = rvfs.clone(KEY, env, lambda obs, layer, legal: jnp.array([1, 0]), episodes=2)
    assert legal(env) == [[0, 1, 1, 0]] and policy(0, 0, np.array(legal(env)[0], bool)).tolist() == [1, 0]
    with pytest.raises(ValueError, match="illegal"):
        rvfs.evaluate(KEY, env, lambda obs, layer, legal: jnp.array([1, 1]), 2)


@pytest.mark.filterwarnings("ignore:The policy is")
def test_rules_and_policies_give_the_parts_own_numbers():
    space, action = spaces.Box(-1, 1, (2,), np.int32), [-1, 0]
    env = rvfs_envs.GymnasiumAdapter(Echo(space), 1)
    policy = rvfs.train(KEY, env, Fixed(constant, action)).policy
    assert rvfs.evaluate(KEY, env, lambda obs, layer, legal=None: jnp.array(action), 2).mean == -1
    assert policy(0, 0).tolist() == np.asarray(env.decode(policy(0, 0))).tolist() == action


@pytest.mark.parametrize("low", [0.0, 0.1])
def test_an_action_stays_within_bounds_of_64_bits(low):
    env = rvfs_envs.GymnasiumAdapter(Echo(spaces.Box(low, 0.1, (1,), np.float64)), 3)
    assert rvfs.evaluate(KEY, env, lambda obs, layer, legal=None: jnp.full(1, 0.1), 2).mean == pytest.approx(
        0.3
    )


class Warms(gym.Env):
    """It costs 1 for 50 steps, and then pays 1 for ever."""

    action_space, observation_space = spaces.Discrete(2), spaces.Discrete(1)

    def __init__(self, limit=None):
        self.limit = limit

    def reset(self, *, seed=None, options=None):
        self.age = 0
        return 0, {}

    def step(self, action):
        self.age += 1
        return 0, 1.0 if self.age > 50 else -1.0, False, self.age == self.limit, {}


@pytest.mark.parametrize(
    "env", [Warms(100), gym.wrappers.ClipReward(gym.wrappers.TimeLimit(Warms(), 100), -1, 1)]
)
def test_a_truncation_never_restarts_a_task_with_no_end(env):
    endless = without_end("it", lambda horizon: rvfs_envs.GymnasiumAdapter(env, horizon))
    assert rvfs.evaluate(KEY, endless, lambda obs: 0, 2, steps=400).mean == pytest.approx(1)


@pytest.mark.parametrize(
    ("name", "setting"), [("xminigrid:MiniGrid-Empty-5x5", "max_steps"), ("jumanji:Snake-v1", "time_limit")]
)
def test_a_limit_inside_a_jax_simulator_must_be_lifted_first(name, setting):
    with pytest.raises(ValueError, match=f"Raise {setting} to 1_000_000_000"):
        rvfs_envs.make(name, continuing=True)
    assert rvfs_envs.make(name, continuing=True, **{setting: 1_000_000_000}).horizon is None


class Counter:
    def __init__(self):
        self.count, self.advance, self.seeds = 0, self.by_one, np.random.SeedSequence(0)

    def by_one(self):
        self.count += 1

    @property
    def unwrapped(self):
        return self


class Helped(Warms):
    def reset(self, *, seed=None, options=None):
        self.counter = Counter()
        return 0, {}

    def step(self, action):
        self.counter.advance()
        return 0, float(self.counter.count), False, False, {}


def test_a_helper_may_hold_a_bound_method():
    assert rvfs.evaluate(KEY, rvfs_envs.GymnasiumAdapter(Helped(), 3), lambda *_: 0, 2).mean == 6


class Geared(gym.Wrapper):
    """It draws its motor's gear, pays that, and reads a body's orientation before each step."""

    def reset(self, **given):
        found = self.env.reset(**given)
        self.unwrapped.model.actuator_gear[0, 0] = self.np_random.uniform(20, 200)
        return found

    def step(self, action):
        tilt = self.unwrapped.data.xquat[2, 2]
        observation, _, *rest = self.env.step(action)
        return observation, self.unwrapped.model.actuator_gear[0, 0] + tilt, *rest


def test_a_mujoco_task_may_change_its_model():
    pytest.importorskip("mujoco")
    env = rvfs_envs.GymnasiumAdapter(Geared(gym.make("InvertedPendulum-v5")), 2)
    score = rvfs.evaluate(KEY, env, lambda *_: jnp.zeros(1), 200)
    assert score.mean == pytest.approx(220, abs=4 * score.stderr)
    assert score.returns.std() == pytest.approx(360 / 12**0.5, rel=0.15)


def test_brax_counts_repeated_actions_in_its_horizon():
    envs = pytest.importorskip("brax.envs")
    env = envs.create("fast", episode_length=20, action_repeat=4, auto_reset=False)
    assert rvfs_envs.BraxAdapter(env).horizon == 5


def test_a_craftax_subclass_is_stepped_through_its_own_step():
    pytest.importorskip("craftax")
    from craftax.craftax_classic.envs.craftax_symbolic_env import CraftaxClassicSymbolicEnvNoAutoReset

    class Paid(CraftaxClassicSymbolicEnvNoAutoReset):
        def step(self, key, state, action, params=None):
            return jnp.zeros(1345), state, 7.0, jnp.array(False), {}

    env = rvfs_envs.CraftaxAdapter(Paid(), horizon=5)
    assert jax.jit(lambda key: env.step(key, env.init(key), 0)[1])(KEY) == 7


def test_navix_takes_any_default_key():
    pytest.importorskip("navix")
    with jax.default_prng_impl("rbg"):
        assert rvfs_envs.make("navix:Navix-Empty-5x5-v0", 4).num_actions == 7
