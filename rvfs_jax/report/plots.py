"""The plots of a report. Each takes runs in named groups, and gives None if they hold nothing for it."""

from __future__ import annotations

import io
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from rvfs_jax.history import returned_round
from rvfs_jax.run.folder import StoredRun

Groups = Mapping[str, Sequence[StoredRun]]

COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#6A3D9A", "#8C6D31", "#17BECF")
STYLE: Any = {
    "text.parse_math": False,  # A folder's name is text, dollar signs and all.
    "text.usetex": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.titlesize": "medium",
    "grid.color": "0.92",
    "legend.frameon": False,
}


_MOST_COSTS = 8


class Plot(NamedTuple):
    name: str  # of its file
    title: str
    caption: str
    png: bytes


def _coloured(groups: Groups) -> Iterator[tuple[str, Sequence[StoredRun], str]]:
    for index, (name, runs) in enumerate(groups.items()):
        yield _short(name), runs, COLOURS[index % len(COLOURS)]


def _short(name: str) -> str:
    return name if len(name) <= 32 else f"...{name[-29:]}"


def _legend(figure: Figure, entries: Mapping[str, Any]) -> None:
    """Explicit entries, since matplotlib would drop a label that begins with an underscore."""
    figure.legend(
        list(entries.values()), list(entries), loc="outside lower center", ncols=min(len(entries), 4)
    )


def _optima(groups: Groups) -> set[float]:
    return {run.record["optimal_return"] for runs in groups.values() for run in runs} - {None}


def _curve(rows: Sequence[dict[str, Any]], prefix: str = "") -> np.ndarray:
    """`[n, 3]` steps, return and standard error."""
    mean, stderr = f"{prefix}return_mean", f"{prefix}return_stderr"
    points = [(x["simulator_steps"], x[mean], x.get(stderr) or 0) for x in rows if x.get(mean) is not None]
    return np.array(points, float).reshape(-1, 3)


def _beside_the_curve(axes: Axes, runs: Sequence[StoredRun], colour: str) -> dict[str, Any]:
    """The held-out curves, and the final scores. Those are on other episodes, so no line joins them."""
    entries = {}
    style: Any = {"color": colour, "alpha": 0.5 if len(runs) > 1 else 1}
    for run in runs:
        result = run.result or {}
        if len(held_out := _curve(run.rounds, "held_out_")):
            entries["held out"] = axes.errorbar(*held_out.T, **style | {"fmt": ".--"})
        finals = {"final score": ("", "D")}
        if "training_return_mean" in result:
            finals = {"final score": ("training_", "D"), "final score, held out": ("", "s")}
        for label, (prefix, marker) in finals.items():
            if len(final := _curve([result], prefix)):
                entries[label] = axes.errorbar(*final.T, markerfacecolor="white", **style | {"fmt": marker})
    return entries


def returns(groups: Groups) -> Figure | None:
    figure = Figure((8, 4.2), layout="constrained")
    axes = figure.subplots()
    entries: dict[str, Any] = {}
    for name, runs, colour in _coloured(groups):
        curves = [curve for run in runs if len(curve := _curve(run.rounds))]
        entries |= _beside_the_curve(axes, runs, colour)
        several = len(curves) > 1
        for steps, means, errors in (curve.T for curve in curves):
            style: Any = {
                "color": colour,
                "alpha": 0.35 if several else 1,
                "linewidth": 1 if several else 1.8,
            }
            (entries[name],) = axes.plot(steps, means, ".-", drawstyle="steps-post", **style)
            axes.errorbar(steps, means, errors, linestyle="none", **style)
        if several:
            # From where every seed has a score; a seed that has ended keeps its last one.
            grid = np.unique(np.concatenate([curve[:, 0] for curve in curves]))
            grid = grid[grid >= max(curve[0, 0] for curve in curves)]
            held = [curve[np.searchsorted(curve[:, 0], grid, "right") - 1, 1] for curve in curves]
            del entries[name]
            axes.fill_between(
                grid, np.min(held, 0), np.max(held, 0), step="post", color=colour, alpha=0.15, linewidth=0
            )
            (entries[f"{name}, mean of {len(curves)} seeds"],) = axes.plot(
                grid,
                np.mean(held, 0),
                "o-",
                drawstyle="steps-post",
                color=colour,
                linewidth=2.2,
                markevery=[-1],
            )
    if not entries:
        return None
    for optimum in _optima(groups):
        entries["optimum"] = axes.axhline(optimum, color="0.4", linestyle="--", linewidth=1, zorder=1)
    for runs in groups.values():
        if found := [x for run in runs if (x := (run.result or {}).get("random_return_mean")) is not None]:
            entries["random play"] = axes.axhline(
                np.mean(found), color="0.4", linestyle=":", linewidth=1, zorder=1
            )
        if found := [x for run in runs if (x := (run.result or {}).get("baseline_return_mean")) is not None]:
            errors = [(run.result or {}).get("baseline_return_stderr") or 0 for run in runs]
            error = np.linalg.norm(errors) / len(found)
            axes.axhspan(np.mean(found) - error, np.mean(found) + error, color="0.1", alpha=0.07, linewidth=0)
            entries["baseline"] = axes.axhline(
                np.mean(found), color="0.1", linestyle="-.", linewidth=1, zorder=1
            )
    low, high = axes.dataLim.intervalx
    if "random play" not in entries:  # With neither that nor 0 in view, a solved task's noise would fill it.
        axes.update_datalim([(low, 0)])
    axes.autoscale_view()
    if low > 0 and high > 100 * low:
        axes.set_xscale("log")
    else:
        axes.set_xlim(0, 1.04 * max(high, 1))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.set(xlabel="simulator steps", ylabel="return on fresh episodes")
    axes.grid()
    _legend(figure, entries)
    return figure


def costs(groups: Groups) -> Figure | None:
    rows = [row for runs in groups.values() for run in runs for row in run.rounds]
    if not (names := sorted({name for row in rows for name in row.get("costs", ())})[:_MOST_COSTS]):
        return None
    figure = Figure((8, 1.4 + 2 * len(names)), layout="constrained")
    entries = {}
    for axes, cost in zip(figure.subplots(len(names), sharex=True, squeeze=False).flat, names, strict=True):
        for name, runs, colour in _coloured(groups):
            for run in runs:
                for label, key, line in ((name, "costs", ".-"), ("held out", "held_out_costs", ".--")):
                    found = [
                        (x["simulator_steps"], x[key][cost]) for x in run.rounds if cost in x.get(key, ())
                    ]
                    if points := [(steps, x["mean"], x["stderr"] or 0) for steps, x in found]:
                        style: Any = {"fmt": line, "color": colour, "alpha": max(1 / len(runs), 0.5)}
                        entries[label] = axes.errorbar(*np.transpose(points), **style)
                if (bound := run.record["settings"].get("limits", {}).get(cost)) is not None:
                    entries["limit"] = axes.axhline(bound, color="0.1", linestyle="-.", linewidth=1, zorder=1)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.set(title=_short(cost), xlabel="simulator steps" * axes.get_subplotspec().is_last_row())
        axes.grid()
    _legend(figure, entries)
    return figure


def losses(groups: Groups) -> Figure | None:
    titles = {
        "policy_loss": "policy loss",
        "td_error": "error of the value",
        "entropy": "entropy",
        "gradient_norm": "norm of the gradient",
    }
    figure = Figure((8, 4.6), layout="constrained")
    entries = {}
    for axes, (metric, title) in zip(figure.subplots(2, 2, sharex=True).flat, titles.items(), strict=True):
        for name, runs, colour in _coloured(groups):
            for run in runs:
                if points := [
                    (x["simulator_steps"], x[metric]) for x in run.rounds if x.get(metric) is not None
                ]:
                    (entries[name],) = axes.plot(
                        *np.transpose(points), ".-", color=colour, alpha=max(1 / len(runs), 0.5)
                    )
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.set(title=title, xlabel="simulator steps" * axes.get_subplotspec().is_last_row())
        axes.grid()
    if not entries:
        return None
    _legend(figure, entries)
    return figure


def layers(groups: Groups) -> Figure | None:
    figure = Figure((8, 3.6), layout="constrained")
    entries = {}
    titles = {"core_pairs": "core pairs", "widths": "widest test / threshold"}
    rounds = [row for runs in groups.values() for run in runs for row in run.rounds]
    metrics = [metric for metric in titles if any(row.get(metric) for row in rounds)]
    if not metrics:
        return None
    for axes, metric in zip(figure.subplots(1, len(metrics), squeeze=False)[0], metrics, strict=True):
        for name, runs, colour in _coloured(groups):
            for run in runs:
                for row in [row for row in run.rounds if row.get(metric)][-1:]:
                    values = np.array(row[metric], float)
                    (entries[name],) = axes.plot(
                        values,
                        ".-" if len(values) <= 50 else "-",
                        color=colour,
                        alpha=max(1 / len(runs), 0.5),
                    )
        if metric == "widths":
            entries["threshold"] = axes.axhline(1, color="0.4", linestyle="--", linewidth=1)
            if axes.dataLim.y1 > 20:
                axes.set_yscale("symlog", linthresh=1)
                axes.yaxis.set_major_formatter("{x:g}")
        else:
            axes.yaxis.set_major_locator(MaxNLocator(integer=True))
        top = 1.1 * max(axes.dataLim.y1, 1)
        axes.set(
            xlabel="layer", ylabel=titles[metric], ylim=(-0.02 * (1 if metric == "widths" else top), top)
        )
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.grid()
    _legend(figure, entries)
    return figure


def _finished(groups: Groups) -> dict[str, list[dict[str, Any]]]:
    results = {name: [run.result for run in runs if run.result] for name, runs in groups.items()}
    return {name: found for name, found in results.items() if found}


def _name_rows(axes: Axes, names: Sequence[str]) -> None:
    axes.set_yticks(range(len(names)), [_short(name) for name in names])
    axes.set_ylim(len(names) - 0.5, -0.5)
    axes.grid(axis="x")


def phases(groups: Groups) -> Figure | None:
    if not (finished := _finished(groups)):
        return None
    figure = Figure((8, 1.9 + 0.45 * len(finished)), layout="constrained")
    shares: dict[str, Callable[[dict[str, Any]], dict[str, float]]] = {
        "simulator steps": lambda result: result["steps_by_phase"],
        "seconds": lambda result: {**result["seconds_by_phase"], "compiling": result["compile_seconds"]},
    }
    colours = {"compiling": "0.8", "setup": "0.6", "checkpoint": "0.35"}
    entries = {}
    both = figure.subplots(1, 2, sharey=True)
    for axes, (label, share) in zip(both, shares.items(), strict=True):
        spent = [[share(result) for result in results] for results in finished.values()]
        left = np.zeros(len(spent))
        names = dict.fromkeys(phase for group in spent for run in group for phase in run)
        for phase in sorted(names, key=lambda phase: phase in ("compiling", "setup", "checkpoint")):
            colour = colours.setdefault(phase, COLOURS[(len(colours) - 3) % len(COLOURS)])
            means = np.array([np.mean([run.get(phase, 0) for run in group]) for group in spent])
            entries[phase] = axes.barh(range(len(spent)), means, 0.6, left, color=colour)
            left = left + means
        axes.set(xlabel=label, xlim=(0, 1.04 * left.max() or 1))
        _name_rows(axes, list(finished))
    both[0].xaxis.set_major_formatter(EngFormatter(sep=""))
    _legend(figure, entries)
    return figure


def planner(groups: Groups) -> Figure | None:
    if not (finished := _finished(groups)):
        return None
    figure = Figure((8, 1.6 + 0.6 * len(finished)), layout="constrained")
    axes = figure.subplots()
    entries: dict[str, Any] = {}
    kinds = (("executable policy", "", -0.15, "o"), ("planner (uses the simulator)", "planner_", 0.15, "s"))
    for (label, prefix, shift, marker), colour in zip(kinds, COLOURS, strict=False):
        for row, results in enumerate(finished.values()):
            scored = [result for result in results if result.get(f"{prefix}return_mean") is not None]
            if prefix and not scored:
                place: dict[str, Any] = {
                    "transform": axes.get_yaxis_transform(),
                    "va": "center",
                    "color": "0.4",
                }
                axes.text(
                    0.01, row + shift, "no planner score: none exists, or it costs too many steps", **place
                )
            if scored:
                means = [result[f"{prefix}return_mean"] for result in scored]
                errors = [result[f"{prefix}return_stderr"] or 0 for result in scored]
                heights = row + shift + np.linspace(-0.12, 0.12, len(scored) + 2)[1:-1]
                entries[label] = axes.errorbar(means, heights, None, errors, marker, color=colour, alpha=0.8)
    for row, name in enumerate(finished):
        estimates = [returned_round(run.rounds).get("value_estimate") for run in groups[name] if run.result]
        if known := [estimate for estimate in estimates if estimate is not None]:
            (entries["estimate (no evidence)"],) = axes.plot(known, [row] * len(known), "x", color="0.3")
        for optimum in _optima({name: groups[name]}):
            entries["optimum"] = axes.vlines(
                optimum, row - 0.4, row + 0.4, "0.4", "--", linewidth=1, zorder=1
            )
    axes.update_datalim([(0, 0)])
    axes.autoscale_view()
    axes.set_xlabel("return on fresh episodes")
    _name_rows(axes, list(finished))
    _legend(figure, entries)
    return figure


_PLOTS = (
    (
        returns,
        "Return against simulator steps",
        "Each policy scored in training, and the one returned. The stream's points share their episodes. "
        "Bars are one standard error. A band runs from the worst seed to the best.",
    ),
    (costs, "Costs against simulator steps", "On the episodes of the returns. Bars are one standard error."),
    (losses, "The stream's fit", "Means over the iterations just before each score."),
    (layers, "Core pairs and widths by layer", "At each run's last round. A width above 1 fails the test."),
    (
        phases,
        "Where the steps and the time went",
        "The mean over seeds. A seed that waits for another to compile books that wait to its phase.",
    ),
    (
        planner,
        "Estimate, planner and policy",
        "One point for each seed. A planner too costly to score is left out.",
    ),
)


def draw(groups: Groups) -> list[Plot]:
    """Every plot that these runs have data for."""
    plots = []
    with matplotlib.rc_context(STYLE):
        for make, title, caption in _PLOTS:
            if (figure := make(groups)) is not None:
                figure.suptitle(title)
                figure.savefig(png := io.BytesIO(), format="png", dpi=150, metadata={"Software": None})
                plots.append(Plot(make.__name__, title, caption, png.getvalue()))
    return plots
