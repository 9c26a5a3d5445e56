"""Sets of things: an observation with a row for each action, or for each part, read with shared weights.

Stored policies depend on all of this.
"""

from __future__ import annotations

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from rvfs_jax import encoding
from rvfs_jax.actions import Actions

_MOST_COLUMNS = 64
_MOST_ROWS = 512
_MOST_POINTERS = 2


def count(kind: Actions) -> int:
    """How many rows there would be; 0 if these actions can have none."""
    rows = kind.sizes[0] if kind.single else len(kind.sizes) * (len(set(kind.sizes)) == 1)
    return rows * (2 + kind.single <= rows <= _MOST_ROWS and not kind.real)


def as_rows(leaf: Array, rows: int) -> Array | None:
    """`[rows, columns]`, if the leaf is a vector or a matrix with that many rows, or that many columns."""
    if not (1 <= leaf.ndim <= 2 and rows in leaf.shape and 0 < leaf.size <= rows * _MOST_COLUMNS):
        return None
    return (leaf if len(leaf) == rows else leaf.T).reshape(rows, -1)


def table(leaves: list[Array], rows: int) -> Array:
    """All such leaves side by side, as floats."""
    found = [x.astype(jnp.float32) for leaf in leaves if (x := as_rows(leaf, rows)) is not None]
    return jnp.concatenate([*found, jnp.zeros((rows, 0), jnp.float32)], 1)


def features(scales: encoding.Scales, leaves: list[Array], kind: Actions, legal: Array) -> Array:
    """`[rows, n]`: each column on one scale, the row's flags, and how it lies to the rows pointed at.

    An integer may be a row's number, as the city where one stands is, or the first of a tour so far.
    """
    rows = count(kind)
    scaled = jax.vmap(encoding.encode, (None, 0))(scales, table(leaves, rows))
    parts = [scaled, legal.reshape(rows, -1).astype(jnp.float32)]
    tables = []
    first = 0
    for found in (x for leaf in leaves if (x := as_rows(leaf, rows)) is not None):
        if jnp.issubdtype(found.dtype, jnp.floating):
            tables.append(scaled[:, first : first + found.shape[1]])
        first += found.shape[1]
    whole = [x for x in leaves if jnp.issubdtype(x.dtype, jnp.integer) and x.shape in ((), (1,), (rows,))]
    for pointer in sorted(whole, key=jnp.size)[: _MOST_POINTERS * kind.single]:
        here = (jnp.arange(rows) == pointer.ravel()[0]).astype(jnp.float32)[:, None]
        gaps = [here.any() * (x - (here * x).sum(0)) for x in tables]
        parts += [here, *gaps, *(jnp.sqrt((x**2).sum(1, keepdims=True)) for x in gaps)]
    return jnp.concatenate(parts, 1)


class Rows(nn.Module):
    """Each row's features after it has twice seen the others, and a summary of them all."""

    width: int

    @nn.compact
    def __call__(self, rows: Array, open_: Array, context: Array) -> tuple[Array, Array]:
        """`open_ [rows]` marks those that may be chosen. `context` is the rest of the observation."""
        weights = open_[:, None].astype(rows.dtype)

        def pooled(x: Array) -> Array:
            return jnp.concatenate(
                [(weights * x).sum(0) / weights.sum().clip(1), (weights * x).max(0), x.mean(0)]
            )

        x = nn.relu(nn.Dense(self.width, name="own0")(rows) + nn.Dense(self.width, name="others0")(context))
        for i in (1, 2):
            mixed = nn.Dense(self.width, name=f"own{i}")(x) + nn.Dense(self.width, name=f"others{i}")(
                pooled(x)
            )
            x += nn.relu(nn.LayerNorm(name=f"norm{i}")(mixed))
        return x, nn.relu(nn.LayerNorm(name="norm")(nn.Dense(2 * self.width, name="summary")(pooled(x))))
