"""Simulators as people write them: global generators, helpers, masks under wrappers, state out of reach."""

import logging.config
import random
import re
import threading
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rvfs_jax as rvfs
from rvfs_envs import GymnasiumAdapter, GymnaxAdapter, make
from test_envs_support import assert_mean, keys

gym = pytest.importorskip("gymnasium")
spaces, KEY = gym.spaces, jax.random.key(0)
MODULE_RNG = np.random.default_rng(0)


class Flat(gym.Env):
    """Nothing happens, but for what a subclass adds."""

    action_space = observation_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.begin()
        return 0, {}

    def step(self, action):
        return 0, self.pay(action), False, False, {}

    def begin(self):
        pass

    def pay(self, action):
        return 0.0


def always(action):
    return lambda obs, layer, legal=None: action


def returns(env, action=1, episodes=1000):
    return np.asarray(
        jax.vmap(lambda key: rvfs.rollout(key, env, always(action)).rewards.sum())(keys(episodes))
    )


class Heater(Flat):
    """Action -1 cools and 1 warms. A step that ends at 0 pays 1."""

    action_space, observation_space = spaces.Discrete(3, start=-1), spaces.Discrete(7, start=-3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.warmth = int(self.np_random.integers(-1, 2))
        return self.warmth, {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.warmth = min(max(self.warmth + int(action), -3), 3)
        return self.warmth, float(self.warmth == 0), False, False, {}


def test_a_policy_gives_actions_that_start_at_minus_one(tmp_path):
    env = GymnasiumAdapter(own := Heater(), 5)
    rvfs.save(tmp_path / "policy", rvfs.train(KEY, env).policy)
    policy = rvfs.load(tmp_path / "policy")
    rvfs.export(tmp_path / "program", policy, np.int32(0))
    program = jax.export.deserialize(bytearray((tmp_path / "program").read_bytes())).call
    for act in (policy, lambda x, layer: program(np.int32(x), np.int32(layer), np.ones(3, bool))):
        assert [int(act(x, 0)) for x in (-1, 0, 1)] == [1, 0, -1]
    seen, total = own.reset(seed=3)[0], 0
    for layer in range(5):
        seen, reward, *_ = own.step(int(policy(seen, layer)))
        total += reward
    assert total == rvfs.evaluate(KEY, env, lambda *x: policy(*x), 20).mean == 5
    # The adapter's own step takes both a policy's action and a place in the list.
    state = env.init(KEY)
    warmth = int(env.observe(state))
    assert env.step(KEY, state, policy(warmth, 0))[1] == env.step(KEY, state, 1 - warmth)[1] == 1


DRAWS = {
    "random": lambda env: random.random(),
    "np.random": lambda env: np.random.rand(),
    "module": lambda env: MODULE_RNG.random(),
    "space": lambda env: float(env.action_space.sample() or env.action_space.sample()) * 2 / 3,
    "bound": lambda env: env.draw(0, 1),
    "helper": lambda env: env.weather.dice[0].random(),
}


class Weather:
    def __init__(self):
        self.dice, self.days = [np.random.RandomState()], 0
        self.library = np.random


@pytest.mark.parametrize("source", DRAWS)
def test_every_generator_follows_the_key(source):
    class Storms(Flat):
        weather = None

        def begin(self):
            self.weather.days, self.storm = 0, source != "space" and DRAWS[source](self) < 0.05

        def pay(self, action):
            self.weather.days += 1
            return DRAWS[source](self) - 10 * self.storm

    own = Storms()
    own.weather, own.draw = Weather(), random.uniform
    before = random.getstate(), str(np.random.get_state()), MODULE_RNG.bit_generator.state
    env = GymnasiumAdapter(own, 2)
    found = returns(env)
    assert_mean(found, 1 if source == "space" else 0)
    np.testing.assert_array_equal(found, returns(env))
    state = env.init(KEY)
    assert len(np.unique(jax.vmap(lambda key: env.step(key, state, 1)[1])(keys(50)))) > 1
    assert before == (random.getstate(), str(np.random.get_state()), MODULE_RNG.bit_generator.state)


class Bag:
    """It deals 0 to 3 in an order that depends on the last one."""

    def __init__(self):
        self.rng, self.cards, self.deals = np.random.default_rng(), np.arange(4), 0


class Dealt(Flat):
    def __init__(self, raises=False):
        self.bag, self.raises = Bag(), raises

    def begin(self):
        self.bag.rng.shuffle(self.bag.cards)
        self.bag.deals += 1

    def pay(self, action):
        return self.bag.cards[0] + 5 * (self.raises and self.bag.deals > 100)


def test_a_helper_may_carry_over_what_changes_no_return():
    assert_mean(returns(GymnasiumAdapter(Dealt(), 1)), 1.5)
    with pytest.raises(ValueError, match="'bag' of Dealt carries over"):
        GymnasiumAdapter(Dealt(raises=True), 1)


def test_a_half_used_bag_gives_every_opening():
    class Pieces(Flat):
        def __init__(self):
            self.bag = Bag()

        def pay(self, action):
            self.bag.deals = (self.bag.deals + 1) % 7
            return self.bag.deals

    assert set(returns(GymnasiumAdapter(Pieces(), 1), episodes=200)) == set(range(7))


class Levels(Flat):
    def __init__(self, every):
        self.every, self.episodes = every, 0

    def begin(self):
        self.episodes += 1
        self.level = self.episodes // self.every % 2 if self.every else 0

    def pay(self, action):
        return float(action == self.level)


class Diary(Flat):
    def __init__(self):
        self.days = []

    def begin(self):
        self.days.append(0)

    def pay(self, action):
        return float(len(self.days) > 150)


class Staged(Flat):
    """The count is inside another value, and tells only at the end of an episode."""

    def __init__(self):
        self.stats = {"episodes": 0}

    def begin(self):
        self.stats["episodes"] += 1
        self.steps = 0

    def pay(self, action):
        self.steps += 1
        return float(self.steps == 30 and self.stats["episodes"] > 1000)


class Counting(Flat):
    episodes = 0

    def begin(self):
        Counting.episodes += 1

    def pay(self, action):
        return float(self.episodes > 10_000)


class Fixed(Flat):
    def begin(self):
        np.random.seed(0)

    def pay(self, action):
        return np.random.rand()


class Unseeded(Flat):
    def pay(self, action):
        return np.random.default_rng().random()


class OldStep(Flat):
    def step(self, action):
        return 0, 0.0, False, {}


class OldReset(Flat):
    def reset(self, *, seed=None, options=None):
        return 0


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: Levels(50), "'episodes' of Levels carries over"),
        (lambda: Levels(100_000), "'episodes' of Levels carries over"),
        (Diary, "'days' of Diary carries over"),
        (Staged, "'stats' of Staged carries over"),
        (Counting, "'episodes' of Counting carries over"),
        (Fixed, "generator of np.random alike in every reset"),
        (Unseeded, "builds with no seed"),
        (OldStep, r"step returned 4 values.*terminated, truncated"),
        (OldReset, r"reset returned a int.*\(observation, info\)"),
        (lambda: gym.make("phys2d/CartPole-v1"), "written in JAX"),
    ],
)
def test_the_true_cause(build, cause):
    with pytest.raises(ValueError, match=cause):
        GymnasiumAdapter(build(), 30)


def test_a_count_of_episodes_that_decides_nothing_is_accepted():
    assert rvfs.evaluate(KEY, GymnasiumAdapter(Levels(0), 10), always(0), 2).mean == 10


class Crates(gym.Env):
    """Crate `i` pays `i + 1`, and may be taken once. It does not enforce that."""

    action_space = spaces.Discrete(4)
    observation_space = spaces.Dict({"action_mask": spaces.MultiBinary(4)})

    def reset(self, *, seed=None, options=None):
        self.left = np.ones(4, np.int8)
        return self.tell()

    def step(self, action):
        self.left[action] = 0
        seen, info = self.tell()
        return seen, action + 1.0, False, False, info

    def tell(self):
        return {"action_mask": self.left.copy()}, {}


class InInfo(Crates):
    observation_space = spaces.Discrete(1)

    def tell(self):
        return 0, {"action_mask": self.left.copy()}


class InMethod(InInfo):
    def tell(self):
        return 0, {}

    def action_masks(self):
        return self.left


class Turned(gym.Wrapper):
    def step(self, action):
        assert isinstance(self.env, gym.Env)
        return self.env.step((action + 1) % 4)


class TurnedWithItsMask(gym.Wrapper):
    def reset(self, **kwargs):
        return self.env.reset(**kwargs)

    def step(self, action):
        *rest, info = self.env.step((action + 1) % 4)
        return *rest, {"action_mask": np.roll(info["action_mask"], -1)}


class Mirrored(gym.ActionWrapper):
    def action(self, action):
        return action if self.unwrapped.left.sum() % 2 else 3 - action


@pytest.mark.parametrize(
    "build",
    [
        Crates,
        lambda: Turned(Crates()),
        lambda: Turned(InInfo()),
        lambda: Turned(Turned(InMethod())),
        lambda: TurnedWithItsMask(InInfo()),
        lambda: Turned(TurnedWithItsMask(InInfo())),
        lambda: gym.wrappers.TransformAction(InMethod(), lambda a: 2 - a, spaces.Discrete(4, start=-1)),
    ],
)
def test_each_crate_is_taken_once_and_then_the_episode_ends(build):
    env = GymnasiumAdapter(build(), 6)
    for choose in (lambda legal: legal.argmax(), lambda legal: 3 - legal[::-1].argmax()):
        assert rvfs.evaluate(KEY, env, lambda obs, layer, legal=None, f=choose: f(legal), 2).mean == 10


def test_a_mask_that_a_wrapper_hides_brings_a_warning():
    with pytest.warns(UserWarning, match="FlattenObservation hides the action mask of Crates"):
        GymnasiumAdapter(gym.wrappers.FlattenObservation(Crates()), 6)


def test_a_mask_under_a_map_that_changes_is_refused():
    with pytest.raises(ValueError, match=r"changes with the state \(Mirrored\)"):
        GymnasiumAdapter(Mirrored(InMethod()), 6)


@pytest.mark.parametrize(
    ("dtype", "offset", "said"),
    [
        (np.uint8, 0, "Give its space the dtype"),
        (np.float64, 1.7e9, "Subtract its offset"),
        (np.float64, 9, None),
    ],
)
def test_a_leaf_that_a_cast_would_garble_is_named(dtype, offset, said):
    class Gauge(Flat):
        observation_space = spaces.Dict({"dial": spaces.Box(0, 200, (1,), dtype)})

        def reset(self, *, seed=None, options=None):
            return {"dial": np.array([offset + self.np_random.random()])}, {}

        def step(self, action):
            return self.reset()[0], 0.0, False, False, {}

    with warnings.catch_warnings(record=True, action="always") as caught:
        GymnasiumAdapter(Gauge(), 5)
    assert [bool(re.search(rf"observation\['dial'\].*{said}", str(x.message))) for x in caught] == [
        True
    ] * bool(said)


class Ledger(Flat):
    def __init__(self, risk=0.0):
        self.risk = risk

    def begin(self):
        self.book = []

    def step(self, action):
        self.book.append({"price": 0.5, "action": int(action)})
        return 0, float(len(self.book)), not action and self.np_random.random() < self.risk, False, {}


def test_a_state_that_grows_gets_room_or_one_message():
    assert rvfs.evaluate(KEY, GymnasiumAdapter(Ledger(), 900), always(1), 2).mean == 900 * 901 / 2
    with pytest.raises(ValueError, match=r"snapshot_bytes=\d+") as caught:  # Random play ends early here.
        rvfs.evaluate(KEY, GymnasiumAdapter(Ledger(0.2), 900), always(1), 2)
    room = int(re.search(r"snapshot_bytes=(\d+)", str(caught.value))[1])
    assert (
        rvfs.evaluate(KEY, GymnasiumAdapter(Ledger(0.2), 900, snapshot_bytes=room), always(1), 2).mean
        == 900 * 901 / 2
    )


class Engine:
    def __init__(self):
        self.lock, self.speed = threading.Lock(), 0


class Driven(Flat):
    def __init__(self):
        self.engine = Engine()

    def begin(self):
        self.engine.speed, self.miles = 0, 0

    def pay(self, action):
        self.engine.speed += int(action)
        self.miles += self.engine.speed
        return self.miles


def test_hooks_keep_a_state_that_cannot_be_copied():
    with pytest.raises(ValueError, match=r"cannot be copied.*'engine'.*get_state"):
        GymnasiumAdapter(Driven(), 3)

    def put(env, speed):
        env.engine.speed = speed

    env = GymnasiumAdapter(Driven(), 3, get_state=lambda env: env.engine.speed, set_state=put)
    assert returns(env, episodes=4).tolist() == [1 + 3 + 6] * 4
    with pytest.raises(ValueError, match="get_state and set_state may leave"):
        GymnasiumAdapter(Driven(), 3, get_state=lambda env: 0, set_state=lambda env, state: None)
    with pytest.raises(ValueError, match="get_state gave a value of type Engine"):
        GymnasiumAdapter(Driven(), 3, get_state=lambda env: env.engine, set_state=put)
    with pytest.raises(ValueError, match="Give both"):
        GymnasiumAdapter(Driven(), 3, set_state=put)


def test_the_users_exception_reaches_them_however_logging_is_set_up(monkeypatch):
    class Crash(Flat):
        def pay(self, action):
            return {}["fuel"] if broken else 0

    broken = False
    env, broken = GymnasiumAdapter(Crash(), 5), True
    monkeypatch.setattr(logging.getLogger("jax._src.callback"), "disabled", True)
    monkeypatch.setattr(logging.root.manager, "disable", logging.CRITICAL)
    with pytest.raises(KeyError, match="fuel"):
        rvfs.evaluate(KEY, env, always(1))


def test_minigrid_keeps_to_its_own_limit():
    pytest.importorskip("minigrid")
    with pytest.raises(ValueError, match=r"time limit of 100 steps.*max_steps=101"):
        make("gymnasium:MiniGrid-Empty-5x5-v0", 101)
    assert make("gymnasium:MiniGrid-Empty-5x5-v0", max_steps=30).horizon == 30


def test_atari_keeps_its_mode_and_difficulty():
    pytest.importorskip("ale_py")
    own = gym.make("ALE/Breakout-v5", obs_type="ram", repeat_action_probability=0.0)
    usual = own.reset()[0]
    own.unwrapped.ale.setMode(8)
    own.unwrapped.ale.setDifficulty(1)
    env, seen = GymnasiumAdapter(own, 20), own.reset()[0]
    state = env.init(KEY)
    assert (seen != usual).any()
    for key in keys(10):
        np.testing.assert_array_equal(env.observe(state), seen)
        state, seen = env.step(key, state, 1)[0], own.step(1)[0]


@pytest.mark.parametrize("make_key", [jax.random.key, jax.random.PRNGKey])
def test_a_key_in_a_gymnax_state_replays_no_outcome(make_key):
    gymnax = pytest.importorskip("gymnax")
    from flax import struct

    @struct.dataclass
    class State:
        time: int
        rng: jax.Array
        map_key: jax.Array

    class Die(gymnax.environments.environment.Environment):
        default_params = gymnax.EnvParams(max_steps_in_episode=3)

        def action_space(self, params):
            return gymnax.environments.spaces.Discrete(2)

        def reset_env(self, key, params):
            return jnp.zeros(1), State(0, make_key(jax.random.randint(key, (), 0, 999)), make_key(7))

        def step_env(self, key, state, action, params):
            rng, rolling = jax.random.split(state.rng)
            reward = jax.random.randint(rolling, (), 0, 6) + jax.random.uniform(state.map_key)
            return jnp.zeros(1), state.replace(rng=rng, time=state.time + 1), reward, False, {}

    env = GymnaxAdapter(Die())
    state = env.init(KEY)
    assert len(np.unique(jax.vmap(lambda key: env.step(key, state, 0)[1])(keys(200)))) == 6
