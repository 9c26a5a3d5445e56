"""A released import path of `adaptation.scoring`."""

from rvfs_jax.adaptation.scoring import Score, run_episodes, shortfall

__all__ = ["Score", "run_episodes", "shortfall"]
