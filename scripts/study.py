"""What the benchmark scripts share: their options, one measured run, tables and plots."""

import argparse
import concurrent.futures
import csv
import multiprocessing
import resource
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

import rvfs_jax as rvfs

Row = dict[str, Any]


def options(
    description: str | None, parts: Iterable[str] = (), key_kind: bool = True
) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    if parts := list(parts):
        parser.add_argument("--only", nargs="+", choices=parts, default=parts, help="the parts to run")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to see that it runs")
    parser.add_argument("--out", type=Path, default=Path("results"), help="the folder for CSV and plots")
    if key_kind:
        parser.add_argument("--key-kind", choices=["threefry2x32", "philox4x32"], default="threefry2x32")
    return parser


def hardware() -> str:
    return f"{jax.device_count()} x {jax.devices()[0].device_kind}, jax {jax.__version__}"


def peak_gib() -> float:
    """This process's largest resident memory so far. On Linux, `ru_maxrss` would include its parent's."""
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**30
    return int(Path("/proc/self/status").read_text("utf-8").partition("VmHWM:")[2].split()[0]) / 2**20


def run(env: Any, seed: int, kind: str, *args: Any, **settings: Any) -> tuple[rvfs.Result, Row]:
    """Train, then score the executable policy on fresh episodes, of held-out data if there is any."""
    result = rvfs.train(jax.random.key(seed, impl=kind), env, *args, **settings)
    scored = env.for_evaluation() if hasattr(env, "for_evaluation") else env
    score = rvfs.evaluate(jax.random.key(1_000_000 + seed, impl=kind), scored, result.policy, episodes=4000)
    return result, {
        "seed": seed,
        "return": score.mean,
        "stderr": score.stderr,
        "steps": result.simulator_steps,
        "status": str(result.status),
        "values": result.values,
        "seconds": result.seconds,
        "compile_seconds": result.compile_seconds,
        "peak_gib": peak_gib(),
    }


def in_new_processes(function: Callable[..., Any], tasks: Sequence[tuple], jobs: int = 1) -> Iterator[Any]:
    """`function(*task)` for each task, each in a process of its own, so that it starts cold."""
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(jobs, context, max_tasks_per_child=1) as pool:
        yield from pool.map(function, *zip(*tasks, strict=True))


def best_seconds(work: Callable[[], Any], repeats: int = 3) -> float:
    """The shortest of a few calls, after one that compiles."""
    times = []
    for _ in range(repeats + 1):
        began = time.perf_counter()
        jax.block_until_ready(work())
        times.append(time.perf_counter() - began)
    return min(times[1:])


def spread(numbers: Iterable[float], form: str = ".4g") -> str:
    """The mean, with the least and the largest if they differ."""
    numbers = list(numbers)
    mean, low, high = (f"{f(numbers):{form}}" for f in (np.mean, min, max))
    return mean if low == high else f"{mean} ({low} to {high})"


def groups(rows: Iterable[Row], *names: str) -> dict[tuple, list[Row]]:
    found: dict[tuple, list[Row]] = {}
    for row in rows:
        found.setdefault(tuple(row[name] for name in names), []).append(row)
    return found


def print_row(*cells: Any, head: bool = False) -> None:
    print("| " + " | ".join(map(str, cells)) + " |" + ("\n" + "|---" * len(cells) + "|") * head, flush=True)


def write_csv(path: Path, rows: Sequence[Row]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(dict.fromkeys(name for row in rows for name in row)))
        writer.writeheader()
        writer.writerows(rows)


def figure(panels: int, columns: int = 4) -> tuple[Figure, list[Axes]]:
    columns = min(columns, panels)
    rows = -(-panels // columns)
    page = Figure((3.4 * columns + 0.6, 2.9 * rows + 0.4), layout="constrained", dpi=110)
    axes = [page.add_subplot(rows, columns, index + 1) for index in range(panels)]
    for panel in axes:
        panel.spines[["top", "right"]].set_visible(False)
        panel.grid(color="0.92")
        panel.set_axisbelow(True)
    return page, axes


def run_parts(
    name: str, parts: dict[str, Callable[[argparse.Namespace], list[Row]]], args: argparse.Namespace
) -> None:
    args.out.mkdir(parents=True, exist_ok=True)
    for part in args.only:
        print(f"\n{part}: {hardware()}, {args.key_kind} keys\n")
        rows = [{**row, "hardware": hardware(), "key_kind": args.key_kind} for row in parts[part](args)]
        write_csv(args.out / f"{name}-{part}.csv", rows)
