"""The files that earlier releases wrote must still open. `tests/data/regenerate.py` writes them."""

import json
import shutil

import jax
import numpy as np
import pytest

import rvfs_envs
import rvfs_jax as rvfs
from data import regenerate
from rvfs_jax.adaptation import stream
from rvfs_jax.run import folder, storage


@pytest.mark.parametrize("version", range(1, storage.VERSION + 1))
@pytest.mark.parametrize("name", [*regenerate.FAMILIES, "mixture"])
def test_a_stored_policy_still_acts_the_same(version, name):
    policy = rvfs.load(
        regenerate.HERE / f"policy-v{version}" / f"{name}.safetensors", like=regenerate.DECODERS
    )
    if name == "mixture":
        assert policy.weights.tolist() == [0.75, 0.25]
        policy = policy.member(0)
    actions = [jax.vmap(policy, (0, None))(regenerate.OBSERVATIONS, layer) for layer in range(2)]
    np.testing.assert_array_equal(actions, regenerate.ACTIONS)


@pytest.mark.parametrize("version", range(1, storage.VERSION + 1))
def test_a_stored_network_of_the_stream_still_acts_the_same(version):
    path = regenerate.HERE / f"action-values-v{version}"
    assert regenerate.mixed_actions(rvfs.load(path)) == json.loads((path / "actions.json").read_text())


def resumed(name, train, tmp_path):
    if jax.config.read("jax_enable_x64"):
        pytest.skip("the samples are 32-bit runs")
    path = shutil.copytree(regenerate.HERE / name, tmp_path / "run")
    (stored,) = folder.read_runs(path)
    # The format is on trial here, so changes to how the environment is written must not count.
    record = {**stored.record, "versions": {**stored.record["versions"], "jax": "another"}}
    (path / folder.RECORD).write_text(json.dumps(record))
    reports = []
    result = train(path, reports.append)
    assert reports[0].simulator_steps >= stored.result["simulator_steps"] and reports[0].phase != "pilot"
    return result


@pytest.mark.filterwarnings("ignore:.*was started under other")
@pytest.mark.parametrize("version", range(1, folder.VERSION + 1))
def test_a_stored_run_still_resumes(tmp_path, version):
    result = resumed(f"run-v{version}", regenerate.train_sample, tmp_path)
    assert result.status == "converged"
    assert result.score.mean == pytest.approx(rvfs_envs.make("deep-sea", 3).optimal_return, abs=1e-5)


@pytest.mark.filterwarnings("ignore:.*was started under other")
@pytest.mark.parametrize("schema", range(1, stream.SCHEMA + 1))
def test_a_stored_run_of_the_stream_still_resumes(tmp_path, schema):
    result = resumed(f"stream-run-v{schema}", regenerate.stream_sample, tmp_path)
    assert (result.schedule, result.status) == ("stream", "step_budget")
    assert result.score.mean > 3.844 - 2 * result.score.stderr  # the option's value without early exercise
