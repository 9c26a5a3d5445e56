"""Operations that ONNX has whole. Each stays one call in a trace, where JAX would make it of many."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

_MARKED = "whole"


@jax.jit
def row_of_table(table: Array, index: Array) -> Array:
    return table[index]


@jax.jit
def _layer_norm(x: Array, scale: Array, bias: Array) -> Array:
    return _whole_layer_norm(x, scale, bias)


def _whole_layer_norm(x: Array, scale: Array, bias: Array) -> Any:
    return nn.LayerNorm(parent=None, name=_MARKED).apply({"params": {"scale": scale, "bias": bias}}, x)


def mark_layer_norm(call: Callable[..., Any], arguments: Any, keywords: Any, context: Any) -> Any:
    """A flax interceptor. It makes a call of each layer norm that has the usual settings."""
    module = context.module
    is_norm = type(module) is nn.LayerNorm and context.method_name == "__call__" and module.name != _MARKED
    if not is_norm or keywords or module.clone(name=None) != nn.LayerNorm(parent=None):
        return call(*arguments, **keywords)
    weights = module.variables["params"]
    return _layer_norm(*arguments, weights["scale"], weights["bias"])


def function_for(equation: Any) -> Callable[..., Any] | None:
    """What the converter knows it by. That patches JAX's and flax's functions, so they are looked up late."""
    if equation.primitive.name == "dot_general" and is_vector_by_matrix(equation):
        return lambda vector, matrix: jnp.matmul(vector, matrix)
    name = equation.params["name"] if equation.primitive.name == "jit" else None
    if name == "log_softmax" and [variable.aval.ndim for variable in equation.invars] == [1]:
        return lambda x: jax.nn.log_softmax(x)
    if name == "row_of_table":
        return lambda table, index: jnp.take(table, index, axis=0)
    return _whole_layer_norm if name == "_layer_norm" else None


def is_vector_by_matrix(equation: Any) -> bool:
    ranks = [variable.aval.ndim for variable in equation.invars]
    return ranks == [1, 2] and equation.params["dimension_numbers"] == (((0,), (0,)), ((), ()))
