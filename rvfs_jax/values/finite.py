"""A value class that lists its members."""

from __future__ import annotations

import dataclasses
from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from rvfs_jax.members import Members, as_members, call_all, check_finite, norm
from rvfs_jax.protocol import Observation
from rvfs_jax.pytrees import PyTree
from rvfs_jax.values.base import Regression


@dataclasses.dataclass(frozen=True)
class Finite:
    """`V_h` is one of the given functions, chosen afresh at each layer. The width is exact.

    Args:
        members: functions `(obs, layer) -> scalar`, or a `Stacked` for a large class.

    >>> import jax, jax.numpy as jnp
    >>> values = Finite([lambda obs, layer: obs, lambda obs, layer: obs**2])
    >>> seen, unseen = values.features(1.0, 0)[None], values.features(3.0, 0)[None]
    >>> params = values.fit(jax.random.key(0), Regression.of(seen[None], jnp.ones((1, 1))))
    >>> float(values.width(params, unseen, jnp.ones(1), radius=0.1))
    6.0
    """

    members: Members

    misfit_status: ClassVar[str] = "no_member_fits"

    def __post_init__(self) -> None:
        object.__setattr__(self, "members", as_members("members", self.members))

    def features(self, observation: Observation, layer: ArrayLike) -> Array:
        """Every member's value, `[M]`."""
        return call_all("member", self.members, (), observation, layer)

    def fit(self, key: Array, data: Regression) -> PyTree:
        best = jnp.argmin(norm(data.features - data.targets[:, None], data.weights)).astype(jnp.int32)
        distances = norm(data.features - data.features[:, best, None], data.weights)
        return {"member": best, "distances": distances}

    def predict(self, params: PyTree, features: Array) -> Array:
        return features[params["member"]]

    def width(self, params: PyTree, features: Array, weights: Array, radius: ArrayLike) -> Array:
        gaps = features - features[:, params["member"], None]
        shifts = jnp.where(weights[:, None] != 0, weights[:, None] * gaps, 0).sum(0)
        return jnp.where(params["distances"] <= radius, jnp.abs(shifts), 0).max()

    def check(self, features: np.ndarray, layer: int) -> None:
        """Raise if a member is not finite on any of `[N, M]` features."""
        check_finite(features, layer)
