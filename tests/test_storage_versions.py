"""The files that earlier releases wrote must still open. `tests/data/regenerate.py` writes them."""

import json
import shutil

import jax
import numpy as np
import pytest

import rvfs_envs
import rvfs_jax as rvfs
from data import regenerate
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


@pytest.mark.filterwarnings("ignore:.*was started under other")
@pytest.mark.skipif(jax.config.read("jax_enable_x64"), reason="the sample is a 32-bit run")
@pytest.mark.parametrize("version", range(1, folder.VERSION + 1))
def test_a_stored_run_still_resumes(tmp_path, version):
    path = shutil.copytree(regenerate.HERE / f"run-v{version}", tmp_path / "run")
    (stored,) = folder.read_runs(path)
    # The format is on trial here, so changes to how the environment is written must not count.
    record = {**stored.record, "versions": {**stored.record["versions"], "jax": "another"}}
    (path / folder.RECORD).write_text(json.dumps(record))
    reports = []
    result = regenerate.train_sample(path, reports.append)
    assert reports[0].simulator_steps >= stored.result["simulator_steps"] and reports[0].phase != "pilot"
    assert result.status == "converged"
    assert result.score.mean == pytest.approx(rvfs_envs.make("deep-sea", 3).optimal_return, abs=1e-5)
