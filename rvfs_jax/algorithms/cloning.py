"""A released import path of `learners.cloning`."""

from rvfs_jax.learners.cloning import clone

__all__ = ["clone"]
