"""Policy classes that list their members."""

from __future__ import annotations

import dataclasses

import jax.numpy as jnp
from jax import Array

from rvfs_jax.members import Members, as_members, call_all, call_one
from rvfs_jax.policies.base import Examples
from rvfs_jax.protocol import Observation
from rvfs_jax.pytrees import PyTree


@dataclasses.dataclass(frozen=True)
class FinitePolicies:
    """Each layer follows the one of the given rules that has the least regret there.

    With scores of 1 and 0 that is the rule with the fewest disagreements. Where a rule names an action
    that is illegal or does not exist, the first legal action is taken, and `fit` charges it for that one.

    Args:
        members: functions `obs -> action`, or a `Stacked` for a large class.
    """

    members: Members

    def __post_init__(self) -> None:
        object.__setattr__(self, "members", as_members("members", self.members))

    def features(self, observation: Observation) -> Array:
        """Every member's action, `[M]`."""
        return call_all("member", self.members, (), observation)

    def fit(self, key: Array, examples: Examples, previous: PyTree = None) -> PyTree:
        actions = jnp.arange(examples.known.shape[1], dtype=jnp.float32)
        named = (examples.features[..., None] == actions) & examples.known[:, None]
        taken = jnp.where(named.any(2), named.argmax(2), examples.known.argmax(1)[:, None])
        losses = jnp.take_along_axis(examples.regrets(), taken, 1).sum(0)
        return {"member": jnp.argmin(losses).astype(jnp.int32), "actions": actions}

    def scores(self, params: PyTree, features: Array) -> Array:
        return (features[params["member"]] == params["actions"]).astype(jnp.float32)


@dataclasses.dataclass(frozen=True)
class GreedyMembers:
    """The greedy policies of action-value functions `(obs, layer) -> [A]`, which SimGolf plays.

    A layer's parameters are `{"member": [], "layer": []}`. SimGolf picks them, so there is no `fit`.
    """

    members: Members
    num_actions: int

    def features(self, observation: Observation) -> Observation:
        return observation

    def scores(self, params: PyTree, features: Observation) -> Array:
        shape = (self.num_actions,)
        return call_one("member", self.members, params["member"], shape, features, params["layer"])
