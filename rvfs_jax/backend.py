"""Which kind of device a run is on."""

from __future__ import annotations

import jax
from jax.sharding import Mesh


def platform(mesh: Mesh | None = None) -> str:
    """That of the mesh, or of the default device. With `devices=[cpu]`, it is not JAX's default backend."""
    device = jax.default_device.value if mesh is None else mesh.devices.flat[0]
    return getattr(device, "platform", device) or jax.default_backend()
