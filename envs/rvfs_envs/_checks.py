"""Argument checks shared by the environments. Each raises a ValueError that names the remedy."""

import difflib
import importlib
import math
from collections.abc import Iterable
from numbers import Integral, Real
from types import ModuleType
from typing import Any

MAX_TABLE_ENTRIES = 2**26
"""The most entries in any one table that an environment builds (512 MiB in float64)."""


def integer(name: str, value: Any, low: int = 1, high: int = 2**31 - 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise ValueError(f"{name} must be an integer, got {value!r}.")
    if int(value) < low:
        raise ValueError(f"{name} must be at least {low}, got {value}.")
    if int(value) > high:
        raise ValueError(f"{name} must be at most {high:,}, got {value}.")
    return int(value)


def number(name: str, value: Any, low: float = 0.0, high: float = 1e30) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise ValueError(f"{name} must be a number, got {value!r}.")
    if not low <= float(value) <= high:
        raise ValueError(f"{name} must be between {low:g} and {high:g}, got {value}.")
    return float(value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise ValueError(f"{name} must be True or False, got {value!r}.")
    return value


def task_seed(value: Any) -> int:
    return integer("seed", value, 0, 2**64 - 1)


def fits(what: str, shape: tuple[int, ...], remedy: str) -> None:
    """Refuse a table of this shape, before it is allocated, if it is past the limit."""
    if math.prod(shape) > MAX_TABLE_ENTRIES:
        raise ValueError(
            f"{what} would have shape {shape}, past the limit of {MAX_TABLE_ENTRIES:,} entries. "
            f"Lower {remedy}."
        )


def unknown(what: str, name: str, known: Iterable[str]) -> ValueError:
    """The error for a name that is not among `known`, with the nearest one that is."""
    choices = sorted(known)
    nearest = difflib.get_close_matches(name, choices, n=1, cutoff=0.5)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    listing = f" Choose from: {', '.join(choices) or '(none)'}." if len(choices) <= 30 else ""
    return ValueError(f"Unknown {what} {name!r}.{hint}{listing}")


def known_arguments(owner: str, given: Iterable[str], known: Iterable[str]) -> None:
    choices = set(known)
    for name in given:
        if name not in choices:
            raise unknown(f"{owner} argument", name, choices)


def require(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ValueError(
            f"This environment needs {module}, which could not be imported ({error}). "
            f'In a clone of rvfs-jax, run: pip install ".[{extra}]"'
        ) from error
