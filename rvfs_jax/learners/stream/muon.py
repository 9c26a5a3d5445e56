"""The stream's optimiser: Muon (Jordan et al. 2024) on the hidden matrices, and Adam on the rest."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from rvfs_jax.features import matmul
from rvfs_jax.pytrees import PyTree

_QUINTIC = 3.4445, -4.775, 2.0315
_ADAM_SIZE = 0.2
"""The root mean square of a typical step of Adam, so that one learning rate serves both."""

_HEAD_SIZE = 0.3
"""The last layer takes smaller steps, since each one moves every value at once."""


_NARROW = 0.1


def orthogonalise(x: Array) -> Array:
    """A matrix with the singular vectors of `x`, and singular values near 1.

    These are five Newton-Schulz steps. `optax.contrib.muon` multiplies by `x` twice in each. Here they run
    on the small Gram matrix, which leaves two such products in all.
    """
    if x.shape[0] > x.shape[1]:
        return orthogonalise(x.T).T
    x /= jnp.linalg.norm(x) + 1e-12
    a, b, c = _QUINTIC
    eye = jnp.eye(len(x), dtype=x.dtype)
    # Rounding can give the Gram matrix a negative eigenvalue, which the steps would blow up.
    gram = matmul(x, x.T) + 1e-6 * eye

    def polynomial(gram: Array) -> Array:
        return a * eye + b * gram + c * matmul(gram, gram)

    def step(_: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        gram, factor, total = carry
        gram = matmul(factor, matmul(gram, factor))
        factor = polynomial(gram)
        return gram, factor, matmul(factor, total)

    first = polynomial(gram)
    total = jax.lax.fori_loop(0, 4, step, (gram, first, first))[2]
    return matmul(total, x)


def _kind(path: tuple[jax.tree_util.DictKey, ...], leaf: Array) -> str:
    if path[0].key.endswith("heads"):
        return "heads"
    return "muon" if leaf.ndim == 2 else "adam"


def muon(rate: ArrayLike, calm: ArrayLike, choices: int = 0) -> optax.GradientTransformation:
    """All but the last layers take steps that are smaller by `calm`. See `Moments.calm`."""

    def shape(updates: PyTree, _: PyTree) -> PyTree:
        return jax.tree.map(lambda x: _ADAM_SIZE * max(x.shape) ** 0.5 * orthogonalise(x), updates)

    def descend(size: ArrayLike) -> optax.GradientTransformation:
        return optax.scale(-jnp.asarray(rate * size, jnp.float32))

    kinds = {
        "muon": optax.chain(optax.trace(0.9, nesterov=True), optax.stateless(shape), descend(calm)),
        "adam": optax.chain(optax.scale_by_adam(b2=0.99), descend(calm)),
        "heads": optax.chain(optax.scale_by_adam(b2=0.99), descend(_HEAD_SIZE)),
    }
    both = optax.partition(kinds, lambda x: jax.tree.map_with_path(_kind, x))

    def update(gradient: PyTree, state: PyTree, weights: PyTree = None) -> tuple[PyTree, PyTree]:
        change, state = both.update(gradient, state, weights)
        return _finer(change, weights["spread"], choices) if "spread" in weights else change, state

    return optax.GradientTransformation(both.init, update)  # type: ignore[arg-type]


def _finer(change: PyTree, spread: Array, choices: int) -> PyTree:
    """Where a real action's deviation is narrow beside its bounds, its means take steps of that size.

    They are the last columns of the heads, after the value and the scores of any `choices`.
    """
    size = jnp.minimum(jnp.exp(spread) / _NARROW, 1)
    sizes = jnp.append(jnp.ones(1 + choices, size.dtype), jnp.tile(size, 1 + choices))
    heads = jax.tree.map(lambda x: x * sizes, change["heads"])
    return change | {"heads": heads, "spread": change["spread"] * jnp.where(size < 1, 3, 1)}
