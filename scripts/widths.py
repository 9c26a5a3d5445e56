"""`Neural`'s two widths: against the exact width where one is known, and in whole runs.

exact  a linear network, whose width is closed, and an MLP on a few states, whose width is a table's
runs   return, steps and time with each width on the negated lock
"""

import argparse
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

import rvfs_envs
import rvfs_jax as rvfs
import study

METHODS = ("features", "lagrangian")


class Identity(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        return x


def affine_problem(rng: np.random.Generator, queries: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Core draws `[pairs, n, d]`, query draws `[queries, n, d]` and the exact widths at radius 1."""
    core, query = (
        rng.normal(size=(n, 1, 6)) * s + rng.normal(size=(n, 16, 6)) / 3 for n, s in ((8, 1), (queries, 2))
    )
    rows, means = (np.concatenate([x, np.ones((len(x), 1))], 1) for x in (core.reshape(-1, 6), query.mean(1)))
    return core, query, np.sqrt((means * np.linalg.solve(rows.T @ rows / 16, means.T).T).sum(1))


def table_problem(rng: np.random.Generator, queries: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Six states, on which an MLP can take any values. So the width is `sqrt(sum_s q(s)^2 / mass(s))`."""
    points = rng.normal(size=(6, 6))
    laws = rng.dirichlet(np.full(6, 0.3), queries)
    core = np.append(np.arange(6), rng.choice(6, 122, p=rng.dirichlet(np.ones(6)))).reshape(8, 16)
    query = np.array([rng.choice(6, 16, p=law) for law in laws])
    shares = (query[..., None] == np.arange(6)).mean(1)
    return points[core], points[query], np.sqrt((shares**2 / (np.bincount(core.ravel()) / 16)).sum(1))


def exact(args: argparse.Namespace) -> list[study.Row]:
    problems = {"linear network": (affine_problem, Identity()), "MLP on six states": (table_problem, None)}
    key, queries, rows = jax.random.key(0, impl=args.key_kind), 2 if args.quick else 32, []
    page, panels = study.figure(2)
    study.print_row("Class", "Width", "Median error", "Largest error", "Milliseconds a query", head=True)
    for panel, (name, (problem, module)) in zip(panels, problems.items(), strict=True):
        for method in METHODS[: 1 if args.quick and module is None else 2]:
            family = rvfs.values.Neural(module, steps=10 if args.quick else 300, width_method=method)
            fit, found = jax.jit(family.fit), []
            width = jax.jit(jax.vmap(family.width, (None, 0, None, None)))
            for seed in range(1 if args.quick else 5):
                core, query, widths = problem(np.random.default_rng(seed), queries)
                data = rvfs.values.Regression.of(jnp.float32(core), jnp.float32(np.tanh(core[..., 0])))
                given = (fit(key, data), jnp.float32(query), jnp.full(16, 1 / 16), 1.0)
                found += zip(widths, np.asarray(width(*given)), strict=True)
            seconds = study.best_seconds(lambda width=width, given=given: width(*given), 1) / queries
            rows += [
                {"class": name, "method": method, "exact": a, "found": b, "seconds": seconds}
                for a, b in found
            ]
            errors = [abs(b / a - 1) for a, b in found]
            study.print_row(
                name, method, f"{np.median(errors):.2%}", f"{max(errors):.2%}", f"{1e3 * seconds:.2g}"
            )
            panel.plot(*zip(*found, strict=True), "ox"[method == "lagrangian"], markersize=4, label=method)
        panel.axline((0, 0), slope=1, color="0.6", linewidth=1)
        panel.set(title=name, xlabel="exact width", ylabel="width found")
        panel.legend(frameon=False)
    page.savefig(args.out / "widths-exact.png")
    return rows


def runs(args: argparse.Namespace) -> list[study.Row]:
    env: Any = rvfs_envs.make("lock", 2 if args.quick else 6, negate=True, num_actions=2 if args.quick else 4)
    study.print_row("Width", "Return", "Steps", "Status", "Seconds, less compiling", head=True)
    rows = []
    for method in METHODS[: 1 if args.quick else 2]:
        sizes = {"hidden": 8, "steps": 10} if args.quick else {}
        algorithm = rvfs.RVFS(rvfs.values.Neural(width_method=method, **sizes), num_test=2)
        found = [
            {
                "method": method,
                **study.run(env, seed, args.key_kind, algorithm, max_steps=10**4 if args.quick else 10**5)[1],
            }
            for seed in range(1 if args.quick else 3)
        ]
        study.print_row(
            method,
            study.spread(row["return"] for row in found),
            study.spread((row["steps"] for row in found), ",.0f"),
            ", ".join(row["status"] for row in found),
            study.spread((row["seconds"] - row["compile_seconds"] for row in found), ".1f"),
        )
        rows += found
    return rows


def main(argv: list[str] | None = None) -> None:
    parts = {"exact": exact, "runs": runs}
    study.run_parts("widths", parts, study.options(__doc__, parts).parse_args(argv))


if __name__ == "__main__":
    main()
