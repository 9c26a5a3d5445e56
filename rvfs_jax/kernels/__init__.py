"""Pure functions of fixed shape, for use inside your own `jit` and `vmap`."""

from rvfs_jax.kernels.backup import backup, draw, draw_shared
from rvfs_jax.kernels.core_set import CoreSet
from rvfs_jax.kernels.returns import lambda_returns
from rvfs_jax.kernels.rollout import Trajectory, rollout
from rvfs_jax.kernels.search import Path, search
from rvfs_jax.kernels.visits import Visits
from rvfs_jax.kernels.width import confidence_width

__all__ = [
    "CoreSet",
    "Path",
    "Trajectory",
    "Visits",
    "backup",
    "confidence_width",
    "draw",
    "draw_shared",
    "lambda_returns",
    "rollout",
    "search",
]
