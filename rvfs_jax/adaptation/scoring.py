"""A released import path of `driver.scoring`."""

from rvfs_jax.driver.scoring import Score, run_episodes, shortfall

__all__ = ["Score", "run_episodes", "shortfall"]
