"""Actions with parts, real actions and sets of things, against tasks whose optimum is known."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import rvfs_envs
import rvfs_jax as rvfs
from rvfs_jax.actions import kind_of
from rvfs_jax.learners.stream import collect
from small_envs import Counted

KEY = jax.random.key(0)


@dataclasses.dataclass(frozen=True)
class Match:
    """Each part pays 1 for naming its reading, and 5 for the choice after it, which is illegal."""

    num_actions: tuple = (3, 5, 4, 6, 6, 6)
    horizon: int = 2

    def init(self, key):
        return jax.random.randint(key, (len(self.num_actions),), 0, np.array(self.num_actions), jnp.int32)

    def step(self, key, state, action):
        forbidden = (state + 1) % np.array(self.num_actions)
        return self.init(key), (1.0 * (action == state) + 5 * (action == forbidden)).sum()

    def observe(self, state):
        return state

    def legal_actions(self, state):
        return tuple(jnp.arange(n) != (state[i] + 1) % n for i, n in enumerate(self.num_actions))


@dataclasses.dataclass(frozen=True)
class Aim:
    """The best action is the reading, or the nearest bound: the second entry lies past its own by 1."""

    horizon = 2
    action_bounds = np.array([10, -1], np.float32), np.array([30, 0], np.float32)

    def init(self, key):
        return jax.random.uniform(key, (), jnp.float32, 12, 28)

    def step(self, key, state, action):
        return self.init(key), -(((action[0] - state) / 10) ** 2) - (action[1] - 1) ** 2

    def observe(self, state):
        return state


def exported(path, policy, observation, **settings):
    rvfs.export(path / "program", policy, observation, **settings)
    return jax.export.deserialize(bytearray((path / "program").read_bytes())).call


class Echo:
    """Each part pays 1 for repeating its reading."""

    horizon, num_actions = 4, (3, 3)

    def init(self, key):
        return jax.random.randint(key, (2,), 0, 3)

    def step(self, key, state, action):
        return self.init(key), 1.0 * (action == state).sum()

    def observe(self, state):
        return state


def test_parts_that_have_been_learnt_are_not_lost_again():
    result = rvfs.train(KEY, Echo(), rvfs.Stream(hidden=16, search=False), max_steps=20_000)
    assert [record["return_mean"] for record in result.rounds[-3:]] == pytest.approx([8, 8, 8], abs=0.2)


def test_parts_are_learnt_saved_and_exported(tmp_path):
    env, counted = Match(), Counted(Match())
    rvfs.check_env(env)
    result = rvfs.train(KEY, counted, max_steps=60_000)
    assert result.simulator_steps == counted.transitions and "joint actions" in result.notes[0]
    rvfs.save(tmp_path / "policy", result.policy)
    policy, states = rvfs.load(tmp_path / "policy"), jax.vmap(env.init)(jax.random.split(KEY, 7))
    assert rvfs.evaluate(KEY, env, policy).mean == pytest.approx(12, abs=0.1)
    masks = jax.vmap(env.legal_actions)(states)
    actions = exported(tmp_path, policy, states[0], batch=True)(states, np.zeros(7, np.int32), masks)
    np.testing.assert_array_equal(actions, jax.vmap(policy, (0, None, 0))(states, 0, masks))
    np.testing.assert_array_equal(result.planner(KEY, states[0], 1), states[0])
    values = policy.action_values(states[0], 1, env.legal_actions(states[0]))
    assert [x.argmax() for x in values] == states[0].tolist()
    with pytest.raises(ValueError, match="a mask for each part"):
        policy(states[0], 0, np.ones(30, bool))


def test_the_sweep_lists_a_few_parts():
    env = Match((3, 2))
    result, state = rvfs.train(KEY, env), jnp.array([2, 0], jnp.int32)
    assert (result.schedule, result.status) == ("sweep", "converged")
    assert rvfs.evaluate(KEY, env, result.policy).mean == rvfs.evaluate(KEY, env, result.planner, 8).mean == 4
    first, second = result.policy.action_values(state, 0, env.legal_actions(state))
    np.testing.assert_allclose(np.r_[first, second], [-np.inf, 3, 4, 4, -np.inf], atol=1e-3)


class Wide(Aim):
    action_bounds = np.array([-400, -1], np.float32), np.array([400, 0], np.float32)


def test_bounds_far_wider_than_the_best_actions():
    policy = rvfs.train(KEY, Wide(), rvfs.Stream(search=False, hidden=32), max_steps=60_000).policy
    assert rvfs.evaluate(KEY, Wide(), policy).mean > -2.2  # The best constant action gets -2.43.


def test_the_papers_own_orders_take_parts_too():
    env = Match((2, 2), 1)
    knows = lambda obs, layer: (kind_of((2, 2)).listing() == obs).sum(1).astype(float)  # noqa: E731
    for algorithm in (rvfs.RVFS(schedule="recursive"), rvfs.SimGolf([knows])):
        assert rvfs.evaluate(KEY, env, rvfs.train(KEY, env, algorithm).best_policy, 32).mean == 2


def test_real_actions_are_learnt_saved_and_exported(tmp_path):
    env = Aim()
    rvfs.check_env(env)
    result = rvfs.train(KEY, env, max_steps=60_000, run_dir=tmp_path / "run")
    assert "real numbers" in result.notes[0] and result.score.mean == pytest.approx(-2, abs=0.02)
    policy, reading = rvfs.load(tmp_path / "run"), np.float32(15)
    action = exported(tmp_path, policy, reading)(reading, np.int32(0))
    assert action.dtype == np.float32 and action[1] == 0 and action[0] == pytest.approx(15, abs=1)
    with pytest.raises(ValueError, match="no action values"):
        policy.action_values(reading, 0)
    with pytest.raises(ValueError, match=r"real numbers.*stream"):
        rvfs.train(KEY, env, rvfs.RVFS(schedule="sweep"))
    with pytest.raises(ValueError, match="out of range"):
        rvfs.evaluate(KEY, env, lambda obs, layer, legal=None: jnp.array([20.0, 0.5]))


@dataclasses.dataclass(frozen=True)
class Corridor:
    """Twelve steps, each of which needs both entries of the action on one side. Only the end pays."""

    real: bool
    horizon = 12

    num_actions = property(lambda self: None if self.real else (2, 2))
    action_bounds = property(lambda self: (np.zeros(2), np.ones(2)) if self.real else None)

    def init(self, key):
        return jnp.int32(0)

    def step(self, key, state, action):
        after = state + ((action > 0.5) == (jnp.array([state, state // 2]) % 2 == 0)).all()
        return after, 1.0 * (after == 12)

    def observe(self, state):
        return state


@pytest.mark.parametrize("real", [False, True])
def test_a_search_finds_what_chance_would_once_in_millions(real):
    env = Corridor(real)
    path = rvfs.kernels.search(KEY, env, env.init(KEY), beam=32)
    assert path.actions.shape == (12, 2) and path.worth == 1
    assert rvfs.evaluate(KEY, env, lambda obs, layer, legal=None: path.actions[layer], 2).mean == 1
    keys = jax.random.split(KEY, 64)
    worths = jax.vmap(lambda key: rvfs.kernels.search(key, env, env.init(key), beam=32).worth)(keys)
    assert worths.mean() > 0.75  # 0.89, with a standard error of 0.04


def test_a_counterfactual_changes_one_part_and_weighs_each_choice_by_its_chance():
    kind, picked = kind_of((3, 2, 2)), jnp.array([1, 0, 1], jnp.int32)
    distribution = kind.distribution(jnp.array([0.5, 2, -1, 0, 1, 0, 0]), jnp.arange(7) != 5)
    others, (flags, weights, had, _) = jax.vmap(
        lambda x: collect.counterfactual(kind, distribution, picked, x)
    )(kind.noise(KEY, 20_000))
    assert ((others != picked).sum(1) == 1).all()
    np.testing.assert_array_equal(had, distribution[flags])
    found = 3 * np.bincount(flags, weights, 7) / len(flags)
    np.testing.assert_allclose(found, np.exp(distribution) * ~kind.chosen(picked), atol=0.02)


@dataclasses.dataclass(frozen=True)
class Nearest:
    """Of 24 points, name the one that is nearest to the point pointed at."""

    horizon, num_actions = 1, 24

    def init(self, key):
        return {"points": jax.random.uniform(key, (24, 2)), "here": jax.random.randint(key, (), 0, 24)}

    def step(self, key, state, action):
        return state, -jnp.linalg.norm(state["points"][action] - state["points"][state["here"]])

    def observe(self, state):
        return state

    def legal_actions(self, state):
        return jnp.arange(24) != state["here"]


def test_rows_are_scored_with_shared_weights():
    def best(obs, layer, legal):
        return jnp.where(legal, ((obs["points"] - obs["points"][obs["here"]]) ** 2).sum(1), 9).argmin()

    policy = rvfs.train(KEY, Nearest(), rvfs.Stream(search=False), max_steps=30_000).policy
    assert rvfs.compare(KEY, Nearest(), policy, best).mean > -0.03  # Random play is 0.4 behind.


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"num_actions": (3, 0)}, "Each part of num_actions"),
        ({"num_actions": (4000, 4000)}, "sum of num_actions"),
        ({"legal_actions": lambda self, state: jnp.ones(30, bool)}, "a tuple of boolean vectors"),
        ({"action_bounds": (0, 1)}, "both num_actions and action_bounds"),
        ({"num_actions": None, "action_bounds": (0, np.inf)}, "must be finite"),
        ({"num_actions": None, "action_bounds": (1, 0)}, "low at most high"),
        ({"num_actions": None, "action_bounds": (np.zeros(2), np.ones(3))}, r"\(low, high\)"),
    ],
)
def test_bad_actions_are_refused(members, message):
    with pytest.raises(ValueError, match=message):
        rvfs.check_env(type("Bad", (Match,), members | {"__init__": lambda self: None})())


def test_replenish_has_the_optimum_that_it_states():
    env, demand, one = rvfs_envs.make("replenish"), stats.binom(4, 0.4).pmf(range(5)), np.arange(11)
    left = np.maximum(one[:, None] - np.arange(5), 0)
    moves, cost = (
        np.eye(11)[left].transpose(0, 2, 1) @ demand,
        (0.5 * left + 6 * (left - one[:, None] + np.arange(5))) @ demand,
    )
    values, orders, best = np.zeros((11,) * 3), np.array(list(itertools.product(range(6), repeat=3))), []
    for _ in range(50):
        after = np.einsum("ai,bj,ck,ijk->abc", moves, moves, moves, values, optimize=True) - sum(
            np.ix_(cost, cost, cost)
        )
        padded = np.pad(after, (0, 5), constant_values=-np.inf)
        backups = np.array(
            [padded[a : a + 11, b : b + 11, c : c + 11] - 8 * bool(a + b + c) for a, b, c in orders]
        )
        values, best = backups.max(0), [orders[backups.argmax(0)], *best]
    assert values[0, 0, 0] == pytest.approx(env.optimal_return, abs=0.05)
    table = jnp.array(best)
    score = rvfs.evaluate(KEY, env, lambda obs, layer, legal: table[layer, *obs], 4000)
    assert score.mean == pytest.approx(values[0, 0, 0], abs=4 * score.stderr)


def test_dispatch_pays_minus_the_largest_load():
    env = rvfs_envs.make("dispatch")
    rule = lambda obs, layer, legal: jnp.where(legal, obs[:, 0] + obs[:, 1], 99).argmin()  # noqa: E731
    episode = rvfs.rollout(KEY, env, rule)
    loads = np.bincount(episode.actions, episode.observations[np.arange(40), episode.actions, 1])
    assert episode.rewards.sum() == pytest.approx(-loads.max(), abs=1e-3)
    score = rvfs.evaluate(KEY, env, rule, 4000)
    assert score.mean == pytest.approx(-17.17, abs=4 * score.stderr)
