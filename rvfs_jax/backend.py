"""Which kind of device a run is on."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import jax
from jax.sharding import Mesh

_IS_PORTABLE = jax.make_user_context(False)
"""A part of every compilation's key."""


@contextlib.contextmanager
def for_any_device() -> Iterator[None]:
    """Trace with none of the tricks that suit XLA on a CPU."""
    with _IS_PORTABLE(True):
        yield


def traces_for_cpu() -> bool:
    return platform() == "cpu" and not _IS_PORTABLE.value


def platform(mesh: Mesh | None = None) -> str:
    """That of the mesh, or of the default device. With `devices=[cpu]`, it is not JAX's default backend."""
    device = jax.default_device.value if mesh is None else mesh.devices.flat[0]
    return getattr(device, "platform", device) or jax.default_backend()
