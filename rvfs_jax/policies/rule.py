"""The user's own rule, as the family of a policy."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import jax
from jax import Array

from rvfs_jax import rules
from rvfs_jax.actions import Actions
from rvfs_jax.protocol import Observation
from rvfs_jax.pytrees import PyTree


@dataclasses.dataclass(frozen=True)
class Rule:
    """The user's own function, as a policy to save or export. Its `params` are bound to it too."""

    function: Any  # `rules.Frozen`, but in one that has been loaded
    keywords: tuple[tuple[str, Any], ...] = ()  # those that are no arrays

    @property
    def has_carry(self) -> bool:
        function = self.function
        return function.has_carry if isinstance(function, rules.Frozen) else rules.has_carry(function)

    def initial_carry(self) -> PyTree:
        if isinstance(self.function, rules.Frozen):
            return jax.tree.map(lambda x: x, self.function.carry)  # A caller may write to its containers.
        return rules.first_carry(self.function)

    def call(
        self, kind: Actions, params: PyTree, carry: PyTree, obs: Observation, layer: Array, legal: Array
    ) -> tuple[PyTree, Array]:
        function = self.function
        if isinstance(function, rules.Frozen):
            return function(params, carry, obs, layer, legal)
        if not self.has_carry:
            bound = params if isinstance(params, dict) else {"args": params, "keywords": {}}
            function = functools.partial(function, *bound["args"], **bound["keywords"], **dict(self.keywords))
        carry, action = rules.ask_with(function, carry, obs, layer, kind.split(legal))
        return carry, kind.packed(action)
