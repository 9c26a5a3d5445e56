"""How users' objects enter compiled code, and small functions on pytrees."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Generic, TypeVar

import jax
import numpy as np

T = TypeVar("T")
PyTree = Any


class Static:
    """A constant in a compilation key: compared by value if it has a hash, else by identity."""

    def __init__(self, value: Any) -> None:
        self.value = value
        self._key: object
        try:
            hash(value)
            self._key = (type(value), value)
        except TypeError:
            self._key = id(value)
        self._hash = hash(self._key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Static) and self._key == other._key


@jax.tree_util.register_pytree_node_class
class Bundle(Generic[T]):
    """Any object as an argument of a compiled function.

    The arrays of a registered pytree are traced. Everything else, and the whole of an object that is
    not a pytree, is a constant of the compilation. So is `revision`, which tells an object that has been
    changed in place from its earlier self: see `programs.revision`.
    """

    def __init__(self, value: T, revision: str = "") -> None:
        leaves, structure = jax.tree.flatten(value)
        traced = [isinstance(leaf, jax.Array | np.ndarray) for leaf in leaves]
        self._arrays = [leaf for leaf, keep in zip(leaves, traced, strict=True) if keep]
        constants = tuple(None if keep else Static(leaf) for leaf, keep in zip(leaves, traced, strict=True))
        self._rest = (structure, constants, revision)

    @property
    def value(self) -> T:
        structure, constants, _ = self._rest
        arrays = iter(self._arrays)
        return jax.tree.unflatten(structure, [next(arrays) if c is None else c.value for c in constants])

    def tree_flatten(self) -> tuple[list[Any], Any]:
        return self._arrays, self._rest

    @classmethod
    def tree_unflatten(cls, rest: Any, arrays: Sequence[Any]) -> Bundle[T]:
        bundle = object.__new__(cls)
        bundle._arrays = list(arrays)
        bundle._rest = rest
        return bundle


def take(tree: PyTree, index: Any) -> PyTree:
    """Index the leading axes of every leaf."""
    return jax.tree.map(lambda leaf: leaf[index], tree)


def put(tree: T, index: Any, rows: PyTree) -> T:
    """`tree` with the entry at `index` of every leaf replaced."""
    return jax.tree.map(
        lambda leaf, row: jax.lax.dynamic_update_index_in_dim(
            leaf, jax.numpy.asarray(row, leaf.dtype), index, 0
        ),
        tree,
        rows,
    )


def dropping(array: Any, rows: Any) -> Any:
    """`array.at[rows]`, to update with `mode="drop"`, where a row past the end stands for none.

    Under `vmap`, a GPU's deterministic scatter writes a row just past the end to the next array of the batch.
    One that is far past it is dropped.
    """
    return array.at[jax.numpy.where(rows < len(array), rows, 1 << 30)]


def repeat(tree: T, count: int) -> T:
    """`count` copies, along a new leading axis."""
    return jax.tree.map(lambda x: jax.numpy.broadcast_to(x, (count, *x.shape)), tree)


def select(mask: Any, new: T, old: T) -> T:
    """The rows of `new` that `mask [B]` marks, and the others from `old`."""
    return jax.tree.map(lambda a, b: jax.numpy.where(mask.reshape(-1, *[1] * (a.ndim - 1)), a, b), new, old)


def stack(trees: Sequence[PyTree]) -> PyTree:
    """Stack on the host, since a device would compile once for every length."""
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def concatenate(trees: Sequence[PyTree]) -> PyTree:
    """Join along the leading axis, on the host."""
    return jax.tree.map(lambda *leaves: np.concatenate(leaves), *trees)


def pad(tree: PyTree, length: int) -> PyTree:
    """Cycle through the rows until there are `length`, so that padding is always real data."""
    return jax.tree.map(lambda x: x if len(x) == length else np.asarray(x)[np.arange(length) % len(x)], tree)


def nbytes(tree: PyTree) -> int:
    """The size of a tree of arrays or of `ShapeDtypeStruct`s."""
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def by_name(tree: PyTree) -> dict[str, Any]:
    """Each leaf under its path, such as `core/used`, which holds no name of a class."""
    return {
        jax.tree_util.keystr(path, simple=True, separator="/"): leaf
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


def from_names(like: T, leaves: dict[str, Any]) -> T:
    """The reverse of `by_name`, given a tree of the same structure."""
    return jax.tree.unflatten(jax.tree.structure(like), [leaves[name] for name in by_name(like)])


def to_device(tree: PyTree) -> PyTree:
    """NumPy leaves as JAX arrays, which a traced layer can index."""
    # Unlike `asarray`, `device_put` compiles nothing. It may share the memory, so it gets a copy.
    return jax.tree.map(lambda x: x if isinstance(x, jax.Array) else jax.device_put(np.array(x)), tree)
