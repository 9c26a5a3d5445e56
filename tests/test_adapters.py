"""The adapters for JAX simulators, against the real packages, and environments from a file."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from rvfs_envs import GymnaxAdapter, JumanjiAdapter, make
from test_envs_support import episode, keys


def adapt(name, *horizon, **args):
    pytest.importorskip(name.partition(":")[0])
    return make(name, *horizon, **args)


def play(env, actions):
    """Every state and reward of one episode, with no help from the caller at its end."""

    def advance(state, inputs):
        state, reward = env.step(inputs[0], state, inputs[1])
        return state, (state, reward)

    def run(actions):
        return jax.lax.scan(advance, env.init(jax.random.key(1)), (keys(len(actions)), actions))[1]

    return jax.device_get(jax.jit(run)(np.asarray(actions, np.int32)))


def assert_frozen_from(states, index):
    assert states.done.tolist() == [i >= index for i in range(len(states.done))]
    for leaf in jax.tree.leaves(states):
        assert (leaf[index:] == leaf[index]).all()


def test_gymnax_deep_sea_stops_paying_at_its_end():
    env = adapt("gymnax:DeepSea-bsuite", size=5, randomize_actions=False)
    states, rewards = play(env, [1] * 8)
    assert env.horizon == 5
    assert rewards.sum() == pytest.approx(0.99)
    assert_frozen_from(states, 4)


def test_xminigrid_pays_its_own_reward_once_and_draws_layouts_afresh():
    env = adapt("xminigrid:MiniGrid-Empty-5x5", 12)
    states, rewards = play(env, [0, 0, 1, 0, 0] + [0] * 3)  # Two ahead, turn right, two ahead.
    assert rewards.sum() == pytest.approx(1 - 0.9 * 5 / env.params.max_steps)
    assert_frozen_from(states, 4)
    env = adapt("xminigrid:MiniGrid-DoorKey-8x8", 200)
    assert len(np.unique(jax.jit(jax.vmap(env.init))(keys(20)).inner.state.grid, axis=0)) > 10


def test_craftax_steps_as_its_own_game_does_and_ends_at_its_limit():
    env = adapt("craftax:Craftax-Classic-Symbolic-v1", max_timesteps=3)
    state, step = jax.jit(env.init)(keys(1)[0]), jax.jit(env.step)
    theirs = state.inner.replace(state_rng=keys(1)[0])
    for key, action in zip(keys(3), [1, 5, 3], strict=True):
        assert not env.is_terminal(state)
        seen, theirs, paid, *_ = env.env.step(key, theirs, action, env.params)
        state, reward = step(key, state, jnp.int32(action))
        np.testing.assert_allclose(env.observe(state), seen, atol=1e-6)
        assert reward == paid
    assert env.is_terminal(state) and (env.horizon, env.num_actions) == (3, 17)
    with pytest.raises(ValueError, match="time limit of 10000"):
        adapt("craftax:Craftax-Classic-Symbolic-v1", 20_000)


def test_gymnax_time_limit_is_never_a_silent_restart():
    with pytest.raises(ValueError, match=r"time limit of 200.*max_steps_in_episode=250"):
        adapt("gymnax:MountainCar-v0", 250)
    states, rewards = play(adapt("gymnax:MountainCar-v0", 250, max_steps_in_episode=250), [1] * 250)
    assert rewards.sum() == -250
    assert np.abs(np.diff(states.observation[:, 0])).max() < 0.01


def test_gymnax_is_stationary_only_if_it_ignores_its_clock():
    gymnax = pytest.importorskip("gymnax")
    assert GymnaxAdapter(*gymnax.make("FourRooms-misc"), horizon=30).stationary
    assert adapt("gymnax:Acrobot-v1").stationary
    clocked = adapt("gymnax:UmbrellaChain-bsuite")
    assert not clocked.stationary
    assert play(clocked, [0] * 3)[0].inner.time.tolist() == [1, 2, 3]


@pytest.mark.parametrize("name", ["gymnax:FourRooms-misc", "gymnax:MountainCar-v0", "gymnasium:Taxi-v4"])
def test_types_are_stable_with_x64_and_legacy_keys(name):
    with jax.enable_x64(True):
        env = adapt(name, 3)
        total, _ = jax.eval_shape(lambda key: episode(env, lambda *_: 0, key), jax.random.PRNGKey(0))
    assert total.dtype == np.float32


def test_pgx_passes_its_mask_and_absorbs():
    env = adapt("pgx:minatar-breakout", 20, sticky_action_prob=0.0)
    states, rewards = play(env, [1] * 40)
    end = states.done.argmax()
    assert end > 0
    assert_frozen_from(states, end)
    assert not rewards[end + 1 :].any()

    env = adapt("pgx:2048", 10)

    def try_all(key):
        state = env.init(key)
        return env.legal_actions(state), jax.vmap(lambda a: env.step(key, state, a)[1])(jnp.arange(4))

    legal, rewards = jax.jit(jax.vmap(try_all))(keys(64))
    assert not legal.all()
    np.testing.assert_array_equal(legal, rewards >= 0)


def test_jumanji_draws_from_the_key_of_the_step():
    env = adapt("jumanji:Game2048-v1", 10)

    @jax.jit
    def boards(keys):
        state = env.init(jax.random.key(0))
        action = env.legal_actions(state).argmax()
        return jax.vmap(lambda key: env.observe(env.step(key, state, action)[0])["board"])(keys)

    first = boards(keys(256))
    assert len(np.unique(first, axis=0)) > 10
    np.testing.assert_array_equal(first, boards(keys(256)[::-1])[::-1])
    assert env.stationary


def test_jumanji_time_limit_ends_on_the_real_observation():
    env = adapt("jumanji:Snake-v1", time_limit=3, num_rows=30, num_cols=30)
    states, rewards = play(env, [1] * 4)
    assert (env.horizon, env.stationary, rewards[3]) == (3, False, 0)
    assert_frozen_from(states, 2)
    heads = [np.argwhere(grid[..., 1])[0, 1] for grid in states.observation["grid"]]
    assert np.diff(heads).tolist() == [1, 1, 0]
    assert "step_count" not in states.observation


def test_jumanji_multi_discrete_actions_are_row_major():
    states, _ = play(adapt("jumanji:Minesweeper-v0", 5), [23])
    assert np.argwhere(states.observation["board"][0] >= 0).tolist() == [[2, 3]]
    assert np.flatnonzero(~states.legal[0]).tolist() == [23]


def test_jumanji_masks_for_each_agent_combine():
    env = JumanjiAdapter(pytest.importorskip("jumanji").make("Cleaner-v0"))
    state = jax.jit(env.init)(jax.random.key(0))
    mask = np.asarray(state.observation["action_mask"])
    assert not mask.all()
    np.testing.assert_array_equal(env.legal_actions(state), np.einsum("i,j,k->ijk", *mask).ravel())


@pytest.mark.parametrize(
    ("name", "args", "message"),
    [
        ("gymnax:MountainCar", {}, "Did you mean 'MountainCar-v0'"),
        ("gymnax:DeepSea-bsuite", {"sise": 3}, "Did you mean 'size'"),
        ("gymnax:DeepSea-bsuite", {"size": "big"}, "Could not build"),
        ("gymnax:FourRooms-misc", {"fail_prob": "x"}, "must be a number"),
        ("gymnax:Pendulum-v1", {"bins": 5000}, "Lower bins to 4096"),
        ("gymnax:MountainCar-v0", {"bins": 3}, "Leave bins out"),
        ("pgx:tic_tac_toe", {}, "2 players"),
        ("pgx:2048", {}, "give a horizon"),
        ("pgx:minatar-breakout", {"sticky_action": 0}, "Did you mean 'sticky_action_prob'"),
        ("jumanji:Snake", {}, "Did you mean 'Snake-v1'"),
        ("jumanji:Snake-v1", {"timelimit": 3}, "Did you mean 'time_limit'"),
        ("jumanji:JobShop-v0", {"horizon": 3, "joint": True}, "joint actions, past the limit of 4,096"),
        ("gymnasium:Taxi-v3", {}, "Did you mean 'Taxi-v4'"),
        ("gymnasium:Taxi-v4", {"rainy": True}, "Did you mean 'is_rainy'"),
        ("gymnasium:FrozenLake-v1", {"horizon": 101}, "max_episode_steps=101"),
        ("gymnasium:CliffWalking-v1", {}, "give a horizon"),
    ],
)
def test_adapters_refuse(name, args, message):
    with pytest.raises(ValueError, match=message):
        adapt(name, **args)


@pytest.mark.parametrize(
    ("name", "module", "extra"),
    [(f"{library}:Any", library, library) for library in ("gymnax", "pgx", "jumanji", "gymnasium")]
    + [("image-lock", "sklearn.datasets", "images")],
)
def test_missing_extra_gives_the_install_command(monkeypatch, name, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ValueError, match=rf'pip install "\.\[{extra}\]"'):
        make(name)


@pytest.mark.parametrize(
    ("name", "module", "extra"), [("MiniGrid-X-v0", "minigrid", "minigrid"), ("ALE/X-v5", "ale_py", "ale")]
)
def test_a_suite_that_is_missing_names_its_extra(monkeypatch, name, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ValueError, match=rf'pip install "\.\[{extra}\]"'):
        adapt(f"gymnasium:{name}")


USER_FILE = """
from __future__ import annotations
import dataclasses
from walk_settings import ACTIONS

@dataclasses.dataclass
class Walk:
    horizon: int = 3
    num_actions: int = ACTIONS
    def init(self, key): return 0
    def step(self, key, state, action): return state + action, 1.0
    def observe(self, state): return state

def wide(horizon=4):
    return Walk(horizon, 9)

def lake():
    import gymnasium
    return gymnasium.make("FrozenLake-v1")

walk = Walk(5)
"""


@pytest.fixture
def user_file(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "walk_settings.py").write_text("ACTIONS = 2")
    (tmp_path / "broken.py").write_text("\n1 / 0")
    (tmp_path / "mine.py").write_text(USER_FILE)
    monkeypatch.chdir(tmp_path)


def test_file_gives_a_class_a_factory_or_an_instance(user_file):
    built = [make("mine.py:Walk", 7, num_actions=3), make("mine.py:wide"), make("mine.py:walk", 5)]
    assert [(env.horizon, env.num_actions) for env in built] == [(7, 3), (4, 9), (5, 2)]


def test_file_adapts_a_library_environment(user_file):
    pytest.importorskip("gymnasium")
    assert make("mine.py:lake", 20).optimal_return == pytest.approx(0.1991, abs=5e-5)


@pytest.mark.parametrize(
    ("name", "args", "message"),
    [
        ("absent.py:Walk", {}, "no file"),
        ("mine.py", {}, r"mine\.py:Name"),
        ("mine.py:Wallk", {}, "Did you mean 'Walk'"),
        ("mine.py:Walk", {"actions": 1}, "Did you mean 'num_actions'"),
        ("mine.py:walk", {"horizon": 6}, "own horizon of 5"),
        ("mine.py:walk", {"num_actions": 6}, "already built"),
        ("mine.py:ACTIONS", {}, "lacks horizon"),
        ("broken.py:Walk", {}, "line 2: ZeroDivisionError"),
    ],
)
def test_file_refuses(user_file, name, args, message):
    with pytest.raises(ValueError, match=message):
        make(name, **args)
