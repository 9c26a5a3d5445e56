"""Every run knows how random play does, has a curve to show, and learns at any scale."""

import dataclasses
import json
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rvfs_envs
import rvfs_jax as rvfs
import scales
from rvfs_jax.cli import main
from rvfs_jax.driver import chance
from rvfs_jax.learners.stream.pooling import Devices
from rvfs_jax.learners.stream.units import Moments

KEY, NARROW = jax.random.key(0), rvfs.Stream(search=False, hidden=32)


@dataclasses.dataclass(frozen=True)
class Blind:
    """The action that names a hidden coin pays 1, so every policy gets half."""

    horizon: int = 4
    num_actions = 2

    def init(self, key):
        return jax.random.bernoulli(key)

    def step(self, key, state, action):
        return self.init(key), action == state

    def observe(self, state):
        return jnp.zeros(1)


def test_a_run_level_with_random_play_says_so_first(tmp_path, capsys):
    out = str(tmp_path / "run")
    with warnings.catch_warnings(action="ignore"):
        flags = ["--schedule", "stream", "--max-steps", "2e4", "--out", out, "--quiet"]
        assert main(["train", f"{__file__}:Blind", *flags]) == 0
    assert capsys.readouterr().out.split(None, 1)[1].startswith("The policy is no better than random play")
    result = json.loads((tmp_path / "run/result.json").read_text())
    assert result["message"].startswith(result["warnings"][0]) and chance.REMEDY in result["warnings"][0]
    assert abs(result["random_return_mean"] - 2) < 4 * result["random_return_stderr"]
    assert result["steps_by_phase"]["random"] == 4 * result["random_episodes"] <= 0.1 * 2e4
    assert main(["report", out]) == 0
    assert "run: The policy is no better than random play" in capsys.readouterr().err
    page = (tmp_path / "run/report/report.html").read_text()
    assert 0 < page.index("no better than random play") < page.index("<table>")


def test_the_verdict():
    random = rvfs.Score(-10.0, 1.0, 64)
    said = [chance.verdict(rvfs.Score(mean, 0.0, 64), random) for mean in (-170, -10, -9, -7)]
    assert "is worse than random play: it returns -170 +/- 0 against -10 +/- 1" in said[0]
    assert "is no better than random play:" in said[1] and "as far as" in said[2] and said[3] is None


def test_a_run_that_learns_is_not_warned():
    result = rvfs.train(KEY, rvfs_envs.make("deep-sea", 8))
    assert not result.warnings and result.random_score.mean < 0.5 and result.steps_by_phase["random"] == 64


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("setting", "points"), [(None, 10), (12, 12)])
def test_a_long_horizon_still_has_its_curve(setting, points):
    result = rvfs.train(KEY, Blind(1000), rvfs.Stream(search=False, curve_points=setting), max_steps=120_000)
    assert len({row["simulator_steps"] for row in result.rounds}) == points
    (shared,) = {row["episodes"] for row in result.rounds}
    at_the_last = result.steps_by_phase["score"] // 1000 - (points - 1) * shared
    assert at_the_last >= 8 and result.simulator_steps <= 120_000


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", [name for name in (*scales.CASES, "ids") if "rare" not in name])
def test_the_stream_learns_at_any_scale(name):
    """At a third of the benchmark's steps. Chance gets 2.5, and with one action given up the most is 7.5."""
    env, judge = scales.case(name)
    result = rvfs.train(KEY, env, NARROW, max_steps=100_000)
    assert rvfs.evaluate(KEY, judge, result.policy).mean > 8.8


@pytest.mark.filterwarnings("ignore")
def test_a_rare_large_loss_is_still_avoided():
    """The risky action pays 2 more, and costs 10 on average. Taken where it is right, it leaves -10.

    Blind play that avoids it gets 2.5. Seeds return 5.8 with a deviation of 0.9, and a processor's rounding
    changes a run as much as a seed does. At a third of these steps, one seed in eight is still below 0.
    """
    env, judge = scales.case("rare-loss")
    results = [rvfs.train(jax.random.key(seed), env, NARROW, max_steps=300_000) for seed in range(2)]
    assert np.mean([rvfs.evaluate(KEY, judge, x.policy).mean for x in results]) > 2.5


def test_a_loss_is_cut_until_it_strikes_a_favoured_action():
    surprises, every = jnp.array([1.0] * 99 + [-1e4]), jnp.ones(100, bool)
    moments, cut = Moments.zeros()._replace(batches=1.0).bound(surprises, jnp.ones(100), every, Devices())
    assert cut[-1] == pytest.approx(-30, rel=0.01)
    for expected in (-3000, -1e4):
        moments, cut = moments.bound(surprises, jnp.full(100, 2.0), every, Devices())
        assert cut[-1] == pytest.approx(expected, rel=0.01)


def test_weights_that_stop_being_finite_are_undone_and_reported():
    with pytest.warns(UserWarning) as caught:
        env = scales.wheel(scale=3e38)
        result = rvfs.train(KEY, env, NARROW, max_steps=100_000)
    assert any("stopped being finite" in str(x.message) for x in caught)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(result.policy.params["weights"]))
