"""Each constant of the stream, changed in turn: on which tasks does the return then fall, or rise?

A constant is set to the value that turns it off, or else moved a few times over. They are traced, so a task
is compiled once, but for the few constants that decide a shape.
"""

import contextlib
import dataclasses
import importlib
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import rvfs_envs
import rvfs_jax as rvfs
import study
import traps
from rvfs_jax.learners.stream import Learner

CHANGES = {
    "learners.stream.effort._LEAST_SHARE": 0,
    "learners.stream.effort._MOST_SHARE": 0,
    "learners.stream.effort._MEMORY": 256,
    "learners.stream.effort._BAR": 0,
    "learners.stream.effort._WIDER": 1,
    "learners.stream.learner._DISCOUNT": 0.999,
    "learners.stream.learner._SENT": 0,
    "learners.stream.learner._IMITATION": 0,
    "learners.stream.learner._UNTIL": 1,
    "learners.stream.learner._LONGEST_SEARCH": 1,
    "learners.stream.learner._LEARNING_RATE": 2e-3,
    "learners.stream.fit._CLIP": 1e3,
    "learners.stream.learner._ENTROPY": 0,
    "learners.stream.fit._VALUE_WEIGHT": 0.5,
    "learners.stream.fit._LAMBDA": 0.95,
    "learners.stream.fit._SPARSE_LAMBDA": 0.8,
    "learners.stream.units._FORGETTING": 0.2,
    "learners.stream.units._FARTHEST": 1e9,
    "learners.stream.muon._HEAD_SIZE": 1,
    "kernels.search._PRIOR": 0,
    "kernels.search._LEAST_LOGIT": -1e3,
    "kernels.search._TRIED": 0,
    "kernels.search._NOISE": 0,
}
SIZES = {"beam": 32, "core_size": 1024, "updates": 2}
TASKS = {
    "wet": (lambda: traps.wet, 300_000),
    "noisy": (lambda: traps.noisy, 300_000),
    "lost-sales": (lambda: rvfs_envs.make("lost-sales"), 200_000),
}


def _place(name: str) -> tuple[Any, str]:
    module, _, member = name.rpartition(".")
    return importlib.import_module(f"rvfs_jax.{module}"), member


@jax.jit
def _train(key: jax.Array, learner: Learner, constants: dict[str, jax.Array]) -> rvfs.Policy:
    """It goes round the methods' own `jit`, whose cache would keep the first values of the constants."""
    with contextlib.ExitStack() as stack:
        for name, value in constants.items():
            stack.enter_context(mock.patch.object(*_place(name), value))
        state = Learner.init.__wrapped__(learner, key)
        keys = jax.random.split(jax.random.fold_in(key, 1), learner.iterations)
        return learner.policy(
            jax.lax.scan(lambda x, k: Learner.step.__wrapped__(learner, k, x), state, keys)[0]
        )


def task_rows(task: str, names: list[str], seeds: int, share: float = 1) -> list[study.Row]:
    env, rows = TASKS[task][0](), []
    whole = rvfs.learner(env, rvfs.Stream(), max_steps=round(share * TASKS[task][1]))
    usual = {name: getattr(*_place(name)) for name in CHANGES}
    for name in ["nothing", *names]:
        config = dataclasses.replace(whole.config, **{name: SIZES[name]} if name in SIZES else {})
        constants = {x: jnp.float32(CHANGES[x] if x == name else value) for x, value in usual.items()}
        for seed in range(seeds):
            policy = _train(jax.random.key(seed), Learner(whole.sim, config), constants)
            score = rvfs.evaluate(jax.random.key(1000 + seed), env, policy)
            rows.append(
                {"task": task, "changed": name, "seed": seed, "return": score.mean, "stderr": score.stderr}
            )
    return rows


def main(argv: list[str] | None = None) -> None:
    parser = study.options(__doc__, key_kind=False)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--seeds", type=int, default=2)
    args = parser.parse_args(argv)
    if args.quick:
        rows = task_rows("lost-sales", ["learners.stream.learner._LEARNING_RATE"], 1, 0.1)
    else:
        rows = [row for task in args.tasks for row in task_rows(task, [*CHANGES, *SIZES], args.seeds)]
    study.write_csv(args.out / "constants.csv", rows)
    study.print_row(
        "Constant", "Value", "Changed to", *(task for (task,) in study.groups(rows, "task")), head=True
    )
    for (name,), same in study.groups(rows, "changed").items():
        means = [np.mean([row["return"] for row in runs]) for runs in study.groups(same, "task").values()]
        value = f"{getattr(*_place(name)):g}" if name in CHANGES else ""
        label = ".".join(name.split(".")[-2:])
        study.print_row(f"`{label}`", value, (CHANGES | SIZES).get(name, ""), *(f"{x:.2f}" for x in means))


if __name__ == "__main__":
    main()
