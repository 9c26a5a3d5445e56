"""The stream: RVFS with one network for all layers and a core set that lasts. See docs/stream.md."""

from rvfs_jax.learners.stream.config import Config, configure
from rvfs_jax.learners.stream.learner import Info, Learner, State

__all__ = ["Config", "Info", "Learner", "State", "configure"]
