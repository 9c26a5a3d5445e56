"""Write the samples of the current format versions that are missing: `python tests/data/regenerate.py`.

Run it when a version number goes up. Those that are there stay, since they stand for files that users hold.
"""

import dataclasses
import json
import runpy
import shutil
import signal
import tempfile
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import rvfs_envs
import rvfs_jax as rvfs
from rvfs_jax import encoding
from rvfs_jax.learners.stream import period
from rvfs_jax.policies.base import Examples
from rvfs_jax.pytrees import Bundle, stack, take
from rvfs_jax.run import folder, storage
from rvfs_jax.studies import folder as studies

HERE = Path(__file__).parent
OBSERVATIONS = np.array([[x, y] for x in (-2, -1, 1, 2) for y in (-1, 1)], np.float32)
ACTIONS = (OBSERVATIONS.T > 0).astype(int)  # [layer, observation]: what every sample policy does
DECODERS = (lambda obs: obs[1] > 0, lambda obs: obs[0] > 0)
FAMILIES = {
    "linear": rvfs.policies.Linear(),
    "nearest": rvfs.policies.Nearest(neighbours=2),
    "neural": rvfs.policies.Neural(hidden=8),
    "decoder": storage.FAMILIES["decoder"](DECODERS, 2),
    "finite": storage.FAMILIES["finite"](DECODERS),
}


def write_policies(path):
    for name, family in FAMILIES.items():
        features, known = jax.vmap(family.features)(OBSERVATIONS), np.ones((len(OBSERVATIONS), 2), bool)
        examples = [Examples(features, np.eye(2, dtype=np.float32)[row], known) for row in ACTIONS]
        params = stack([jax.jit(family.fit)(jax.random.key(0), layer) for layer in examples])
        policy = rvfs.Policy(Bundle(family), params, 2, 2, (((2,), "float32"),))
        rvfs.save(path / f"{name}.safetensors", policy)
        if name == "linear":
            members = jax.tree.map(lambda x: np.stack([x, x[::-1]]), policy)
            rvfs.save(path / "mixture.safetensors", rvfs.Mixture(members, np.float32([0.75, 0.25])))


def write_points(path):
    policy = rvfs.load(HERE / "policy-v1" / "linear.safetensors")
    rvfs.save(path / "points.safetensors", dataclasses.replace(policy, points=np.float32([[-2], [2]])))


def study_sample(run_dir, seeds):
    env, over = rvfs_envs.make("deep-sea", horizon=3), {"max_steps": [2000, 4000]}
    return rvfs.scale(jax.random.key(0), env, over=over, seeds=seeds, run_dir=run_dir, resume=True, devices=1)


def write_study(path):
    """Its own file alone. The runs' folders have a format of their own."""
    with tempfile.TemporaryDirectory() as scratch:
        study_sample(scratch, 1)
        path.mkdir()
        shutil.copy(Path(scratch, studies.RECORD), path)


def mixed_observations():
    """40 observations, with a leaf of each kind that the stream reads in its own way."""
    waves = np.sin(np.arange(40 * 400.0) ** 1.5).reshape(40, 400)
    return {
        "grid": (waves[:, :72] > 0).reshape(40, 2, 6, 6),
        "image": (128 + 100 * waves).astype(np.uint8).reshape(40, 20, 20),
        "kinds": (3 + 3 * waves[:, :2]).astype(np.int32),
        "vector": (50 + 10 * waves[:, :3]).astype(np.float32),
    }


def mixed_actions(policy):
    return jax.jit(jax.vmap(policy))(mixed_observations(), np.arange(40) % 5).tolist()


def write_actor(path):
    """A network with random weights, and what it does. `action-values-v1` was made in the same way."""
    family, observations = storage.FAMILIES["actor"](5, 4, hidden=8), mixed_observations()
    params, rng = family.init(jax.random.key(0), take(observations, 0), 1), np.random.default_rng(0)
    leaves = jax.tree.leaves(observations)
    for name, follow in (("scales", encoding.measure), ("knots", encoding.follow_knots)):
        params[name] = [follow(old, jnp.asarray(x), 1.0) for old, x in zip(params[name], leaves, strict=True)]
    params["weights"]["heads"]["kernel"] = rng.normal(size=(8, 5)).astype(np.float32)
    policy = rvfs.Policy(Bundle(family), params, 5, 4, tuple((x.shape[1:], x.dtype.name) for x in leaves))
    rvfs.save(path / "policy.safetensors", policy)
    (path / "actions.json").write_text(json.dumps(mixed_actions(policy)) + "\n")


def train_sample(run_dir, progress):
    env = rvfs_envs.make("deep-sea", horizon=3)
    return rvfs.train(jax.random.key(0), env, run_dir=run_dir, resume=True, progress=progress, devices=1)


def stream_sample(run_dir, progress, steps=16_000):
    """`stream-run-v1-finished` is this call, run to its end by commit 9d3c004."""
    env, key = rvfs_envs.make("put", horizon=3), jax.random.key(0)
    return rvfs.train(key, env, max_steps=steps, run_dir=run_dir, resume=True, progress=progress, devices=1)


def write_run(path, train=train_sample, stop=lambda progress: progress.phase == "pilot"):
    """A run that Ctrl-C stopped."""

    def interrupt(progress):
        if stop(progress):
            signal.raise_signal(signal.SIGINT)

    with warnings.catch_warnings(action="ignore"):
        assert train(path, interrupt).status == "interrupted"
    (path / folder.LOCK).unlink()


def write_names(path):
    test = runpy.run_path(str(HERE.parent / "test_policy_calls.py"))
    rvfs.save(
        path / "names.safetensors", rvfs.clone(test["KEY"], test["Shelf"](), test["by_stock"], episodes=64)
    )


KINDS = {
    "parts": lambda: rvfs_envs.make("replenish", products=4, continuing=True),
    "rows": lambda: rvfs_envs.make("dispatch", 4, machines=3),
    "real": lambda: rvfs_envs.make("gymnax:Pendulum-v1", 8),
}


def write_kinds(path):
    """A network for each kind of action, with some observations and what it does at them."""
    for name, make in KINDS.items():
        policy = rvfs.train(jax.random.key(0), env := make(), rvfs.Stream(hidden=4), max_steps=20_000).policy
        write_with_actions(path / name, env, policy)


def write_with_actions(path, env, policy):
    seen = rvfs.rollout(jax.random.key(0), env, policy, steps=8).observations
    rvfs.save(path.with_suffix(".safetensors"), policy)
    actions = jax.vmap(policy, (0, None))(seen, 0)
    path.with_suffix(".json").write_text(json.dumps([seen.tolist(), actions.tolist()]) + "\n")


def write_smooth(path):
    """A controller with noise, which is continuous in its observation."""
    env, key = rvfs_envs.make("raft", 8), jax.random.key(0)
    policy = rvfs.train(key, env, rvfs.Stream(hidden=4, temperature=1), max_steps=5000).policy
    write_with_actions(path / "smooth", env, policy)


def up_to(stock, layer, legal, level=0, spare=0):
    """The largest legal order that leaves at most `level + spare`."""
    return jnp.minimum(jnp.maximum(level + spare - stock, 0), legal.sum() - 1)


def write_rule(path):
    """A rule that reads its mask, and has an array and a number bound to it."""
    env = rvfs_envs.make(f"{HERE.parent.parent}/examples/inventory.py:Inventory")
    rule = jax.tree_util.Partial(up_to, level=jnp.int32(7), spare=2)
    with warnings.catch_warnings(action="ignore"):
        rvfs.save(
            path / "rule.safetensors", rvfs.train(jax.random.key(0), env, max_steps=100, baseline=rule).policy
        )


def remembered_actions(policy):
    """Along six steps of `microgrid`, on readings that follow no law."""
    carry, actions = policy.initial_carry(), []
    for layer, noise in enumerate(np.sin(np.arange(36.0) ** 2).reshape(6, 6)):
        carry, action = policy.step(carry, [3, 0.5, 80, 2, 0, 0] + [2, 0.5, 40, 1, 1, 1] * noise, layer)
        actions.append(np.hstack(jax.tree.leaves(action)).tolist())
    return actions


def write_memory(path):
    """A GRU that also reads a window."""
    env = rvfs_envs.with_history(rvfs_envs.make("microgrid", 6, mixed=False), 3)
    policy = rvfs.train(jax.random.key(0), env, rvfs.Stream(hidden=4, recurrent=True), max_steps=5000).policy
    rvfs.save(path / "memory.safetensors", policy)
    (path / "memory.json").write_text(json.dumps(remembered_actions(policy)))


def write_mixed(path):
    """A mixed action with noise, from a run with a limit."""
    env, stream = rvfs_envs.make("microgrid", 6), rvfs.Stream(hidden=4, temperature=1)
    policy = rvfs.train(jax.random.key(0), env, stream, max_steps=20_000, limits={"unserved": 0.05}).policy
    rvfs.save(path / "mixed.safetensors", policy)
    (path / "mixed.json").write_text(json.dumps(remembered_actions(policy)))


def write_stream_run(path):
    write_run(path, stream_sample, lambda progress: progress.simulator_steps > 8000)


if __name__ == "__main__":
    for name, write in (
        ("policy-v1", write_policies),
        ("actor-v1", write_actor),
        ("policy-v2", write_points),
        ("policy-v3", write_names),
        ("policy-v4", write_kinds),
        ("policy-v5", write_smooth),
        ("policy-v6", write_rule),
        ("policy-v7", write_memory),
        ("policy-v8", write_mixed),
        (f"study-v{studies.VERSION}", write_study),
        (f"run-v{folder.VERSION}", write_run),
        (f"stream-run-v{period.VERSION}", write_stream_run),
    ):
        if not (HERE / name).exists():
            write(HERE / name)
            print("wrote", HERE / name)
