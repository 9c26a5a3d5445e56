"""An adapter gives the return of the user's own object, or refuses and names the cause."""

import collections
import enum
import pickle
import random
import re

import jax
import numpy as np
import pytest

import rvfs_jax as rvfs
from rvfs_envs import GymnasiumAdapter, GymnaxAdapter, make
from rvfs_envs.adapters import _callback
from test_envs_support import assert_mean, keys

gym = pytest.importorskip("gymnasium")
wrappers = gym.wrappers
KEY = jax.random.key(0)


class Road(gym.Env):
    """Action 1 moves on. A step costs 1, and the end of the road ends the episode."""

    observation_space, action_space = gym.spaces.Box(0, 100, (1,)), gym.spaces.Discrete(2)

    def __init__(self, length=99):
        self.length, self.place = length, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = 0
        return np.float32([0]), {}

    def step(self, action):
        self.place += int(action)
        return np.float32([self.place]), self.pay(), self.place >= self.length, False, {}

    def pay(self):
        return -1.0


class Fined(gym.Wrapper):
    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        return observation, reward - 100 * truncated, terminated, truncated, info


class Rebuilt(Road, gym.utils.EzPickle):
    def __init__(self):
        Road.__init__(self)
        gym.utils.EzPickle.__init__(self)


def shortened():
    env = Rebuilt()
    env.length = 3
    return wrappers.TimeLimit(env, 10)


Gear = enum.Enum("Gear", "LOW HIGH")


class Geared(Road):
    """What changes is an enum, a named tuple of a local class, and a list that it holds twice."""

    def __init__(self):
        super().__init__()
        self.Trip = collections.namedtuple("Trip", "miles")
        self.log = self.diary = []

    def reset(self, *, seed=None, options=None):
        self.gear, self.trip = Gear.LOW, self.Trip(0)
        self.log.clear()
        return super().reset(seed=seed)

    def pay(self):
        self.gear, self.trip = Gear.HIGH if self.place > 1 else Gear.LOW, self.Trip(self.trip.miles + 1)
        self.log.append(0)
        return 100 * (self.gear is Gear.HIGH) + 10 * self.trip.miles + len(self.diary)


def last_action(obs, layer, legal=None):
    return 1


@pytest.mark.parametrize(
    ("build", "figure"),
    [
        (lambda: wrappers.RepeatAction(wrappers.TimeLimit(Road(), 20), 4), -20),
        (lambda: Fined(wrappers.TimeLimit(Road(), 5)), -105),
        (shortened, -3),
        (lambda: wrappers.RecordEpisodeStatistics(wrappers.TimeLimit(Road(), 7)), -7),
        (lambda: wrappers.TimeLimit(Geared(), 3), 266),
    ],
)
def test_the_users_own_figure(build, figure):
    assert rvfs.evaluate(KEY, GymnasiumAdapter(build()), last_action, 2).mean == figure


class Viewed(Road):
    def __init__(self):
        super().__init__()
        self.body = np.zeros(2)
        self.x = self.body[:1]

    def pay(self):
        self.x += 1
        return self.body[0]


class Curriculum(Road):
    episodes = 0

    def reset(self, *, seed=None, options=None):
        self.episodes += 1
        return super().reset(seed=seed)

    def pay(self):
        return self.episodes


class SameLuck(Road):
    def reset(self, *, seed=None, options=None):
        self.rng = np.random.default_rng(0)
        return super().reset(seed=seed)

    def pay(self):
        return self.rng.random()


class Tireless(gym.Wrapper):
    def step(self, action):
        observation, reward, terminated, _, info = self.env.step(action)
        return observation, reward, terminated, False, info


def test_a_time_limit_that_a_wrapper_overrules_is_no_horizon():
    with pytest.raises(ValueError, match="goes on past its time limit"):
        GymnasiumAdapter(Tireless(wrappers.TimeLimit(Road(), 5)))
    env = GymnasiumAdapter(Tireless(wrappers.TimeLimit(Road(), 5)), 8)
    assert rvfs.evaluate(KEY, env, last_action, 2).mean == -8


def spied_on():
    road = Road()
    return wrappers.TransformReward(road, lambda reward: road.place)


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (Viewed, "'x' of Viewed is a view.*'body'"),
        (Curriculum, "'episodes' of Curriculum carries over"),
        (SameLuck, "'rng' of SameLuck alike in every reset"),
        (spied_on, "pays . where its adapter pays 0.*TransformReward"),
        (lambda: wrappers.NormalizeObservation(Road()), "'obs_rms' of NormalizeObservation"),
        (lambda: wrappers.NormalizeReward(Road()), "of NormalizeReward"),
    ],
)
def test_what_cannot_be_matched_is_refused_and_left_as_it_was(build, cause):
    env = build()
    before = pickle.dumps(vars(env.unwrapped)), pickle.dumps(getattr(env, "obs_rms", None))
    with pytest.raises(ValueError, match=cause):
        GymnasiumAdapter(env, 10)
    assert (pickle.dumps(vars(env.unwrapped)), pickle.dumps(getattr(env, "obs_rms", None))) == before


@pytest.mark.parametrize("generator", [np.random.default_rng, np.random.RandomState, random.Random])
@pytest.mark.parametrize("in_reset", [False, True])
def test_a_simulators_own_generator_draws_afresh(generator, in_reset):
    class Lucky(Road):
        def reset(self, *, seed=None, options=None):
            if in_reset:
                self.rng = generator(seed)
            return super().reset(seed=seed)

        def pay(self):
            return self.rng.random()

    own = Lucky()
    own.rng = generator(0)
    env = GymnasiumAdapter(own, 3)
    state = env.init(KEY)
    rewards = np.asarray(jax.vmap(lambda key: env.step(key, state, 1)[1])(keys(500)))
    assert len(set(rewards)) > 490
    assert_mean(rewards, 0.5)


def test_action_masks_give_the_legal_actions():
    class Masked(Road):
        def action_masks(self):
            return [True, self.place < 1]

    env = GymnasiumAdapter(wrappers.TimeLimit(Masked(), 5))
    first = env.init(KEY)
    assert [env.legal_actions(x).tolist() for x in (first, env.step(KEY, first, 1)[0])] == [[1, 1], [1, 0]]


def test_the_users_own_exception_reaches_them(caplog):
    class Crash(Road):
        def pay(self):
            return {}["fuel"] if broken else 0

    broken = False
    env, broken = GymnasiumAdapter(Crash(), 5), True
    for call in (lambda: rvfs.evaluate(KEY, env, last_action), lambda: env.step(KEY, env.init(KEY), 1)):
        with pytest.raises(KeyError, match=r"(?s)fuel.*action 1"):
            call()
    with pytest.raises(KeyError, match="fuel"):
        rvfs.train(KEY, env)
    assert not caplog.records


WRAPS = [
    lambda env: wrappers.TimeLimit(env, 9),
    lambda env: wrappers.RepeatAction(env, 2),
    lambda env: wrappers.StickyAction(env, 0.3),
    lambda env: wrappers.MaxAndSkipObservation(env, 3),
    lambda env: wrappers.FrameStackObservation(env, 2),
    lambda env: wrappers.DelayObservation(env, 2),
    lambda env: wrappers.TimeAwareObservation(wrappers.TimeLimit(env, 11)),
    lambda env: wrappers.ClipReward(env, -2, 2),
    lambda env: wrappers.TransformReward(env, lambda reward: 2 * reward + 1),
    wrappers.FlattenObservation,
    wrappers.RecordEpisodeStatistics,
    wrappers.NormalizeObservation,
    wrappers.NormalizeReward,
    wrappers.Autoreset,
    Fined,
]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", range(30))
def test_random_stacks_of_gymnasium_wrappers(seed):
    """Under one action nothing is left to chance, so the return is a single figure."""
    rng, own = random.Random(seed), wrappers.TimeLimit(Road(14), 12)
    for wrap in rng.sample(WRAPS, rng.randint(1, 4)):
        own = wrap(own)
    try:
        env = GymnasiumAdapter(own)
    except ValueError as error:
        named = re.search(r"of (Normalize\w+|MaxAndSkipObservation) carries over", str(error))
        assert named and named[1] in str(own)
        return
    own.reset(seed=1)
    total, state, paid = 0.0, env.init(KEY), 0.0
    for _ in range(100):
        _, reward, terminated, truncated, _ = own.step(1)
        total += reward
        if terminated or truncated:
            break
    for key in keys(env.horizon):
        state, reward = env.step(key, state, 1)
        paid += float(reward)
    assert paid == pytest.approx(total, rel=1e-5)


@pytest.mark.parametrize("seed", range(3))
def test_random_stacks_of_gymnax_wrappers(seed):
    gymnax = pytest.importorskip("gymnax")
    from gymnax.wrappers import purerl

    class Doubled(purerl.GymnaxWrapper):
        def step(self, key, state, action, params=None):
            observation, state, reward, *rest = self._env.step(key, state, action, params)
            return observation, state, 2 * reward, *rest

    own, params = gymnax.make("MountainCar-v0")
    stock = [
        purerl.LogWrapper,
        purerl.FlattenObservationWrapper,
        lambda e: purerl.StickyActionWrapper(e, 0.5),
    ]
    for wrap in random.Random(seed).sample([*stock, Doubled], 4):
        own = wrap(own)
    assert rvfs.evaluate(KEY, GymnaxAdapter(own, params), last_action, 2).mean == -400


@pytest.mark.parametrize("library", ["gymnasium", "gymnax"])
def test_bins_give_a_grid_whose_points_the_simulator_takes(library):
    pytest.importorskip(library)
    env = make(f"{library}:Pendulum-v1", 3, bins=5)
    assert env.action_points.tolist() == [[-2], [-1], [0], [1], [2]]
    state = env.init(KEY)
    speeds = [float(env.observe(env.step(KEY, state, action)[0])[2]) for action in (0, 4, np.float32([2]))]
    assert speeds[1] == speeds[2] == pytest.approx(speeds[0] + 0.6, abs=1e-5)  # 3 * 0.05 for each of 4 units


def test_a_saved_policy_gives_the_simulators_own_actions(tmp_path):
    class Dial(gym.Env):
        observation_space, action_space = gym.spaces.Discrete(1), gym.spaces.Box(-0.1, 0.3, (2,), np.float64)

        def reset(self, *, seed=None, options=None):
            return 0, {}

        def step(self, action):
            return 0, action[0] - action[1], True, False, {}

    env = GymnasiumAdapter(Dial(), 1, bins=3)
    rvfs.save(tmp_path / "policy", rvfs.train(KEY, env).policy)
    policy = rvfs.load(tmp_path / "policy")
    assert Dial.action_space.contains(np.asarray(policy(0, 0)))
    assert np.asarray(policy(0, 0)) == pytest.approx([0.3, -0.1])
    assert rvfs.evaluate(KEY, env, policy, 2).mean == pytest.approx(0.4)


def test_minigrid_is_restored_with_its_step_count_and_shows_its_mission():
    pytest.importorskip("minigrid")
    env = make("gymnasium:MiniGrid-Empty-5x5-v0", 12)
    state = first = env.init(KEY)
    for _ in range(2):  # The second time, from a state that the simulator has long left.
        state = first
        for action in (2, 2, 1, 2, 2):
            state, reward = env.step(KEY, state, action)
        assert state.done and reward == pytest.approx(1 - 0.9 * 5 / 100)
    fetch = make("gymnasium:MiniGrid-Fetch-5x5-N2-v0", 5)
    assert len(np.unique(jax.vmap(fetch.init)(keys(20)).observation["mission"], axis=0)) > 5


def test_atari_draws_sticky_actions_afresh_after_a_restore():
    pytest.importorskip("ale_py")
    env = make("gymnasium:ALE/Pong-v5", 30, obs_type="ram", frameskip=1)
    state = env.init(KEY)
    for key in keys(80):
        state, _ = env.step(key, state, 0)

    def two_frames(key):
        return env.step(KEY, env.step(key, state, 2)[0], 0)[0].observation

    after = np.asarray(jax.vmap(two_frames)(keys(400)))
    still = np.asarray(env.step(KEY, env.step(KEY, state, 0)[0], 0)[0].observation)
    assert_mean((after == still).all(1), 0.25)
    np.testing.assert_array_equal(after, jax.vmap(two_frames)(keys(400)[::-1])[::-1])


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="only there does the callback hold XLA's thread")
def test_a_callback_never_waits_for_jax():
    """Reading a JAX array in a callback can need the very thread that runs it. Pong hung so, on one core."""
    seen = []

    def double(x):
        seen.append((type(x), x.shape))
        return 2 * x

    doubled = jax.jit(jax.vmap(lambda x: _callback.call(double, jax.ShapeDtypeStruct((), x.dtype), x)))
    assert doubled(np.arange(3)).tolist() == [0, 2, 4] and seen == [(np.ndarray, (3,))]
