"""Four host devices, and two real processes on the loopback interface.

JAX fixes its devices when it starts, so each case runs this file as a script.
"""

import collections
import dataclasses
import json
import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import rvfs_envs
import rvfs_jax as rvfs
from plant_tasks import Shortcut
from rvfs_jax.cli import algorithms, main
from rvfs_jax.protocol import Fault
from rvfs_jax.run.devices import choose, mesh_of
from toy_algorithm import Bandits, HillClimb, assert_same_run


def start(devices, *argv, cwd=None):
    environment = {"JAX_PLATFORMS": "cpu", "XLA_FLAGS": f"--xla_force_host_platform_device_count={devices}"}
    scripts = str(Path(__file__).parent.parent / "scripts")
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [scripts, os.environ.get("PYTHONPATH")]))
    command = [sys.executable, __file__, *map(str, argv)]
    return subprocess.Popen(command, env=os.environ | environment, cwd=cwd, stdout=subprocess.PIPE, text=True)


def finish(*processes):
    try:
        printed = [process.communicate(timeout=300)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0] * len(processes)
    return printed


DRAWS = collections.Counter()


@jax.custom_batching.custom_vmap
def count(device, keys):
    jax.debug.callback(lambda device, keys: DRAWS.update({int(device): keys.size}), device, keys)
    return keys


@count.def_vmap
def count_batch(size, batched, device, keys):
    return count(device, keys), batched[1]


@dataclasses.dataclass(frozen=True)
class Counted(Bandits):
    """Has noisy states, and counts its steps by the device that computes them, or -1 for all."""

    def init(self, key):
        return jax.numpy.float32(0)

    def step(self, key, state, action):
        try:
            device = jax.lax.axis_index("draws")
        except NameError:
            device = np.int32(-1)
        count(device, jax.random.key_data(key)[0])
        layer, reward = super().step(key, jax.numpy.round(state), action)
        return layer + jax.random.uniform(jax.random.fold_in(key, 1), (), np.float32) / 10, reward


def assert_only_small_arrays_cross(key):
    """A wide run on four devices learns from its searches, and no device sends another its states."""
    env, stream = rvfs_envs.make("rooms", 40, rooms=3), rvfs.Stream(num_envs=256, hidden=32)
    result = rvfs.train(key, env, stream, max_steps=200_000, devices=4)
    assert result.rounds[-1]["paths"] > 4 and result.rounds[-1]["return_mean"] > 0.8
    sim = rvfs.Simulator.of(env).for_training(key, mesh_of(jax.devices()))
    learner = stream.learner(sim, stream.configure(key, sim, 200_000, 1 << 30))
    program = jax.make_jaxpr(learner.step)(key, jax.eval_shape(learner.init, key))
    crossing = re.findall(r"\[([\d,]*)\] = (psum|pmax|pmin|all_\w+|ppermute)", str(program))
    shapes = {x.shape for x in jax.tree.leaves(result.policy.params)} | {(2,), (3,), (Fault.SHOWN + 1,)}
    assert {name for _, name in crossing} == {"psum", "pmax", "pmin"}
    assert {tuple(map(int, filter(None, shape.split(",")))) for shape, _ in crossing} <= shapes


def on_four_devices(folder):
    key, env, algorithm = jax.random.key(0), Counted(), rvfs.RVFS(rvfs.values.Nearest())
    fetch = jax.device_get

    def fetch_whole(tree):
        """With several processes, an array that is split cannot be fetched."""
        assert all(getattr(leaf, "is_fully_replicated", True) for leaf in jax.tree.leaves(tree))
        return fetch(tree)

    jax.device_get = fetch_whole
    result = rvfs.train(key, env, algorithm, max_steps=20_000, devices=4)
    jax.effects_barrier()
    draws = dict(DRAWS)
    DRAWS.clear()
    stream = rvfs.train(key, env, rvfs.RVFS(schedule="stream"), max_steps=2000, devices=4)
    jax.effects_barrier()
    assert dict.fromkeys(range(4), stream.simulator_steps / 4) == DRAWS
    assert_only_small_arrays_cross(key)
    elsewhere = jax.device_put(np.float32(1.05), jax.devices()[2])
    score = rvfs.evaluate(key, env, result.policy, episodes=100)
    climbs = [rvfs.train(key, Bandits(), HillClimb(), devices=devices) for devices in (None, 4)]
    np.testing.assert_array_equal(*(run.policy.params for run in climbs))
    rvfs.train(key, Bandits(), HillClimb(), run_dir=folder, devices=4)
    with pytest.raises(ValueError, match="devices was 4 and is now 2"):
        rvfs.train(key, Bandits(), HillClimb(), run_dir=folder, resume=True, devices=2)
    assert_same_run(rvfs.train(key, Bandits(), HillClimb(), run_dir=folder, resume=True), climbs[1])
    quick = jax.random.key(0, impl="philox4x32")
    try:  # Not every JAX can split such keys among devices.
        sim = rvfs.Simulator.of(Bandits()).for_training(quick, mesh_of(jax.devices()))
        jax.jit(lambda keys: sim.map(jax.random.uniform, keys))(jax.random.split(quick, 4))
    except Exception:
        with pytest.raises(ValueError, match="cannot spread draws from philox4x32"):
            rvfs.train(quick, Bandits(), HillClimb(), devices=4)
    else:
        assert rvfs.train(quick, Bandits(), HillClimb(), devices=4).devices == 4
    return {
        "draws": draws,
        "steps": result.simulator_steps,
        "devices": [run.devices for run in (result, *climbs)],
        "score": score,
        "held_on": [
            len(leaf.devices()) for leaf in jax.tree.leaves((result.policy, result.planner, stream.policy))
        ],
        "action": int(result.policy(elsewhere, 1)),
    }


def test_four_devices_share_the_draws(tmp_path):
    found = json.loads(*finish(start(4, "four", tmp_path)))
    assert found["devices"] == [4, 1, 4]
    assert [found["draws"][str(device)] for device in range(4)] == pytest.approx(
        [found["steps"] / 4] * 4, rel=0.05
    )
    assert sum(found["draws"].values()) == found["steps"]
    assert abs(found["score"][0] - 3) < 5 * found["score"][1]
    assert set(found["held_on"]) == {1} and found["action"] == 1


def as_one_of_two(port, rank):
    """Only process 1 is signalled, and only process 0 can see the folder."""
    argv = ["train", f"{__file__}:Bandits", "--out", "run", "--resume", "--json"]
    cluster = ["--coordinator", f"127.0.0.1:{port}", "--num-processes", "2", "--process-id", rank]
    step, calls = HillClimb.step, []

    def signalled_step(*args):
        calls.append(None)
        if rank == "1" and len(calls) == 4:
            signal.raise_signal(signal.SIGTERM)
        return step(*args)

    HillClimb.step, algorithms.build = signalled_step, lambda *_: HillClimb()
    assert main([*argv, *cluster]) == 130 and len(calls) == 4
    assert main([*argv, "--seed", "1"]) == 2
    assert main(argv) == 0
    assert main([*argv, "--out", "unbroken"]) == 0
    stream = rvfs.Stream(hidden=8)  # Its shards lie in both processes, and one of them stores all.
    result = rvfs.train(jax.random.key(0), Bandits(), stream, max_steps=20_000, run_dir="stream")
    assert result.devices == 2 and abs(result.score.mean - 3) < 5 * result.score.stderr


def test_two_processes_stop_and_resume_together(tmp_path):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    homes = [tmp_path / str(rank) for rank in range(2)]
    for home in homes:
        home.mkdir()
    printed = finish(*(start(1, "two", port, rank, cwd=home) for rank, home in enumerate(homes)))
    stopped, resumed, unbroken = map(json.loads, printed[0].splitlines())
    assert (stopped["status"], resumed["status"], resumed["devices"]) == ("interrupted", "converged", 2)
    assert abs(resumed["return_mean"] - 3) < 5 * resumed["return_stderr"]
    assert resumed["simulator_steps"] == unbroken["simulator_steps"] > stopped["simulator_steps"]
    np.testing.assert_equal(
        *(jax.device_get(rvfs.load(homes[0] / run).params) for run in ("run", "unbroken"))
    )
    assert not printed[1] and not list(homes[1].iterdir())


def under_a_limit():
    policies = []
    result = rvfs.train(
        jax.random.key(0),
        Shortcut(),
        max_steps=150_000,
        devices=2,
        limits={"fines": 3},
        baseline=lambda obs, layer, legal=None: 0,
        eval_env=Shortcut(0.5),
        callback=lambda row, policy: policies.append(policy),
    )
    return result.summary() | {"last": rvfs.evaluate(jax.random.key(1), Shortcut(), policies[-1], 2).mean}


def test_two_devices_keep_a_limit_and_score_held_out_data():
    found = json.loads(*finish(start(2, "limit")))
    assert (found["devices"], found["within_limits"], found["improved"]) == (2, True, True)
    assert found["return_mean"] == found["last"] == 3 and abs(found["costs"]["fines"]["mean"] - 1.5) < 0.15


@pytest.mark.parametrize("devices", [0, 10**6, [], ["cpu"], "all"])
def test_bad_devices_are_refused(devices):
    with pytest.raises(ValueError, match="devices"):
        choose(jax.random.key(0), devices, host=False)


if __name__ == "__main__":
    if sys.argv[1] == "four":
        print(json.dumps(on_four_devices(Path(sys.argv[2]))))
    elif sys.argv[1] == "limit":
        print(json.dumps(under_a_limit()))
    else:
        as_one_of_two(*sys.argv[2:])
