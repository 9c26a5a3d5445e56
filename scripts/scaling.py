"""How error, return, time and memory scale with each sample count, and steps with the problem's size.

backup    the error of `backup` against the exact model, by its draws
samples   a whole run, by N_sim, N_reg, N_test and the cloning episodes, one at a time
problems  steps to solve, by horizon, actions, latent states and exogenous bits
"""

import argparse
import signal
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import rvfs_envs
import rvfs_jax as rvfs
import study

COUNTS = {
    "num_samples": ("N_sim", (4, 16, 64, 256)),
    "num_regression": ("N_reg", (4, 16, 64, 256)),
    "num_test": ("N_test", (1, 3, 9, 27)),
    "clone_episodes": ("N_bc", (16, 64, 256, 4096)),
}

PROBLEMS: dict[str, tuple[str, str, dict[str, Any], str, tuple[int, ...]]] = {
    # axis: environment, its argument, the others, the exponent in the theorem's bound, sizes
    "horizon": ("lock", "horizon", {}, "23", (12, 25, 50, 100, 200)),
    "actions": ("lock", "num_actions", {"horizon": 50}, "1", (5, 10, 20, 40)),
    "latent states": ("block-mdp", "num_latents", {"horizon": 6}, "8", (2, 4, 8, 16)),
    "exogenous bits": ("exo-lock", "bits", {"horizon": 10, "stochastic": True}, "", (10, 30, 100, 300)),
}


def backup_errors(args: argparse.Namespace) -> list[study.Row]:
    env, key = rvfs_envs.make("random-mdp", horizon=5), jax.random.key(0, impl=args.key_kind)
    solution, state, rows = env.solve(), env.init(key), []
    values, exact = jnp.asarray(solution.v[1], jnp.float32), solution.q[0, state.latent]
    keys = jax.random.split(key, 200)
    for draws in (4, 64) if args.quick else (1, 10, 100, 1000, 10_000, 100_000):

        def repeat(keys: jax.Array, draws: int = draws) -> jax.Array:
            return jax.lax.map(lambda k: rvfs.backup(k, env, lambda s: values[s], state, draws), keys)

        compiled = jax.jit(repeat).lower(keys).compile()
        errors = np.asarray(compiled(keys), np.float64) - exact
        rows.append(
            {
                "draws": draws,
                "error": np.sqrt((errors**2).mean()),
                "bias": errors.mean(),
                "bias_stderr": errors.std() / errors.size**0.5,
                "seconds": study.best_seconds(lambda work=compiled: work(keys), 1) / len(keys),
                "bytes": compiled.memory_analysis().temp_size_in_bytes,
            }
        )
    page, panels = study.figure(3)
    draws = [row["draws"] for row in rows]
    study.print_row("`backup`", "Fitted exponent in N_sim", "Expected", head=True)
    for panel, name, expected in zip(
        panels, ("error", "seconds", "bytes"), (-0.5, 1, "1, then 0"), strict=True
    ):
        tail = slice(None if name == "error" else -3, None)  # Small calls are all overhead.
        slope = study.exponent(draws[tail], [row[name] for row in rows][tail])
        study.curve(panel, rows, "draws", name)
        panel.set(xscale="log", yscale="log", xlabel="N_sim", ylabel=name, title=f"exponent {slope:.2f}")
        study.print_row(name, f"{slope:.2f}", expected)
    print(f"\nLargest bias: {max(abs(row['bias']) / row['bias_stderr'] for row in rows):.1f} standard errors")
    page.savefig(args.out / "scaling-backup.png")
    return rows


def at_count(setting: str, count: int, kind: str, quick: bool) -> list[study.Row]:
    """The first round alone, so that growth does not make up for a small count. Times are warm."""
    env = rvfs_envs.make("lock", horizon=3 if quick else 20, distractors=4 if quick else 30)
    algorithm, rows = rvfs.RVFS(rvfs.values.Linear(), **{setting: count}), []
    for seed in (0, 0) if quick else (0, 0, 1, 2, 3, 4):
        result = study.first_round(jax.random.key(seed, impl=kind), env, algorithm, max_steps=10**9)
        score = rvfs.evaluate(jax.random.key(1_000_000 + seed, impl=kind), env, result.policy, episodes=4000)
        found = {"return": score.mean, "stderr": score.stderr, "steps": result.simulator_steps}
        found["value_error"] = abs(result.rounds[0]["value_estimate"] - env.optimal_return)
        found |= {"seconds": result.seconds, "peak_gib": study.peak_gib()}
        rows.append({"setting": setting, "count": count, "seed": seed, **found})
    return rows[1:]


def sample_counts(args: argparse.Namespace) -> list[study.Row]:
    counts = {"clone_episodes": ("N_bc", (16, 64))} if args.quick else COUNTS
    tasks = [(name, n, args.key_kind, args.quick) for name, (_, sizes) in counts.items() for n in sizes]
    runs = (at_count(*t) for t in tasks) if args.quick else study.in_new_processes(at_count, tasks, args.jobs)
    rows = [row for rows in runs for row in rows]
    measures = ("return", "value_error", "steps", "seconds", "peak_gib")
    page, panels = study.figure(len(counts) * len(measures), len(measures))
    study.print_row("Count", "Values", "Returns", "Value error", "Steps", "Seconds", "Memory", head=True)
    for (name,), same in study.groups(rows, "setting").items():
        by_count = study.groups(same, "count")
        sizes = [count for (count,) in by_count]
        means = {m: [np.mean([row[m] for row in at]) for at in by_count.values()] for m in measures}
        slopes = [f"{study.exponent(sizes, means[m]):.2f}" for m in measures[1:]]
        returns = ", ".join(f"{mean:.2f}" for mean in means["return"])
        study.print_row(f"`{counts[name][0]}`", ", ".join(map(str, sizes)), returns, *slopes)
        for measure in measures:
            panel = panels.pop(0)
            study.curve(panel, same, "count", measure)
            panel.set(xscale="log", xlabel=counts[name][0], ylabel=measure.replace("_", " "))
            panel.set(**{"ylim": (0, 1.05)} if measure == "return" else {"yscale": "log"})
    print("\nThe last four columns are exponents. In theory a value's error has -0.5 in N_sim and in N_reg.")
    page.savefig(args.out / "scaling-samples.png")
    return rows


def at_size(axis: str, size: int, kind: str, seeds: int) -> list[study.Row]:
    """Steps at the first round within 5% of the range from the optimum, if the final policy is there too."""
    name, argument, others, *_ = PROBLEMS[axis]
    env, rows = rvfs_envs.make(name, **{**others, argument: size}), []
    target = env.optimal_return - 0.05 * (env.optimal_return - env.worst_return)

    def stop_if_solved(one: dict[str, Any]) -> None:
        if one["return_mean"] - 2 * one["return_stderr"] >= target:
            signal.raise_signal(signal.SIGINT)

    for seed in range(seeds):
        result, row = study.run(env, seed, kind, callback=stop_if_solved)
        good = [one["simulator_steps"] for one in result.rounds if one["return_mean"] >= target]
        solved = row["return"] >= target
        steps = min(good, default=result.simulator_steps) if solved else np.nan
        rows.append({"axis": axis, "size": size, **row, "solved": solved, "steps_to_solve": steps})
    return rows


def problem_sizes(args: argparse.Namespace) -> list[study.Row]:
    if args.quick:
        runs: Any = (at_size("horizon", size, args.key_kind, 1) for size in (3, 4))
    else:
        tasks = [(axis, size, args.key_kind, 3) for axis, (*_, sizes) in PROBLEMS.items() for size in sizes]
        runs = study.in_new_processes(at_size, tasks, args.jobs)
    rows = [row for rows in runs for row in rows]
    by_axis = study.groups(rows, "axis")
    page, panels = study.figure(len(by_axis))
    study.print_row("Against", "Sizes", "Steps to solve", "Solved", "Exponent", "In the bound", head=True)
    for panel, ((axis,), same) in zip(panels, by_axis.items(), strict=True):
        solved = [row for row in same if row["solved"]]
        by_size = study.groups(solved, "size")
        slope = study.exponent(*([row[name] for row in solved] for name in ("size", "steps_to_solve")))
        study.print_row(
            f"{axis}, `{PROBLEMS[axis][0]}`",
            ", ".join(str(size) for (size,) in by_size),
            ", ".join(f"{np.mean([row['steps_to_solve'] for row in at]):.2g}" for at in by_size.values()),
            f"{len(solved)} of {len(same)}",
            f"{slope:.2f}",
            PROBLEMS[axis][3],
        )
        study.curve(panel, solved, "size", "steps_to_solve")
        panel.set(
            xscale="log", yscale="log", xlabel=axis, ylabel="steps to solve", title=f"exponent {slope:.2f}"
        )
    page.savefig(args.out / "scaling-problems.png")
    return rows


def main(argv: list[str] | None = None) -> None:
    parts = {"backup": backup_errors, "samples": sample_counts, "problems": problem_sizes}
    parser = study.options(__doc__, parts)
    parser.add_argument("--jobs", type=int, default=1, help="processes to run at once")
    study.run_parts("scaling", parts, parser.parse_args(argv))


if __name__ == "__main__":
    main()
