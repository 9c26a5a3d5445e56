"""Starting from a rule, comparing two policies, and planning on top of one."""

import dataclasses
import json
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rvfs_envs
import rvfs_jax as rvfs
from rvfs_jax.cli import main
from rvfs_jax.driver import baseline
from rvfs_jax.ledger import Ledger
from rvfs_jax.policies.lookahead import Lookahead
from small_envs import Counted, Offers
from toy_algorithm import Fixed, constant

KEY, ENV = jax.random.key(0), Offers()
SMALL = rvfs.Stream(hidden=16, search=False)
RULE = "def first(obs, layer, legal=None):\n    return 1\n"


def first(obs, layer, legal=None):
    return 1


@dataclasses.dataclass(frozen=True)
class Stopping:
    """Three uniform offers, of which action 1 takes one. The optimum is 0.6953."""

    horizon, num_actions = 3, 2
    bonus: float = 0.0  # for waiting

    def init(self, key):
        return jax.random.uniform(key, (), jnp.float32)

    def step(self, key, state, action):
        return jnp.where(action == 1, -1, self.init(key)), jnp.where(action == 1, state, self.bonus)

    def observe(self, state):
        return state

    def is_terminal(self, state):
        return state < 0


def optimal(obs, layer, legal=None):
    return obs > jnp.array([0.625, 0.5, 0])[layer]


def test_compare_pairs_the_luck_and_a_score_keeps_its_episodes():
    gain = rvfs.compare(KEY, Stopping(), optimal, first, 4000)
    a, b = (rvfs.evaluate(KEY, Stopping(), x, 4000) for x in (optimal, first))
    np.testing.assert_allclose(gain.returns, a.returns - b.returns)
    assert gain.mean == pytest.approx(0.1953, abs=4 * gain.stderr) and gain.stderr < np.hypot(
        a.stderr, b.stderr
    )
    assert tuple(rvfs.compare(KEY, Stopping(), first, first, 10)) == (0, 0, 10)
    assert rvfs.Score(1, 1, 5).interval == pytest.approx((1 - 2.776, 1 + 2.776), abs=1e-3)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(gain)).returns, gain.returns)


def test_a_poor_rule_is_beaten_and_a_policy_is_tuned_on_a_changed_simulator():
    env = Counted(Stopping())
    result = rvfs.train(KEY, env, SMALL, max_steps=60_000, baseline=first)
    assert result.simulator_steps == env.transitions <= 60_000 and "beats the baseline" in result.message
    assert result.improved and result.gain.mean == pytest.approx(0.1953, abs=0.01 + 4 * result.gain.stderr)
    np.testing.assert_allclose(result.policy.action_values(0.9, 1), [0.5, 0.9], atol=0.2)
    tuned = rvfs.train(KEY, Stopping(0.5), SMALL, max_steps=60_000, baseline=result.policy)
    assert tuned.improved and rvfs.evaluate(KEY, Stopping(0.5), tuned.policy).mean > 1.55


def test_the_best_rule_comes_back_and_can_be_stored(tmp_path):
    result = rvfs.train(KEY, Stopping(), SMALL, max_steps=5000, baseline=optimal, run_dir=tmp_path)
    assert result.improved is False and any("like=" in note for note in result.notes)
    with pytest.raises(ValueError, match="like="):
        rvfs.load(tmp_path)
    assert not rvfs.compare(KEY, Stopping(), rvfs.load(tmp_path, like=optimal), optimal).returns.any()
    rvfs.export(tmp_path / "program", result.policy, 0.5)
    program = jax.export.deserialize(bytearray((tmp_path / "program").read_bytes()))
    assert [program.call(np.float32(0.6), np.int32(h), np.ones(2, bool)) for h in (0, 1)] == [0, 1]
    with pytest.raises(ValueError, match="baseline has changed"):
        rvfs.train(KEY, Stopping(), SMALL, max_steps=5000, baseline=first, run_dir=tmp_path, resume=True)


def test_a_budget_too_small_for_the_test_is_told_the_least_that_will_do():
    class Thorough(Fixed):
        iterations = 1000  # So it leaves the test no spare steps.

    learner = Thorough(constant)
    short, enough = (rvfs.train(KEY, Stopping(), learner, max_steps=n, baseline=first) for n in (239, 240))
    assert short.gain is None and "a budget of at least 240 steps" in short.message
    assert enough.gain.episodes == 4


def test_an_equal_policy_is_called_better_once_in_forty():
    sim, second = rvfs.Simulator.of(Stopping()), lambda obs, layer, legal: layer > 0
    pair = [baseline.checked(KEY, sim, x) for x in (second, first)]
    ledgers = (Ledger(jax.random.key(seed), 1000) for seed in range(400))
    assert 2 <= sum(baseline.judge(ledger, sim, *pair, 120)["improved"] for ledger in ledgers) <= 22


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda obs, layer, legal=None: 2, "illegal action"),
        (lambda obs, layer, legal=None: 7 * layer, "out of range"),
        (lambda obs, layer, legal=None: 1 if layer else 0, "pure function"),
        (lambda obs, layer, legal=None: legal, "shape"),
        (lambda obs: 1, r"must take \(obs, layer"),
        ("runs/shop", "rvfs.load"),
    ],
)
def test_a_bad_rule_is_refused_before_any_work(rule, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        rvfs.train(KEY, ENV, baseline=rule, run_dir=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_rule_that_jax_cannot_trace_is_named_in_a_comparison():
    with pytest.raises(ValueError, match=r"^b failed when JAX traced it.*jnp.where"):
        rvfs.compare(KEY, ENV, first, lambda obs, layer, legal=None: 1 if layer else 0)


def test_the_commands_take_a_rule_and_a_planner(tmp_path, capsys):
    (tmp_path / "rule.py").write_text(RULE)
    run, rule = str(tmp_path / "run"), f"{tmp_path / 'rule.py'}:first"
    assert (
        main(["train", "put", "--horizon", "3", "--max-steps", "150", "--baseline", rule, "--out", run]) == 0
    )
    assert "The baseline is returned" in capsys.readouterr().out
    assert main(["evaluate", run, "--lookahead", "400", "--episodes", "2000", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["gain_return_mean"] > 0 and found["lookahead_return_mean"] > found["return_mean"]


@pytest.mark.filterwarnings("error")
def test_lookahead_makes_one_step_of_policy_iteration_within_its_steps():
    """On top of taking the first offer, it waits while the offer is under 1/2, which returns 0.6875."""
    scores = [
        rvfs.evaluate(KEY, Stopping(), rvfs.lookahead(Stopping(), first, n), 2000) for n in (1, 40, 1000)
    ]
    means, error = [score.mean for score in scores], scores[0].stderr
    assert means == sorted(means) and means[::2] == pytest.approx([0.5, 0.6875], abs=4 * error)
    planner = rvfs.lookahead(env := Counted(Stopping()), first, 101)
    before = env.transitions
    jax.block_until_ready(planner(KEY, jnp.float32(0.2), 0))
    assert 90 < env.transitions - before <= 101


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda obs, layer, legal=None: 99, "out of range"),
        (lambda obs, layer, legal=None: 1 + layer, "out of range"),  # only where the planner leads it
        (lambda obs, layer, legal=None: 1 if layer else 0, "jnp.where"),
    ],
)
def test_lookahead_refuses_a_bad_rule_when_it_is_made(rule, message):
    with pytest.raises(ValueError, match=message):
        rvfs.lookahead(Stopping(), rule)


class Coin(Stopping):
    """Call a coin that the step itself tosses."""

    def step(self, key, state, action):
        return state, 1.0 * (action == jax.random.bernoulli(key))


def test_lookahead_cannot_see_its_own_luck():
    score = rvfs.evaluate(KEY, Coin(), rvfs.lookahead(Coin(), first, 24), 2000)
    assert score.mean == pytest.approx(1.5, abs=4 * score.stderr)


def test_lookahead_trusts_no_rollout_that_it_had_to_cut_short():
    env = rvfs_envs.make("deep-sea", 10)
    policy = rvfs.train(KEY, env).policy
    for steps in (8, 30, 200):
        planner = rvfs.lookahead(env, lambda *seen: policy(*seen), steps)
        assert rvfs.evaluate(KEY, env, planner, 2).mean == pytest.approx(0.99)


def zero(obs, layer, legal=None):
    return 0


class Fork(Stopping):
    """The first action picks a road, with no luck on it. The second road pays `bonus` at its end."""

    horizon = 12

    def init(self, key):
        return jnp.int32(0), jnp.int32(0)

    def step(self, key, state, action):
        layer, road = state[0], jnp.where(state[0] == 0, action, state[1])
        return (layer + 1, road), self.bonus * road * (layer == self.horizon - 1)

    def is_terminal(self, state):
        return jnp.bool_(False)


@pytest.mark.parametrize("bonus", [-1.0, 1.0])
def test_lookahead_checks_a_lead_that_rests_on_a_value_alone(monkeypatch, bonus):
    """The values favour the second road, and are wrong if its bonus is a loss."""
    monkeypatch.setattr(Lookahead, "_value", lambda self, carry, state, layer: 1.0 * state[1] * (layer < 12))
    planner = rvfs.lookahead(env := Counted(Fork(bonus)), zero, 200)
    before = env.transitions
    assert int(planner(KEY, env.init(KEY), 0)) == (bonus > 0)
    assert env.transitions - before <= 200


class Corridor(Stopping):
    """Action 0 goes on, and the goal is 60 steps away. Action 1 waits, and shakes a needle by `bonus`."""

    horizon = 80

    def init(self, key):
        return jnp.zeros(2, jnp.float32)

    def step(self, key, state, action):
        state += jnp.where(
            action == 0, jnp.array([1, 0]), jnp.array([0, self.bonus * jax.random.normal(key)])
        )
        return state, 1.0 * (state[0] == 60)

    def is_terminal(self, state):
        return state[0] == 60


@pytest.mark.parametrize(("steps", "luck"), [(90, 0.0), (200, 0.0), (200, 0.5)])
def test_a_wrong_value_cannot_make_lookahead_put_off_the_goal(monkeypatch, steps, luck):
    """The values fall along the way, so waiting always seems the better."""
    monkeypatch.setattr(
        Lookahead, "_value", lambda self, carry, state, layer: (state[1] - state[0]) * (state[0] < 60)
    )
    env = Corridor(luck)
    planner = rvfs.lookahead(env, zero, steps)
    assert rvfs.evaluate(KEY, env, planner, 16).mean == 1


class Debt(Fork):
    """Action 1 borrows 1 at the start, and pays back 2 six steps later."""

    horizon = 20

    def step(self, key, state, action):
        layer, (after, _) = state[0], super().step(key, state, action)
        return after, after[1] * (1.0 * (layer == 0) - 2 * (layer == 6))


@pytest.mark.parametrize("steps", [10, 24, 90])
def test_few_steps_do_not_make_lookahead_short_sighted(monkeypatch, steps):
    """The values know nothing of the debt."""
    monkeypatch.setattr(Lookahead, "_value", lambda self, carry, state, layer: jnp.float32(0))
    env = Debt()
    assert rvfs.lookahead(env, zero, steps)(KEY, env.init(KEY), 0) == 0


class Foretold(Stopping):
    """The offers are drawn at the start, and only the first is shown."""

    def init(self, key):
        return jax.random.uniform(key, (4,), jnp.float32)

    def step(self, key, state, action):
        return jnp.where(action == 1, -1, jnp.roll(state, -1)), action * state[0]

    def observe(self, state):
        return state[0]

    def is_terminal(self, state):
        return state[0] < 0


def test_lookahead_warns_of_a_future_that_the_state_holds():
    with pytest.warns(UserWarning, match="hides state"):
        rvfs.lookahead(Foretold(), first)
