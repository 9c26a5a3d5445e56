"""A simulator's attributes as arrays of fixed shape, for a search to read. NumPy only.

A snapshot will not do: one attribute that grows shifts all the bytes after it.
"""

import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from rvfs_envs.adapters._snapshot import fingerprint

_MOST_NUMBERS = 1024
"""A larger array is read as one hash, as an object is."""


def _numbers(value: Any) -> np.ndarray | None:
    if isinstance(value, list | tuple) and not all(
        np.isscalar(x) or isinstance(x, list | tuple) for x in value
    ):
        return None
    try:
        array = np.asarray(value)
    except ValueError:  # It is ragged.
        return None
    return array.ravel() if array.dtype.kind in "biuf" and 0 < array.size <= _MOST_NUMBERS else None


def _hash(value: Any) -> int:
    mark = fingerprint(value, luck=False)
    return zlib.crc32(mark) % 2**24 if isinstance(mark, bytes) else 0


class Describer:
    """An attribute that starts as numbers is read as those while it keeps their shape. Others are hashed."""

    def __init__(self, values: Sequence[Any]) -> None:
        examples = [_numbers(value) for value in values]
        self._sizes = [0 if x is None else x.size for x in examples]
        self._real = [x is not None and x.dtype.kind == "f" for x in examples]

    def __call__(self, values: Sequence[Any]) -> tuple[np.ndarray, np.ndarray]:
        """The whole numbers as int32, and the real ones as float32. Neither is empty."""
        parts: tuple[list[Any], list[Any]] = [[0]], [[0]]
        for value, size, real in zip(values, self._sizes, self._real, strict=True):
            numbers = _numbers(value) if size else None
            if numbers is None or numbers.size != size:
                numbers = np.full(max(size, 1), _hash(value))
            # An attribute that starts as 0 may go on as a float, which rounding would hide.
            parts[real].append(
                numbers if real or numbers.dtype.kind != "f" else numbers.astype(np.float32).view(np.int32)
            )
        return np.concatenate(parts[0]).astype(np.int32), np.concatenate(parts[1]).astype(np.float32)
