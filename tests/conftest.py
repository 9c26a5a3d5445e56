"""The tests are nearly all compilation, so they ask the CPU compiler for quick code, not fast code."""

import gc
import importlib.metadata
import os
from pathlib import Path

os.environ["XLA_FLAGS"] = " ".join(
    [
        "--xla_backend_optimization_level=0",
        # Later versions have dropped this quicker compiler.
        "--xla_cpu_use_fusion_emitters=false" * importlib.metadata.version("jaxlib").startswith("0.10."),
        os.environ.get("XLA_FLAGS", ""),
    ]
)

import jax
import pytest


@pytest.fixture(autouse=True, scope="module")
def room_to_compile():
    """Each compiled kernel holds memory maps. Linux allows a process 65,530, and past that XLA crashes."""
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 20_000:
        jax.clear_caches()
        gc.collect()
