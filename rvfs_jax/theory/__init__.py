"""The paper's coefficients on finite models, and its theorems' sample counts. NumPy only."""

from rvfs_jax.theory.coefficients import c_cov, c_exo, c_push, gap, log10_c_exo_bits
from rvfs_jax.theory.counts import CAVEAT, exo_counts, rvfs_counts, simgolf_counts

__all__ = [
    "CAVEAT",
    "c_cov",
    "c_exo",
    "c_push",
    "exo_counts",
    "gap",
    "log10_c_exo_bits",
    "rvfs_counts",
    "simgolf_counts",
]
