"""`scale`, `max_rounds`, and the report's diagnosis."""

import csv
import dataclasses
import json
import signal

import jax
import numpy as np
import pytest

import rvfs_envs
import rvfs_jax as rvfs
from rvfs_jax.cli import main
from rvfs_jax.report import diagnosis
from rvfs_jax.run.folder import read_runs
from rvfs_jax.studies import exponents
from small_envs import Tree
from toy_algorithm import Bandits, HillClimb

KEY = jax.random.key(0)
MDP = rvfs_envs.make("random-mdp", 3)


def timeless(study):
    return [{name: x for name, x in row.items() if "seconds" not in name} for row in study.rows]


def toy(**options):
    return rvfs.scale(KEY, Bandits(), HillClimb(), **{"over": {"tries": [2, 4, 8]}, "seeds": 2} | options)


def test_a_study_fits_the_exponent_of_its_steps(tmp_path):
    study = toy(run_dir=tmp_path)
    assert [(row["value"], row["seed"], row["simulator_steps"]) for row in study.rows] == [
        (tries, seed, 24 * tries + 24)
        for tries in (2, 4, 8)
        for seed in (0, 1)  # Random play takes 24.
    ]
    assert study.exponents["simulator_steps"]["exponent"] == pytest.approx(np.log(9 / 3) / np.log(4))
    assert json.loads((tmp_path / "study.json").read_text())["rows"] == study.summary()["rows"]
    assert len(list(csv.DictReader((tmp_path / "rows.csv").open()))) == 6
    assert (tmp_path / "scaling.png").read_bytes().startswith(b"\x89PNG")


def test_intervals_cover_the_true_exponent_95_times_in_100():
    rng, covered = np.random.default_rng(0), 0
    for _ in range(1000):
        rows = [{"value": x, "error": x**-0.5 * rng.lognormal(0, 0.3)} for x in (1, 1, 4, 4, 16, 16)]
        fit = exponents.fit(rows, "error")
        covered += fit["low"] < -0.5 < fit["high"]
    assert covered == pytest.approx(950, abs=21)  # three standard errors


def test_a_study_that_was_stopped_resumes_to_the_same_rows(tmp_path):
    def interrupt(progress):
        if (progress.run, progress.simulator_steps) == (3, 48):
            signal.raise_signal(signal.SIGINT)

    half, new = toy(run_dir=tmp_path, progress=interrupt), []
    assert (half.complete, len(half.rows)) == (False, 3)
    with pytest.raises(ValueError, match="another study: max_steps was None"):
        toy(run_dir=tmp_path, resume=True, max_steps=999)
    with pytest.raises(ValueError, match="holds a study"):
        toy(run_dir=tmp_path)
    assert timeless(toy(run_dir=tmp_path, resume=True, callback=new.append)) == timeless(toy())
    assert len(new) == 3


def test_a_point_that_fails_is_a_row_and_the_rest_go_on():
    study = rvfs.scale(KEY, Bandits, HillClimb(), over={"env.prize": [float("nan"), 2.0]}, seeds=1)
    assert [row["status"] for row in study.rows] == ["failed", "converged"]
    assert "non-finite reward" in str(study)


def test_text_stays_text_in_the_csv():
    rows = (dict.fromkeys(toy(seeds=1).rows[0]) | {"value": "=1+1", "return_mean": -2.0},)
    (row,) = csv.DictReader(rvfs.Study("env.name", rows, {}, True).csv().splitlines())
    assert (row["value"], row["return_mean"]) == ("'=1+1", "-2.0")


@pytest.mark.parametrize(
    ("over", "message"),
    [
        ("num_sample=1,2", "Did you mean num_samples?"),
        ("num_samples=4,0", "num_samples must be a whole number of at least 1"),
        ("max_steps=1e4,many", "must be a whole number"),
        ("horizon=3,3", "one twice"),
        ("env.noize=0.1", "Did you mean 'noise'"),
        ("env.noise=0.1,-1", "noise must be between"),
        ("schedule=sweep,steam", "'stream'"),
        ("max_steps", "NAME=A,B,C"),
    ],
)
def test_a_bad_name_or_value_is_refused_before_anything_runs(over, message, tmp_path, capsys):
    assert main(["scale", "lock", "--over", over, "--out", str(tmp_path / "study")]) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "study").exists()


def test_the_error_of_a_backup_falls_as_the_root_of_its_draws(capsys):
    flags = "random-mdp --horizon 3 --over num_samples=16,256 --max-rounds 1 --seeds 6 --json --quiet"
    assert main(["scale", *flags.split(), "--key-kind", "threefry2x32"]) == 0
    study = json.loads(capsys.readouterr().out)
    fit = study["exponents"]["backup_error"]
    assert -0.7 < fit["low"] < fit["theory"] == -0.5 < fit["high"] < -0.3
    assert study["over"] == "num_samples" and {row["rounds"] for row in study["rows"]} == {1}


def test_max_rounds_ends_a_run_and_a_count_that_is_cut_brings_a_warning():
    with pytest.warns(UserWarning, match="num_samples=4096 was cut to .*Raise max_steps"):
        result = rvfs.train(
            KEY, MDP, rvfs.RVFS(num_samples=4096, epsilon=1e-5, max_rounds=1), max_steps=20_000
        )
    assert len(result.rounds) == 1
    result = rvfs.train(KEY, Tree(), rvfs.RVFS(core_size=10, max_rounds=2))
    assert (result.status, len(result.rounds)) == ("round_limit", 2)


@pytest.mark.parametrize("transform", [jax.jit, jax.vmap, lambda f: jax.jit(lambda _: f(KEY))])
def test_train_under_a_transformation_points_to_the_learner(transform):
    with pytest.raises(ValueError, match=r"rvfs\.learner"):
        transform(lambda key: rvfs.train(key, MDP))(jax.random.split(KEY, 1))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("env", "algorithm", "cause"),
    [
        (rvfs_envs.make("deep-sea", 8), rvfs.RVFS(core_size=3, max_rounds=1), "core set is full"),
        (MDP, rvfs.RVFS(num_samples=1, max_rounds=1), "Too few draws"),
        (
            rvfs_envs.make("lock", 4),
            rvfs.RVFS(rvfs.values.Linear(), clone_episodes=2, max_rounds=1),
            "clone is well below",
        ),
    ],
    ids=["core", "draws", "clone"],
)
def test_the_report_names_the_cause_and_its_advice_fixes_it(env, algorithm, cause, tmp_path, capsys):
    target = 0.99 * env.optimal_return
    poor = rvfs.train(KEY, env, algorithm, run_dir=tmp_path)
    assert poor.score.mean < target
    assert main(["report", str(tmp_path)]) == 0
    assert cause in (tmp_path / "report" / "report.html").read_text().rpartition("<h2>")[2]
    advice = diagnosis.advise(read_runs(tmp_path)[0])
    mended = rvfs.train(KEY, env, dataclasses.replace(algorithm, **{advice.setting: advice.value}))
    assert rvfs.evaluate(KEY, env, mended.policy, 20_000).mean > target


def test_a_row_that_met_a_full_disk_is_written_again(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="lacks part of this study"):
        patch.setattr("rvfs_jax.run.storage.write_whole", full)
        fills = lambda row: row["seed"] and patch.setattr("rvfs_jax.studies.folder.write_whole", full)  # noqa: E731
        study = toy(run_dir=tmp_path, callback=fills)
    assert len(study.rows) == 6 and study.run_dir is None and not list(tmp_path.glob("**/policy.safetensors"))
    assert toy(run_dir=tmp_path, resume=True).run_dir == tmp_path
    assert len(list(tmp_path.glob("**/policy.safetensors"))) == 6


def test_a_resume_with_fewer_values_loses_no_row(tmp_path):
    toy(run_dir=tmp_path)
    before = (tmp_path / "rows.csv").read_text(), json.loads((tmp_path / "study.json").read_text())
    assert len(toy(run_dir=tmp_path, resume=True, over={"tries": [4]}, seeds=1).rows) == 1
    assert before == ((tmp_path / "rows.csv").read_text(), json.loads((tmp_path / "study.json").read_text()))


@pytest.mark.parametrize(
    ("over", "said"),
    [
        ("env.noise=0.1,1e999", "finite number"),
        ("env.noise=(1,2),(3,4)", "not tuples"),
        ("memory", "every run failed"),
    ],
)
def test_the_command_fails_where_the_study_does(over, said, capsys):
    flags = ["--over", over] if "=" in over else ["--over", "max_steps=1e4", "--memory-gib", "1e-9"]
    assert main(["scale", "lock", "--horizon", "2", "--seeds", "1", "--quiet", *flags]) != 0
    assert said in capsys.readouterr().err


def test_an_infinite_value_is_stored_plotted_and_resumed(tmp_path):
    def capped(cap):
        return Bandits(prize=min(cap, 2.0))

    options = {"over": {"env.cap": [1.0, float("inf")]}, "seeds": 1, "run_dir": tmp_path, "resume": True}
    first, again = (rvfs.scale(KEY, capped, HillClimb(), **options) for _ in range(2))
    assert [row["value"] for row in first.rows] == [1.0, "inf"] and again.rows == first.rows
