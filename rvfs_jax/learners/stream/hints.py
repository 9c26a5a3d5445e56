"""The steps of paths that an iteration imitates. With no path yet, they weigh nothing."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax import Array

from rvfs_jax.kernels.keys import forks
from rvfs_jax.learners.stream.advantages import Examples
from rvfs_jax.learners.stream.config import Config
from rvfs_jax.learners.stream.core import Core, Entries
from rvfs_jax.protocol import Simulator

_SHARE = 1 / 8
"""The steps of paths for each gradient step, beside its minibatch."""

_LONGEST = 256
"""With memory, the most steps of a path through which one gradient flows."""


def sample(key: Array, sim: Simulator, config: Config, paths: Core) -> Examples | None:
    """`[updates, n]`, which with memory are sequences. None if there is no search."""
    if not (count := int(_SHARE * config.minibatch) if config.slots else 0):
        return None
    if not config.memory_width:
        return _examples(sim, paths.sample(key, config.updates * count), config.updates)
    length = min(sim.horizon, _LONGEST)
    sequences = -(-count // length)
    entries, follows = jax.vmap(lambda key: paths.sequences(key, sequences, length))(
        forks(key, config.updates)
    )
    entries = jax.tree.map(lambda x: jax.lax.collapse(x, 0, 3), entries)
    return _examples(sim, entries, config.updates)._replace(follows=follows)


def _examples(sim: Simulator, entries: Entries, updates: int) -> Examples:
    examples = Examples(
        observation=jax.vmap(sim.observe)(entries.state),
        layer=entries.layer,
        legal=jax.vmap(sim.legal)(entries.state),
        action=sim.actions.sample_of(entries.action, sim.bounds),
        target=entries.worth,
        carry=entries.carries.actor,
        caution=jax.tree.map(jnp.zeros_like, entries.carries.costs),
    )
    return jax.tree.map(lambda x: x.reshape(updates, len(x) // updates, *x.shape[1:]), examples)
