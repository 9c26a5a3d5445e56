"""What a study gives back, and its forms as a table, CSV and JSON."""

from __future__ import annotations

import csv
import dataclasses
import io
import math
import statistics
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rvfs_jax.run.files import plain
from rvfs_jax.studies.exponents import MEASURES
from rvfs_jax.studies.measures import COLUMNS, Row

_SHOWN = {
    "error": "error",
    "backup_error": "backup error",
    "simulator_steps": "steps",
    "steps_to_solve": "to solve",
    "warm_seconds": "warm seconds",
    "compile_seconds": "compiling",
    "memory_bytes": "bytes",
}


@dataclasses.dataclass(frozen=True, repr=False)
class Study:
    """A scaling study. `str` gives its table."""

    over: str  # the name of what was varied
    rows: tuple[Row, ...]  # one for each value and seed
    exponents: dict[str, dict[str, Any]]  # by measure: `exponent`, `low`, `high`, `theory` and more
    complete: bool  # false after Ctrl-C or SIGTERM
    run_dir: Path | None = None  # the folder, if all of the study reached it

    def summary(self) -> dict[str, Any]:
        """As plain data, fit for strict JSON."""
        return dict(plain({name: getattr(self, name) for name in ("over", "complete", "exponents", "rows")}))

    def csv(self) -> str:
        writer = csv.writer(text := io.StringIO())
        writer.writerows([COLUMNS, *([_as_text(row[name]) for name in COLUMNS] for row in self.rows)])
        return text.getvalue()

    def __str__(self) -> str:
        shown = [name for name in _SHOWN if any(row[name] is not None for row in self.rows)]
        lines = [[self.over, "return", *(_SHOWN[name] for name in shown), "status"]]
        for value in dict.fromkeys(row["value"] for row in self.rows):
            same = [row for row in self.rows if row["value"] == value]
            statuses = ", ".join(f"{n} {status}" for status, n in Counter(r["status"] for r in same).items())
            lines.append([str(value), _returns(same), *(_mean(same, name) for name in shown), statuses])
        fits = [["exponent of", "fitted", "95% interval", "in theory"]]
        for measure, fit in self.exponents.items():
            interval = "" if fit["low"] is None else f"{fit['low']:.3f} to {fit['high']:.3f}"
            theory = "" if fit["theory"] is None else f"{fit['theory']:.3g}, {fit['theory_source']}"
            fits.append([MEASURES[measure], f"{fit['exponent']:.3f}", interval, theory])
        said = [(row, row["message"] if row["status"] == "failed" else row["warnings"]) for row in self.rows]
        remarks = dict.fromkeys(f"{self.over}={row['value']}: {text}" for row, text in said if text)
        parts = _aligned(lines), _aligned(fits) * bool(self.exponents), "\n".join(remarks)
        return "\n\n".join(filter(None, parts))

    def __repr__(self) -> str:
        return f"Study(over={self.over!r}, rows={len(self.rows)}, complete={self.complete})"


def _as_text(cell: Any) -> Any:
    """A spreadsheet would run text that begins like a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell


def _mean(rows: Sequence[Row], name: str) -> str:
    if not (found := [row[name] for row in rows if row[name] is not None]):
        return ""
    mean = statistics.fmean(found)
    return (f"{mean:,.0f}" if mean >= 1000 else f"{mean:.3g}") + f" ({len(found)})" * (len(found) < len(rows))


def _returns(rows: Sequence[Row]) -> str:
    """The standard error is over the seeds, and at least what their episodes leave."""
    if not (scored := [row for row in rows if row["return_mean"] is not None]):
        return ""
    means = [row["return_mean"] for row in scored]
    error = math.hypot(*(row["return_stderr"] for row in scored)) / len(scored)
    if len(means) > 1:
        error = max(error, statistics.stdev(means) / math.sqrt(len(means)))
    return f"{statistics.fmean(means):.5g} +/- {error:.2g}"


def _aligned(lines: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
