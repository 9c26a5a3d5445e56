"""Each study's quick mode. Figures that do not depend on the clock are checked too."""

import csv
import importlib

import jax
import jax.numpy as jnp
import pytest

import rvfs_jax as rvfs

pytestmark = pytest.mark.benchmarks


def run(name, folder, *flags):
    code = importlib.import_module(name).main(["--quick", "--out", str(folder), *flags])
    (table,) = folder.glob("*.csv")
    assert not code
    return list(csv.DictReader(table.read_text("utf-8").splitlines()))


def test_tables(tmp_path):
    assert [row["met"] for row in run("tables", tmp_path)] == ["True", "True"]


def test_paper_table(capsys):
    importlib.import_module("paper_table").main(["--quick"])
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines() if "RVFS-exo.bc" in line]
    assert float(rows[0][2].split()[0]) >= 0.95


@pytest.mark.parametrize(
    ("name", "part", "column", "plots"),
    [
        ("speed", "host", "ratio", 0),
        ("speed", "kernels", "rate", 1),
        ("speed", "rate", "bare_rate", 0),
        ("speed", "tenfold", "seconds", 0),
        ("speed", "devices", "return", 0),
        ("speed", "seeds", "ratio", 0),
        ("speed", "many", "return", 0),
        ("widths", "exact", "found", 1),
        ("widths", "runs", "steps", 0),
    ],
)
def test_a_study_writes_its_table_and_plot(name, part, column, plots, tmp_path):
    rows = run(name, tmp_path, "--only", part)
    assert rows and all(float(row[column]) > 0 for row in rows)
    assert len(list(tmp_path.glob("*.png"))) == plots


def test_a_new_process_has_a_memory_peak_of_its_own():
    study, held = importlib.import_module("study"), b"x" * 2**29
    (fresh,) = study.in_new_processes(eval, [("__import__('study').peak_gib()",)])
    assert 0 < fresh < study.peak_gib() - len(held) / 2**31


def test_planning(capsys):
    importlib.import_module("planning").main(["--quick"])
    rows = [line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines()]
    gains = {row[1]: [float(x) for x in row[3].split(" ± ")] for row in rows}
    assert list(gains) == ["rule", "RVFS"]
    assert all(error > 0 and gain > -3 * error for gain, error in gains.values())


def test_scaling(tmp_path):
    assert importlib.import_module("scaling").main(["--quick", "--out", str(tmp_path)]) == 0
    rows = csv.DictReader((tmp_path / "scaling-quick-budget" / "rows.csv").read_text().splitlines())
    assert [float(row["error"]) for row in rows] == pytest.approx([0, 0], abs=1e-6)


def test_ablations(tmp_path):
    effects = {row["rule"]: row["effect"] for row in run("ablations", tmp_path)}
    assert effects.pop("audit") == "better" and not any(effects.values())


def test_a_changed_constant_reaches_the_compiled_run(tmp_path):
    usual, slower = (float(row["return"]) for row in run("constants", tmp_path))
    assert usual != slower


def test_a_profiler_trace_is_written(tmp_path):
    run("speed", tmp_path, "--only", "tenfold", "--trace", str(tmp_path / "trace"))
    assert list(tmp_path.glob("trace/**/*.xplane.pb"))


def test_peers(tmp_path):
    pytest.importorskip("mctx")
    peers = importlib.import_module("peers")
    methods = ["rvfs-jax", "PQN", "PPO", "MuZero", "search", "search-told"]
    peers.main(["--quick", "--out", str(tmp_path), "--methods", *methods])
    rows = {row["method"]: row for row in peers.stored(tmp_path / "peers.jsonl")}
    assert list(rows) == methods and (tmp_path / "peers.png").exists()
    assert all(0 < rows[name]["steps"] <= 5000 for name in methods[:3])
    # Two layers of two actions: with the state or a tree the lock opens, and a table of noise only guesses.
    assert rows["search-told"]["return"] == rows["MuZero"]["return"] == 1
    assert rows["search"]["return"] < 0.9


def test_the_gpu_command_counts_the_calls_of_both(tmp_path):
    ours, ppo = run("gpu", tmp_path)
    assert int(ppo["calls"]) == int(ppo["steps"]) // 64 and 0 < int(ours["calls"]) < int(ours["steps"]) / 16


def test_scales(capsys):
    importlib.import_module("scales").main(["--quick"])
    assert float(capsys.readouterr().out.splitlines()[-1].split(" | ")[2].strip(" |")) > 5


def test_a_peer_with_memory_recalls_what_it_no_longer_sees():
    peers = importlib.import_module("no_resets")

    class Cue:
        """A coin shows at the first step, and naming it at the second pays 1."""

        horizon = num_actions = 2

        def init(self, key):
            return 1.0 * jax.random.bernoulli(key), jnp.array(True)

        def step(self, key, state, action):
            return (state[0], jnp.array(False)), ~state[1] & (action == state[0])

        def observe(self, state):
            return (2 * state[0][None] - 1) * state[1]

    env, key = Cue(), jax.random.key(0)
    settings = peers.Settings(32, 8, 2, 2, 1e-2, 0.95, (16,), standardise=True, memory=8)
    greedy = peers.ppo(env, 10_000, settings)(key)[0][0]
    assert rvfs.evaluate(key, env, greedy).mean == 1


def test_plants(tmp_path):
    (row,) = run("plants", tmp_path, "--only", "days")
    assert float(row["low"]) < float(row["held_out"]) < float(row["high"])


def test_verdicts(capsys):
    importlib.import_module("verdicts").main(["--quick"])
    assert capsys.readouterr().out.splitlines()[-1] == "| bet | 100,000 | 1 | 0 |"
