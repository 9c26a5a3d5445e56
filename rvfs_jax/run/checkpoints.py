"""Numbered checkpoints, each a folder that holds one packed buffer."""

from __future__ import annotations

import shutil
import tempfile
import threading
from pathlib import Path

import numpy as np

from rvfs_jax.run import codec
from rvfs_jax.run.files import PARTIAL, write_whole

_KEPT = 2
_BUFFER = "state.bin"
_ORBAX = threading.Lock()  # It numbers its operations in a global, so seeds take turns.


class DamagedError(ValueError):
    """A checkpoint cannot be read."""


def stored(folder: Path) -> list[Path]:
    """The finished checkpoints, oldest first. One gets its plain number only once it is whole."""
    return sorted((path for path in folder.glob("*") if path.name.isdecimal()), key=lambda p: int(p.name))


def discard(checkpoint: Path) -> None:
    shutil.rmtree(checkpoint.rename(checkpoint.with_suffix(PARTIAL)))


def _remove_unfinished(folder: Path) -> None:
    for path in folder.glob("*"):
        if "orbax-checkpoint-tmp" in path.name or path.suffix == PARTIAL:
            shutil.rmtree(path, ignore_errors=True)


def write(folder: Path, buffer: np.ndarray) -> None:
    """Add a checkpoint. The older ones are not touched until it is whole."""
    folder.mkdir(exist_ok=True)
    _remove_unfinished(folder)
    before = stored(folder)
    path = folder / str(int(before[-1].name) + 1 if before else 1)
    try:
        path.with_suffix(PARTIAL).mkdir()
        write_whole(path.with_suffix(PARTIAL) / _BUFFER, buffer.data)
        path.with_suffix(PARTIAL).rename(path)
    finally:
        _remove_unfinished(folder)
    for old in stored(folder)[:-_KEPT]:
        discard(old)


def read(checkpoint: Path) -> np.ndarray:
    path = checkpoint / _BUFFER
    try:
        buffer = np.frombuffer(path.read_bytes(), np.uint8) if path.exists() else _read_orbax(checkpoint)
    except Exception as error:  # Orbax raises several types, the bare `Exception` among them.
        raise DamagedError(f"The checkpoint {checkpoint} is damaged: it cannot be read.") from error
    if len(buffer) < 12 or not codec.is_whole(buffer):
        raise DamagedError(f"The checkpoint {checkpoint} is damaged: its checksum is wrong.")
    return buffer


def _read_orbax(checkpoint: Path) -> np.ndarray:
    """Format 1 wrote the buffer through orbax, which takes parts of a path for patterns: it gets a copy."""
    import orbax.checkpoint as ocp

    alone = ocp.options.MultiprocessingOptions(primary_host=0, active_processes={0})
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=alone)
    with (
        _ORBAX,
        tempfile.TemporaryDirectory() as plain,
        ocp.Checkpointer(handler, multiprocessing_options=alone) as reader,
    ):
        return np.asarray(reader.restore(shutil.copytree(checkpoint, Path(plain, "1")))["buffer"])
