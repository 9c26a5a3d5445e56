"""Files that are whole or absent, and strict JSON."""

from __future__ import annotations

import json
import math
import os
import uuid
from pathlib import Path
from typing import Any

PARTIAL = ".partial"
"""The suffix of a file that is still being written, or was when its process died."""


def write_whole(path: Path, data: bytes | memoryview) -> None:
    """Write beside `path`, then rename. A kill or a full disk leaves what was there before."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}{PARTIAL}")
    try:
        with partial.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        partial.unlink(missing_ok=True)


def plain(value: Any) -> Any:
    """`value` as strict JSON data: arrays become lists, and NaN and infinities null."""
    if isinstance(value, dict):
        return {str(name): plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if hasattr(value, "tolist"):
        return plain(value.tolist())
    return None if isinstance(value, float) and not math.isfinite(value) else value


def to_json(value: Any, indent: int | None = None) -> str:
    return json.dumps(plain(value), indent=indent, default=str)


def check_version(path: Path, found: Any, known: int) -> None:
    """Raise if a stored format's version is not one that this code reads."""
    if not isinstance(found, int) or found < 1:
        raise ValueError(f"{path} is damaged: it has no format version. Restore it from a copy.")
    if found > known:
        raise ValueError(
            f"{path} has format version {found}, newer than the {known} that this rvfs-jax reads. "
            "Upgrade rvfs-jax."
        )
