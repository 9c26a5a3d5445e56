"""Scores on data that a run has not seen, and curves that can go in a paper."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rvfs_envs
import rvfs_jax as rvfs
from plant_tasks import Days, Engine, Shortcut, price_table, thresholds
from rvfs_jax import cli
from rvfs_jax.driver import constraints, held_out, scenarios

KEY = jax.random.key(0)
TRAINING, OTHER = Days(price_table(20, 0)), Days(price_table(200, 1))


def buying(obs, layer, legal=None):
    return jnp.ones(1)


def test_each_start_is_played_once_in_its_order():
    score = rvfs.evaluate(KEY, OTHER, buying, starts=OTHER.every_start())
    expected = -(np.asarray(OTHER.prices)[:, :4] + 4).sum(1)
    np.testing.assert_allclose(score.returns, expected, rtol=1e-5)
    assert score.stderr == pytest.approx(expected.std(ddof=1) / 200**0.5, rel=1e-4)
    many = {"day": np.arange(5000) % 200, "hour": np.zeros(5000, int), "charge": np.zeros(5000, int)}
    gain = rvfs.compare(KEY, OTHER, buying, lambda obs, layer, legal=None: 0.0, starts=many)
    np.testing.assert_allclose(gain.returns, np.tile(expected, 25), rtol=1e-5)


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ({"starts": OTHER.start(3)}, "with a leading axis"),
        ({"starts": [OTHER.start(3), OTHER.start(4)]}, "stack a list"),
        ({"starts": OTHER.every_start() | {"day": np.arange(200) / 2}}, r"starts\['day'\] must be whole"),
        ({"starts": OTHER.every_start(), "episodes": 10}, "leave episodes out"),
    ],
)
def test_bad_starts_are_refused(arguments, said):
    with pytest.raises(ValueError, match=said):
        rvfs.evaluate(KEY, OTHER, buying, **arguments)


def test_an_error_across_scenarios_does_not_fall_with_repeats():
    days = np.random.default_rng(0).normal(size=30)
    labels = np.arange(3000) % 30
    assert scenarios.score(days[labels], {}, labels) == pytest.approx(rvfs.Score.of(days))


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    path = tmp_path_factory.mktemp("run")
    policies = []
    given = {"max_steps": 300_000, "baseline": thresholds}
    plain = rvfs.train(KEY, TRAINING, **given)
    held = rvfs.train(
        KEY,
        TRAINING,
        eval_env=OTHER,
        run_dir=path,
        callback=lambda row, policy: policies.append(policy),
        **given,
    )
    return plain, held, policies, path


def test_a_run_on_a_small_table_says_so(runs):
    plain, held, *_ = runs
    assert plain.improved and any("held 20 scenarios" in note for note in plain.notes)
    assert not any("keep repeating" in note for note in held.notes)


def test_the_verdict_is_of_the_held_out_days(runs):
    plain, held, policies, _ = runs
    assert [row["return_mean"] for row in held.rounds] == [row["return_mean"] for row in plain.rounds]
    best = [policy for policy, row in zip(policies, held.rounds, strict=True) if row["best"]][-1]
    truth = rvfs.compare(KEY, OTHER, best, thresholds, starts=OTHER.every_start())
    low, high = held.gain.interval
    assert low < truth.mean < high < plain.gain.mean
    assert held.gain.episodes <= 200 and held.gain.stderr > 0.6 * truth.stderr
    assert not held.improved and held.score.episodes <= 200


def test_the_report_names_the_gap(runs, capsys):
    _, held, _, path = runs
    assert all(row["held_out_return_mean"] != row["return_mean"] for row in held.rounds)
    assert cli.main(["report", str(path)]) == 0
    assert held_out.GAP in capsys.readouterr().err
    with pytest.raises(ValueError, match="eval_env has changed"):
        rvfs.train(KEY, TRAINING, eval_env=TRAINING, run_dir=path, resume=True, baseline=thresholds)


@pytest.mark.parametrize(
    ("other", "said"),
    [(Engine(), "the horizon|action_bounds"), (Shortcut(), "the actions"), (object(), "In eval_env: ")],
)
def test_an_eval_env_that_could_not_take_the_policy_is_refused(other, said):
    with pytest.raises(ValueError, match=said):
        rvfs.train(KEY, TRAINING, eval_env=other)


def test_a_limit_that_breaks_on_held_out_data_is_said_first(tmp_path, capsys):
    task = f"{Shortcut.step.__code__.co_filename}:Shortcut"
    words = ["train", task, "--env-arg", "chance=0.5", "--eval-env-arg", "chance=1.0", "--limit", "fines=3"]
    assert cli.main([*words, "--max-steps", "5e4", "--out", str(tmp_path), "--json", "--quiet"]) == 0
    run = json.loads(capsys.readouterr().out)
    assert run["message"].startswith(constraints.BROKEN_HELD_OUT) and run["within_limits"] is False
    assert cli.main(["evaluate", str(tmp_path), "--json"]) == 0
    again = json.loads(capsys.readouterr().out)
    assert again["costs"]["fines"]["mean"] == run["costs"]["fines"]["mean"] == run["return_mean"] > 3


class Weather:
    """No action matters, so a curve should be flat. Its starts never repeat."""

    horizon, num_actions = 5, 2

    def init(self, key):
        return jax.random.normal(key)

    def step(self, key, climate, action):
        return climate, climate + jax.random.normal(key)

    def observe(self, climate):
        return climate


@pytest.mark.filterwarnings("ignore:The policy is (no better|worse)")
def test_the_points_of_a_curve_share_their_episodes_and_a_wide_batch_gets_a_note():
    result = rvfs.train(KEY, Weather(), rvfs.Stream(num_envs=512, search=False), max_steps=100_000)
    assert len(result.rounds) > 5 and len({row["return_mean"] for row in result.rounds}) == 1
    assert result.rounds[0]["return_stderr"] > 0.3
    assert sum("num_envs=512" in note for note in result.notes) == 1
    assert not any("keep repeating" in note for note in result.notes)


def test_a_window_keeps_the_held_out_form():
    class Split(Engine):
        def for_evaluation(self):
            return Engine(horizon=4)

    env = rvfs_envs.with_history(Split(), 2)
    result = rvfs.train(KEY, env, rvfs.Stream(search=False, hidden=8), max_steps=10_000, limits={"hours": 10})
    assert (result.score.costs["hours"].mean, result.training_score.costs["hours"].mean) == (4, 10)


def test_a_callback_keeps_its_defaults_and_a_wrong_one_is_refused_at_once():
    seen = []
    env = rvfs_envs.make("deep-sea", 3)
    rvfs.train(KEY, env, callback=lambda row, policy="mine": seen.append(policy))
    assert set(seen) == {"mine"}
    with pytest.raises(ValueError, match=r"\(row\) or \(row, policy\)"):
        rvfs.train(KEY, env, callback=lambda row, policy, more: None)
