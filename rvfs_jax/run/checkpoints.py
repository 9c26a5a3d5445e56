"""Numbered orbax checkpoints, each of one packed buffer."""

from __future__ import annotations

import shutil
import threading
from pathlib import Path
from typing import Any

import numpy as np

from rvfs_jax.run import codec
from rvfs_jax.run.files import PARTIAL

_KEPT = 2
_ORBAX = threading.Lock()  # It numbers its operations in a global, so seeds take turns.


def _checkpointer() -> Any:
    import orbax.checkpoint as ocp  # It takes a second to import, which a run without a folder is spared.

    alone = ocp.options.MultiprocessingOptions(primary_host=0, active_processes={0})
    return ocp.Checkpointer(
        ocp.PyTreeCheckpointHandler(multiprocessing_options=alone), multiprocessing_options=alone
    )


def stored(folder: Path) -> list[Path]:
    """The finished checkpoints, oldest first. Orbax gives one its plain number only once it is whole."""
    return sorted((path for path in folder.glob("*") if path.name.isdecimal()), key=lambda p: int(p.name))


def discard(checkpoint: Path) -> None:
    shutil.rmtree(checkpoint.rename(checkpoint.with_suffix(PARTIAL)))


def _sweep(folder: Path) -> None:
    for path in folder.glob("*"):
        if "orbax-checkpoint-tmp" in path.name or path.suffix == PARTIAL:
            shutil.rmtree(path, ignore_errors=True)


def write(folder: Path, buffer: np.ndarray) -> None:
    """Add a checkpoint. The older ones are not touched until it is whole."""
    folder.mkdir(exist_ok=True)
    _sweep(folder)
    before = stored(folder)
    number = int(before[-1].name) + 1 if before else 1
    try:
        with _ORBAX, _checkpointer() as checkpointer:
            checkpointer.save(folder.absolute() / str(number), {"buffer": buffer})
    except ValueError as error:  # how TensorStore, beneath orbax, reports a failed write
        raise OSError(_cause(error)) from error
    finally:
        _sweep(folder)
    for old in stored(folder)[:-_KEPT]:
        discard(old)


def read(checkpoint: Path) -> np.ndarray:
    remedy = "Delete that one folder, and the run resumes from an earlier point."
    try:
        with _ORBAX, _checkpointer() as checkpointer:
            buffer = np.asarray(checkpointer.restore(checkpoint.absolute())["buffer"])
    except Exception as error:  # Orbax raises several types, the bare `Exception` among them.
        raise ValueError(f"The checkpoint {checkpoint} is damaged ({_cause(error)}). {remedy}") from error
    if not codec.is_whole(buffer):
        raise ValueError(f"The checkpoint {checkpoint} is damaged (its checksum is wrong). {remedy}")
    return buffer


def _cause(error: Exception) -> str:
    """The message without TensorStore's source locations and specification."""
    text = str(error).partition("\n")[0].partition(" [source locations")[0].partition(" [tensorstore_spec")[0]
    return text if len(text) <= 200 else f"...{text[-200:]}"
