"""Returns, simulator steps, time and memory of RVFS with default settings.

Each row runs in a new process, so its first seed pays for compilation. The exit code is 1 if a seed
misses its row's target.
"""

import sys
from collections import Counter
from typing import Any, NamedTuple

import jax
import numpy as np

import rvfs_envs
import rvfs_jax as rvfs
import study
from suite import SUITE


class Task(NamedTuple):
    label: str
    name: str
    horizon: int | None = None
    target: float | None = None  # the least return; with `relative`, a share of the reference
    most_steps: float | None = None
    seeds: int = 5
    args: dict[str, Any] = {}  # noqa: RUF012
    values: str | None = None
    schedule: Any = None
    max_steps: int | None = None
    relative: bool = False


NOISY, NEGATED, BOTH = {"distractors": 100}, {"negate": True}, {"negate": True, "distractors": 30}
SMALL = {"num_rows": 5, "num_cols": 5}
SWEPT = {"schedule": "sweep", "seeds": 3}  # `peers.py` has the default on these games
PENDULUM, ONCE = {"args": {"bins": 5}, "max_steps": 2_000_000, "seeds": 3}, {"max_steps": 10**6, "seeds": 1}
TABLES = {
    "core": [
        Task("`lock`, H = 100", "lock", 100, 0.95, 1e5),
        Task("noisy lock, H = 100", "lock", 100, 0.95, 1.5e5, args=NOISY),
        Task("`exo-lock`, 300 bits", "exo-lock", 10, 0.95, args={"bits": 300, "stochastic": True}),
        Task("`lock`, H = 6, recursive", "lock", 6, 0.95, schedule="recursive"),
        Task("`lock`, H = 12, rewards x 1e-4", "lock", 12, 0.95e-4, args={"reward_scale": 1e-4}),
        Task("`lock`, H = 12, rewards x 1e4", "lock", 12, 0.95e4, args={"reward_scale": 1e4}),
        Task("20 `random-mdp`s, share of the range", "random-mdp", 10, 0.98, seeds=20),
        Task("gymnax DeepSea 30", "gymnax:DeepSea-bsuite", 30, 0.98, args={"size": 30}),
    ],
    "long": [
        Task("`deep-sea`, N = 100", "deep-sea", 100, 0.9899, 5 * 100 * 101, 3),
        Task("`lock`, H = 500", "lock", 500, 0.95, seeds=3),
        Task("`lock`, H = 1,000", "lock", 1000, 0.95, 2e6, seeds=3),
    ],
    "suite": [Task(name, name, target=0.98, seeds=3, relative=True) for name in SUITE],
    "neural": [
        Task("`Neural`, `lock`, H = 50", "lock", 50, 0.9, values="Neural"),
        Task("`Neural`, `lock`, H = 100", "lock", 100, values="Neural"),
        Task("`Neural`, negated", "lock", 12, 0.9, args=NEGATED, values="Neural"),
        Task("`Linear`, negated", "lock", 12, args=NEGATED, values="Linear"),
        Task("`Neural`, negated, 30 distractors", "lock", 12, 0.9, args=BOTH, values="Neural"),
        Task("`Linear`, negated, 30 distractors", "lock", 12, args=BOTH, values="Linear"),
        Task("`Nearest`, negated, 30 distractors", "lock", 12, args=BOTH, values="Nearest"),
        Task("default, negated, 30 distractors", "lock", 12, 0.9, args=BOTH),
        Task("`Neural`, `image-lock`, H = 20", "image-lock", 20, 0.9, values="Neural", relative=True),
    ],
    "simulators": [
        Task("Gymnasium Taxi-v4, H = 30", "gymnasium:Taxi-v4", 30, 7.5, seeds=3),
        Task("Gymnasium FrozenLake-v1, H = 100", "gymnasium:FrozenLake-v1", 100, 0.95 * 0.7442, seeds=3),
        Task("Gymnasium FrozenLake8x8-v1, H = 100", "gymnasium:FrozenLake8x8-v1", 100, 0.6087, seeds=3),
        Task("Gymnasium CliffWalking-v1, H = 20", "gymnasium:CliffWalking-v1", 20, -13, seeds=3),
        Task("gymnax FourRooms-misc, H = 30", "gymnax:FourRooms-misc", 30, 0.95 * 0.7388, seeds=3),
        Task("gymnax MountainCar-v0, H = 200", "gymnax:MountainCar-v0", 200, -110, seeds=3),
        Task("gymnax Acrobot-v1, H = 200", "gymnax:Acrobot-v1", 200, -100, seeds=3),
        Task("gymnax Pendulum-v1, `bins=5`", "gymnax:Pendulum-v1", 200, -200, **PENDULUM),
        Task("Gymnasium Blackjack-v1, H = 10", "gymnasium:Blackjack-v1", 10, -0.053, seeds=3),
        Task("Gymnasium MiniGrid-DoorKey-6x6, H = 40", "gymnasium:MiniGrid-DoorKey-6x6-v0", 40, 0.9, **ONCE),
        Task("`maze`, share of episodes at the goal", "maze", None, 0.9, seeds=3),
        Task("pgx MinAtar Breakout, H = 100", "pgx:minatar-breakout", 100, max_steps=2_000_000, **SWEPT),
        Task(
            "jumanji Snake, 5 x 5, H = 30", "jumanji:Snake-v1", 30, args=SMALL, max_steps=2_000_000, **SWEPT
        ),
        Task("jumanji Game2048, H = 50", "jumanji:Game2048-v1", 50, max_steps=500_000, **SWEPT),
    ],
}
QUICK = [Task("`lock`, H = 3", "lock", 3, 0.95, 1e5, 1), Task("`random-mdp`", "random-mdp", 3, 0.98, seeds=1)]


def classifier_ceiling(env: Any) -> float:
    """The return, on held-out images, of acting on a supervised classifier of each layer's two live digits.

    The classifier is the best of three on the held-out images themselves, so the ceiling errs high.
    """
    from sklearn import neighbors, neural_network, svm

    (x, y), (held_x, held_y) = ([np.asarray(a) for a in e.dataset()] for e in (env, env.for_evaluation()))
    x, held_x, returns = x.reshape(len(x), -1), held_x.reshape(len(held_x), -1), []
    correct = np.asarray(env.combination.correct)
    network = neural_network.MLPClassifier((128, 128), max_iter=500, random_state=0)
    for model in (svm.SVC(C=10), neighbors.KNeighborsClassifier(1), network):
        survives = 1.0
        for digits in np.asarray(env.classes)[: env.horizon, :2][correct[:, 0] != correct[:, 1]]:
            model.fit(x[np.isin(y, digits)], y[np.isin(y, digits)])
            survives *= np.mean([(model.predict(held_x[held_y == d]) == d).mean() for d in digits])
        returns.append(survives + 0.05 * (1 - survives))
    return max(returns)


def random_return(key: jax.Array, env: Any) -> float:
    def uniform(key: jax.Array, state: Any, layer: jax.Array) -> jax.Array:
        legal = env.legal_actions(state) if hasattr(env, "legal_actions") else np.ones(env.num_actions)
        return jax.numpy.argmax(jax.random.uniform(key, (env.num_actions,)) + legal)

    uniform.uses_simulator = True  # So that it is given a key.
    return rvfs.evaluate(key, env, uniform, 4000).mean


def share_of_range(env: Any, policy: Any) -> float:
    """Exactly, by backward induction on the policy's table."""
    act = jax.vmap(jax.vmap(policy, (0, None)), (None, 0))
    table = np.asarray(act(np.arange(env.num_states), np.arange(env.horizon)))
    best, worst = env.optimal_return, env.worst_return
    return (env.policy_value(table).expected_return - worst) / (best - worst)


def goal_rate(key: jax.Array, env: Any, policy: Any) -> tuple[float, float]:
    keys = jax.random.split(key, 4000)
    reached = np.asarray(jax.vmap(lambda k: rvfs.rollout(k, env, policy).rewards.sum() > 0.5)(keys))
    return reached.mean(), reached.std() / len(reached) ** 0.5


def measure(task: Task, kind: str) -> list[study.Row]:
    fresh, rows = jax.random.key(2_000_000, impl=kind), []
    env = SUITE[task.name]() if task.name in SUITE else rvfs_envs.make(task.name, task.horizon, **task.args)
    algorithm = rvfs.RVFS(task.values and getattr(rvfs.values, task.values)(), schedule=task.schedule)
    what, reference = "optimum", getattr(env, "optimal_return", None)
    if task.name == "image-lock":
        what, reference = "classifier", classifier_ceiling(env)
    elif task.max_steps and task.target is None:
        what, reference = "random", random_return(fresh, env)
    target = reference - (1 - task.target) * abs(reference) if task.relative else task.target
    for seed in range(task.seeds):
        if task.name == "random-mdp":
            env, reference = rvfs_envs.make(task.name, task.horizon, seed=seed), 1
        result, row = study.run(env, seed, kind, algorithm, max_steps=task.max_steps)
        if task.name == "random-mdp":
            row.update({"return": share_of_range(env, result.policy), "stderr": 0})
        elif "Blackjack" in task.name:  # Its target lies within the error of the usual score.
            row["return"], row["stderr"], _ = rvfs.evaluate(fresh, env, result.policy, 100_000)
        elif task.name == "maze":
            row["return"], row["stderr"] = goal_rate(fresh, env, result.policy)
        # A target 2% under an optimum can lie within the score's own error.
        reached = target is None or row["return"] + 2 * row["stderr"] * (task.name in SUITE) >= target
        met = reached and row["steps"] <= (task.most_steps or np.inf)
        context = {"reference": "" if reference is None else f"{what} {reference:.4g}", "target": target}
        rows.append({"run": task.label, **row, **context, "met": met, "hardware": study.hardware()})
    return rows


def show(rows: list[study.Row]) -> None:
    first, met = rows[0], sum(row["met"] for row in rows)
    study.print_row(
        first["run"],
        study.spread(row["return"] for row in rows),
        f"{max(row['stderr'] for row in rows):.2g}",
        first["reference"],
        "" if first["target"] is None else f"{first['target']:.4g}: {met} of {len(rows)}",
        study.spread((row["steps"] for row in rows), ",.0f"),
        ", ".join(f"{n} {status}" for status, n in Counter(row["status"] for row in rows).items()),
        f"{max(row['seconds'] for row in rows):.0f}",
        f"{rows[-1]['peak_gib']:.1f}",
    )


def main(argv: list[str] | None = None) -> int:
    parser = study.options(__doc__, TABLES)
    parser.add_argument("--match", default="", help="only the rows whose label holds this text")
    parser.add_argument("--seeds", type=int, help="at most this many for a row")
    parser.add_argument("--jobs", type=int, default=1, help="rows to run at once")
    args = parser.parse_args(argv)
    chosen = {"quick": QUICK} if args.quick else {name: TABLES[name] for name in args.only}
    chosen = {name: [task for task in tasks if args.match in task.label] for name, tasks in chosen.items()}
    for tasks in chosen.values():
        tasks[:] = [task._replace(seeds=min(task.seeds, args.seeds or task.seeds)) for task in tasks]
    if not any(chosen.values()):
        parser.error(f"no row's label holds {args.match!r}")
    missed = False
    for name, tasks in chosen.items():
        if not tasks:
            continue
        print(f"\n{name}\n")
        columns = ("Return", "s.e.", "Reference", "Target", "Simulator steps", "Status", "Seconds", "GiB")
        study.print_row("Run", *columns, head=True)
        table: list[study.Row] = []
        for rows in study.in_new_processes(measure, [(task, args.key_kind) for task in tasks], args.jobs):
            show(rows)
            table += rows
            study.write_csv(args.out / f"table-{name}.csv", table)
        missed |= not all(row["met"] for row in table)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
