"""A policy as a function of named arrays, with its carry and its action as one array each."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rvfs_jax.policies.base import Policy
from rvfs_jax.policies.mixture import Mixture
from rvfs_jax.protocol import Observation
from rvfs_jax.pytrees import PyTree, by_name
from rvfs_jax.rules import settled

RESERVED = "layer", "legal", "carry", "draw", "action", "next_carry"

_HALF = 1 << 16


def _is_wide(leaf: Any) -> bool:
    """Whether it is whole numbers that a float32 may not hold."""
    return jnp.issubdtype(leaf.dtype, jnp.integer) and leaf.dtype.itemsize > 2


@dataclasses.dataclass(frozen=True, eq=False)
class Carrier:
    """Any carry as a float32 vector that begins as zeros. A wide integer takes two entries."""

    first: PyTree

    @property
    def _is_blank(self) -> bool:
        return not any(np.any(leaf) for leaf in jax.tree.leaves(self.first))

    def packed(self, carry: PyTree) -> Array:
        """Unless the first is zeros, it ends with a 1 that says that the episode has begun."""
        parts = []
        for leaf in jax.tree.leaves(carry):
            parts += [leaf // _HALF, leaf % _HALF] if _is_wide(leaf) else [leaf]
        parts += [] if self._is_blank else [jnp.ones(1)]
        return jnp.concatenate([part.ravel().astype(jnp.float32) for part in parts])

    def unpacked(self, vector: Array) -> PyTree:
        leaves, structure = jax.tree.flatten(self.first)
        found = []
        end = 0
        for first in leaves:
            start, end = end, end + first.size * (1 + _is_wide(first))
            entries = vector[start:end].astype(first.dtype)
            if _is_wide(first):
                entries = entries[: first.size] * _HALF + entries[first.size :]
            leaf = entries.reshape(first.shape)
            found.append(leaf if self._is_blank else jnp.where(vector[-1] > 0, leaf, first))
        return jax.tree.unflatten(structure, found)


@dataclasses.dataclass(frozen=True, eq=False)
class Signature:
    """`observation` holds the shapes and dtypes of one, in the caller's own containers."""

    policy: Policy | Mixture
    observation: Observation

    @functools.cached_property
    def single(self) -> Policy:
        return self.policy.member(0) if isinstance(self.policy, Mixture) else self.policy

    @property
    def readings(self) -> dict[str, Any]:
        """Each leaf by its path. One whose name would be another input's, or a number, has a prefix."""
        named = by_name(self.observation)
        if list(named) == [""]:
            return {"observation": named[""]}
        return {
            f"observation/{name}" if name in RESERVED or name[:1].isdigit() else name: leaf
            for name, leaf in named.items()
        }

    @functools.cached_property
    def _carrier(self) -> Carrier:
        first = self.single.initial_carry()
        seen = self.observation, jnp.int32(0), self.single.kind.split(self.single.kind.joined(None))
        stepped, _ = jax.eval_shape(self.single.step, first, *seen)
        return Carrier(jax.device_get(settled(first, stepped)))  # A rule may begin with a bare 0.

    @functools.cached_property
    def inputs(self) -> dict[str, Any]:
        single = self.single
        inputs = self.readings
        if single.horizon:
            inputs["layer"] = jax.ShapeDtypeStruct((), jnp.int32)
        if single.masked:
            inputs["legal"] = jax.ShapeDtypeStruct((single.kind.flags,), bool)
        if single.has_memory:
            inputs["carry"] = jax.eval_shape(self._carrier.packed, self._carrier.first)
        if isinstance(self.policy, Mixture):
            inputs["draw"] = jax.ShapeDtypeStruct((), jnp.float32)
        return inputs

    @property
    def outputs(self) -> list[str]:
        return ["action", "next_carry"] if self.single.has_memory else ["action"]

    def __call__(self, *arrays: Array) -> Sequence[Array]:
        given = dict(zip(self.inputs, arrays, strict=True))
        policy = self.policy
        if isinstance(policy, Mixture):
            policy = policy.member((given["draw"] >= np.asarray(policy.weights).cumsum()[:-1]).sum())
        observation = jax.tree.unflatten(jax.tree.structure(self.observation), arrays[: len(self.readings)])
        legal = policy.kind.split(given["legal"]) if policy.masked else None
        carry = self._carrier.unpacked(given["carry"]) if policy.has_memory else ()
        carry, action = policy.step(carry, observation, given.get("layer"), legal)
        if policy.action_form is not None:
            action = jnp.concatenate([x.ravel().astype(jnp.float32) for x in jax.tree.leaves(action)])
        return (action, self._carrier.packed(carry)) if policy.has_memory else (action,)

    @functools.cached_property
    def tolerance(self) -> np.ndarray | float:
        """For each entry of an action: 0 for a choice, and else 1e-4, or that share of bounds that pass 1."""
        single = self.single
        real = 1e-4 * max(1, 0 if single.bounds is None else float(np.abs(single.bounds).max()))
        if single.action_form is None:
            return real * single.kind.real
        leaves = jax.tree.leaves(single.kind.unpacked(single.kind.blank()))
        return np.concatenate([np.full(leaf.size, real * (leaf.dtype.kind == "f")) for leaf in leaves])
