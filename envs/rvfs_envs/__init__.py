"""Environments for rvfs-jax: built-in tasks, an exact solver, and adapters for other simulators."""

from rvfs_envs.adapters.brax import BraxAdapter
from rvfs_envs.adapters.craftax import CraftaxAdapter
from rvfs_envs.adapters.gymnasium import GymnasiumAdapter
from rvfs_envs.adapters.gymnax import GymnaxAdapter
from rvfs_envs.adapters.jumanji import JumanjiAdapter
from rvfs_envs.adapters.navix import NavixAdapter
from rvfs_envs.adapters.pgx import PgxAdapter
from rvfs_envs.adapters.xminigrid import XMiniGridAdapter
from rvfs_envs.exact import Solution
from rvfs_envs.history import with_history
from rvfs_envs.registry import Description, describe, make
from rvfs_envs.tabular import Tabular

__all__ = [
    "BraxAdapter",
    "CraftaxAdapter",
    "Description",
    "GymnasiumAdapter",
    "GymnaxAdapter",
    "JumanjiAdapter",
    "NavixAdapter",
    "PgxAdapter",
    "Solution",
    "Tabular",
    "XMiniGridAdapter",
    "describe",
    "make",
    "with_history",
]
