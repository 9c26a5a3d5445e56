"""Settings from a TOML file."""

from __future__ import annotations

import dataclasses
import difflib
import tomllib
import typing
from pathlib import Path
from typing import Any, Literal

_TABLES = {
    "env_args": "env_arg",
    "values_args": "values_arg",
    "eval_env_args": "eval_env_arg",
    "limits": "limit",
}
ASSIGNMENTS = tuple(_TABLES.values())
_KINDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text in quotes"}


def read(path: Path, cls: Any) -> dict[str, Any]:
    """The fields of the dataclass `cls` that the file sets. A table becomes `NAME=VALUE` words."""
    try:
        data = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise ValueError(f"The settings file {path} cannot be read ({error.strerror}).") from None
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8, which TOML requires. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise ValueError(f"{path} is not valid TOML: {error}.") from None
    hints = typing.get_type_hints(cls)
    known = [f.name for f in dataclasses.fields(cls) if f.name not in ("config", *_TABLES.values())]
    found: dict[str, Any] = {}
    for key, value in data.items():
        name = key.replace("-", "_")
        if _TABLES.get(name, name) in found:
            raise ValueError(f"{path} sets {name} twice, once with dashes. Keep one.")
        if name in _TABLES:
            if not isinstance(value, dict):
                raise ValueError(f"{key} in {path} must be a table: a line [{key}], then NAME = VALUE lines.")
            found[_TABLES[name]] = [[f"{arg}={item!r}" for arg, item in value.items()]]
        elif name in known:
            found[name] = typed(f"{key} in {path}", value, hints[name])
        else:
            (nearest,) = difflib.get_close_matches(name.lower(), [*known, *_TABLES], 1, cutoff=0)
            raise ValueError(
                f"{path} has the unknown key {key!r}. The nearest is {nearest!r}; the keys are the flags "
                "of `rvfs train --help`."
            )
    return found


def alternatives(hint: Any) -> list[Any]:
    """The members of a union, None left out; or the one type."""
    if typing.get_origin(hint) is Literal or not typing.get_args(hint):
        return [hint]
    return [arg for arg in typing.get_args(hint) if arg is not type(None)]


def typed(where: str, value: Any, hint: Any) -> Any:
    wanted: list[str] = []
    for kind in alternatives(hint):
        if typing.get_origin(kind) is Literal:
            if value in typing.get_args(kind):
                return value
            wanted += map(repr, typing.get_args(kind))
            continue
        whole = type(value) is float and value.is_integer()
        if (
            type(value) is kind
            or (kind, type(value)) in ((float, int), (Path, str))
            or (kind is int and whole)
        ):
            return kind(value)
        wanted.append(_KINDS[str if kind is Path else kind])
    raise ValueError(f"{where} must be {' or '.join(wanted)}, not {value!r}.")
