"""Running a model in onnxruntime beside its policy, before it is written."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from rvfs_jax import encoding
from rvfs_jax.policies.actor import Actor
from rvfs_jax.pytrees import nbytes
from rvfs_jax.run.onnx.signature import Signature

_CALLS = 2000
_LEAST_CALLS = 100
_MOST_BYTES = 1 << 28
"""A large observation gets fewer calls, so that all of them stay within this."""

_EPISODE = 20
"""The calls for which a carry is passed on."""

LEAST_AGREEMENT = 0.999


def _around(rng: np.random.Generator, example: np.ndarray, count: int) -> np.ndarray:
    """`count` readings: some of the example's own entries, and the others moved by about its size."""
    shape = (count, *example.shape)
    if example.dtype == bool:
        return rng.random(shape) < 0.5
    if np.issubdtype(example.dtype, np.integer):
        return rng.integers(
            example.min(initial=0), example.max(initial=1), shape, example.dtype, endpoint=True
        )
    moved = example + rng.normal(size=shape) * (np.abs(example) + 1) / 2
    return np.where(rng.random(shape) < 0.5, example, moved).astype(example.dtype)


def _as_in_training(
    rng: np.random.Generator, scales: encoding.Scales, example: np.ndarray, count: int
) -> Any:
    """Readings within the range that each entry of a vector had."""
    low, high = np.float64(scales["low"]), np.float64(scales["high"])
    if low.size != example.size or not np.isfinite(low).all():
        return _around(rng, example, count)
    drawn = rng.uniform(low, high, (count, example.size)).reshape(count, *example.shape)
    return (drawn if example.dtype.kind == "f" else drawn.round()).astype(example.dtype)


def _probes(signature: Signature, examples: Sequence[np.ndarray], count: int) -> dict[str, np.ndarray]:
    """`count` of each input but the carry."""
    rng = np.random.default_rng(0)
    policy = signature.single
    has_scales = isinstance(policy.family.value, Actor) and not policy.history_window
    probes = {}
    for name, example in zip(signature.readings, examples, strict=True):
        probes[name] = _around(rng, example, count)
        if has_scales and len(examples) == 1:
            probes[name][::2] = _as_in_training(rng, policy.params["scales"][0], example, count)[::2]
        probes[name][0] = example
    kind = policy.kind
    legal = rng.random((count, kind.flags)) < 0.7
    for first, size in zip(kind.offsets, kind.sizes, strict=False):
        legal[np.arange(count), first + rng.integers(size, size=count)] = True
    layers = rng.integers(policy.horizon or 1, size=count, dtype=np.int32)
    return probes | {"layer": layers, "legal": legal, "draw": rng.random(count, np.float32)}


def agreement(model: bytes, signature: Signature, examples: Sequence[np.ndarray], batch: int | None) -> float:
    """The share of calls in which the model acts as the policy does, near the `examples` of each reading.

    The model passes on its own carry, so its errors may add up as they would in use.
    """
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # It raises its errors too.
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    inputs = signature.inputs
    count = int(np.clip(_MOST_BYTES // (8 * nbytes(examples)), _LEAST_CALLS, _CALLS))
    probes = _probes(signature, examples, count)
    act = jax.jit(signature.__call__)
    agreed: list[bool] = []
    carries: list[Any] = []
    for index in range(count):
        ours = {name: np.asarray(probes[name][index]) for name in inputs if name != "carry"}
        theirs = dict(ours)
        if "carry" in inputs:
            # Once their choices have parted, so have their memories.
            if index % _EPISODE == 0 or not agreed[-1]:
                carries = [np.zeros(inputs["carry"].shape, np.float32)] * 2
            ours["carry"], theirs["carry"] = carries
        expected = act(*(ours[name] for name in inputs))
        if batch is None:
            found = session.run(None, theirs)
        else:
            rows = {name: np.repeat(x[None], batch, 0) for name, x in theirs.items()}
            found = [x[-1] for x in session.run(None, rows)]
        carries = [expected[-1], found[-1]]
        is_alike = np.shape(found[0]) == expected[0].shape
        agreed.append(is_alike and np.allclose(found[0], expected[0], 0, signature.tolerance, equal_nan=True))
    return float(np.mean(agreed))
