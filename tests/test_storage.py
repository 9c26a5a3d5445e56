"""Policy files and exported programs."""

import dataclasses
import importlib
import json
import pkgutil
import subprocess
import sys
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

from rvfs_jax import policies
from rvfs_jax.actions import Actions
from rvfs_jax.learners.exo.settings import RVFSExo
from rvfs_jax.learners.settings import RVFS
from rvfs_jax.learners.simgolf.settings import SimGolf
from rvfs_jax.members import Stacked
from rvfs_jax.policies.base import Constant, Examples, Policy
from rvfs_jax.policies.decoder import DecoderPolicies
from rvfs_jax.policies.finite import FinitePolicies, GreedyMembers
from rvfs_jax.policies.linear import Linear
from rvfs_jax.policies.mixture import Mixture
from rvfs_jax.policies.nearest import Nearest
from rvfs_jax.policies.planner import Planner
from rvfs_jax.pytrees import Bundle, stack
from rvfs_jax.run import storage
from rvfs_jax.run.exporting import export
from rvfs_jax.run.storage import load, save
from rvfs_jax.values.decoder import Decoder
from rvfs_jax.values.linear import Linear as LinearValues

SPEC = (((), "int32"), ((2,), "float32"))
RNG = np.random.default_rng(0)
OBSERVATIONS = {
    "door": np.arange(16, dtype=np.int32) % 2,
    "place": RNG.normal(size=(16, 2)).astype(np.float32),
}
ONE = jax.tree.map(lambda x: x[0], OBSERVATIONS)
DECODERS = [lambda obs: obs["door"], lambda obs: obs["place"][0] > 0]


def squares(obs):
    return obs["place"] ** 2 + obs["door"]


def fitted(family):
    """A policy of two layers and three actions whose choice depends on the observation."""
    scores = np.eye(3, dtype=np.float32)[OBSERVATIONS["door"] + (OBSERVATIONS["place"][:, 0] > 0)]

    @jax.jit
    def fit(scores):
        features = jax.vmap(family.features)(OBSERVATIONS)
        return family.fit(jax.random.key(0), Examples(features, scores, jnp.ones((16, 3), bool)))

    return Policy(Bundle(family), stack([fit(scores), fit(scores[:, ::-1])]), 2, 3, SPEC)


def actions(policy):
    return np.array([jax.vmap(policy, (0, None))(OBSERVATIONS, layer) for layer in range(2)])


def constant(table):
    return Policy(Bundle(Constant()), jnp.asarray(table), 2, 3, SPEC)


class OwnClass:
    def features(self, observation):
        return observation["place"]

    def fit(self, key, examples, previous=None):
        return [(examples.features.T @ examples.scores).astype(jnp.bfloat16), None]

    def scores(self, params, features):
        return features @ params[0]


@pytest.mark.parametrize("family", [Linear(), Nearest(neighbours=2)])
def test_a_built_in_policy_needs_only_its_file(tmp_path, family):
    policy = fitted(family)
    save(tmp_path / "new" / "policy", policy)
    again = load(str(tmp_path / "new" / "policy"))
    assert again.family.value == family
    assert len(np.unique(actions(policy))) > 1
    np.testing.assert_array_equal(actions(again), actions(policy))


@pytest.mark.parametrize(
    ("family", "likes"),
    [
        (Linear(squares), [squares, LinearValues(squares), RVFS(values=LinearValues(features=squares))]),
        (DecoderPolicies(DECODERS, 2), [DECODERS, Decoder(DECODERS, 2), RVFSExo(DECODERS, 2)]),
        (DecoderPolicies(DECODERS, 2), [SimGolf.from_decoders(DECODERS, 2)]),
        (FinitePolicies(DECODERS), [DECODERS]),
        (OwnClass(), [RVFS(policies=OwnClass())]),
    ],
)
def test_the_callers_code_comes_from_like(tmp_path, family, likes):
    policy = fitted(family)
    save(tmp_path / "policy", policy)
    for wrong in (None, RVFS()):
        with pytest.raises(ValueError, match=r"holds your own.*like="):
            load(tmp_path / "policy", like=wrong)
    for like in (policy, family, *likes):
        np.testing.assert_array_equal(actions(load(tmp_path / "policy", like=like)), actions(policy))


def test_another_number_of_decoders_is_refused(tmp_path):
    save(tmp_path / "policy", fitted(DecoderPolicies(DECODERS, 2)))
    with pytest.raises(ValueError, match="2 decoders"):
        load(tmp_path / "policy", like=DECODERS[:1])


def test_a_mixture_keeps_its_members_and_weights(tmp_path):
    q_class = Stacked(lambda q, obs, layer: q[obs["door"]], RNG.normal(size=(5, 2, 3)))
    params = {"member": np.array([[0, 1], [4, 2]], np.int32), "layer": np.array([[0, 1]] * 2, np.int32)}
    mixture = Mixture(Policy(Bundle(GreedyMembers(q_class, 3)), params, 2, 3, SPEC), jnp.array([0.25, 0.75]))
    save(tmp_path / "policy", mixture)
    again = load(tmp_path / "policy", like=SimGolf(q_class))
    np.testing.assert_array_equal(again.weights, mixture.weights)
    for index in range(2):
        np.testing.assert_array_equal(actions(again.member(index)), actions(mixture.member(index)))


def test_every_built_in_policy_class_has_a_stored_name():
    modules = [
        importlib.import_module(f"rvfs_jax.policies.{m.name}")
        for m in pkgutil.iter_modules(policies.__path__)
    ]
    found = [x for m in modules for x in vars(m).values() if dataclasses.is_dataclass(x)]
    found = [x for x in found if not (isinstance(x, type) and issubclass(x, Actions))]
    classes = {
        x for x in found if any(callable(getattr(x, name, None)) for name in ("scores", "sample", "heads"))
    }
    assert classes | {policies.rule.Rule} == set(storage.FAMILIES.values())


def test_only_trained_policies_are_saved(tmp_path):
    with pytest.raises(ValueError, match="planner runs the simulator"):
        save(tmp_path / "policy", Planner(None, None, None, 1))
    with pytest.raises(ValueError, match="not a function"):
        save(tmp_path / "policy", squares)
    with pytest.raises(ValueError, match="is a folder"):
        save(tmp_path, constant(np.eye(2, 3)))
    assert not list(tmp_path.iterdir())


def test_no_damage_goes_unseen(tmp_path):
    path, policy = tmp_path / "policy", constant(np.eye(2, 3))
    save(path, policy)
    whole = path.read_bytes()
    flipped = [whole[:i] + bytes([whole[i] ^ 1]) + whole[i + 1 :] for i in range(len(whole))]
    foreign = safetensors.numpy.save({"weights": np.zeros(3)})
    for data in (b"", whole[:20], whole[:-1], foreign, *flipped):
        path.write_bytes(data)
        with pytest.raises(ValueError, match="damaged"):
            load(path)
    with pytest.raises(ValueError, match="no policy file"):
        load(tmp_path / "missing")


def test_a_newer_file_asks_for_an_upgrade(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(storage, "_version", lambda policy: storage.VERSION + 1)
        save(tmp_path / "policy", dataclasses.replace(constant(np.eye(2, 3)), horizon=None))
    with pytest.raises(ValueError, match=r"newer.*Upgrade"):
        load(tmp_path / "policy")


ELSEWHERE = """
import json, pathlib, sys
sys.modules["rvfs_jax"] = sys.modules["rvfs_envs"] = None  # makes importing them fail
import jax, numpy as np
policy, mixture = (jax.export.deserialize(bytearray(pathlib.Path(p).read_bytes())) for p in sys.argv[1:3])
seen = [{"door": np.int32(d), "place": np.float32(p)} for d, p in json.loads(sys.argv[3])]
anything = np.ones(3, bool)
leaves = list(seen[0].values())
print(json.dumps({
    "platforms": policy.platforms,
    "actions": [[int(policy.call(obs, np.int32(h), anything)) for obs in seen] for h in range(2)],
    "masked": [int(policy.call(obs, np.int32(0), np.array([False, True, False]))) for obs in seen],
    "mixed": [int(mixture.call(leaves, np.int32(0), anything, np.uint32(s))) for s in range(200)],
}))
"""


class View(NamedTuple):
    door: np.ndarray
    place: np.ndarray


def test_an_export_runs_without_this_package(tmp_path):
    policy = fitted(Linear(squares))
    export(tmp_path / "policy", policy, ONE)
    members = constant(np.stack([np.eye(2, 3), np.eye(2, 3, 1)]))
    export(tmp_path / "mixture", Mixture(members, jnp.array([0.25, 0.75])), View(**ONE))
    seen = json.dumps(list(zip(OBSERVATIONS["door"].tolist(), OBSERVATIONS["place"].tolist(), strict=True)))
    command = [sys.executable, "-c", ELSEWHERE, "policy", "mixture", seen]
    found = json.loads(
        subprocess.run(command, cwd=tmp_path, capture_output=True, check=True, timeout=120).stdout
    )
    assert found["platforms"] == ["cpu", "cuda", "tpu"]
    assert found["actions"] == actions(policy).tolist()
    assert found["masked"] == [1] * 16
    assert abs(np.mean(found["mixed"]) - 0.75) < 4 * (0.75 * 0.25 / 200) ** 0.5


def test_export_checks_the_observation(tmp_path):
    with pytest.raises(ValueError, match=r"one result of env\.observe"):
        export(tmp_path / "policy", constant(np.eye(2, 3)), OBSERVATIONS)
