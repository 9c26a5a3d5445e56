"""A random choice among policies."""

from __future__ import annotations

import dataclasses
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from rvfs_jax.policies.base import Policy
from rvfs_jax.protocol import Simulator
from rvfs_jax.pytrees import take


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Mixture:
    """Policies of one class, of which one is drawn for each episode. It is a pytree."""

    members: Policy  # its params lead with [N, H]
    weights: Array  # [N] float32, summing to 1

    @property
    def horizon(self) -> int | None:
        return self.members.horizon

    @property
    def num_actions(self) -> int | tuple[int, ...] | None:
        return self.members.num_actions

    def acting_in(self, sim: Simulator) -> Mixture:
        return dataclasses.replace(self, members=self.members.acting_in(sim))

    def member(self, index: ArrayLike) -> Policy:
        """The policy at `index`, which may be traced."""
        return dataclasses.replace(self.members, params=take(self.members.params, index))

    def for_episode(self, key: Array) -> Policy:
        """Draw the policy to follow for one whole episode."""
        return self.member(jax.random.choice(key, len(self.weights), p=jnp.asarray(self.weights)))

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ValueError(
            "A mixture has no action of its own, since it draws one member for each episode. Call "
            "policy.for_episode(key) when an episode begins and act with that, or use result.best_policy."
        )

    step = __call__

    def initial_carry(self) -> Any:
        """That of each member."""
        return self.members.initial_carry()

    def __repr__(self) -> str:
        return f"Mixture({len(self.weights)} x {self.members!r})"
