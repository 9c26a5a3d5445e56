"""The files that earlier releases wrote must still open. The scripts in `tests/data` wrote them."""

import dataclasses
import json
import shutil
import signal

import chex
import jax
import numpy as np
import pytest

import rvfs_envs
import rvfs_jax as rvfs
from data import regenerate, released, released_v2
from rvfs_jax.compat import networks
from rvfs_jax.learners.stream import period
from rvfs_jax.run import checkpoints, folder

KEY = jax.random.key(0)
pytestmark = pytest.mark.filterwarnings("ignore:.*was started under other")


@pytest.mark.parametrize("name", [*regenerate.FAMILIES, "mixture"])
def test_a_stored_policy_still_acts_the_same(name):
    policy = rvfs.load(regenerate.HERE / "policy-v1" / f"{name}.safetensors", like=regenerate.DECODERS)
    if name == "mixture":
        assert policy.weights.tolist() == [0.75, 0.25]
        policy = policy.member(0)
    actions = [jax.vmap(policy, (0, None))(regenerate.OBSERVATIONS, layer) for layer in range(2)]
    np.testing.assert_array_equal(actions, regenerate.ACTIONS)


def test_a_stored_rule_keeps_its_keywords_and_asks_for_its_mask():
    policy = rvfs.load(regenerate.HERE / "policy-v6" / "rule.safetensors", like=regenerate.up_to)
    assert [policy(3, 0, np.arange(21) < allowed) for allowed in (21, 5)] == [6, 4]
    with pytest.raises(ValueError, match="legal="):
        policy(3, 0)


@pytest.mark.parametrize("name", ["policy-v7/memory", "policy-v8/mixed"])
def test_a_stored_policy_still_acts_the_same_along_an_episode(name):
    path = regenerate.HERE / name
    found = regenerate.remembered_actions(rvfs.load(path.with_suffix(".safetensors")))
    np.testing.assert_allclose(found, json.loads(path.with_suffix(".json").read_text()), atol=1e-4)


def test_a_stored_policy_still_gives_its_points():
    policy = rvfs.load(regenerate.HERE / "policy-v2" / "points.safetensors")
    actions = jax.vmap(policy, (0, None))(regenerate.OBSERVATIONS, 0)
    np.testing.assert_array_equal(actions[:, 0], 4 * regenerate.ACTIONS[0] - 2)


@pytest.mark.parametrize("name", [*(f"policy-v4/{x}" for x in regenerate.KINDS), "policy-v5/smooth"])
def test_a_stored_policy_of_each_kind_of_action_still_acts_the_same(name):
    path = regenerate.HERE / name
    seen, actions = json.loads(path.with_suffix(".json").read_text())
    policy = rvfs.load(path.with_suffix(".safetensors"))
    np.testing.assert_allclose(jax.vmap(policy, (0, None))(np.array(seen), 0), actions, atol=1e-3)


def test_a_stored_study_still_resumes(tmp_path):
    if jax.config.read("jax_enable_x64"):
        pytest.skip("the samples are 32-bit runs")
    path = shutil.copytree(regenerate.HERE / "study-v1", tmp_path / "study")
    stored = json.loads((path / "study.json").read_text())["rows"]
    assert list(regenerate.study_sample(path, 2).rows[::2]) == stored


@pytest.mark.parametrize("name", ["action-values-v1", "actor-v1"])
def test_a_stored_network_of_the_stream_still_acts_the_same(name):
    path = regenerate.HERE / name
    assert regenerate.mixed_actions(rvfs.load(path)) == json.loads((path / "actions.json").read_text())


def interrupt():
    signal.raise_signal(signal.SIGINT)


def copied(name, tmp_path):
    if jax.config.read("jax_enable_x64"):
        pytest.skip("the samples are 32-bit runs")
    path = shutil.copytree(regenerate.HERE / name, tmp_path / "lr=[0.1]")
    return path, folder.read_runs(path)[0]


def resumed(name, train, tmp_path):
    (path, stored), reports = copied(name, tmp_path), []
    result = train(path, reports.append)
    assert reports[0].simulator_steps >= stored.result["simulator_steps"]
    assert list(result.rounds[: len(stored.rounds)]) == stored.rounds
    assert folder.read_runs(path)[0].record["version"] == folder.VERSION
    return result


@pytest.mark.parametrize("version", range(1, folder.VERSION + 1))
def test_a_stored_run_still_resumes(tmp_path, version):
    result = resumed(f"run-v{version}", regenerate.train_sample, tmp_path)
    assert result.status == "converged"
    assert result.score.mean == pytest.approx(rvfs_envs.make("deep-sea", 3).optimal_return, abs=1e-5)


@pytest.mark.parametrize("schema", range(1, period.VERSION + 1))
def test_a_stored_run_of_the_stream_still_resumes(tmp_path, schema):
    result = resumed(f"stream-run-v{schema}", regenerate.stream_sample, tmp_path)
    assert (result.schedule, result.status) == ("stream", "step_budget")
    assert result.score.mean > 3.844 - 2 * result.score.stderr  # the option's value without early exercise


def test_a_new_actor_prefers_what_the_stored_action_values_did():
    env, old = rvfs_envs.make("put", horizon=3), rvfs.load(regenerate.HERE / "stream-run-v1")
    learner = rvfs.learner(env, rvfs.Stream(), max_steps=16_000)
    new = learner.policy(learner.warm_start(KEY, networks.as_actor(KEY, learner.sim, old)))
    old, new = (dataclasses.replace(x, params=x.params | {"dither": 0.0}) for x in (old, new))
    prices, layers = np.linspace(20, 50, 60, dtype=np.float32), np.arange(60) % 3
    assert set(jax.vmap(old)(prices, layers).tolist()) == {0, 1}
    np.testing.assert_array_equal(jax.vmap(new)(prices, layers), jax.vmap(old)(prices, layers))


def test_a_finished_stream_without_an_actor_is_read_as_it_was_and_takes_a_larger_budget(tmp_path):
    path, stored = copied("stream-run-v1-finished", tmp_path)
    before, result = rvfs.load(path), regenerate.stream_sample(path, False)
    chex.assert_trees_all_equal(result.policy.params, before.params)
    assert result.score.mean == pytest.approx(stored.result["return_mean"], abs=1e-3)
    error = np.hypot(result.planner_score.stderr, stored.result["planner_return_stderr"])
    assert result.planner_score.mean == pytest.approx(stored.result["planner_return_mean"], abs=3 * error)
    result = regenerate.stream_sample(path, False, 32_000)
    assert (
        list(result.rounds[: len(stored.rounds)]) == stored.rounds
        and 29_000 < result.simulator_steps <= 32_000
    )
    assert result.steps_by_phase["pilot"] == stored.result["steps_by_phase"]["pilot"]  # It is not made again.


@pytest.mark.parametrize("name", ["converged", "exo", "out-of-steps"])
def test_a_finished_run_of_the_release_gives_back_its_policy(tmp_path, name):
    path, stored = copied(f"runs-v1/{name}", tmp_path)
    result, saved = released.train(name, path), rvfs.load(path, like=released.RUNS[name][0]()[1])
    assert (result.status, result.simulator_steps) == (
        stored.result["status"],
        stored.result["simulator_steps"],
    )
    chex.assert_trees_all_equal(result.policy.params, saved.params)
    assert result.planner_score.mean == pytest.approx(stored.result["planner_return_mean"], abs=1e-5)
    assert folder.read_runs(path)[0] == stored


@pytest.mark.parametrize("name", ["recursion", "exo-midway", "simgolf"])
def test_an_interrupted_run_of_the_release_goes_on_to_the_optimum(tmp_path, name):
    result = resumed(
        f"runs-v1/{name}", lambda path, seen: released.train(name, path, progress=seen), tmp_path
    )
    env = released.RUNS[name][0]()[0]
    assert result.status == "converged"
    assert rvfs.evaluate(jax.random.key(1), env, result.best_policy).mean == pytest.approx(env.optimal_return)


@pytest.mark.parametrize(("runs", "name"), [(released, "second-round"), (released_v2, "sweep-midway")])
def test_an_unfinished_sweep_keeps_its_best_policy_and_its_history(tmp_path, runs, name):
    path, stored = copied(f"{runs.HERE.name}/{name}", tmp_path)
    before = rvfs.load(path)
    result = runs.train(name, path, progress=lambda _: interrupt())
    chex.assert_trees_all_equal(result.policy.params, before.params)
    result = runs.train(name, path)
    assert list(result.rounds[: len(stored.rounds)]) == stored.rounds
    assert result.simulator_steps > stored.result["simulator_steps"] and len(result.rounds) > len(
        stored.rounds
    )


@pytest.mark.parametrize("name", [name for name, sample in released_v2.RUNS.items() if sample.stop is None])
def test_a_finished_run_of_format_2_is_read_whole(tmp_path, name):
    path, stored = copied(f"runs-v2/{name}", tmp_path)
    result = released_v2.train(name, path)
    summary = result.summary()
    summary["warnings"] = [text for text in summary["warnings"] if "was started under other" not in text]
    for entry in ("status", "message", "steps_by_phase", "values", "schedule", "warnings", "random_episodes"):
        assert summary[entry] == stored.result[entry]
    # The stream's noise is a hash of its readings, so other rounding sends its episodes another way.
    error = 3 * result.score.stderr if result.schedule == "stream" else 1e-3
    assert summary["return_mean"] == pytest.approx(stored.result["return_mean"], abs=error)
    assert result.improved == stored.result.get("improved")
    if result.schedule == "stream":  # Its planner is now `lookahead`, which plays other episodes.
        error = np.hypot(result.score.stderr, result.planner_score.stderr)
        assert result.planner_score.mean > result.score.mean - 3 * error
    else:
        assert summary["planner_return_mean"] == pytest.approx(stored.result["planner_return_mean"], abs=1e-3)
    assert len(result.notes) == len(stored.result["notes"]) and list(result.rounds) == stored.rounds
    for file, policy in ((folder.POLICY, result.policy), (folder.BEST_POLICY, result.best_policy)):
        if (path / file).exists():
            rvfs.save(tmp_path / file, policy)
            assert (tmp_path / file).read_bytes() == (path / file).read_bytes()
    assert folder.read_runs(path)[0] == stored


@pytest.mark.parametrize("name", ["recursion", "exo", "simgolf", "own"])
def test_an_interrupted_run_of_format_2_goes_on_to_the_optimum(tmp_path, name):
    name = f"{name}-midway"
    result = resumed(
        f"runs-v2/{name}", lambda path, seen: released_v2.train(name, path, progress=seen), tmp_path
    )
    env = released_v2.RUNS[name].make()[0]
    assert rvfs.evaluate(KEY, env, result.best_policy).mean == pytest.approx(env.optimal_return)
    if name == "own-midway":  # It has not changed, so it makes no iteration twice.
        assert (result.status, result.steps_by_phase["learner"], len(result.rounds)) == (
            "round_limit",
            160,
            10,
        )
    else:
        assert result.status == "converged"


def test_a_pure_stream_of_format_2_goes_on_from_its_policy(tmp_path):
    name = "pure-stream-midway"
    result = resumed(
        f"runs-v2/{name}", lambda path, seen: released_v2.train(name, path, progress=seen), tmp_path
    )
    assert result.status == "round_limit" and result.score.mean > 3.844 - 2 * result.score.stderr


def test_a_pure_sweep_of_format_2_keeps_its_history_and_its_policy(tmp_path):
    name = "pure-sweep-midway"
    result = resumed(
        f"runs-v2/{name}", lambda path, seen: released_v2.train(name, path, progress=seen), tmp_path
    )
    assert result.status == "round_limit" and result.score.mean == pytest.approx(0.99)


def test_a_learner_that_has_changed_goes_on_from_the_best_policy(tmp_path, monkeypatch):
    path, stored = copied(f"stream-run-v{period.VERSION}", tmp_path)
    before, given, warm_start = rvfs.load(path), [], period.Period.warm_start
    monkeypatch.setattr(period, "VERSION", period.VERSION + 1)
    monkeypatch.setattr(period.Period, "warm_start", lambda *x: given.append(x[2]) or warm_start(*x))
    result = regenerate.stream_sample(path, False)
    chex.assert_trees_all_equal(given[0].params, before.params)
    assert (
        list(result.rounds[: len(stored.rounds)]) == stored.rounds
        and 15_000 < result.simulator_steps <= 16_000
    )


def test_a_run_of_the_release_that_met_its_budget_takes_a_larger_one(tmp_path):
    train = lambda path, seen: released.train("out-of-steps", path, 100_000, seen)  # noqa: E731
    assert resumed("runs-v1/out-of-steps", train, tmp_path).status == "core_full"


def test_a_checkpoint_names_no_class(tmp_path):
    regenerate.write_run(tmp_path, stop=lambda progress: progress.last_round is None)
    regenerate.train_sample(tmp_path, False)
    old, *_ = checkpoints.stored(regenerate.HERE / "run-v1" / folder.CHECKPOINTS)
    paths = [old, *checkpoints.stored(tmp_path / folder.CHECKPOINTS)]
    assert [b'["object",' in checkpoints.read(path).tobytes() for path in paths] == [True, False, False]
