"""A released import path of `driver.base`."""

from rvfs_jax.driver.base import Algorithm, Info, Ledger, Outcome, OutOfStepsError, Status, untrained

__all__ = ["Algorithm", "Info", "Ledger", "OutOfStepsError", "Outcome", "Status", "untrained"]
