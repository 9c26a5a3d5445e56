"""One HTML page that needs no other file. Every stored string passes through `_tag`, which escapes it."""

from __future__ import annotations

import base64
import html
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from rvfs_jax.report.plots import Groups, Plot, draw
from rvfs_jax.run.files import write_whole
from rvfs_jax.run.folder import StoredRun

_HEAD = """<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>rvfs report</title>
<style>
body { font: 15px/1.5 system-ui, sans-serif; max-width: 62rem; margin: 2rem auto; padding: 0 1rem;
       color: #222; background: #fff }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; display: block; overflow-x: auto }
th, td { text-align: left; padding: .25rem 1rem .25rem 0; border-bottom: 1px solid #ddd }
figure { margin: 2rem 0 } img { width: 100%; max-width: 52rem } figcaption { color: #555 }
summary { cursor: pointer }
</style></head><body>
<h1>rvfs report</h1>
"""
_COLUMNS = ("Run", "Environment", "Algorithm", "Status", "Return", "Planner", "Optimum", "Steps", "Seconds")


def _tag(name: str, text: Any) -> str:
    return f"<{name}>{html.escape(str(text))}</{name}>"


def _table(head: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    lines = [[_tag("th", cell) for cell in head], *([_tag("td", cell) for cell in row] for row in rows)]
    return "<table>\n" + "".join(f"<tr>{''.join(line)}</tr>\n" for line in lines) + "</table>"


def _score(result: dict[str, Any], prefix: str) -> str:
    mean, stderr = result.get(f"{prefix}return_mean"), result.get(f"{prefix}return_stderr")
    return "" if mean is None else f"{mean:.4g}" if stderr is None else f"{mean:.4g} ± {stderr:.2g}"


def _row(label: str, run: StoredRun) -> list[str]:
    settings, result, optimum = run.record["settings"], run.result or {}, run.record["optimal_return"]
    env = (run.record["command"] or settings)["env"].rpartition("/")[2]
    steps = (result or (run.rounds[-1] if run.rounds else {})).get("simulator_steps", 0)
    return [
        label,
        f"{env}, H = {settings['horizon']}",
        ", ".join(filter(None, (settings["algorithm"], result.get("schedule"), result.get("values")))),
        result.get("status", "unfinished"),
        _score(result, ""),
        _score(result, "planner_"),
        "" if optimum is None else f"{optimum:.4g}",
        f"{steps:,}",
        f"{result['seconds']:.1f}" if result else "",
    ]


def _details(label: str, run: StoredRun) -> str:
    result, record = run.result or {}, run.record
    said = [result.get("message"), *result.get("notes", ())]
    facts = {"max_steps": record["budgets"][-1]["max_steps"], **record["settings"], **record["versions"]}
    facts |= {f"{name} (command)": value for name, value in (record["command"] or {}).items()}
    body = "".join(_tag("p", text) for text in said if text) + _table(("Setting", "Value"), facts.items())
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
        _table(_COLUMNS, (_row(label, run) for label, run in runs)),
        *(
            _tag("p", f"Warning, {label}: {text}")
            for label, run in runs
            for text in (run.result or {}).get("warnings", ())
        ),
        *map(_figure, plots),
        _tag("h2", "Settings"),
        *(_details(label, run) for label, run in runs),
    ]
    files = {path: (_HEAD + "\n".join(parts) + "\n</body></html>\n").encode(errors="replace")}
    files |= {path.with_name(f"{path.stem}-{plot.name}.png"): plot.png for plot in plots}
    path.parent.mkdir(parents=True, exist_ok=True)
    for file, data in files.items():
        write_whole(file, data)
    return list(files)
