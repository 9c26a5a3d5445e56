"""The sweep as two pure learners, `Table` and `Fitted`. `learner.py` has the round that they share."""

from rvfs_jax.learners.sweep.config import Plan, Problem, configure
from rvfs_jax.learners.sweep.fitted import Fitted
from rvfs_jax.learners.sweep.learner import Info, Learner
from rvfs_jax.learners.sweep.state import State
from rvfs_jax.learners.sweep.table import Table

__all__ = ["Fitted", "Info", "Learner", "Plan", "Problem", "State", "Table", "configure"]
