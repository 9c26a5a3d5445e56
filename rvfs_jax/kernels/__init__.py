"""Pure functions of fixed shape, for use inside your own `jit` and `vmap`."""

from rvfs_jax.kernels.backup import backup, draw
from rvfs_jax.kernels.core_set import CoreSet
from rvfs_jax.kernels.rollout import Trajectory, rollout
from rvfs_jax.kernels.width import confidence_width

__all__ = ["CoreSet", "Trajectory", "backup", "confidence_width", "draw", "rollout"]
