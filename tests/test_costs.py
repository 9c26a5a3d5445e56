"""Costs are scored, and limits on them are kept, against exact constrained optima."""

import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rvfs_envs
import rvfs_jax as rvfs
from plant_tasks import Chain, Engine, Shortcut, Tap
from rvfs_jax import cli
from rvfs_jax.driver import calibration, constraints
from rvfs_jax.ledger import Ledger

KEY = jax.random.key(0)
SHORT = {"max_steps": 100_000, "limits": {"fines": 3}}


def steady(power):
    return lambda obs, layer=None, legal=None: jnp.array([power])


def first(count):
    return lambda obs, layer, legal=None: layer < count


def test_a_cost_is_summed_over_an_episode_with_its_error():
    score = rvfs.evaluate(KEY, Shortcut(0.3), first(10), 4000)
    fines = score.costs["fines"]
    assert fines.stderr == pytest.approx((10 * 0.3 * 0.7 / 4000) ** 0.5, rel=0.05)
    assert abs(fines.mean - 3) < 4 * fines.stderr
    assert rvfs.compare(KEY, Engine(), steady(1.0), steady(0.5), 50).costs["wear"][:2] == (7.5, 0)
    windowed = rvfs_envs.with_history(Engine(), 2)
    assert rvfs.evaluate(KEY, windowed, steady(1.0), 2).costs["wear"].mean == 10


def test_with_no_end_a_cost_is_the_mean_of_a_step():
    score = rvfs.evaluate(KEY, Engine(None), steady(0.3), 2, steps=200_000)
    assert score.costs["wear"].mean == pytest.approx(0.09, rel=1e-6)


def test_nothing_is_charged_after_an_episode_ends():
    class Ending(Shortcut):
        def is_terminal(self, fined):
            return fined > 0

    assert rvfs.evaluate(KEY, Ending(), first(10), 2).costs["fines"].mean == 1


@pytest.mark.parametrize("costs", [np.arange(3), lambda self, state: 1])
def test_a_member_that_means_something_else_is_left_alone(costs):
    env = type("Other", (Shortcut,), {"costs": costs})()
    assert rvfs.evaluate(KEY, env, first(4), 2)[:1] == (4,)
    with pytest.raises(ValueError, match=r"no costs to limit|never called"):
        rvfs.train(KEY, env, **SHORT)


@pytest.mark.parametrize(
    ("costs", "said"),
    [
        (lambda *_: 1.0, "dict of scalars"),
        (lambda *_: {"a": jnp.ones(2)}, "dict of scalars"),
        (lambda *_: {"a": jnp.nan}, "non-finite 'a'"),
    ],
)
def test_broken_costs_are_named(costs, said):
    env = type("Broken", (Shortcut,), {"costs": costs})()
    for use in (rvfs.check_env, lambda env: rvfs.evaluate(KEY, env, first(1), 2)):
        with pytest.raises(ValueError, match=said):
            use(env)


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ({"limits": {"fine": 3}}, "no cost 'fine'. Limit one of 'fines'"),
        ({"limits": {"fines": float("nan")}}, "one finite number"),
        ({"limits": {"fines": "3"}}, "one finite number"),
        ({"limits": 3}, "must be a dict"),
        ({"limits": {"fines": 3}, "algorithm": rvfs.RVFS(schedule="sweep")}, "Only the stream"),
    ],
)
def test_bad_limits_leave_no_folder(arguments, said, tmp_path):
    with pytest.raises(ValueError, match=said):
        rvfs.train(KEY, Shortcut(), run_dir=tmp_path / "run", **arguments)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(("env", "share"), [(Engine(), 0.94), (Engine(None), 0.86)])
def test_it_nears_the_constrained_optimum_from_inside(env, share):
    """With no end a test has 6 runs, and the last may aim a fifth inside the limit."""
    wear = 0.2 * (env.horizon or 1)
    result = rvfs.train(KEY, env, max_steps=300_000, limits={"wear": wear})
    score = result.score
    assert result.within_limits and result.planner is None and result.simulator_steps <= 300_000
    assert score.costs["wear"].mean < wear + 2 * score.costs["wear"].stderr
    assert score.mean > share * env.optimum(wear) and not result.warnings


def test_a_real_action_comes_up_to_its_limit_where_return_and_cost_are_one():
    assert 11.9 < rvfs.train(KEY, Tap(), max_steps=100_000, limits={"water": 12}).score.mean <= 12.0001


def test_two_limits_are_kept_together():
    env, limits = Chain(), {"noise": 5.1, "heat": 5.0}
    returns = []
    for seed in range(3):
        result = rvfs.train(jax.random.key(seed), env, max_steps=300_000, limits=limits)
        score = rvfs.evaluate(KEY, env, result.policy, 20_000)
        assert result.within_limits
        assert all(cost.mean < limits[name] + 3 * cost.stderr for name, cost in score.costs.items())
        returns.append(score.mean)
    # Its costs move in steps, so one seed may stop a long one short.
    assert 0.89 * env.optimum(limits) < np.median(returns) < env.optimum(limits)


class Toll(Shortcut):
    """The first shortcut is five times as long as the others."""

    def init(self, key):
        return jnp.float32(0), jnp.float32(5)

    def step(self, key, state, action):
        length = action * state[1]
        return (length, jnp.float32(1)), length

    def costs(self, state, action, after):
        return {"fines": after[0]}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Cautious:
    """It takes each shortcut at which its caution is under 0.1."""

    params: dict

    def __call__(self, obs, layer, legal=None):
        return (self.params["caution"] + self.params["tilt"] * layer / 10 < 0.1)[0].astype(jnp.int32)


@pytest.mark.parametrize("limit", [8, 4])
def test_a_limit_within_a_jump_of_the_costs_is_met_from_the_side_that_can(limit):
    """Caution alone gives 0 or 14. To reach 8 takes the first shortcut, and to stay at 4 rules it out."""
    policy = Cautious({"caution": jnp.zeros(1), "tilt": jnp.zeros(1)})
    sim = rvfs.Simulator.of(Toll())
    tested = calibration.calibrate(Ledger(KEY, 10**6), sim, policy, None, {"fines": limit}, 400, False)
    assert tested.is_within and tested.score.mean == limit


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Throttled:
    params: dict

    def __call__(self, price, layer=None, legal=None):
        return price * jnp.exp(-self.params["caution"])


def test_a_limit_that_can_be_kept_is_kept_though_two_episodes_misjudge_the_noise():
    policy = Throttled({"caution": jnp.zeros(1), "tilt": jnp.zeros(1)})
    sim = rvfs.Simulator.of(Engine(None))
    for key in jax.random.split(KEY, 30):
        tested = calibration.calibrate(Ledger(key, 10**6), sim, policy, None, {"wear": 0.2}, 30, False)
        assert tested.is_within


def test_a_limit_is_met_exactly_where_no_price_would_give_it(tmp_path):
    """A resume neither changes the limit nor loses the policy that kept it."""
    result = rvfs.train(KEY, Shortcut(), run_dir=tmp_path, **SHORT)
    assert (result.score.mean, result.score.costs["fines"].mean, result.within_limits) == (3, 3, True)
    assert result.rounds[-1]["costs"]["fines"]["mean"] == 3 and result.rounds[-1]["multipliers"]["fines"] > 0
    assert rvfs.evaluate(KEY, Shortcut(), rvfs.load(tmp_path), 2).mean == 3
    with pytest.raises(ValueError, match="limits was"):
        rvfs.train(KEY, Shortcut(), run_dir=tmp_path, resume=True, max_steps=100_000, limits={"fines": 4})
    for steps in (100_000, 104_000):
        again = rvfs.train(KEY, Shortcut(), run_dir=tmp_path, resume=True, **SHORT | {"max_steps": steps})
        assert (again.score.mean, again.within_limits) == (3, True)


@pytest.mark.parametrize(("taken", "improved"), [(1, True), (3, False), (10, True)])
def test_a_gain_counts_only_within_the_limits(taken, improved):
    result = rvfs.train(KEY, Shortcut(), baseline=first(taken), **SHORT)
    assert (result.improved, result.within_limits, result.score.mean) == (improved, True, 3)
    assert result.baseline_score.costs["fines"].mean == taken
    assert ("the baseline was not shown to" in result.message) == (taken > 3)


def test_a_limit_that_cannot_be_kept_is_said_first(tmp_path, capsys):
    task = f"{Engine.step.__code__.co_filename}:Engine"
    words = ["train", task, "--limit", "hours=5", "--max-steps", "2e4", "--out", str(tmp_path), "--quiet"]
    assert cli.main(words) == 0
    lines = capsys.readouterr().out.splitlines()
    assert constraints.NONE_KEPT in lines[0] and "least cost reached is hours 10 " in lines[0]
    assert any(line.startswith("cost hours") and line.endswith("(limit 5)") for line in lines)
    stored = json.loads((tmp_path / "result.json").read_text())
    assert stored["within_limits"] is False and stored["message"].startswith(constraints.NONE_KEPT)
    assert cli.main(["report", str(tmp_path)]) == cli.main(["evaluate", str(tmp_path)]) == 0
    assert "cost wear" in capsys.readouterr().out and (tmp_path / "report" / "report-costs.png").exists()
    page = (tmp_path / "report" / "report.html").read_text()
    assert page.index(constraints.NONE_KEPT) < page.index("<table>") and "Cost: wear" in page
