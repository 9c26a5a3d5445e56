"""`jit` for the programs that the host calls. Most of a short run's time is their compilation."""

from __future__ import annotations

import importlib.metadata
from collections.abc import Callable
from typing import Any

import jax


def program(function: Callable[..., Any], **settings: Any) -> Any:
    """It cannot be called inside another `jit`."""
    # jaxlib 0.10 still has an older code generator for the CPU, which takes a third less time.
    older = (
        {"xla_cpu_use_fusion_emitters": False}
        if importlib.metadata.version("jaxlib").startswith("0.10.")
        else None
    )
    return jax.jit(function, compiler_options=older, **settings)
