"""This library beside its peers, at an equal budget of simulator steps.

Needs the extras `peers`, `pgx`, `jumanji`, `xminigrid`, `craftax`, `gymnax` and `mujoco`, and for some
tasks gymnasium-robotics. Each run is added
to `peers.jsonl` in the output folder, and one that is already there is not run again.
"""

import functools
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

import no_resets
import ppo_control
import rvfs_jax as rvfs
import searches
import study
from rules import RULES
from rvfs_jax.run.timing import CompileClock
from tasks import EVERY, QUICK, TASKS, Task

Learn = Callable[[jax.Array], tuple[list[Any], Any]]
"""From a key to one or more policies, and the simulator steps that they took, as a number or a `Result`."""


def ours(env: Any, task: Task, **switches: bool) -> Learn:
    switches |= {"recurrent": True} if task.recurrent else {}
    algorithm = rvfs.Stream(num_envs=task.num_envs, **switches) if switches or task.num_envs else rvfs.RVFS()

    def learn(key: jax.Array) -> tuple[list[Any], Any]:
        baseline = RULES[task.name](key, env, task.budget)[0] if task.from_rule else None
        result = rvfs.train(key, env, algorithm, max_steps=task.budget, baseline=baseline)
        return [result.policy], result

    return learn


def peer(name: str, variant: str, env: Any, task: Task) -> Learn | None:
    """`small` has a smaller batch, `conv` a convolution too, and `undiscounted` a discount of 1."""
    if (settings := getattr(no_resets, name).get(task.kind)) is None:
        return None
    if getattr(env, "action_bounds", None) is not None:
        return None
    applies = {
        "small": task.kind not in ("vector", "memory"),  # Those were published for a budget under ours.
        "conv": task.kind == "grid",
        "undiscounted": env.horizon <= 100,
    }
    if not applies.get(variant, True):
        return None
    if variant in ("small", "conv"):
        settings = settings.smaller(max(settings.envs * settings.steps // 2048, 4))
    changes = {"conv": {"convolution": True}, "undiscounted": {"discount": 1.0}}.get(variant, {})
    return getattr(no_resets, name.lower())(env, task.budget, settings._replace(**changes), task.reward_scale)


def ppo_on_the_host(task: Task) -> Callable[[jax.Array], tuple[rvfs.Score, int]]:
    """It plays Gymnasium's own form of the task, and scores itself."""

    def learn(key: jax.Array) -> tuple[rvfs.Score, int]:
        seed = int(jax.random.randint(key, (), 0, 1 << 30))
        returns = ppo_control.train(seed, task.name.partition(":")[2], task.budget, task.episodes)
        return max(map(rvfs.Score.of, returns)), task.budget // ppo_control.LENGTH * ppo_control.LENGTH

    return learn


def rule(env: Any, task: Task) -> Learn | None:
    def learn(key: jax.Array) -> tuple[list[Any], int]:
        policy, steps = RULES[task.name](key, env, task.budget)
        return [policy], steps

    return learn if task.name in RULES else None


LEARNERS: dict[str, Callable[[Any, Task], Learn | None]] = {
    "rvfs-jax": ours,
    **{
        name: functools.partial(peer, *name.partition("-")[::2])
        for name in (
            "PQN",
            "PQN-small",
            "PQN-undiscounted",
            "PPO",
            "PPO-small",
            "PPO-conv",
            "PPO-undiscounted",
        )
    },
    "rule": rule,
    "no-resets": functools.partial(ours, search=False, shared_key=False),
    "no-search": functools.partial(ours, search=False),
    "no-shared-key": functools.partial(ours, shared_key=False),
}
SEARCHES: dict[str, Callable[[Any, int], Any]] = {  # These score themselves.
    "MuZero": searches.tree_search,
    "search": searches.distinct_search,
    "search-told": lambda env, budget: searches.distinct_search(searches.Told(env), budget),
}
METHODS = [*LEARNERS, *SEARCHES]


def scored(task: Task, method: str) -> Callable[[jax.Array], study.Row] | None:
    """One run of the method as a function of a key, or None where the method does not apply."""
    env = task.make()
    if method in SEARCHES:
        searched = ("lock",) if method == "search-told" else ("lock", "deep-sea", "walkers", "rooms")
        learn = SEARCHES[method](env, task.budget) if task.name in searched else None
    elif (method, task.kind) == ("PPO", "control"):
        learn = ppo_on_the_host(task)
    else:
        learn = LEARNERS[method](env, task)

    def run(key: jax.Array) -> study.Row:
        (training, scoring), began = jax.random.split(key), time.perf_counter()
        with CompileClock() as compiling:
            found, steps = learn(training)
        times = {
            "warm_seconds": time.perf_counter() - began - compiling.seconds,
            "peak_gib": study.peak_gib(),
        }
        own = isinstance(steps, rvfs.Result)
        phases = steps.steps_by_phase if own else {"all": steps}
        score = (
            found
            if isinstance(found, rvfs.Score)
            else max(task.score(scoring, env, policy) for policy in found)
        )
        return {
            "return": score.mean,
            "stderr": score.stderr,
            "steps": sum(phases.values()),
            "search_steps": phases.get("search", 0),
            "calls": steps.simulator_calls if own else None,
            **times,
        }

    return None if learn is None else run


def measure(label: str, budget: int, method: str, seeds: list[int], path: Path) -> None:
    run = scored(EVERY[label]._replace(budget=budget), method)
    for seed in seeds if run else ():
        row = {"task": label, "budget": budget, "method": method, "seed": seed}
        row |= run(jax.random.key(seed)) | {"hardware": study.hardware()}
        with path.open("a", encoding="utf-8") as file:
            print(json.dumps(row), file=file)


def stored(path: Path) -> list[study.Row]:
    return [json.loads(line) for line in path.read_text("utf-8").splitlines()] if path.exists() else []


def plot(rows: list[study.Row], path: Path) -> None:
    by_task = study.groups(rows, "task", "budget")
    page, panels = study.figure(len(by_task), 5)
    for panel, ((task, budget), same) in zip(panels, by_task.items(), strict=True):
        by_method = study.groups(same, "method")
        for place, ((method,), runs) in enumerate(by_method.items()):
            returns = [row["return"] for row in runs]
            panel.barh(place, np.mean(returns), 0.7, color="#2a6fb0" if method == "rvfs-jax" else "0.72")
            panel.plot(returns, [place] * len(runs), "o", color="0.15", markersize=3)
        panel.set_yticks(range(len(by_method)), [method for (method,) in by_method])
        panel.set(title=f"{task}, {budget:,} steps", xlabel="return", ylim=(len(by_method) - 0.4, -0.6))
        panel.grid(False, axis="y")
    page.savefig(path)


def main(argv: list[str] | None = None) -> None:
    parser = study.options(__doc__, key_kind=False)
    parser.add_argument("--tasks", nargs="+", choices=list(EVERY), default=list(TASKS))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--times", type=float, default=1, help="multiply each budget by this")
    parser.add_argument("--jobs", type=int, default=1, help="processes to run at once")
    args = parser.parse_args(argv)
    labels, seeds = (QUICK, 1) if args.quick else (args.tasks, args.seeds)
    args.out.mkdir(parents=True, exist_ok=True)
    path = args.out / "peers.jsonl"
    cells = [(t, round(EVERY[t].budget * args.times), method) for t in labels for method in args.methods]
    done = study.groups(stored(path), "task", "budget", "method", "seed")
    work = [
        (*cell, left, path) for cell in cells if (left := [s for s in range(seeds) if (*cell, s) not in done])
    ]
    if work:
        list((measure(*w) for w in work) if args.quick else study.in_new_processes(measure, work, args.jobs))
    found = study.groups(stored(path), "task", "budget", "method")
    table = [found[cell] for cell in cells if cell in found]
    study.print_row(
        "Task", "Method", "Seeds", "Return", "s.e.", "Simulator steps", "Calls", "Warm seconds", head=True
    )
    for rows in table:
        study.print_row(
            rows[0]["task"],
            rows[0]["method"],
            len(rows),
            study.spread(row["return"] for row in rows),
            f"{max(row['stderr'] for row in rows):.2g}",
            study.spread((row["steps"] for row in rows), ",.0f"),
            study.spread((row["calls"] for row in rows), ",.0f") if rows[0].get("calls") else "",
            f"{np.mean([row['warm_seconds'] for row in rows]):.1f}",
        )
    if table:
        plot([row for rows in table for row in rows], args.out / "peers.png")


if __name__ == "__main__":
    main()
