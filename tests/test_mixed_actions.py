"""Choices together with real numbers, from the protocol to Gymnasium."""

import dataclasses

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from scipy import stats

import rvfs_envs
import rvfs_jax as rvfs
from plant_tasks import Tools
from rvfs_jax.actions import kind_of

KEY = jax.random.key(0)


def first_tool(obs, layer, legal=None):
    return 0, 2.0


@pytest.fixture(scope="module")
def trained():
    return rvfs.train(KEY, Tools(), max_steps=60_000, baseline=first_tool)


def test_each_choice_finds_its_own_setting_and_obeys_its_mask(trained):
    assert trained.improved and trained.baseline_score.mean == pytest.approx(6 * 0.7)
    assert rvfs.evaluate(KEY, Tools(), trained.policy).mean > Tools.optimal_return - 0.05
    tool, setting = trained.policy(np.float32(0), 0, np.ones(3, bool))
    assert (tool.dtype, tool.shape, setting.shape) == (jnp.int32, (), (1,))
    assert tool == 1 and setting[0] == pytest.approx(8, abs=0.5)
    assert trained.policy(np.float32(0), 0, np.array([False, False, True]))[0] == 2


def test_a_file_and_a_program_give_the_same_pair(trained, tmp_path):
    seen = np.float32(1), np.int32(3), np.array([True, False, True])
    rvfs.save(tmp_path / "policy", trained.policy)
    rvfs.export(tmp_path / "policy.jax", trained.policy, seen[0])
    program = jax.export.deserialize(bytearray((tmp_path / "policy.jax").read_bytes()))
    for found in (rvfs.load(tmp_path / "policy")(*seen), program.call(*seen)):
        jax.tree.map(np.testing.assert_array_equal, found, trained.policy(*seen))


def test_the_kernels_take_and_give_pairs():
    env = Tools()
    rvfs.check_env(env)
    moved = rvfs.kernels.draw(
        KEY, env, jnp.zeros(2, jnp.int32), (jnp.array([0, 1]), jnp.array([[2.0], [7.0]])), 1
    )
    np.testing.assert_allclose(moved.reward[:, 0], [0.7, 0.97], rtol=1e-6)
    tools, settings = rvfs.rollout(KEY, env, first_tool).actions
    assert (tools.tolist(), settings.tolist()) == ([0] * 6, [[2.0]] * 6)
    path = rvfs.kernels.search(KEY, env, env.init(KEY))
    replayed = jax.vmap(env.step, (None, 0, 0))(KEY, jnp.arange(6), path.actions)[1]
    assert replayed.sum() == pytest.approx(path.worth) and path.worth > 6 * 0.7
    assert not (path.actions[0][1::2] == 1).any()


def test_lookahead_mends_either_side_of_an_action():
    class Open(Tools):
        legal_actions = None

    for rule, mended in (((2, 8.0), (1, 8.0)), ((1, 6.0), (1, 8.0))):
        planner = rvfs.lookahead(Open(), lambda obs, layer, legal=None, rule=rule: rule, steps=2000)
        tool, setting = planner(KEY, jnp.int32(4), 5)
        assert (tool, setting[0]) == pytest.approx(mended)


@pytest.mark.parametrize(
    ("action", "said"),
    [
        (jnp.array([0.0, 2.0]), r"must be \(choice, real of shape \(1,\)\)"),
        ((0, jnp.ones(2)), r"its real has the shape \(2,\)"),
        ((2.5, 1), "out of range"),
        ((3, 2.0), "out of range"),
        ((0, 11.0), "out of range"),
        ((0, jnp.nan), "out of range"),
        ((1, 8.0), "illegal action"),
    ],
)
def test_a_wrong_action_is_refused(action, said):
    with pytest.raises(ValueError, match=said):
        rvfs.evaluate(KEY, Tools(), lambda obs, layer, legal=None: action, 4)


def test_draws_follow_the_distribution_that_log_prob_gives():
    kind = kind_of((2, 3), (2,))
    legal = jnp.array([True, True, True, False, True])
    distribution = kind.distribution(0.5 * jax.random.normal(KEY, (kind.outputs + kind.deviations,)), legal)
    samples = jax.vmap(kind.sample, (None, 0))(distribution, kind.noise(KEY, 20_000))
    log_probs = jax.vmap(kind.log_prob, (None, 0))(distribution, samples)
    choices, counts = np.unique(samples[:, :2], axis=0, return_counts=True)
    assert choices.tolist() == [[0, 0], [0, 2], [1, 0], [1, 2]]
    means = []
    for choice, count in zip(choices, counts, strict=True):
        rows = (samples[:, :2] == choice).all(1)
        assert stats.binomtest(int(count), 20_000, np.exp(log_probs[rows][0, :2].sum())).pvalue > 1e-4
        real = samples[rows, 2:]
        fitted = stats.norm.logpdf(real, real.mean(0), real.std(0)) + np.log(2 * np.pi) / 2
        assert np.abs(fitted - log_probs[rows, 2:]).mean() < 0.08
        means.append(real.mean(0))
    assert np.ptp(means, axis=0).min() > 0.2


@dataclasses.dataclass(frozen=True)
class Valves:
    """Two switches, one of which should follow the last step's, and a scalar flow. It has no end."""

    horizon = None
    num_actions = (2, 2)
    action_bounds = (0.0, 1.0)

    def init(self, key):
        return jnp.int32(0)

    def step(self, key, wanted, action):
        switches, flow = action
        return 1 - wanted, (switches == jnp.array([wanted, 1])).mean() - (flow - 0.3) ** 2

    def observe(self, wanted):
        return wanted


def test_parts_with_a_scalar_and_memory_and_no_end():
    result = rvfs.train(KEY, Valves(), rvfs.Stream(recurrent=True, hidden=32), max_steps=60_000)
    assert result.score.mean > 0.98


class Load(gym.Env):
    """Slot 2 with a power of 50 is best, and slot 3 is masked."""

    observation_space = spaces.Discrete(1)
    slots, powers = spaces.Discrete(4), spaces.Box(0, 50, (1,))

    def __init__(self, form):
        self.form = form
        self.action_space = {
            "pair": spaces.Tuple((self.slots, self.powers)),
            "reversed": spaces.Tuple((self.powers, self.slots)),
            "dict": spaces.Dict(power=self.powers, slot=spaces.Discrete(4, start=5)),
        }[form]

    def own(self, slot, power, start=5):
        return {"pair": (slot, power), "reversed": (power, slot)}.get(self.form) or {
            "power": power,
            "slot": slot + start,
        }

    @property
    def info(self):
        return {"action_mask": self.own(np.int8([1, 1, 1, 0]), None, start=0)}

    def reset(self, *, seed=None, options=None):
        return 0, self.info

    def step(self, action):
        assert self.action_space.contains(action), action
        slot, power = (action["slot"] - 5, action["power"]) if self.form == "dict" else action
        slot, power = (power, slot) if self.form == "reversed" else (slot, power)
        return 0, float(10 * slot + power[0]), False, False, self.info | {"cost": power[0] / 10}


@pytest.mark.parametrize("form", ["pair", "reversed", "dict"])
def test_a_rule_gives_gymnasium_its_own_form(form):
    own = Load(form)
    env = rvfs_envs.GymnasiumAdapter(own, 3)
    rvfs.check_env(env)
    score = rvfs.evaluate(KEY, env, lambda obs, layer, legal=None: own.own(1, jnp.array([10.0])), 4)
    assert (score.mean, score.costs["cost"].mean) == (60, 3)
    with pytest.raises(ValueError, match="illegal"):
        rvfs.evaluate(KEY, env, lambda obs, layer, legal=None: own.own(3, jnp.array([10.0])), 4)
    for slot, power in ((7, 10.0), (0.5, 10.0), (1, jnp.nan)):
        with pytest.raises(ValueError, match="out of range"):
            rvfs.evaluate(KEY, env, lambda obs, layer, legal=None, x=(slot, power): own.own(*x), 4)


def test_no_cost_of_gymnasium_is_dropped_in_silence():
    class Tripping(Load):
        def step(self, action):
            *rest, info = super().step(action)
            trip = {"trip": 1} if action[1][0] == 17.25 else {}
            return *rest, info | {"cost": {"heat": np.array([1, 2]), **trip}}

    env = rvfs_envs.GymnasiumAdapter(Tripping("pair"), 3)
    with pytest.warns(UserWarning, match="'trip' is not counted"):
        score = rvfs.evaluate(KEY, env, lambda obs, layer, legal=None: (0, 17.25), 2)
    assert {name: cost.mean for name, cost in score.costs.items()} == {"heat_0": 3, "heat_1": 6}


def test_a_stored_policy_steps_the_users_own_dict(tmp_path):
    own = Load("dict")
    env = rvfs_envs.GymnasiumAdapter(own, 3)
    rvfs.save(tmp_path / "policy", rvfs.train(KEY, env, max_steps=15_000).policy)
    action = rvfs.load(tmp_path / "policy")(0, 0, np.array([True, True, True, False]))
    assert own.step(jax.device_get(action))[1] == pytest.approx(70, abs=1)
    assert own.step(env.decode(action))[1] == pytest.approx(70, abs=1)


def test_bins_list_every_choice_beside_every_point():
    env = rvfs_envs.GymnasiumAdapter(Load("reversed"), 3, bins=6)
    assert env.num_actions == 24 and env.legal_actions(env.init(KEY)).sum() == 18
    policy = rvfs.train(KEY, env, max_steps=20_000).policy
    power, slot = env.decode(policy(0, 0, env.legal_actions(env.init(KEY))))
    assert (slot, power.tolist()) == (2, [50])
