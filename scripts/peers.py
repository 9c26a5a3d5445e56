"""RVFS beside its peers, at an equal budget of simulator steps. Needs the extras `peers` and `pgx`."""

import functools
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

import rivals
import rvfs_envs
import rvfs_jax as rvfs
import study

TASKS: dict[str, tuple[str, int, dict[str, Any], int]] = {
    # label: environment, horizon, its arguments, the budget
    "lock, H = 100": ("lock", 100, {}, 100_000),
    "noisy lock, H = 100": ("lock", 100, {"distractors": 100}, 500_000),
    "lock, H = 3": ("lock", 3, {}, 100_000),
    "deep-sea, N = 30": ("deep-sea", 30, {}, 100_000),
    "CartPole, H = 200": ("gymnax:CartPole-v1", 200, {}, 100_000),
    "MinAtar Breakout, H = 100": ("pgx:minatar-breakout", 100, {}, 100_000),
}
QUICK = {"lock, H = 2": ("lock", 2, {"num_actions": 2}, 1000)}


def ours(env: Any, budget: int) -> Callable[[jax.Array], rivals.Outcome]:
    def run(key: jax.Array) -> rivals.Outcome:
        training, scoring = jax.random.split(key)
        result = rvfs.train(training, env, max_steps=budget)
        return rvfs.evaluate(scoring, env, result.policy, rivals.EPISODES), result.simulator_steps

    return run


METHODS: dict[str, Callable[[Any, int], Any]] = {
    "RVFS": ours,
    "PPO": functools.partial(rivals.without_resets, "PPO"),
    "DQN": functools.partial(rivals.without_resets, "DQN"),
    "Gumbel MuZero": rivals.tree_search,
    "search": rivals.distinct_search,
    "search, told the state": lambda env, budget: rivals.distinct_search(rivals.Told(env), budget),
}


def measure(label: str, method: str, seeds: int) -> list[study.Row]:
    name, horizon, args, budget = (TASKS | QUICK)[label]
    if method == "search, told the state" and name != "lock":  # The others hide nothing worth telling.
        return []
    run, rows = METHODS[method](rvfs_envs.make(name, horizon, **args), budget), []
    for seed in range(seeds):
        began = time.perf_counter()
        score, steps = run(jax.random.key(seed))
        found = {"return": score.mean, "stderr": score.stderr, "steps": steps}
        found |= {"seconds": time.perf_counter() - began, "hardware": study.hardware()}
        rows.append({"task": label, "budget": budget, "method": method, "seed": seed, **found})
    return rows


def plot(rows: list[study.Row], path: Path) -> None:
    by_task = study.groups(rows, "task", "budget")
    page, panels = study.figure(len(by_task), 3)
    for index, (panel, ((task, budget), same)) in enumerate(zip(panels, by_task.items(), strict=True)):
        for (method,), runs in study.groups(same, "method").items():
            returns, place = [row["return"] for row in runs], list(METHODS).index(method)
            panel.barh(place, np.mean(returns), 0.7, color="#2a6fb0" if method == "RVFS" else "0.72")
            panel.plot(returns, [place] * len(runs), "o", color="0.15", markersize=3)
        for method in set(METHODS) - {row["method"] for row in same}:
            panel.text(0, list(METHODS).index(method), " not run", va="center", color="0.4")
        panel.set_yticks(range(len(METHODS)), list(METHODS) if index % 3 == 0 else [""] * len(METHODS))
        panel.set(title=f"{task}\n{budget:,} steps", xlabel="return", ylim=(len(METHODS) - 0.4, -0.6))
        panel.grid(False, axis="y")
    page.savefig(path)


def main(argv: list[str] | None = None) -> None:
    parser = study.options(__doc__, key_kind=False)
    parser.add_argument("--tasks", nargs="+", choices=list(TASKS), default=list(TASKS))
    parser.add_argument("--methods", nargs="+", choices=list(METHODS), default=list(METHODS))
    parser.add_argument("--jobs", type=int, default=1, help="processes to run at once")
    args = parser.parse_args(argv)
    labels, seeds = (QUICK, 1) if args.quick else (args.tasks, 3)
    tasks = [(label, method, seeds) for label in labels for method in args.methods]
    runs = (measure(*t) for t in tasks) if args.quick else study.in_new_processes(measure, tasks, args.jobs)
    table: list[study.Row] = []
    study.print_row("Task", "Method", "Return", "s.e.", "Simulator steps", "Seconds", head=True)
    for rows in filter(None, runs):
        study.print_row(
            rows[0]["task"],
            rows[0]["method"],
            study.spread((row["return"] for row in rows), ".3g"),
            f"{max(row['stderr'] for row in rows):.2g}",
            study.spread((row["steps"] for row in rows), ",.0f"),
            f"{rows[-1]['seconds']:.1f}",
        )
        table += rows
        study.write_csv(args.out / "peers.csv", table)
    if table:
        plot(table, args.out / "peers.png")


if __name__ == "__main__":
    main()
