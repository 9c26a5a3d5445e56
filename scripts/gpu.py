"""The stream beside PPO on wide batches, in under eight minutes of one GPU. It needs no extra.

Both get the same steps and environments. PPO has PureJaxRL's settings for vector tasks, with 32 steps to a
batch, 32 minibatches and a rate of 1e-3 to suit that width. It takes no real actions, so on `raft` the peer
is the stream without resets. On a CPU the whole takes far longer, and stops at the limit.
"""

import time
from collections.abc import Callable
from typing import Any

import jax

import no_resets
import rvfs_jax as rvfs
import study
from rvfs_jax.run.timing import CompileClock
from tasks import EVERY, Task

LIMIT_SECONDS = 360
"""No run begins after this. One takes under two minutes of a GPU, if its calls cost what they should."""

CELLS = [  # the task, its steps and its environments
    ("rooms-all-doors", 20_000_000, 4096),
    ("raft", 20_000_000, 2048),
    ("lost-sales", 50_000_000, 16384),
]

Learn = Callable[[jax.Array], tuple[list[Any], int, int]]
"""From a key to one or more policies, their simulator steps, and the calls that made those."""


def stream(env: Any, steps: int, num_envs: int, **settings: Any) -> Learn:
    def learn(key: jax.Array) -> tuple[list[Any], int, int]:
        result = rvfs.train(key, env, rvfs.Stream(num_envs=num_envs, **settings), max_steps=steps)
        return [result.policy], result.simulator_steps, result.simulator_calls

    return learn


def ppo(env: Any, steps: int, num_envs: int) -> Learn:
    settings = no_resets.PPO["vector"]._replace(envs=num_envs, steps=32, minibatches=32, learning_rate=1e-3)
    run = no_resets.ppo(env, steps, settings)

    def learn(key: jax.Array) -> tuple[list[Any], int, int]:
        policies, taken = run(key)
        return policies, taken, taken // num_envs

    return learn


def measure(task: Task, env: Any, learn: Learn) -> study.Row:
    began = time.perf_counter()
    with CompileClock() as compiling:
        policies, steps, calls = learn(jax.random.key(0))
    seconds = time.perf_counter() - began - compiling.seconds
    score = max(task.score(jax.random.key(1), env, policy) for policy in policies)
    return {
        "return": score.mean,
        "stderr": score.stderr,
        "steps": steps,
        "calls": calls,
        "warm_seconds": seconds,
        "compile_seconds": compiling.seconds,
    }


def main(argv: list[str] | None = None) -> None:
    args = study.options(__doc__, key_kind=False).parse_args(argv)
    began, rows = time.perf_counter(), []
    print(study.hardware())
    heads = "Task", "Environments", "Method", "Return", "Calls", "Warm, s", "Compiling, s", "Steps a second"
    study.print_row(*heads, head=True)
    for name, steps, num_envs in [("quick", 20_000, 64)] if args.quick else CELLS:
        task = EVERY[name]
        env = task.make()
        methods = {"rvfs-jax": stream(env, steps, num_envs)}
        if task.kind == "vector":
            methods["PPO"] = ppo(env, steps, num_envs)
        else:
            methods["no resets"] = stream(env, steps, num_envs, search=False, shared_key=False)
        for method, learn in methods.items():
            if time.perf_counter() - began > LIMIT_SECONDS:
                study.print_row(name, num_envs, method, "not run: out of time")
                continue
            row = {"task": name, "num_envs": num_envs, "method": method, **measure(task, env, learn)}
            rows.append(row | {"hardware": study.hardware()})
            study.write_csv(args.out / "gpu.csv", rows)
            study.print_row(
                name,
                num_envs,
                method,
                f"{row['return']:.4g} ± {row['stderr']:.2g}",
                f"{row['calls']:,}",
                f"{row['warm_seconds']:.1f}",
                f"{row['compile_seconds']:.1f}",
                f"{row['steps'] / row['warm_seconds']:,.0f}",
            )


if __name__ == "__main__":
    main()
