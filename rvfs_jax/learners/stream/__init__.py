"""The stream: searches for paths, and one actor for all layers. See docs/stream.md."""

from rvfs_jax.learners.stream.config import Config, configure
from rvfs_jax.learners.stream.learner import Info, Learner, State

__all__ = ["Config", "Info", "Learner", "State", "configure"]
