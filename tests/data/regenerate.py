"""Write the samples of the current format versions: `python tests/data/regenerate.py`.

Run it when a version number goes up, or before a version's first release. The samples of a released
version stay as they are, since they stand for the files that users hold.
"""

import shutil
import signal
import warnings
from pathlib import Path

import jax
import numpy as np

import rvfs_envs
import rvfs_jax as rvfs
from rvfs_jax.policies.base import Examples
from rvfs_jax.pytrees import Bundle, stack
from rvfs_jax.run import folder, storage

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


def train_sample(run_dir, progress):
    env = rvfs_envs.make("deep-sea", horizon=3)
    return rvfs.train(jax.random.key(0), env, run_dir=run_dir, resume=True, progress=progress, devices=1)


def write_run(path):
    """A run that Ctrl-C stopped in the middle of its first round."""

    def interrupt(progress):
        if progress.phase == "backward":
            signal.raise_signal(signal.SIGINT)

    with warnings.catch_warnings(action="ignore"):
        assert train_sample(path, interrupt).status == "interrupted"
    (path / folder.LOCK).unlink()
    for receipt in path.rglob("commit_success.txt"):  # Orbax notes the absolute path there.
        receipt.write_text(receipt.read_text().replace(f"{HERE.absolute()}/", ""))


if __name__ == "__main__":
    for name, write in (
        (f"policy-v{storage.VERSION}", write_policies),
        (f"run-v{folder.VERSION}", write_run),
    ):
        shutil.rmtree(HERE / name, ignore_errors=True)
        write(HERE / name)
        print("wrote", HERE / name)
