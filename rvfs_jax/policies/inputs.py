"""What a policy is called with: leaves go by name, and what makes no sense is refused."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import DictKey, GetAttrKey

from rvfs_jax.actions import Actions
from rvfs_jax.protocol import Observation

Spec = tuple[tuple[tuple[int, ...], str], ...]
"""The shape and dtype of each leaf of an observation."""

Names = tuple[tuple[str, ...], ...]
"""The path to each leaf of an observation."""


def _step(entry: Any) -> Any:
    return next(getattr(entry, x) for x in ("key", "name", "idx") if hasattr(entry, x))


def names_of(observation: Observation) -> Names | None:
    """None if its leaves go by position alone."""
    paths = [path for path, _ in jax.tree.leaves_with_path(observation)]
    named = any(isinstance(entry, DictKey | GetAttrKey) for path in paths for entry in path)
    return tuple(tuple(str(_step(entry)) for entry in path) for path in paths) if named else None


def _agrees(leaf: tuple[Any, Any], name: tuple[str, ...]) -> bool:
    """Whether it stands where that name did. A place in a sequence can stand for any key."""
    pairs = zip(leaf[0], name, strict=False)
    return all(not isinstance(x, DictKey | GetAttrKey) or str(_step(x)) == wanted for x, wanted in pairs)


@jax.tree_util.register_pytree_node_class
class _InOrder(dict[Any, Any]):
    """Its leaves come in the order that they were put in. The user's features may read them as attributes."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    def tree_flatten(self) -> tuple[list[Any], tuple[Any, ...]]:
        return list(self.values()), tuple(self)

    @classmethod
    def tree_unflatten(cls, keys: tuple[Any, ...], values: Any) -> _InOrder:
        return cls(zip(keys, values, strict=True))


def arranged(observation: Observation, names: Names | None) -> Observation:
    """The observation with its leaves in the order of `names`."""
    if names is None or (given := names_of(observation)) is None:
        return observation
    if len(given) == len(names) and all(map(_agrees, jax.tree.leaves_with_path(observation), names)):
        return observation
    if set(given) != set(names):
        sides = ("lacks", set(names) - set(given)), ("has the unknown", set(given) - set(names))
        faults = [
            f"{verb} {', '.join(sorted(repr('/'.join(x)) for x in paths))}" for verb, paths in sides if paths
        ]
        raise ValueError(f"The observation {' and '.join(faults)}. Give it the keys that it had in training.")
    found = dict(zip(given, jax.tree.leaves_with_path(observation), strict=True))
    root = _InOrder()
    for path, leaf in (found[name] for name in names):
        node = root
        for entry in path[:-1]:
            node = node.setdefault(_step(entry), _InOrder())
        node[_step(path[-1])] = leaf
    return root


def arranged_by_name(leaves: list[Any], names: Names | None) -> Observation:
    """An observation of plain containers, from its leaves."""
    if names is None or names == ((),):
        return leaves[0] if len(leaves) == 1 else tuple(leaves)
    root: dict[str, Any] = {}
    for path, leaf in zip(names, leaves, strict=True):
        node = root
        for name in path[:-1]:
            node = node.setdefault(name, {})
        node[path[-1]] = leaf
    return root


def conformed(observation: Observation, names: Names | None, spec: Spec) -> Observation:
    """`arranged`, and in the dtypes of `spec`, whose shapes it must have."""
    leaves, structure = jax.tree.flatten(arranged(observation, names))
    shapes = [leaf.shape for leaf in leaves]
    expected = [shape for shape, _ in spec]
    if shapes != expected:
        raise ValueError(
            f"This policy takes one observation with leaves of shape {expected}, not {shapes}. "
            "Pass what env.observe returns, and use jax.vmap for a batch."
        )
    cast = [x.astype(jax.dtypes.canonicalize_dtype(t)) for x, (_, t) in zip(leaves, spec, strict=True)]
    return jax.tree.unflatten(structure, cast)


def check_carry(carry: Any, first: Any, has_fixed_shapes: bool, remedy: str) -> None:
    """Raise unless it has the form of the `first`."""
    given, wanted = (jax.tree.map(jnp.shape, x) for x in (carry, first))
    is_alike = jax.tree.structure(carry) == jax.tree.structure(first)  # type: ignore[operator]
    if not is_alike or (has_fixed_shapes and given != wanted):
        raise ValueError(f"This policy's carry has the shapes {wanted}, not {given}. {remedy}")


def _known(x: Any) -> bool:
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(x))


def check_values(
    observation: Observation, layer: Any, legal: Any, horizon: int | None, kind: Actions
) -> None:
    """Raise for a bad value, among those that are not traced."""
    if isinstance(layer, tuple | list) or np.shape(layer):
        remedy = "Use jax.vmap for a batch." if horizon else "Leave it out, and give a mask as legal=."
        raise ValueError(f"layer must be one number, not a sequence of {len(layer)}. {remedy}")
    if horizon and _known(layer):
        x = np.asarray(layer).item()
        if not (isinstance(x, int | float) and 0 <= x < horizon and x % 1 == 0):
            raise ValueError(f"layer must be from 0 to {horizon - 1}, not {x!r}.")
    if legal is not None and _known(legal):
        kind.joined(legal)  # It checks the shapes.
        if any(np.size(mask) and not np.any(np.asarray(mask)) for mask in kind.masks(legal)):
            raise ValueError(
                "legal allows no action. Such a state ends the episode, so do not ask the policy there."
            )
    check_no_nan(observation, "observation", "Give a number for every reading.")


def check_no_nan(tree: Any, name: str, remedy: str) -> None:
    for path, leaf in jax.tree.leaves_with_path(tree):
        if _known(leaf) and jnp.issubdtype((x := np.asarray(leaf)).dtype, jnp.floating) and np.isnan(x).any():
            raise ValueError(f"{name}{jax.tree_util.keystr(path)} holds a NaN. {remedy}")
