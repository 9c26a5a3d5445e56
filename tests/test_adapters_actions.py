"""Adapters pass actions with parts, and real ones, on in the simulator's own form."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rvfs_envs
import rvfs_jax as rvfs
from gym_support import Echo

gymnasium = pytest.importorskip("gymnasium")
spaces, KEY = gymnasium.spaces, jax.random.key(0)


@pytest.mark.parametrize(
    ("space", "sizes", "action", "paid"),
    [
        (spaces.MultiDiscrete([[2, 3], [4, 5]], start=[[0, 10], [0, 0]]), (2, 3, 4, 5), [1, 12, 3, 4], 20),
        (spaces.MultiBinary(3), (2, 2, 2), [1, 0, 1], 2),
        (spaces.Box(-2, 2, (2,), np.int64), (5, 5), [-2, 1], -1),
        (spaces.Tuple([spaces.Discrete(3, start=-1), spaces.MultiBinary(1)]), (3, 2), [-1, 0], -1),
        (spaces.Dict(b=spaces.Discrete(2), a=spaces.MultiDiscrete([3, 4])), (2, 3, 4), [1, 2, 3], 6),
        (spaces.Box(-0.1, 0.3, (2, 1), np.float64), None, [[-0.05], [0.25]], 0.2),
        (spaces.Dict(x=spaces.Box(0, 1, ()), y=spaces.Box(2, 3, (2,))), None, [1.0, 2.0, 2.5], 5.5),
    ],
)
def test_each_space_gets_its_own_form(space, sizes, action, paid):
    env = rvfs_envs.GymnasiumAdapter(Echo(space), 2)
    given = np.array(action, getattr(env.action_points, "dtype", None))  # as a policy gives it
    assert env.num_actions == sizes and space.contains(env.decode(given))
    assert rvfs.evaluate(KEY, env, lambda *_: jnp.array(action), 2).mean == pytest.approx(2 * paid)


@pytest.mark.parametrize("join", [tuple, np.concatenate])
def test_a_mask_for_each_part(join):
    masks = [np.array([1, 0], np.int8), np.array([0, 1, 1], np.int8)]
    env = rvfs_envs.GymnasiumAdapter(Echo(spaces.MultiDiscrete([2, 3]), join(masks)), 2)
    assert [x.tolist() for x in env.legal_actions(env.init(KEY))] == [x.tolist() for x in masks]


def test_unbounded_actions_are_refused_by_name():
    with pytest.raises(ValueError, match=r"under ClipAction.*finite bounds"):
        rvfs_envs.GymnasiumAdapter(gymnasium.wrappers.ClipAction(Echo(spaces.Box(0, 1, (1,)))), 2)
    with pytest.raises(ValueError, match="finite bounds"):
        rvfs_envs.GymnasiumAdapter(Echo(spaces.Tuple([spaces.Discrete(2), spaces.Box(0, np.inf)])), 2)


@pytest.mark.parametrize("name", ["Hopper-v5", "Ant-v5"])
def test_mujoco_steps_from_any_state_as_the_original_does(name):
    pytest.importorskip("mujoco")
    own = gymnasium.make(name, reset_noise_scale=0)
    env, rng = rvfs_envs.GymnasiumAdapter(own, 10), np.random.default_rng(0)
    state, _ = env.init(KEY), own.reset()
    for action in rng.uniform(-1, 1, (5, *own.action_space.shape)).astype(np.float32):
        env.step(KEY, state, -action)
        (state, reward), (seen, paid, *_) = env.step(KEY, state, action), own.step(action)
        np.testing.assert_allclose(np.r_[env.observe(state), reward], np.r_[seen, paid], 1e-6, 1e-6)


@pytest.mark.filterwarnings("ignore:Brax System")
@pytest.mark.parametrize(
    ("name", "horizon", "kind"),
    [
        ("gymnax:Pendulum-v1", 5, "real actions of shape (1,)"),
        ("brax:fast", 5, "real actions of shape (1,)"),
        ("navix:Navix-Dynamic-Obstacles-5x5-v0", 5, "7 actions"),
        ("jumanji:JobShop-v0", 5, f"actions with parts of sizes {(21,) * 10}"),
        ("jumanji:MultiCVRP-v0", 5, "actions with parts of sizes (21, 21)"),
    ],
)
def test_other_libraries_keep_to_the_protocol(name, horizon, kind):
    pytest.importorskip(name.partition(":")[0])
    rvfs.check_env(env := rvfs_envs.make(name, horizon))
    assert str(rvfs.Simulator.of(env).actions) == kind


def test_brax_and_navix_do_not_restart_by_themselves():
    with pytest.raises(ValueError, match="AutoResetWrapper"):
        rvfs_envs.BraxAdapter(pytest.importorskip("brax.envs").create("fast"))
    pytest.importorskip("navix")
    plan = jnp.array([2, 2, 1, 2, 2] + [2] * 5)
    episode = rvfs.rollout(KEY, rvfs_envs.make("navix:Navix-Empty-5x5-v0", 10), lambda obs, h, legal: plan[h])
    assert episode.live.sum() == 5 and np.flatnonzero(episode.rewards).tolist() == [4]


@pytest.mark.parametrize("name", ["gymnax:MountainCar-v0", "gymnasium:MountainCar-v0"])
def test_an_adapter_goes_on_past_its_time_limit_when_asked(name):
    pytest.importorskip(name.partition(":")[0])
    env = rvfs_envs.make(name, continuing=True)
    assert env.horizon is None and rvfs.evaluate(KEY, env, lambda obs: 1, 2, steps=400).mean == pytest.approx(
        -1
    )
