"""An actor's law over actions of any kind.

For choices a law is `[flags]` logarithms of chances, and the parts are drawn apart. For real actions it is
`[2, ...]`: the mean of a normal law and the logarithm of its deviation, where the bounds are -1 and 1. A
*pick* is a draw from a law. It is the action itself, but that a real one is not yet clipped or scaled.
"""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax import Array

from rvfs_jax.actions import Actions, Bounds, as_unit, within

_NEVER = -1e9


def law_of(kind: Actions, scores: Array, legal: Array) -> Array:
    """From a network's outputs, or from one 0, which gives the widest law."""
    if kind.real:
        return jnp.broadcast_to(scores, (2, *kind.shape))
    scores = jnp.where(legal, jnp.maximum(scores, _NEVER / 2), _NEVER)
    if kind.single:
        return jax.nn.log_softmax(scores)
    return scores - jax.nn.logsumexp(kind.by_part(scores, _NEVER), 1)[kind.owners]


def noise(key: Array, kind: Actions, *lead: int) -> Array:
    if kind.real:
        return jax.random.normal(key, (*lead, *kind.shape), jnp.float32)
    return jax.random.gumbel(key, (*lead, kind.flags), jnp.float32)


def pick(kind: Actions, law: Array, noise: Array) -> Array:
    """A draw, given `noise`. With 0 it is the likeliest."""
    if kind.real:
        return law[0] + jnp.exp(law[1]) * noise
    return kind.by_part(law + noise, -jnp.inf).argmax(1).astype(jnp.int32).reshape(kind.shape)


def as_action(picked: Array, bounds: Bounds | None) -> Array:
    return picked if bounds is None else within(picked, bounds)


def as_pick(action: Array, bounds: Bounds | None) -> Array:
    return action if bounds is None else as_unit(action, bounds)


def log_chances(kind: Actions, law: Array, picked: Array) -> Array:
    """`[P]`, for each part or real entry. A density's constant is left out."""
    if kind.real:
        return (-(((picked - law[0]) * jnp.exp(-law[1])) ** 2) / 2 - law[1]).ravel()
    return kind.by_part(law * kind.chosen(picked), 0).sum(1)


def entropy(kind: Actions, law: Array) -> Array:
    return law[1].sum() if kind.real else -(jnp.exp(law) * law).sum()
