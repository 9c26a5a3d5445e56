"""One HTML page that needs no other file. Every stored string passes through `_tag`, which escapes it."""

from __future__ import annotations

import base64
import html
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from rvfs_jax.history import returned_round
from rvfs_jax.report import diagnosis
from rvfs_jax.report.plots import Groups, Plot, draw
from rvfs_jax.run.files import write_whole
from rvfs_jax.run.folder import StoredRun

_HEAD = """<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>rvfs report</title>
<style>
body { font: 15px/1.5 system-ui, sans-serif; max-width: 72rem; margin: 2rem auto; padding: 0 1rem;
       color: #222; background: #fff }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; display: block; overflow-x: auto }
th, td { text-align: left; padding: .25rem 1rem .25rem 0; border-bottom: 1px solid #ddd }
figure { margin: 2rem 0 } img { width: 100%; max-width: 52rem } figcaption { color: #555 }
summary { cursor: pointer } details { margin: .5rem 0 } th { white-space: nowrap; vertical-align: top }
</style></head><body>
<h1>rvfs report</h1>
"""
_COLUMNS = (
    "Run",
    "Environment",
    "Algorithm",
    "Status",
    "Estimate",
    "Planner",
    "Policy",
    "Random play",
    "Optimum",
    "Steps",
    "Seconds",
)


def _tag(name: str, text: Any) -> str:
    return f"<{name}>{html.escape(str(text))}</{name}>"


def _table(head: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    lines = [[_tag("th", cell) for cell in head], *([_tag("td", cell) for cell in row] for row in rows)]
    return "<table>\n" + "".join(f"<tr>{''.join(line)}</tr>\n" for line in lines) + "</table>"


def _score(result: dict[str, Any], prefix: str) -> str:
    return _figure_text(result.get(f"{prefix}return_mean"), result.get(f"{prefix}return_stderr"))


def _costs(result: dict[str, Any], key: str, label: str) -> list[tuple[str, str]]:
    limits = {name: f", with a limit of {bound:.4g}" for name, bound in result.get("limits", {}).items()}
    return [
        (f"{label}: {name}", _figure_text(cost["mean"], cost["stderr"]) + limits.get(name, ""))
        for name, cost in result.get(key, {}).items()
    ]


def _figure_text(mean: float | None, stderr: float | None) -> str:
    return "" if mean is None else f"{mean:.4g}" if stderr is None else f"{mean:.4g}\xa0±\xa0{stderr:.2g}"


def _row(label: str, run: StoredRun) -> list[str]:
    settings = run.record["settings"]
    result = run.result or {}
    optimum = run.record["optimal_return"]
    env = (run.record["command"] or settings)["env"].rpartition("/")[2]
    estimate = returned_round(run.rounds).get("value_estimate")
    steps = (result or (run.rounds[-1] if run.rounds else {})).get("simulator_steps", 0)
    return [
        label,
        f"{env}, " + (f"H = {settings['horizon']}" if settings["horizon"] else "no end"),
        ", ".join(filter(None, (settings["algorithm"], result.get("schedule"), result.get("values")))),
        result.get("status", "unfinished"),
        "" if estimate is None else f"{estimate:.4g}",
        _score(result, "planner_"),
        _score(result, ""),
        _score(result, "random_"),
        "" if optimum is None else f"{optimum:.4g}",
        f"{steps:,}",
        f"{result['seconds']:.1f}" if result else "",
    ]


def _diagnosis(label: str, run: StoredRun, shown: bool) -> str:
    result = run.result or {}
    last = returned_round(run.rounds)
    facts = [
        ("Schedule and values", ", ".join(filter(None, (result.get("schedule"), result.get("values"))))),
        ("Why", " ".join(result.get("notes", ()))),
        ("How it ended", result.get("message")),
        ("Failed test", diagnosis.test_text(run)),
        ("Core set", diagnosis.core_text(run)),
        ("Baseline", _score(result, "baseline_")),
        ("Gain over it", _score(result, "gain_")),
        *_costs(result, "costs", "Cost"),
        *_costs(result, "baseline_costs", "The baseline's cost"),
        ("Held-out gap", diagnosis.gap_text(run)),
        ("Searches", diagnosis.search_text(run)),
        ("Draws for a backup", last.get("num_samples")),
        *(("Warning", text) for text in result.get("warnings", ())),
    ]
    body = "".join(f"<tr>{_tag('th', name)}{_tag('td', text)}</tr>\n" for name, text in facts if text)
    return f"<details{' open' * shown}>{_tag('summary', label)}<table>\n{body}</table></details>"


def advice(groups: Groups) -> list[str]:
    """For each group, the advice for its worst run that has any."""
    lines = []
    for name, runs in groups.items():
        ranked = sorted(
            runs, key=lambda run: (not diagnosis.verdict(run), (run.result or {}).get("return_mean") or 0)
        )
        every = [diagnosis.advise(run) for run in ranked]
        first = next((one for one in every if one.setting), every[0])
        alike = sum(one.setting == first.setting for one in every)
        lines.append(f"{name}{f' ({alike} of {len(runs)} seeds)' * (len(runs) > 1)}: {first}")
    return lines


def _details(label: str, run: StoredRun) -> str:
    record = run.record
    facts = {"max_steps": record["budgets"][-1]["max_steps"], **record["settings"], **record["versions"]}
    facts |= {f"{name} (command)": value for name, value in (record["command"] or {}).items()}
    body = _table(("Setting", "Value"), facts.items())
    return f"<details>{_tag('summary', label)}{body}</details>"


def _figure(plot: Plot) -> str:
    source = f"data:image/png;base64,{base64.b64encode(plot.png).decode()}"
    image = f'<img alt="{html.escape(plot.title)}" src="{source}">'
    return f"<figure>{image}{_tag('figcaption', plot.caption)}</figure>"


def write(path: Path, groups: Groups) -> list[Path]:
    """Write the page to `path` and each plot beside it, named after it. Returns the paths, the page first."""
    runs = [
        (f"{name}/{run.path.name}" if len(group) > 1 else name, run)
        for name, group in groups.items()
        for run in group
    ]
    plots = draw(groups)
    parts = [
        *(
            f"<p>{_tag('strong', f'{label}: {said}')}</p>"
            for label, run in runs
            if (said := diagnosis.verdict(run))
        ),
        _table(_COLUMNS, (_row(label, run) for label, run in runs)),
        _tag("h2", "Diagnosis"),
        _tag("p", "Of the round whose policy was returned."),
        *(
            _diagnosis(
                label,
                run,
                any(run is group[0] for group in groups.values())
                or bool(run.result and run.result.get("warnings")),
            )
            for label, run in runs
        ),
        _tag("h2", "Plots"),
        *map(_figure, plots),
        _tag("h2", "Settings"),
        *(_details(label, run) for label, run in runs),
        _tag("h2", "The one setting most worth changing"),
        *(_tag("p", line) for line in advice(groups)),
    ]
    files = {path: (_HEAD + "\n".join(parts) + "\n</body></html>\n").encode(errors="replace")}
    files |= {path.with_name(f"{path.stem}-{plot.name}.png"): plot.png for plot in plots}
    path.parent.mkdir(parents=True, exist_ok=True)
    for file, data in files.items():
        write_whole(file, data)
    return list(files)
