"""Plainer forms of operations that the converter or onnxruntime lacks."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from rvfs_jax.run.onnx import whole


def _is_known(value: Any) -> bool:
    return not isinstance(value, jax.core.Tracer)


def _product(equation: Any, *factors: Any) -> Any:
    """By 0, as at a temperature of 0, it needs no noise to be computed."""
    (result,) = (variable.aval for variable in equation.outvars)
    is_zero = any(_is_known(x) and not np.asarray(x).any() for x in factors)
    return np.zeros(result.shape, result.dtype) if is_zero else None


def _dot(equation: Any, left: Array, right: Array) -> Array | None:
    """As a product of two matrices."""
    (left_sum, right_sum), (batch, _) = equation.params["dimension_numbers"]
    if batch or whole.is_vector_by_matrix(equation):
        return None
    (result,) = (variable.aval for variable in equation.outvars)
    size = math.prod(left.shape[axis] for axis in left_sum)
    left = _matrix(left, left_sum, size, result.dtype, summed_first=False)
    right = _matrix(right, right_sum, size, result.dtype, summed_first=True)
    return lax.dot(left, right, precision="highest").reshape(result.shape)


def _matrix(x: Any, summed: Sequence[int], size: int, dtype: Any, summed_first: bool) -> Any:
    x = np.asarray(x) if _is_known(x) else x
    others = [axis for axis in range(x.ndim) if axis not in summed]
    if summed_first:
        return x.astype(dtype).transpose([*summed, *others]).reshape(size, -1)
    return x.astype(dtype).transpose([*others, *summed]).reshape(-1, size)


def _bits(equation: Any, x: Array) -> Array | None:
    """The bits of a normal float32, by arithmetic. ONNX could read them only from its opset 26."""
    dtype = np.dtype(equation.params["new_dtype"])
    if x.dtype != jnp.float32 or dtype.kind not in "iu" or dtype.itemsize != 4:
        return None
    size = jnp.abs(x)
    exponent = (jnp.log(size) / math.log(2) + 127.5).clip(1, 254).astype(jnp.int32)
    powers = np.float32(2.0 ** np.arange(-127, 128))
    mantissa = size / whole.row_of_table(powers, exponent)
    fraction = (mantissa - 1) * jnp.where(mantissa < 1, 2.0**24, 2.0**23)
    sign = jnp.where(x < 0, np.int32(-(2**31)), np.int32(0))
    return (exponent * 2**23 + fraction.astype(jnp.int32) + sign).astype(dtype)


def _sum(equation: Any, x: Array) -> Array | None:
    """One of uint32 must wrap around, as a product with ones does."""
    if x.dtype != jnp.uint32:
        return None
    axes = equation.params["axes"]
    size = math.prod(x.shape[axis] for axis in axes)
    rows = _matrix(x, axes, size, x.dtype, summed_first=False)
    return lax.dot(rows, np.ones((size, 1), np.uint32)).reshape(equation.outvars[0].aval.shape)


def _select(equation: Any, which: Any, *cases: Any) -> Array | None:
    """Among booleans or unusual integers, by way of int32."""
    dtype = np.dtype(cases[0].dtype)
    if dtype.kind == "f" or dtype in (np.int32, np.int64, np.uint64):
        return None
    return lax.select_n(which, *(case.astype(np.int32) for case in cases)).astype(dtype)


def _pool(combine: Callable[[Any, Any], Any], blank: float, equation: Any, x: Array) -> Array | None:
    """From strided slices. The converter reads a window's axes in another order than flax's."""
    window, strides, padding = (
        equation.params[name] for name in ("window_dimensions", "window_strides", "padding")
    )
    is_dilated = {*equation.params["base_dilation"], *equation.params["window_dilation"]} != {1}
    if is_dilated or not jnp.issubdtype(x.dtype, jnp.floating):
        return None
    x = lax.pad(x, np.asarray(blank, x.dtype), [(low, high, 0) for low, high in padding])
    spans = (np.array(equation.outvars[0].aval.shape) - 1) * strides + 1
    slices = (lax.slice(x, first, (first + spans).tolist(), strides) for first in np.ndindex(*window))
    return functools.reduce(combine, slices)


REWRITES: dict[str, Callable[..., Any]] = {
    "mul": _product,
    "dot_general": _dot,
    "bitcast_convert_type": _bits,
    "reduce_sum": _sum,
    "select_n": _select,
    "reduce_window_max": functools.partial(_pool, lax.max, -math.inf),
    "reduce_window_sum": functools.partial(_pool, lax.add, 0),
}
"""Each gives the result another way, or None to leave the operation as it is."""
