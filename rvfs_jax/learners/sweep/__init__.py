"""The sweep as a pure learner. `learner.py` has the round, and each of its passes has a file."""

from rvfs_jax.learners.sweep.config import Plan, Problem, configure
from rvfs_jax.learners.sweep.learner import Info, Learner
from rvfs_jax.learners.sweep.state import State

__all__ = ["Info", "Learner", "Plan", "Problem", "State", "configure"]
