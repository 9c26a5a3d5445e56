"""What RVFS-exo makes of backups that were estimated twice, on two halves of the draws. NumPy only."""

from __future__ import annotations

import numpy as np


def rounded(backups: np.ndarray, known: np.ndarray, bin_size: float, zeta: float) -> np.ndarray:
    """`ceil(backups / bin_size + zeta)` less the best bin, for `[N, A]`; `-inf` where not known.

    A `bin_size` of 0 leaves the backups as they are.
    """
    scores = np.where(known, np.ceil(backups / bin_size + zeta) if bin_size > 0 else backups, -np.inf)
    return scores - np.where(known.any(1), scores.max(1), 0)[:, None]


def cross_values(halves: np.ndarray, known: np.ndarray, bin_size: float, zeta: float) -> np.ndarray:
    """The rounded planner's value `[N]` from `[N, A, 2]`: chosen on one half, valued on the other."""
    rows = np.arange(len(halves))
    choices = [rounded(halves[..., half], known, bin_size, zeta).argmax(1) for half in (0, 1)]
    return (halves[rows, choices[0], 1] + halves[rows, choices[1], 0]) / 2


def noise(halves: np.ndarray, known: np.ndarray) -> tuple[float, float]:
    """The mean upward bias of the largest backup, and the variance of its estimate, over `[N, A, 2]`."""
    largest = np.where(known[..., None], halves, -np.inf).max(1).mean(1)
    rows, best = np.arange(len(halves)), np.where(known, halves.mean(2), -np.inf).argmax(1)
    bias = (largest - cross_values(halves, known, 0, 0)).mean()
    return float(bias), float((np.diff(halves[rows, best]) ** 2).mean() / 4)


def unexplained(codes: np.ndarray, halves: np.ndarray, known: np.ndarray) -> float:
    """How far the backups `[N, A, 2]` surely are from being a function of any of the `[N, D]` codes.

    It is a lower confidence bound on the root mean square residual of the best decoder's worst action.
    The halves have independent noise, so the mean product of their residuals holds misfit alone.
    """
    weights, least = known.astype(np.float64), np.inf
    counts = np.maximum(weights.sum(0), 1)
    margin = 3 * np.sqrt((weights * (np.diff(halves)[..., 0] ** 2 / 2) ** 2).sum(0)) / counts
    for column in codes.T:
        latents, cells = np.unique(column, return_inverse=True)
        member = (cells == np.arange(len(latents))[:, None]).astype(np.float64)
        sums = np.tensordot(member, weights[..., None] * halves, 1)
        residuals = halves - (sums / np.maximum(member @ weights, 1)[..., None])[cells]
        least = min(least, ((weights * residuals.prod(2)).sum(0) / counts - margin).max())
        if least <= 0:
            return 0.0
    return float(np.sqrt(least))
