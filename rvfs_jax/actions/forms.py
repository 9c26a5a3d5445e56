"""The caller's own arrangement of a mixed action, which the library holds as one vector.

A form is nested tuples, so that it can be hashed and stored. It is one of:

    ("tuple", *forms)
    ("dict", *((name, form) for each entry))
    ("choice", place in the vector, shape, the number of each entry's first choice)
    ("real", place in the vector, shape)
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

Form = tuple[Any, ...]


class FormError(ValueError):
    """An action is not in the form that its environment takes."""


def pair(choice_shape: tuple[int, ...], real_shape: tuple[int, ...]) -> Form:
    """That of `(choice, real)`."""
    parts = math.prod(choice_shape)
    return "tuple", ("choice", 0, choice_shape, (0,) * parts), ("real", parts, real_shape)


def unpacked(form: Form, vector: Array) -> Any:
    """`[..., n]` vectors in this form, with their leading axes."""
    kind, *rest = form
    if kind == "tuple":
        return tuple(unpacked(inner, vector) for inner in rest)
    if kind == "dict":
        return {name: unpacked(inner, vector) for name, inner in rest}
    place, shape = rest[:2]
    entries = vector[..., place : place + math.prod(shape)]
    if kind == "choice":
        entries = entries.astype(jnp.int32) + np.int32(rest[2])
    return entries.reshape((*vector.shape[:-1], *shape))


def packed(form: Form, action: Any) -> Array:
    """The reverse of `unpacked`, for one action."""
    try:
        pieces = dict(_pieces(form, action))
    except ValueError as error:
        raise FormError(f"A mixed action must be {text(form)}, but {error}") from None
    return jnp.concatenate([pieces[place] for place in sorted(pieces)])


def _pieces(form: Form, action: Any) -> Iterator[tuple[int, Array]]:
    kind, *rest = form
    if kind == "tuple":
        if not (isinstance(action, tuple | list) and len(action) == len(rest)):
            raise ValueError(f"this {type(action).__name__} is no tuple of {len(rest)}.")
        for inner, part in zip(rest, action, strict=True):
            yield from _pieces(inner, part)
    elif kind == "dict":
        if not (isinstance(action, Mapping) and set(action) == {name for name, _ in rest}):
            raise ValueError(f"this {type(action).__name__} is no dict with those keys.")
        for name, inner in rest:
            yield from _pieces(inner, action[name])
    else:
        place, shape = rest[:2]
        entries = jnp.asarray(action)
        if entries.size != math.prod(shape):
            raise ValueError(f"its {kind} has the shape {entries.shape}.")
        entries = entries.ravel() - np.int32(rest[2]) if kind == "choice" else entries.ravel()
        yield place, entries.astype(jnp.float32)


def text(form: Form) -> str:
    kind, *rest = form
    if kind == "tuple":
        return f"({', '.join(map(text, rest))})"
    if kind == "dict":
        return "{" + ", ".join(f"{name!r}: {text(inner)}" for name, inner in rest) + "}"
    return f"{kind} of shape {rest[1]}" if rest[1] else kind
