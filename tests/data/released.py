"""Run folders of format 1. The release wrote them: run this file with commit 1e72e02 on the path."""

import signal
import warnings
from pathlib import Path

import jax

import rvfs_envs
import rvfs_jax as rvfs

HERE = Path(__file__).parent / "runs-v1"


def _exo():
    env = rvfs_envs.make("exo-lock", 2, num_actions=3, bits=1, num_decoders=2)
    return env, rvfs.RVFSExo(env.decoders, env.num_latents, runs=1, core_size=8, episodes=8, eval_episodes=16)


def _sea(**settings):
    return rvfs_envs.make("deep-sea", 4), rvfs.RVFS(**settings)


def _blind():
    return rvfs_envs.make("lock", 2, num_actions=2, negate=True), rvfs.RVFS(rvfs.values.Linear())


def _simgolf():
    env = _exo()[0]
    return env, rvfs.SimGolf.from_decoders(env.decoders, env.num_latents, num_samples=8)


RUNS = {  # The call, its budget, and when Ctrl-C came
    "second-round": (_blind, 12_000, lambda now: now.last_round and now.phase == "backward"),
    "out-of-steps": (lambda: _sea(core_size=2), 300, None),
    "converged": (_sea, None, None),
    "recursion": (lambda: _sea(schedule="recursive"), None, lambda now: now.core_pairs >= 5),
    "exo": (_exo, None, None),
    "exo-midway": (_exo, None, lambda now: now.phase == "verify"),
    "simgolf": (_simgolf, None, lambda now: now.last_round),
}


def train(name, path, max_steps=None, progress=False):
    make, budget, _ = RUNS[name]
    settings = {"run_dir": path, "resume": True, "progress": progress, "devices": 1}
    return rvfs.train(jax.random.key(0), *make(), max_steps=max_steps or budget, **settings)


def tidy(path):
    (path / ".lock").unlink()
    for receipt in path.rglob("commit_success.txt"):  # Orbax notes the absolute path there.
        receipt.write_text(receipt.read_text().replace(f"{HERE.parent.absolute()}/", ""))


def main():
    for name, (*_, stop) in RUNS.items():

        def interrupt(now, stop=stop):
            if stop and stop(now):
                signal.raise_signal(signal.SIGINT)

        if not (HERE / name).exists():
            with warnings.catch_warnings(action="ignore"):
                print(name, train(name, HERE / name, progress=interrupt))
            tidy(HERE / name)


if __name__ == "__main__":
    main()
