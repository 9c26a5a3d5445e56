"""Mixed actions, limits, held-out days and ONNX.

microgrid  with memory, with and without a limit on unserved load
exact      limits on tasks whose constrained optima are known
days       how often the interval of a gain covers the gain on held-out days
onnx       agreement and time of one call in onnxruntime, beside the policy under jit
"""

import argparse
import functools
import tempfile
import timeit
import warnings
from pathlib import Path
from typing import Any

import jax
import numpy as np

import rvfs_envs
import rvfs_jax as rvfs
import study
from plant_tasks import Chain, Days, Engine, Shortcut, Tap, Tools, price_table, thresholds, untrained
from rvfs_jax.pytrees import by_name

SCORING_KEY = 1_000_000


def _limited(
    args: argparse.Namespace, label: str, env: Any, optimum: float, steps: int, **given: Any
) -> list[study.Row]:
    rows = []
    limits = given.get("limits", {})
    for seed in range(1 if args.quick else 3):
        result = rvfs.train(jax.random.key(seed), env, max_steps=10_000 if args.quick else steps, **given)
        episodes = 64 if env.horizon is None or args.quick else 100_000
        score = rvfs.evaluate(jax.random.key(SCORING_KEY + seed), env, result.policy, episodes)
        share = max((score.costs[name].mean / bound for name, bound in limits.items()), default=np.nan)
        rows.append(
            {"task": label, "seed": seed, "return": score.mean, "stderr": score.stderr, "share": share}
        )
    returns, errors, shares = ([row[name] for row in rows] for name in ("return", "stderr", "share"))
    cells = study.spread(returns, ".5g"), f"{max(errors):.2g}", f"{optimum:.5g}", study.spread(shares, ".3f")
    study.print_row(label, f"{steps:,}", *cells)
    return rows


def _head() -> None:
    study.print_row("Task", "Budget", "Return", "s.e.", "Optimum", "Cost, as a share of its limit", head=True)


def microgrid(args: argparse.Namespace) -> list[study.Row]:
    _head()
    run = functools.partial(
        _limited,
        args,
        env=rvfs_envs.make("microgrid"),
        steps=2_000_000,
        algorithm=rvfs.Stream(recurrent=True),
    )
    return run("free", optimum=-7916) + run("1% of hours", optimum=-7927, limits={"unserved": 0.48})


def exact(args: argparse.Namespace) -> list[study.Row]:
    chain = Chain()
    both = {"heat": 5.0, "noise": 5.1}
    tight = {"heat": 4.5, "noise": 4.6}
    tasks = {
        "engine": (Engine(), {"wear": 2}, Engine().optimum(2)),
        "engine, with no end": (Engine(None), {"wear": 0.2}, Engine(None).optimum(0.2)),
        "shortcut": (Shortcut(), {"fines": 3}, 3),
        "tap": (Tap(), {"water": 12}, 12),
        "chain": (chain, {"heat": 4.8}, chain.optimum({"heat": 4.8})),
        "chain, with two limits": (chain, both, chain.optimum(both)),
        "chain, with two tight limits": (chain, tight, chain.optimum(tight)),
    }
    _head()
    return [
        row
        for label, (env, limits, optimum) in list(tasks.items())[: 1 if args.quick else None]
        for row in _limited(args, label, env, optimum, 300_000, limits=limits)
    ]


def days(args: argparse.Namespace) -> list[study.Row]:
    """It trains on 60 days and holds 60 out. Another 20,000 stand for all days."""
    every = Days(price_table(20_000, SCORING_KEY))
    rows = []
    study.print_row("Seed", "Training days", "Held-out days", "All days", "The run's interval", head=True)
    for seed in range(1 if args.quick else 10):
        tables = Days(price_table(60, seed)), Days(price_table(60, 100 + seed)), every
        kept: list[Any] = []
        result = rvfs.train(
            jax.random.key(seed),
            tables[0],
            max_steps=10_000 if args.quick else 400_000,
            baseline=thresholds,
            eval_env=tables[1],
            callback=lambda row, policy, kept=kept: row["best"] and kept.append(policy),
        )
        key = jax.random.key(SCORING_KEY)
        gains = [rvfs.compare(key, x, kept[-1], thresholds, starts=x.every_start()).mean for x in tables]
        low, high = result.gain.interval
        rows.append(
            dict(zip(("training", "held_out", "all"), gains, strict=True), seed=seed, low=low, high=high)
        )
        study.print_row(seed, *(f"{gain:.1f}" for gain in gains), f"{low:.1f} to {high:.1f}")
    for name in ("held_out", "all"):
        print(
            f"{name}: covered on {sum(x['low'] <= x[name] <= x['high'] for x in rows)} of {len(rows)} seeds"
        )
    return rows


def _microseconds(work: Any) -> float:
    work()
    return 1e6 * min(timeit.repeat(work, number=200, repeat=10)) / 200


def _one_call(path: Path, env: Any, policy: Any) -> tuple[float, float]:
    """In onnxruntime and under `jit`, each from NumPy arrays to a NumPy action."""
    import onnxruntime

    sim = rvfs.Simulator.of(env)
    state = sim.init(jax.random.key(0))
    observation, mask, legal = jax.device_get((sim.observe(state), sim.mask(state), sim.legal(state)))
    rvfs.export(path, policy, observation)
    session = onnxruntime.InferenceSession(path)
    carry, layer = jax.device_get(policy.initial_carry()), np.array(0, np.int32)
    given = by_name(observation) | {
        "observation": observation,
        "layer": layer,
        "legal": legal,
        "carry": carry,
    }
    given = {value.name: np.asarray(given[value.name]) for value in session.get_inputs()}
    step = jax.jit(lambda *arguments: policy.step(*arguments))
    arguments = carry, observation, layer, mask if policy.masked else None
    return (
        _microseconds(lambda: session.run(None, given)),
        _microseconds(lambda: jax.tree.map(np.asarray, step(*arguments))),
    )


def onnx(args: argparse.Namespace) -> list[study.Row]:
    """Each export has passed its own check of agreement."""
    make = rvfs_envs.make
    tasks = {
        "one choice": (make("lock", 10), None),
        "real": (make("raft"), None),
        "mixed, with a mask": (Tools(), None),
        "mixed, with memory": (make("microgrid"), True),
        "parts": (make("replenish"), None),
        "a set": (make("knapsack"), None),
        "a grid": (make("rooms"), None),
    }
    rows = []
    study.print_row("Policy", "Temperature", "onnxruntime, us", "jit, us", head=True)
    with tempfile.TemporaryDirectory() as folder:
        for label, (env, recurrent) in list(tasks.items())[: 1 if args.quick else None]:
            policy = untrained(jax.random.key(0), env, rvfs.Stream(recurrent=recurrent))
            for temperature in (0, 1):
                ours, jit = _one_call(Path(folder, "policy.onnx"), env, policy.with_temperature(temperature))
                rows.append({"policy": label, "temperature": temperature, "onnx": ours, "jit": jit})
                study.print_row(label, temperature, f"{ours:.0f}", f"{jit:.0f}")
    return rows


def main(argv: list[str] | None = None) -> None:
    parts = {part.__name__: part for part in (microgrid, exact, days, onnx)}
    args = study.options(__doc__, parts).parse_args(argv)
    with warnings.catch_warnings(action="ignore"):
        study.run_parts("plants", parts, args)


if __name__ == "__main__":
    main()
