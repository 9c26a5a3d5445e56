"""A window of the past, a value that sees more than the policy, and the warning that memory is lacking."""

import dataclasses
import json
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hiding_envs
import rvfs_envs
import rvfs_jax as rvfs
from hiding_envs import Echoing, Recall, Wearing
from rvfs_jax.cli import main
from rvfs_jax.driver import hindsight
from rvfs_jax.ledger import Ledger
from rvfs_jax.policies.intake import as_policy
from test_memory import BITS, actions_on

KEY = jax.random.key(0)


class Counting:
    horizon, action_bounds = 9, (0.0, 4.0)

    def init(self, key):
        return 5

    def step(self, key, state, action):
        return state + 1, action

    def observe(self, state):
        return {"count": state, "grid": jnp.full((4, 4), state), "pair": jnp.float32([state, -state])}


def test_a_window_holds_the_newest_first_and_begins_with_the_start():
    env = rvfs_envs.with_history(Counting(), 3)
    rvfs.check_env(env)
    state = env.init(KEY)
    assert env.observe(state)["earlier"]["count"].tolist() == [5, 5]
    for action in (4.0, 1.0):
        state, _ = env.step(KEY, state, action)
    seen = env.observe(state)
    assert seen["now"]["count"] == 7 and seen["earlier"]["pair"].tolist() == [6, -6, 5, -5]
    assert seen["earlier"]["grid"][3, 3].tolist() == [6, 5]
    assert seen["actions"].tolist() == [1, -0.5, 1, 1, 0, 0]
    assert (
        rvfs_envs.with_history(Counting(), 1).observe(state._replace(past=([], jnp.zeros(2))))["earlier"]
        is None
    )


@pytest.mark.parametrize(("n", "said"), [(0, "at least 1"), (2.5, "integer"), (10**6, "past the limit")])
def test_a_bad_length_is_refused(n, said):
    with pytest.raises(ValueError, match=said):
        rvfs_envs.with_history(Counting(), n)


@pytest.mark.parametrize("algorithm", [None, rvfs.Stream(hidden=16, temperature=0)], ids=["sweep", "stream"])
def test_a_policy_keeps_its_window_itself(algorithm, tmp_path):
    plain = Recall("masked")
    env = rvfs_envs.with_history(plain, 2)
    rvfs.save(tmp_path / "policy", rvfs.train(KEY, env, algorithm, max_steps=40_000).policy)
    policy, legal = rvfs.load(tmp_path / "policy"), np.array([True, True, False])
    for scored in (env, plain, rvfs_envs.with_history(plain, 4)):
        assert rvfs.evaluate(KEY, scored, policy).mean == 6
    rvfs.export(tmp_path / "program", policy, plain.observe(plain.init(KEY)))
    program = jax.export.deserialize(bytearray((tmp_path / "program").read_bytes()))
    for step in (policy.step, program.call):
        assert actions_on(step, policy.initial_carry(), rest=lambda h: (np.int32(h), legal)) == [
            0,
            *BITS[:-1],
        ]
    assert policy(env.observe(env.init(KEY)), 0, legal) == 0
    with pytest.raises(ValueError, match=r"policy\.step\(carry, observation, layer, legal=legal\)"):
        policy({"bit": 0.0}, 0, legal)


def test_a_baseline_is_shown_no_window():
    env = rvfs_envs.with_history(Recall(), 2)
    result = rvfs.train(KEY, env, rvfs.Stream(hidden=16), max_steps=20_000, baseline=Echoing())
    assert not result.improved and result.baseline_score.mean == 6
    assert actions_on(result.policy.step, result.policy.initial_carry()) == [0, *BITS[:-1]]


def test_the_commands_keep_the_history(tmp_path, capsys):
    train = ["train", f"{hiding_envs.__file__}:Recall", "--out", str(tmp_path / "run"), "--quiet"]
    assert main([*train, "--history", "2"]) == 0
    capsys.readouterr()
    assert main(["evaluate", str(tmp_path / "run"), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["return_mean"] == 6
    assert main([*train, "--history", "3", "--resume"]) == 2
    assert "history was 2 and is now 3" in capsys.readouterr().err


@dataclasses.dataclass(frozen=True)
class Tide:
    """Action 1 pays 1 more. A level that the policy cannot see adds noise of deviation 10 to every reward."""

    shown: float | None = 1.0
    horizon, num_actions = 4, 2

    def init(self, key):
        return 10 * jax.random.normal(key)

    def step(self, key, state, action):
        return state, state + action

    def observe(self, state):
        return jnp.zeros(1)

    @property
    def observe_privileged(self):
        return None if self.shown is None else lambda state: {"level": self.shown * state, "lost": jnp.nan}


@pytest.mark.parametrize("recurrent", [False, True])
def test_the_value_sees_what_is_privileged_and_the_policy_holds_none_of_it(recurrent):
    stream = rvfs.Stream(hidden=16, recurrent=recurrent, search=False, shared_key=False)
    told, blind = (rvfs.train(KEY, env, stream, max_steps=60_000) for env in (Tide(), Tide(None)))
    assert told.rounds[-1]["td_error"] < 2 and blind.rounds[-1]["td_error"] > 10
    assert jax.tree.structure(told.policy) == jax.tree.structure(blind.policy)
    assert (rvfs.rollout(KEY, Tide(None), told.policy.with_temperature(0)).actions == 1).all()
    assert told.rounds[-1]["value_estimate"] == pytest.approx(4, abs=3)


def test_a_resume_notices_another_privileged_observation(tmp_path):
    class Shown(Tide):
        def observe_privileged(self, state):
            return scale * state

    scale = 1.0
    rvfs.train(KEY, Shown(), rvfs.Stream(hidden=4), max_steps=100, run_dir=tmp_path)
    scale = 2.0
    with pytest.raises(ValueError, match="observe_privileged"):
        rvfs.train(KEY, Shown(), rvfs.Stream(hidden=4), max_steps=200, run_dir=tmp_path, resume=True)


def test_a_privileged_state_of_playground_reaches_the_value_alone():
    base = pytest.importorskip("brax.envs.base")

    def at(place):
        obs = {"state": place[None], "privileged_state": jnp.stack([place, -place])}
        return base.State(None, obs, place, jnp.float32(0))

    robot = types.SimpleNamespace(action_size=1, reset=lambda key: at(jnp.float32(1)))
    robot.step = lambda state, action: at(state.reward + action[0])
    robot.unwrapped = robot
    env = rvfs_envs.BraxAdapter(robot, 5)
    assert env.observe(state := env.init(KEY)).keys() == {"state"}
    assert env.observe_privileged(state).tolist() == [1, -1]


@pytest.mark.parametrize("shows_belief", [False, True])
def test_the_warning_names_the_flag_unless_the_belief_is_shown(shows_belief, recwarn):
    result = rvfs.train(KEY, Wearing(shows_belief), rvfs.Stream(hidden=16), max_steps=300_000)
    assert any("--recurrent" in text for text in result.warnings) != shows_belief
    assert result.steps_by_phase["hindsight"] == 6000 and result.simulator_steps <= 300_000


def test_a_sweep_that_lacks_a_bit_warns_too():
    with pytest.warns(UserWarning, match="--recurrent"):
        result = rvfs.train(KEY, Recall(), rvfs.RVFS(schedule="sweep", num_samples=16), max_steps=200_000)
    assert 3500 < result.steps_by_phase["hindsight"] <= 4000


def _trading(obs, layer, legal=None):
    return 0, jnp.where(obs[2] < 80, 2.0, -2.0)


@pytest.mark.parametrize(
    ("env", "rule", "lacks"),
    [
        (rvfs_envs.make("microgrid"), _trading, True),
        (rvfs_envs.make("microgrid", shows_belief=True), _trading, False),
        (rvfs_envs.make("lost-sales"), lambda obs, layer, legal=None: jnp.clip(29 - obs.sum(), 0, 5), False),
        (Recall(horizon=None), lambda obs, legal=None: 0, True),
    ],
)
def test_the_past_predicts_only_where_the_present_leaves_something_out(env, rule, lacks):
    sim = rvfs.Simulator.of(env)
    ledger = Ledger(KEY, 10**6)
    assert hindsight.past_predicts(ledger, sim, as_policy(KEY, sim, rule), 30_000, 1 << 30) == lacks
    assert 25_000 < ledger.steps <= 30_000
