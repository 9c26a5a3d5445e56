"""Tasks with no end, against their stationary laws."""

import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rvfs_envs
import rvfs_jax as rvfs
from rvfs_jax.cli import main

KEY = jax.random.key(0)
NETWORK = rvfs_envs.make("criss-cross")


def long_run_cost(load, size, actions=None):
    """Relative value iteration on the criss-cross network, with `size` places in each queue."""
    one, two, three = np.indices((size,) * 3)
    values, up = np.zeros((size,) * 3), lambda x: np.minimum(x + 1, size - 1)
    for _ in range(4000):
        served = values[np.maximum(one - 1, 0), np.where(one > 0, up(two), two), three]
        choices = np.array([served, values[one, two, np.maximum(three - 1, 0)], values])
        chosen = choices.min(0) if actions is None else np.choose(actions, choices)
        arrivals = values[up(one), two, three] + values[one, two, up(three)]
        moved = load * arrivals + values[one, np.maximum(two - 1, 0), three] + 2 * chosen + 2 * values
        new = one + two + three + moved / (2 * load + 5)
        values = new - new[0, 0, 0]
    return new[0, 0, 0]


def test_criss_cross_has_the_optimum_that_it_states():
    assert long_run_cost(0.6, 25) == pytest.approx(-NETWORK.optimal_return, abs=1e-3)


def test_errors_are_honest_though_steps_are_correlated():
    one, _, three = np.indices((25,) * 3)
    exact = -long_run_cost(0.6, 25, np.where(one > 0, 0, np.where(three > 0, 1, 2)))
    score = rvfs.evaluate(KEY, NETWORK, lambda obs, legal: legal.argmax(), 800, steps=2000)
    groups = [rvfs.Score.of(x).interval for x in score.returns.reshape(50, 16)]
    assert score.mean == pytest.approx(exact, abs=4 * score.stderr)
    assert sum(low < exact < high for low, high in groups) >= 43


def test_the_default_comes_near_the_optimum_and_takes_no_time_step(tmp_path, capsys):
    assert (
        main(
            [
                "train",
                "criss-cross",
                "--max-steps",
                "2e5",
                "--episodes",
                "4",
                "--out",
                str(tmp_path),
                "--json",
                "--quiet",
            ]
        )
        == 0
    )
    result, policy = json.loads(capsys.readouterr().out), rvfs.load(tmp_path)
    assert result["horizon"] is None and not result["warnings"] and result["simulator_steps"] <= 2e5
    states = jnp.array(np.indices((25,) * 3).reshape(3, -1).T, jnp.int32)
    masks = jax.vmap(NETWORK.legal_actions)(states)
    actions = jax.vmap(lambda obs, legal: policy(obs, legal=legal))(states, masks)
    assert long_run_cost(0.6, 25, np.reshape(actions, (25,) * 3)) < 3.0
    rvfs.export(tmp_path / "program", policy, states[0], batch=100)
    program = jax.export.deserialize(bytearray((tmp_path / "program").read_bytes()))
    np.testing.assert_array_equal(program.call(states[:100], masks[:100]), actions[:100])
    assert main(["report", str(tmp_path)]) == main(["evaluate", str(tmp_path), "--steps", "100"]) == 0
    with pytest.raises(ValueError, match="legal="):
        policy(states[0], masks[0])


@pytest.mark.filterwarnings("error")
def test_a_state_that_drifts_is_never_passed_in_silence():
    with pytest.warns(UserWarning, match="drifts away"):
        rvfs.evaluate(KEY, NETWORK, lambda obs: 2, steps=1000)
    rvfs.evaluate(KEY, NETWORK, lambda obs, layer, legal: legal.argmax(), steps=1000)
    with pytest.warns(UserWarning, match="drifts away"):
        result = rvfs.train(
            KEY, rvfs_envs.make("criss-cross", load=1.5), rvfs.Stream(hidden=8), max_steps=10_000
        )
    assert any("drifts away" in said for said in result.warnings)


@dataclasses.dataclass(frozen=True)
class Renewal:
    """Each life pays 1, 2 and 3, and then ends."""

    horizon, num_actions = None, 1

    def init(self, key):
        return jnp.int32(0)

    def step(self, key, state, action):
        return state + 1, state + 1.0

    def observe(self, state):
        return state

    def is_terminal(self, state):
        return state == 3


def test_a_terminal_state_leads_to_a_fresh_start():
    assert rvfs.rollout(KEY, Renewal(), lambda obs: 0, steps=7).rewards.tolist() == [1, 2, 3, 1, 2, 3, 1]
    assert rvfs.evaluate(KEY, Renewal(), lambda obs: 0, 2, steps=400).mean == pytest.approx(2)


@dataclasses.dataclass(frozen=True)
class Admission:
    """An arrival that is let in pays 5, and each job costs 0.25 a step. Letting in up to 3 or 4 is best."""

    horizon, num_actions = None, 2

    def init(self, key):
        return jnp.int32(0)

    def step(self, key, state, action):
        arrives = jax.random.bernoulli(key)
        return jnp.where(
            arrives, state + action, jnp.maximum(state - 1, 0)
        ), 5.0 * arrives * action - state / 4

    def observe(self, state):
        return state


@pytest.mark.parametrize(("room", "least"), [(3, -0.02), (12, 0.4)])
def test_lookahead_leaves_the_best_rule_alone_and_mends_a_poor_one(room, least):
    rule = lambda obs: obs < room  # noqa: E731
    planner = rvfs.lookahead(Admission(), rule, 2000)
    assert rvfs.compare(KEY, Admission(), planner, rule, 8, steps=400).mean > least


def test_continuing_asks_for_no_end():
    shop, rule = rvfs_envs.make("lost-sales", continuing=True), lambda obs: jnp.clip(29 - obs.sum(), 0, 5)
    assert shop.horizon is None and rvfs.evaluate(KEY, shop, rule, steps=2000).mean == pytest.approx(
        -6.9, abs=0.15
    )
    for call, message in (
        (lambda: rvfs_envs.make("lock", continuing=True), "built around its horizon"),
        (lambda: rvfs_envs.make("lost-sales", 5, continuing=True), "no horizon"),
        (lambda: rvfs.train(KEY, shop, rvfs.RVFS(schedule="sweep")), "no end"),
        (
            lambda: rvfs.evaluate(KEY, rvfs_envs.make("lock"), rule, steps=10),
            "steps is for a task with no end",
        ),
    ):
        with pytest.raises(ValueError, match=message):
            call()
