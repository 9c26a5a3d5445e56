"""Environments for rvfs-jax: built-in tasks, an exact solver, and adapters for other simulators."""

from rvfs_envs.adapters.gymnax import GymnaxAdapter
from rvfs_envs.exact import Solution
from rvfs_envs.registry import Description, describe, make
from rvfs_envs.tabular import Tabular

__all__ = ["Description", "GymnaxAdapter", "Solution", "Tabular", "describe", "make"]
