"""Each constant of the stream, changed in turn: on which tasks does the return then fall, or rise?

A constant is set to the value that turns it off, or else moved a few times over. They are leaves of the
learner, so a task is compiled once.
"""

import dataclasses

import jax
import numpy as np

import rvfs_jax as rvfs
import study
from rvfs_jax.learners.stream import Learner, Tuning
from tasks import EVERY

CHANGES = {
    "learning_rate": 2e-3,
    "delay_horizons": 0,
    "discount_stall": 1,
    "gae_lambda": 0.95,
    "slow_gae_lambda": 0.65,
    "sparse_gae_lambda": 0.8,
    "clip_range": 1e3,
    "value_weight": 0.1,
    "entropy_weight": 0,
    "dense_entropy_weight": 0.02,
    "imitation_weight": 0,
    "dense_share": 1e3,
    "least_deviation": 0,
    "waiver": 0,
    "least_search_share": 0,
    "most_search_share": 0,
    "path_margin": 0,
    "far_restart_share": 0,
    "trend_window": 0.02,
}
BUDGETS = {
    "car": 150_000,
    "s-maze-with-cost": 100_000,
    "rooms-all-doors": 250_000,
    "bet": 200_000,
    "lost-sales": 200_000,
}
"""They are short, so that a change can show."""


@jax.jit
def _train(key: jax.Array, learner: Learner) -> rvfs.Policy:
    keys = jax.random.split(jax.random.fold_in(key, 1), learner.iterations)
    return learner.policy(jax.lax.scan(lambda x, k: learner.step(k, x), learner.init(key), keys)[0])


def task_rows(task: str, names: list[str], seeds: int, share: float = 1) -> list[study.Row]:
    env, rows = EVERY[task].make(), []
    usual = rvfs.learner(env, rvfs.Stream(), max_steps=round(share * BUDGETS[task]))
    for name in ["nothing", *names]:
        change = {name: np.float32(CHANGES[name])} if name in CHANGES else {}
        learner = dataclasses.replace(usual, tuning=usual.tuning._replace(**change))
        for seed in range(seeds):
            score = rvfs.evaluate(jax.random.key(1000 + seed), env, _train(jax.random.key(seed), learner))
            rows.append(
                {"task": task, "changed": name, "seed": seed, "return": score.mean, "stderr": score.stderr}
            )
    return rows


def main(argv: list[str] | None = None) -> None:
    parser = study.options(__doc__, key_kind=False)
    parser.add_argument("--tasks", nargs="+", choices=BUDGETS, default=list(BUDGETS))
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args(argv)
    if args.quick:
        rows = task_rows("lost-sales", ["learning_rate"], 1, 0.1)
    else:
        rows = [row for task in args.tasks for row in task_rows(task, list(CHANGES), args.seeds)]
    study.write_csv(args.out / "constants.csv", rows)
    study.print_row(
        "Constant", "Value", "Changed to", *(task for (task,) in study.groups(rows, "task")), head=True
    )
    for (name,), same in study.groups(rows, "changed").items():
        means = [np.mean([row["return"] for row in runs]) for runs in study.groups(same, "task").values()]
        value = f"{getattr(Tuning(), name):g}" if name in CHANGES else ""
        study.print_row(f"`{name}`", value, CHANGES.get(name, ""), *(f"{x:.2f}" for x in means))


if __name__ == "__main__":
    main()
