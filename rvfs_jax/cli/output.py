"""How the commands speak: results on stdout, all else on stderr."""

from __future__ import annotations

import contextlib
import os
import statistics
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import rich.console
import rich.progress

from rvfs_jax.run.progress import Progress, Throttled


@contextlib.contextmanager
def only_results_on_stdout() -> Iterator[None]:
    """Send what a simulator prints, or the C++ that links processes, to stderr, where it spares `--json`."""
    sys.stdout.flush()
    stdout = os.dup(1)
    try:
        os.dup2(2, 1)
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(stdout, 1)
        os.close(stdout)


@contextlib.contextmanager
def display(labels: Sequence[str]) -> Iterator[Callable[[Progress], None]]:
    """A live line for each run on a terminal; in a log, a plain line every few seconds."""
    console = rich.console.Console(stderr=True)
    if not console.is_interactive:
        yield Throttled(lambda report: print(f"{labels[report.run]}: {report}", file=sys.stderr, flush=True))
        return
    columns = (
        rich.progress.SpinnerColumn(),
        rich.progress.TimeElapsedColumn(),
        rich.progress.TextColumn("{task.description}", markup=False),
    )
    with rich.progress.Progress(*columns, console=console, transient=True, refresh_per_second=4) as live:
        tasks = {0: live.add_task(f"{labels[0]}: compiling", total=None)}

        def show(report: Progress) -> None:
            if report.run not in tasks:
                tasks[report.run] = live.add_task("", total=None)
            live.update(
                tasks[report.run], description=f"{labels[report.run]}: {report}", visible=not report.done
            )

        yield show


def spread(runs: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """The returns of several seeds as one. Its standard error is over the seeds, so it covers training."""
    means = [run["return_mean"] for run in runs]
    deviation = statistics.stdev(means) if len(means) > 1 else None
    return {
        "return_mean": statistics.fmean(means),
        "return_stderr": runs[0]["return_stderr"] if deviation is None else deviation / len(means) ** 0.5,
        "return_std": deviation,
        "return_min": min(means),
        "return_max": max(means),
    }


def returns_text(row: dict[str, Any]) -> str:
    """`row`'s return, what it was measured on, and the optimum if it is known."""
    text = f"{row['return_mean']:.6g} +/- {row['return_stderr']:.2g}"
    if "runs" in row:
        text += f" over {len(row['runs'])} seeds, from {row['return_min']:.6g} to {row['return_max']:.6g}"
    elif "steps" in row:
        text += f" a step, on {row['episodes']:,} fresh runs of {row['steps']:,} steps"
    elif "training_episodes" in row:
        text += f" on {row['episodes']:,} held-out scenarios"
    else:
        text += f" on {row['episodes']:,} fresh episodes"
    return text if row.get("optimal_return") is None else f"{text} (optimum {row['optimal_return']:.6g})"


def cost_rows(run: dict[str, Any], which: str = "") -> list[tuple[str, str]]:
    rows = []
    for name, cost in run.get("costs", {}).items():
        bound = run.get("limits", {}).get(name)
        limit = "" if bound is None else f" (limit {bound:.6g})"
        rows.append((f"cost {name}{which}", f"{cost['mean']:.6g} +/- {cost['stderr']:.2g}{limit}"))
    return rows


def print_rows(rows: Sequence[tuple[str, str]]) -> None:
    width = max(len(name) for name, _ in rows)
    for name, text in rows:
        print(f"{name:<{width}}  {text}")
