"""Lipschitz functions, fitted by nearest neighbours."""

from __future__ import annotations

import dataclasses
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from rvfs_jax import neighbours
from rvfs_jax.checks import check_count
from rvfs_jax.features import fingerprint, flatten, matmul
from rvfs_jax.policies import nearest as nearest_policy
from rvfs_jax.protocol import Observation
from rvfs_jax.pytrees import PyTree
from rvfs_jax.values.base import PASS, Candidates, Regression, Selection

_FAR = 100.0
"""The most thresholds that one draw's width can reach, since the class is bounded."""


@dataclasses.dataclass(frozen=True)
class Nearest:
    """`V` is a distance-weighted mean over the nearest core states, and a width is a distance to them.

    The Lipschitz constant makes a draw pass the test if it is as near to the core set as two draws of one
    pair are to each other. Where observations repeat that is zero, and the class is a table.

    Args:
        neighbours: how many core states a value is averaged over.
    """

    neighbours: int = 4
    pointwise: ClassVar[bool] = True

    def __post_init__(self) -> None:
        check_count("neighbours", self.neighbours)

    def default_policies(self) -> nearest_policy.Nearest:
        return nearest_policy.Nearest(self.neighbours)

    def features(self, observation: Observation, layer: ArrayLike = 0) -> Array:
        return flatten(observation, sketch=True)

    def fit(self, key: Array, data: Regression) -> PyTree:
        mask = data.weights > 0
        index = neighbours.build(data.features, mask, data.frame)
        if data.frame is None:
            points = index["points"]
            norms = (points**2).sum(1)
            distances = norms[:, None] + norms - 2 * matmul(points, points.T)
            siblings = (
                (data.pairs[:, None] == data.pairs) & mask & mask[:, None] & ~jnp.eye(len(mask), dtype=bool)
            )
            closest = jnp.argmin(jnp.where(siblings, distances, jnp.inf), 1)
            index["noise"] = _noise(((points - points[closest]) ** 2).sum(1), siblings.any(1))
            ids = jax.vmap(fingerprint)(data.features)  # Copies of one state pool their targets.
            copies = ((ids[:, 0, None] == ids[:, 0]) & (ids[:, 1, None] == ids[:, 1])) * data.weights
            data = data._replace(targets=matmul(copies, jnp.where(mask, data.targets, 0)) / copies.sum(1))
        return {**index, "targets": jnp.where(mask, data.targets, 0), "caution": jnp.float32(data.caution)}

    def predict(self, params: PyTree, features: Array) -> Array:
        rows, distances = neighbours.nearest(params, features, self.neighbours)
        weights = neighbours.weights(params, distances, 1 / 8)
        weights, targets = weights / weights.sum(), params["targets"][rows]
        mean = (weights * targets).sum()
        return mean - params["caution"] * (weights * jnp.abs(targets - mean)).sum()

    def width(self, params: PyTree, features: Array, weights: Array, radius: ArrayLike) -> Array:
        distances = jax.vmap(lambda x: neighbours.nearest(params, x, self.neighbours)[1].min())(features)
        return (
            PASS
            * jnp.asarray(radius)
            * (weights * jnp.minimum(jnp.sqrt(distances / params["noise"]), _FAR)).sum()
        )

    def select(
        self, key: Array, candidates: Candidates, capacity: int, limit: Array, previous: PyTree
    ) -> Selection:
        pairs, draws, _ = candidates.features.shape
        features, mask = candidates.features.reshape(pairs * draws, -1), candidates.live.ravel()
        frame = neighbours.metric(features, mask)
        if draws > 1:
            frame["scale"] /= _emphasis(neighbours.scaled(frame, candidates.features), candidates.live)
        points = jnp.where(mask[:, None], neighbours.scaled(frame, features), 0)
        if draws == 1:
            cover = neighbours.farthest(key, points, mask, capacity, limit, neighbours.SAME)
            frame["noise"] = jnp.float32(neighbours.SAME)
            return Selection(cover.centres, cover.size, cover.gaps.max() > neighbours.SAME, frame)

        grouped, live = points.reshape(pairs, draws, -1), candidates.live
        shifts = range(1, min(draws, 8))
        apart = [((grouped - jnp.roll(grouped, s, 1)) ** 2).sum(2) for s in shifts]
        apart = [
            jnp.where(live & jnp.roll(live, s, 1), d, jnp.inf) for s, d in zip(shifts, apart, strict=True)
        ]
        closest = jnp.stack(apart).min(0).ravel()
        frame["noise"] = _noise(closest, jnp.isfinite(closest))
        cover = neighbours.farthest(key, points, mask, capacity, limit, frame["noise"], least=limit // 4)
        size = jnp.minimum(limit, mask.sum(dtype=jnp.int32))
        return Selection(_share_out(cover, mask, capacity), size, cover.gaps.max() > frame["noise"], frame)


def _emphasis(points: Array, live: Array) -> Array:
    """`[d]` from `[P, n, d]`: up to 3.6 times the weight for a coordinate that pairs move and noise does not.

    The others keep theirs, since a coordinate that is drawn afresh may still decide the reward.
    """
    points, count = jnp.where(live[..., None], points, 0), jnp.maximum(live.sum(dtype=jnp.float32), 1)
    total = (points**2).sum((0, 1)) / count - (points.sum((0, 1)) / count) ** 2
    both = (live[:, 1:] & live[:, :-1])[..., None]
    within = (both * (points[:, 1:] - points[:, :-1]) ** 2).sum((0, 1)) / jnp.maximum(2 * both.sum(), 1)
    share = jnp.where((total > 1e-6) & both.any(), jnp.minimum(within / total, 1), 0)
    return jnp.sqrt(13 / (1 + 12 * share)).astype(jnp.float32)


def _noise(distances: Array, mask: Array) -> Array:
    """A squared distance that noise alone rarely passes: the median plus four robust deviations."""
    ordered, count = jnp.sort(jnp.where(mask, distances, jnp.inf)), mask.sum()
    lower, median = ordered[count // 6], ordered[count // 2]
    return jnp.maximum(jnp.where(count > 0, median + 4 * (median - lower), 0), neighbours.SAME)


def _share_out(cover: neighbours.Cover, mask: Array, capacity: int) -> Array:
    """The centres, then further members of their cells in turn.

    Once the gaps are down to noise, more farthest points would be outliers of the commonest state.
    """
    count = len(mask)
    rows = jnp.arange(count, dtype=jnp.int32)
    slots = jnp.where(jnp.arange(capacity) < cover.size, cover.centres, count)
    is_centre = jnp.zeros(count, bool).at[slots].set(True, mode="drop")
    cell = jnp.where(mask, cover.owner, capacity)
    order = jnp.argsort(2 * cell + ~is_centre).astype(jnp.int32)
    cell = cell[order]
    turn = rows - jax.lax.cummax(jnp.where(cell != jnp.roll(cell, 1), rows, 0))
    order = order[jnp.argsort(jnp.where(cell < capacity, turn, count))]
    return jnp.resize(order, (capacity,))
