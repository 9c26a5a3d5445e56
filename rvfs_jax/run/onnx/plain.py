"""A traced function as few and plain operations. In onnxruntime their number sets a call's time.

Calls are inlined. What depends on no input is computed now, and what depends on the layer alone becomes a
table. What onnxruntime lacks is rewritten, and what it has whole is kept whole.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import numpy as np
from jax import Array
from jax.extend.core import Literal
from jax.interpreters import partial_eval

from rvfs_jax import backend
from rvfs_jax.run.onnx import whole
from rvfs_jax.run.onnx.rewrites import REWRITES

_CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}
"""Operations that only call another program, and the parameter that holds it."""


_MOST_TABLE_ENTRIES = 1 << 20


class _Table(NamedTuple):
    """A value that depends on the layer alone."""

    rows: Any  # [H, ...], known
    now: Any  # traced


def simplified(
    function: Callable[..., Sequence[Array]], shapes: Mapping[str, Any], horizon: int | None
) -> Callable[..., Sequence[Array]]:
    """`function`, for arrays of these shapes. One that is named `layer` counts up to the `horizon`."""
    with nn.intercept_methods(whole.mark_layer_norm), backend.for_any_device():
        traced = jax.make_jaxpr(function)(*shapes.values())

    def folded(*arrays: Any) -> list[Any]:
        given = dict(zip(shapes, arrays, strict=True))
        if horizon:
            given["layer"] = _Table(np.arange(horizon, dtype=np.int32), given["layer"].clip(0, horizon - 1))
        layer = given["layer"].now if horizon else None
        results = _run(traced.jaxpr, traced.consts, functools.partial(_simplify, layer), *given.values())
        return list(map(_now, results))

    program = jax.make_jaxpr(folded)(*shapes.values())
    jaxpr, _ = partial_eval.dce_jaxpr(program.jaxpr, [True] * len(program.jaxpr.outvars), instantiate=True)
    return functools.partial(_run, jaxpr, program.consts, _for_the_converter)


def _run(
    jaxpr: Any, constants: Any, apply: Callable[[Any, list[Any]], list[Any]], *arguments: Any
) -> list[Any]:
    values = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*constants, *arguments), strict=True))

    def read(variable: Any) -> Any:
        if isinstance(variable, Literal):
            return np.asarray(variable.val, getattr(variable.aval, "dtype", None))
        return values[variable]

    for equation in jaxpr.eqns:
        values |= zip(equation.outvars, apply(equation, list(map(read, equation.invars))), strict=True)
    return list(map(read, jaxpr.outvars))


def _is_constant(value: Any) -> bool:
    return not isinstance(value, jax.core.Tracer | _Table)


def _now(value: Any) -> Any:
    return value.now if isinstance(value, _Table) else value


def _bind(equation: Any, *inputs: Any) -> list[Any]:
    primitive = equation.primitive
    results = primitive.bind(*inputs, **primitive.get_bind_params(equation.params))
    return results if primitive.multiple_results else [results]


def _simplify(layer: Any, equation: Any, inputs: list[Any]) -> list[Any]:
    name = equation.primitive.name
    if all(map(_is_constant, inputs)):
        with jax.ensure_compile_time_eval():
            return _bind(equation, *inputs)
    if name in _CALLS and whole.function_for(equation) is None:
        called = equation.params[_CALLS[name]]
        return _run(called.jaxpr, called.consts, functools.partial(_simplify, layer), *inputs)
    if (tables := _tables(layer, equation, inputs)) is not None:
        return tables
    inputs = list(map(_now, inputs))
    if name in REWRITES and (result := REWRITES[name](equation, *inputs)) is not None:
        return [result]
    return _bind(equation, *inputs)


def _tables(layer: Any, equation: Any, inputs: list[Any]) -> list[_Table] | None:
    """The results for every layer, if they depend on nothing else and are few enough."""
    if any(isinstance(x, jax.core.Tracer) for x in inputs):
        return None
    horizon = next(len(x.rows) for x in inputs if isinstance(x, _Table))
    if horizon * sum(variable.aval.size for variable in equation.outvars) > _MOST_TABLE_ENTRIES:
        return None
    axes = [0 if isinstance(x, _Table) else None for x in inputs]
    with jax.ensure_compile_time_eval():
        every = jax.vmap(functools.partial(_bind, equation), tuple(axes))
        tables = every(*(x.rows if isinstance(x, _Table) else x for x in inputs))
    return [_Table(rows, whole.row_of_table(rows, layer)) for rows in tables]


def _for_the_converter(equation: Any, inputs: list[Any]) -> list[Any]:
    function = whole.function_for(equation)
    return _bind(equation, *inputs) if function is None else [function(*inputs)]
