"""A study's folder: what it was asked, its rows so far, and a run folder for each row."""

from __future__ import annotations

import json
import urllib.parse
from pathlib import Path
from typing import Any

from rvfs_jax.run import identity
from rvfs_jax.run.files import to_json, write_whole
from rvfs_jax.run.folder import check_unused, lock, read_json, seed_folder
from rvfs_jax.studies.measures import COLUMNS, Row
from rvfs_jax.studies.result import Study

VERSION = 1
RECORD, TABLE, PLOT = "study.json", "rows.csv", "scaling.png"


class StudyFolder:
    """Opening it checks a stored study against this one. `points` holds the settings of each value."""

    def __init__(self, path: Path, over: str, points: dict[str, Any], resume: bool, host: bool) -> None:
        self.path, self.over = path, over
        self.points, self.rows = json.loads(to_json(points)), list[Row]()
        if (path / RECORD).exists() and not resume:
            raise ValueError(
                f"{path} holds a study. Continue it with resume=True (--resume), or choose a new folder."
            )
        if not (path / RECORD).exists():
            check_unused(path)
        path.mkdir(parents=True, exist_ok=True)
        self._lock = lock(path)
        try:
            if (path / RECORD).exists():
                self._take_over(read_json(path / RECORD, ("over", "points", "rows"), VERSION), host)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._lock.close()

    def _take_over(self, stored: dict[str, Any], host: bool) -> None:
        try:
            rows = [{name: row[name] for name in COLUMNS} for row in stored["rows"]]
            common = [text for text in self.points if text in stored["points"]]
            changes = [
                x for t in common for x in identity.differences(stored["points"][t], self.points[t], host)
            ]
        except (KeyError, TypeError):
            raise ValueError(f"{self.path / RECORD} is damaged. Restore it from a copy.") from None
        if stored["over"] != self.over:
            changes = [f"it varies {stored['over']}, not {self.over}"]
        elif not common:
            changes = [f"none of its values of {self.over} is among these"]
        if changes:
            raise ValueError(
                f"{self.path} holds another study: {'; '.join(list(dict.fromkeys(changes))[:6])}. Resume "
                "with its own settings and at least one of its values, or choose a new folder."
            )
        self.points, self.rows = self.points | stored["points"], rows

    def run_dir(self, value: Any, seed: int) -> Path:
        return seed_folder(self.path / urllib.parse.quote(f"{self.over}={value}", safe="=+"), seed)

    def save(self, study: Study) -> None:
        """Rows of values or seeds that this call left out stay stored."""
        known = {(str(row["value"]), row["seed"]): row for row in (*self.rows, *study.rows)}
        self.rows = list(known.values())
        record = {"version": VERSION, **study.summary(), "rows": self.rows, "points": self.points}
        write_whole(self.path / RECORD, f"{to_json(record, indent=1)}\n".encode())
        write_whole(self.path / TABLE, study.csv().encode(errors="replace"))

    def plot(self, study: Study) -> None:
        from rvfs_jax.studies.plot import draw  # Matplotlib is slow to import.

        if (png := draw(study)) is not None:
            write_whole(self.path / PLOT, png)
