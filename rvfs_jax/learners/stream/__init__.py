"""The stream: searches for paths, and one actor for all layers. See docs/stream.md."""

from rvfs_jax.learners.stream.config import Config, Wishes, configure
from rvfs_jax.learners.stream.learner import Learner
from rvfs_jax.learners.stream.state import Info, State
from rvfs_jax.learners.stream.tuning import Tuning

__all__ = ["Config", "Info", "Learner", "State", "Tuning", "Wishes", "configure"]
