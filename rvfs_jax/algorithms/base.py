"""A released import path of `adaptation.base`."""

from rvfs_jax.adaptation.base import Algorithm, Info, Ledger, Outcome, OutOfStepsError, Status, untrained

__all__ = ["Algorithm", "Info", "Ledger", "OutOfStepsError", "Outcome", "Status", "untrained"]
