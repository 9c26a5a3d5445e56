"""`rvfs report`."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import tyro

from rvfs_jax.cli import options
from rvfs_jax.report import page
from rvfs_jax.run.folder import read_runs


@dataclasses.dataclass(frozen=True)
class Options:
    """Plot and diagnose stored runs, as one self-contained HTML page and as PNG files beside it."""

    folders: Annotated[tyro.conf.Positional[list[Path]], tyro.conf.arg(metavar="DIR ...")]
    """Run folders, or folders of seeds. Each gets a colour."""
    out: Path | None = None
    """A folder, or the page's own path if it ends in .html; by default report/ inside the first DIR."""


def main(argv: Sequence[str]) -> int:
    chosen = options.parse(Options, "report", argv)
    if not chosen.folders:
        raise ValueError("Name at least one run folder, as in `rvfs report runs/lock`.")
    names = [folder.resolve().name for folder in chosen.folders]
    groups = {
        name if names.count(name) == 1 else str(folder): read_runs(folder)
        for name, folder in zip(names, chosen.folders, strict=True)
    }
    out = chosen.out or chosen.folders[0] / "report"
    for path in page.write(out if out.suffix == ".html" else out / "report.html", groups):
        print(path)
    print(*page.advice(groups), sep="\n", file=sys.stderr)
    return 0
