"""Starts that are drawn from a table, such as one of days.

An episode's scenario is what its start fixes for good: the entries of the state that end each episode as they
began it, or that all move by one amount, as an index into a long series does.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

import jax
import numpy as np
from jax import Array

from rvfs_jax.compiling import Program
from rvfs_jax.kernels.keys import forks
from rvfs_jax.kernels.rollout import Episodes, state_entries
from rvfs_jax.ledger import Ledger, fold_in
from rvfs_jax.protocol import Simulator
from rvfs_jax.scores import Score

_LEAST_SCENARIOS = 8
"""Fewer are taken for all that there are, as two regimes would be, and not for a sample."""

_LEAST_VALUES = 4
_DISTINCT_SHARE = 0.9
"""Starts repeat if fewer than this share of them are distinct."""

_BATCH = 64
_BATCHES = 16
_HOST_BATCHES = 4


def _lasting(shifts: np.ndarray) -> np.ndarray:
    return (shifts == shifts[:1]).all(0)


def _values(starts: np.ndarray) -> np.ndarray:
    """How many each entry of `[N, n]` takes."""
    return 1 + (np.diff(np.sort(starts, 0), axis=0) != 0).sum(0)


def _labels(starts: np.ndarray) -> np.ndarray | None:
    """A number for each row's scenario. An entry that never repeats, such as a random gain, is left out."""
    repeating = starts[:, _values(starts) < len(starts)]
    labels = np.unique(repeating, axis=0, return_inverse=True)[1].ravel()
    return labels if labels.max() + 1 >= _LEAST_SCENARIOS else None


def of(played: Sequence[Episodes]) -> np.ndarray | None:
    """A number for each episode's scenario; None if there are none to speak of."""
    starts = np.concatenate([batch.starts for batch in played])
    return _labels(starts[:, _lasting(np.concatenate([batch.shifts for batch in played]))])


def by_scenario(values: np.ndarray, labels: np.ndarray | None) -> np.ndarray:
    """One number for each scenario, with the mean of `values` and its cluster-robust standard error."""
    if labels is None:
        return values
    totals = np.bincount(labels, values - values.mean())[np.bincount(labels) > 0]
    return values.mean() + totals * (len(totals) / len(values))


def score(returns: np.ndarray, costs: Mapping[str, np.ndarray], labels: np.ndarray | None) -> Score:
    """With `labels`, its `episodes` are the scenarios."""
    return Score.of(by_scenario(returns, labels), {name: by_scenario(x, labels) for name, x in costs.items()})


def watch(ledger: Ledger, played: Episodes) -> None:
    """Note which entries of the state may be a scenario."""
    lasting = set(np.flatnonzero(_lasting(played.shifts)).tolist())
    varied = set(np.flatnonzero(_values(played.starts) >= _LEAST_VALUES).tolist())
    ledger.lasting = sorted(lasting if ledger.lasting is None else lasting & set(ledger.lasting))
    ledger.varied = sorted(varied | set(ledger.varied))


@functools.partial(Program, brief=True)
def _draw(key: Array, sim: Simulator) -> Array:
    return jax.vmap(lambda key: state_entries(sim, sim.init(key)))(forks(key, _BATCH))


def note(ledger: Ledger, sim: Simulator) -> str | None:
    """What to say if the run's starts keep repeating. It draws starts, and takes no step."""
    if not set(ledger.lasting or ()) & set(ledger.varied):
        return None
    batches = _HOST_BATCHES if sim.on_host else _BATCHES
    starts = np.concatenate([_draw(fold_in(ledger.key, index), sim) for index in range(batches)])
    labels = _labels(starts[:, ledger.lasting])
    if labels is None or (seen := labels.max() + 1) >= _DISTINCT_SHARE * len(labels):
        return None
    return (
        f"Its starts keep repeating: {len(labels):,} of them held {seen:,} scenarios. If those are data, "
        "such as days from a table, its score is on the days that it trained on, and may be far too high. To "
        "score it on held-out ones, give eval_env (--eval-env)."
    )
