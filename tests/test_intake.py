"""What is scored is what the user gave, and what is deployed is what was scored."""

import collections
import functools
import json
import signal

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rvfs_jax as rvfs
from rvfs_jax.cli import main
from toy_algorithm import Fixed, constant

KEY = jax.random.key(0)
PRICE = 1.0
pytestmark = pytest.mark.filterwarnings("ignore:The policy is")


class Echo:
    """It pays for the action that `step` got."""

    horizon, num_actions, scale = 1, 6, 1.0

    def __init__(self):
        self.tariff, self.terms = np.ones(1), {"price": 1.0}

    def init(self, key):
        return jnp.float32(1)

    def observe(self, state):
        return state

    def step(self, key, state, action):
        return state, PRICE * self.scale * self.tariff.sum() * self.terms["price"] * jnp.sum(action)


class Level:
    level = 1

    def __call__(self, obs, layer, legal=None):
        return self.level


def score(env, policy, **settings):
    return rvfs.evaluate(KEY, env, policy, 2, **settings).mean


def exported(policy, path):
    rvfs.export(path / "program", policy, jnp.float32(1))
    return jax.export.deserialize(bytearray((path / "program").read_bytes())).call


def test_a_change_in_place_changes_the_score(monkeypatch):
    env, rule = Echo(), Level()
    changes = [
        lambda: None,
        lambda: setattr(rule, "level", 5),
        lambda: env.tariff.fill(2),
        lambda: env.terms.update(price=3.0),
        lambda: monkeypatch.setattr(Echo, "scale", 10.0),
        lambda: monkeypatch.setitem(globals(), "PRICE", 0.5),
    ]
    assert [change() or score(env, rule) for change in changes] == [1, 5, 10, 30, 300, 150]
    assert rvfs.rollout(KEY, env, rule).rewards.sum() == 150


def test_a_table_of_64_bits_may_change_in_place_while_a_policy_holds_it():
    env, table = Echo(), np.array([0, 1, 2])
    env.step = lambda key, state, action: (state, jnp.asarray(env.tariff)[0] * action)

    def rule(obs, layer, legal=None):
        return jnp.asarray(table)[layer + 1]

    returned = rvfs.train(KEY, env, Fixed(constant), baseline=rule, max_steps=200).policy
    assert score(env, rule) == 1
    table[:], env.tariff[:] = 4, 3
    assert (score(env, rule), score(env, returned)) == (12, 3)


def test_a_learner_that_is_changed_in_place_is_compiled_again():
    class Counter(Fixed):
        def step(self, key, state):
            return state + self.rate, {"simulator_steps": 1}

    learner = Counter(constant)
    for learner.rate in (2, 4):
        assert rvfs.train(KEY, Echo(), learner).policy(1.0, 0) == learner.rate


def test_a_returned_rule_stays_as_it_was_scored(tmp_path):
    rule = Level()
    policy = rvfs.train(KEY, Echo(), Fixed(constant), baseline=rule, max_steps=200).policy
    rule.level = 4
    assert policy(1.0, 0) == exported(policy, tmp_path)(np.float32(1), np.int32(0), np.ones(6, bool)) == 1


class Integral:
    def __call__(self, obs, layer, legal=None):
        self.total = getattr(self, "total", 0.0) + obs
        return self.total.astype(jnp.int32)


class Timetable:
    def __init__(self):
        self.calls = 0

    def __call__(self, obs, layer, legal=None):
        self.calls += 1
        return int(self.calls > 20)


def in_a_closure():
    seen = []
    return lambda obs, layer, legal=None: seen.append(obs) or sum(seen).astype(jnp.int32)


def dice():
    rng = np.random.default_rng(0)
    return lambda obs, layer, legal=None: int(rng.random() < 0.02)


def delay_line():
    line = collections.deque([0] * 5, maxlen=5)
    return lambda obs, layer, legal=None: line.append(1) or line[0]


@pytest.mark.parametrize("make", [Integral, Timetable, in_a_closure, dice, delay_line])
def test_a_rule_that_keeps_state_is_refused_and_left_as_it_was(make):
    rule = make()
    before = dict(vars(rule))
    with pytest.raises(ValueError, match=r"keeps state.*initial_carry"):
        score(Echo(), rule)
    assert vars(rule) == before


def test_a_rule_may_count_its_calls():
    calls = []
    assert score(Echo(), lambda obs, layer, legal=None: calls.append(1) or 3) == 3


class Endless(Echo):
    horizon = None


@pytest.mark.parametrize(
    ("env", "rule"),
    [
        (Endless, lambda obs, level=3: level),
        (Endless, lambda obs, level=0: level + 3),
        (Endless, lambda obs, h=3, legal=None: h * legal[0]),
        (Endless, lambda obs, *, mask: 3 * mask[0]),
        (Echo, lambda obs, layer, *, legal=None: 3 * legal[0]),
        (Echo, lambda obs, layer, level=3: level + layer),
        (Echo, lambda obs, t=0, allowed=None: 3 * allowed[0] + t),
        (Echo, lambda obs, layer, table=None: 3 if table is None else 0),
    ],
)
def test_a_rule_gets_only_what_it_asks_for(env, rule):
    assert score(env(), rule, **({"steps": 8} if env is Endless else {})) == pytest.approx(3)


class Parts(Echo):
    num_actions = (6, 6)


class Doses(Echo):
    action_points = np.array([0.0, 2, 4, 6, 8, 10])


@pytest.mark.parametrize(
    ("env", "action"),
    [(Echo, 2.9999998), (Echo, -0.9), (Echo, np.nan), (Parts, [1, 2.9]), (Doses, 1000.0), (Doses, 3.0)],
)
def test_a_choice_that_is_none_of_the_actions_is_an_error(env, action):
    with pytest.raises(ValueError, match="out of range"):
        score(env(), lambda obs, layer, legal=None: jnp.array(action))


def test_a_whole_number_and_a_point_are_actions():
    assert [score(env(), lambda obs, layer, legal=None: 4.0) for env in (Echo, Doses)] == [4, 2]


class Masked(Echo):
    def legal_actions(self, state):
        return jnp.arange(6) < 2


@pytest.mark.parametrize(("action", "message"), [(2, "illegal"), (99, "out of range")])
def test_no_policy_may_break_the_rules(action, message):
    rule = functools.partial(constant, action)
    for call in (
        lambda: rvfs.train(KEY, Masked(), Fixed(constant, action)),
        lambda: score(Masked(), rule),
        lambda: rvfs.rollout(KEY, Masked(), rule),
        lambda: rvfs.clone(KEY, Masked(), rule, episodes=2),
    ):
        with pytest.raises(ValueError, match=message):
            call()


def test_a_policy_of_a_masked_task_asks_for_its_mask(tmp_path):
    rvfs.save(tmp_path / "policy", rvfs.clone(KEY, Masked(), Level(), episodes=2))
    policy = rvfs.load(tmp_path / "policy")
    assert policy(1.0, 0, np.arange(6) < 2) == 1
    for call in (policy, jax.jit(policy)):
        with pytest.raises(ValueError, match="legal="):
            call(1.0, 0)


def test_with_no_end_a_rule_that_reads_the_layer_cannot_be_returned():
    with pytest.raises(ValueError, match="reads the layer"):
        rvfs.train(KEY, Endless(), Fixed(constant), baseline=lambda obs, layer, legal=None: layer % 2)


def test_a_returned_rule_gives_its_point(tmp_path):
    policy = rvfs.train(KEY, Doses(), Fixed(constant), baseline=Level(), max_steps=200).policy
    assert policy(1.0, 0) == exported(policy, tmp_path)(np.float32(1), np.int32(0), np.ones(6, bool)) == 2.0


class Valve(Echo):
    num_actions, action_bounds = None, (np.float32([2]), np.float32([3]))


@pytest.mark.filterwarnings("ignore")
def test_a_nan_reading_gives_an_exported_action_within_the_bounds(tmp_path):
    program = exported(rvfs.train(KEY, Valve(), max_steps=1).policy, tmp_path)
    assert all(2 <= program(np.float32(reading), np.int32(0))[0] <= 3 for reading in (np.nan, np.inf))


def by_keyword(obs, layer, legal, weight=0, offset=0):
    return weight + offset


def test_what_is_bound_by_keyword_is_saved(tmp_path):
    class ByKeyword(Fixed):
        def policy(self, state):
            return jax.tree_util.Partial(by_keyword, weight=state, offset=2)

    result = rvfs.train(KEY, Echo(), ByKeyword(None, 3), run_dir=tmp_path)
    assert result.score.mean == score(Echo(), rvfs.load(tmp_path, like=by_keyword)) == 5


class Drain(Echo):
    """The stock falls from 10, so rules that fill up to a low level agree at the start."""

    horizon = 12

    def init(self, key):
        return jnp.float32(10)

    def step(self, key, state, action):
        return state - 1, 1.0 * action


def up_to(obs, layer, legal=None, level=0):
    return jnp.clip(level - obs, 0, 5)


def test_a_resume_knows_a_rule_by_what_it_computes(tmp_path):
    def train(level):
        rule = functools.partial(up_to, level=level)
        return rvfs.train(
            KEY, Drain(), Fixed(constant), max_steps=2000, baseline=rule, run_dir=tmp_path, resume=True
        )

    assert train(1).simulator_steps == train(1).simulator_steps
    with pytest.raises(ValueError, match=r"baseline .*has changed"):
        train(3)


def test_evaluate_notices_that_a_rules_file_was_edited(tmp_path, capsys):
    file, run = tmp_path / "rule.py", str(tmp_path / "run")
    file.write_text("def rule(obs, layer, legal=None):\n    return (obs < 30).sum()\n")
    flags = ["--horizon", "3", "--max-steps", "20", "--baseline", f"{file}:rule", "--out", run, "--quiet"]
    assert main(["train", "put", *flags]) == 0
    capsys.readouterr()
    assert main(["evaluate", run, "--json"]) == 0 and json.loads(capsys.readouterr().out)["episodes"] == 1000
    file.write_text("def rule(obs, layer, legal=None):\n    return (obs < 29.5).sum()\n")
    assert main(["evaluate", run]) == 2 and "has been edited" in capsys.readouterr().err


def test_a_resume_of_a_learner_whose_class_has_changed_is_refused(tmp_path, monkeypatch):
    rvfs.train(KEY, Echo(), Fixed(constant), run_dir=tmp_path)
    monkeypatch.setattr(Fixed, "iterations", 100)
    with pytest.raises(ValueError, match="iterations was 1 and is now 100"):
        rvfs.train(KEY, Echo(), Fixed(constant), run_dir=tmp_path, resume=True)


class Forgets:
    """Its policy takes action 3 for its first 20 steps, and then `later`. A budget ends it."""

    iterations = 100

    def __init__(self, later):
        self.later = later

    def init(self, key):
        return jnp.int32(0)

    def step(self, key, state):
        return state + 1, {"simulator_steps": 100}

    def policy(self, state):
        return jax.tree_util.Partial(constant, jnp.where(state <= 20, 3, self.later))


@pytest.mark.parametrize("baseline", [None, Level()])
@pytest.mark.parametrize(("later", "stopped", "kept"), [(2, True, 3), (2, False, 3), (5, False, 5)])
def test_a_finished_policy_stays_until_it_is_bettered(tmp_path, baseline, later, stopped, kept):
    def interrupt(row):
        if stopped and row["simulator_steps"] > 4000:
            signal.raise_signal(signal.SIGINT)

    settings = {"run_dir": tmp_path, "resume": True, "baseline": baseline}
    assert rvfs.train(KEY, Echo(), Forgets(later), max_steps=2000, **settings).score.mean == 3
    result = rvfs.train(KEY, Echo(), Forgets(later), max_steps=20_000, callback=interrupt, **settings)
    assert (result.status == "interrupted") == stopped and result.improved is (baseline and True)
    assert result.score.mean == score(Echo(), rvfs.load(tmp_path, like=constant)) == kept
