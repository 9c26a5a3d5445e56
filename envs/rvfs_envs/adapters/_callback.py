"""Calling NumPy code from compiled code, a batch at a time."""

import logging
import sys
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental.buffer_callback import buffer_callback


def call(function: Callable[..., Any], shapes: Any, *args: Any) -> Any:
    """`function(*args)`, whose result has these shapes. Under `vmap` it gets the whole batch at once.

    `pure_callback` copies large arguments on XLA's own threads. On a CPU it occupies one of those itself, so
    with a single core it waits for ever. There the function reads and writes XLA's buffers instead.
    """

    def on_numpy(*arrays: Any) -> Any:
        try:
            # Indexing a `jax.Array` compiles, which can deadlock inside a callback.
            return function(*jax.tree.map(np.asarray, arrays))
        except BaseException:
            # XLA keeps only the text. `pure_callback` logs the object here too, where `train` looks for it.
            # Going straight to the filters, it gets there however logging is set up.
            logging.getLogger("jax._src.callback").filter(logging.makeLogRecord({"exc_info": sys.exc_info()}))
            raise

    if jax.default_backend() != "cpu":
        return jax.pure_callback(on_numpy, shapes, *args, vmap_method="broadcast_all")

    def in_place(_context: Any, out: Any, *buffers: Any) -> None:
        jax.tree.map(lambda buffer, result: np.copyto(np.asarray(buffer), result), out, on_numpy(*buffers))

    return buffer_callback(in_place, shapes, vmap_method="broadcast_all")(*args)
