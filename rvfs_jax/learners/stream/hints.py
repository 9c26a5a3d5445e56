"""The steps of paths that an iteration imitates. With no path yet, they weigh nothing."""

from __future__ import annotations

import jax
from jax import Array

from rvfs_jax.kernels.keys import forks
from rvfs_jax.learners.stream.advantages import Examples
from rvfs_jax.learners.stream.config import UPDATES_FOR_A_SEQUENCE, Config
from rvfs_jax.learners.stream.core import Core, Entries
from rvfs_jax.protocol import Simulator

_SHARE = 1 / 8
"""The steps of paths for each gradient step, beside its minibatch."""

_LONGEST = 256
"""With memory, the most steps of a path through which one gradient flows."""


def sample(key: Array, sim: Simulator, config: Config, paths: Core) -> Examples | None:
    """`[updates, n]`; with memory, sequences for each group of updates. None if there is no search."""
    if not (count := int(_SHARE * config.minibatch) if config.slots else 0):
        return None
    if not config.memory_width:
        return _examples(sim, paths.sample(key, config.updates * count), config.updates)
    groups = config.updates // UPDATES_FOR_A_SEQUENCE
    length = min(sim.horizon, _LONGEST)
    sequences = max(round(UPDATES_FOR_A_SEQUENCE * count / length), 1)
    entries, follows = jax.vmap(lambda key: paths.sequences(key, sequences, length))(forks(key, groups))
    entries = jax.tree.map(lambda x: jax.lax.collapse(x, 0, 3), entries)
    return _examples(sim, entries, groups)._replace(follows=follows)


def _examples(sim: Simulator, entries: Entries, groups: int) -> Examples:
    examples = Examples(
        observation=jax.vmap(sim.observe)(entries.state),
        layer=entries.layer,
        legal=jax.vmap(sim.legal)(entries.state),
        action=sim.actions.sample_of(entries.action, sim.bounds),
        target=entries.worth,
        carry=entries.carries.actor,
    )
    return jax.tree.map(lambda x: x.reshape(groups, len(x) // groups, *x.shape[1:]), examples)
