"""Lipschitz functions, fitted by nearest neighbours."""

from __future__ import annotations

import dataclasses
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from rvfs_jax import neighbours
from rvfs_jax.checks import check_count
from rvfs_jax.features import fingerprint, flatten, matmul, same
from rvfs_jax.policies import nearest as nearest_policy
from rvfs_jax.protocol import Observation
from rvfs_jax.pytrees import PyTree, dropping
from rvfs_jax.values.base import PASS, Candidates, Regression, Selection

_FAR = 100.0
"""The most thresholds that one draw's width can reach, since the class is bounded."""

_NEAR = 2.0
"""A neighbour within this many times the noise shows the same state, and farther ones then have no say."""


@dataclasses.dataclass(frozen=True)
class Nearest:
    """`V` is a distance-weighted mean over the nearest core states, and a width is a distance to them.

    The Lipschitz constant makes a draw pass the test if it is as near to the core set as two draws of one
    pair are to each other, or within `epsilon / 4` of the range. Where observations are whole numbers and
    repeat, the class is a table.

    Args:
        neighbours: how many core states a value is averaged over.
    """

    neighbours: int = 4
    pointwise: ClassVar[bool] = True

    def __post_init__(self) -> None:
        check_count("neighbours", self.neighbours, 4096, usual=4)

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
            index["noise"] = index["unit"] = _noise(((points - points[closest]) ** 2).sum(1), siblings.any(1))
            ids = jax.vmap(fingerprint)(data.features)  # Copies of one state pool their targets.
            copies = same(ids, ids) * data.weights
            data = data._replace(targets=matmul(copies, jnp.where(mask, data.targets, 0)) / copies.sum(1))
        return {**index, "targets": jnp.where(mask, data.targets, 0)}

    def predict(self, params: PyTree, features: Array) -> Array:
        rows, distances = neighbours.nearest(params, features, self.neighbours)
        weights = neighbours.weights(params, distances, 1 / 8)
        near = distances <= _NEAR**2 * params["noise"]
        weights *= near | ~near.any()  # Else a little of another state's value leaks in at every layer.
        weights = weights / weights.sum()
        return (weights * params["targets"][rows]).sum()

    def width(self, params: PyTree, features: Array, weights: Array, radius: ArrayLike) -> Array:
        distances = jax.vmap(lambda x: neighbours.nearest(params, x, self.neighbours)[1].min())(features)
        return (
            PASS
            * jnp.asarray(radius)
            * (weights * jnp.minimum(jnp.sqrt(distances / params["unit"]), _FAR)).sum()
        )

    def select(
        self, key: Array, candidates: Candidates, capacity: int, limit: Array, previous: PyTree
    ) -> Selection:
        pairs, draws, _ = candidates.features.shape
        features = candidates.features.reshape(pairs * draws, -1)
        mask = candidates.live.ravel()
        frame = neighbours.metric(features, mask)
        if draws > 1:
            frame["scale"] /= _emphasis(neighbours.scaled(frame, candidates.features), candidates.live)
        points = jnp.where(mask[:, None], neighbours.scaled(frame, features), 0)
        grouped = points.reshape(pairs, draws, -1)
        noise = _noise(*_nearest_siblings(grouped, candidates.live)) if draws > 1 else neighbours.SAME
        # The resolution stays out of the noise: a state that is merely close has a value of its own.
        frame["noise"] = jnp.float32(noise)
        enough = noise + jnp.float32(candidates.resolution) ** 2
        frame["unit"] = enough * (PASS / jnp.float32(candidates.passing)) ** 2
        cover = neighbours.farthest(points, mask, capacity, limit, enough, limit // 4 * (draws > 1))
        full = cover.gaps.max() > enough
        if draws == 1:
            return Selection(cover.centres, cover.size, full, frame)
        size = jnp.minimum(limit, mask.sum(dtype=jnp.int32))
        return Selection(_share_out(cover, mask, capacity), size, full, frame)


def _nearest_siblings(points: Array, live: Array) -> tuple[Array, Array]:
    """From `[P, n, d]`: each draw's squared distance to another of its pair, and whether it has one."""
    draws = live.shape[1]
    others = (np.arange(draws)[:, None] + np.arange(1, min(draws, 8))) % draws
    apart = ((points[:, :, None] - points[:, others]) ** 2).sum(3)
    closest = jnp.where(live[:, :, None] & live[:, others], apart, jnp.inf).min(2).ravel()
    return closest, jnp.isfinite(closest)


def _emphasis(points: Array, live: Array) -> Array:
    """`[d]` from `[P, n, d]`: up to 3.6 times the weight for a coordinate that pairs move and noise does not.

    The others keep theirs, since a coordinate that is drawn afresh may still decide the reward.
    """
    points = jnp.where(live[..., None], points, 0)
    count = jnp.maximum(live.sum(dtype=jnp.float32), 1)
    total = (points**2).sum((0, 1)) / count - (points.sum((0, 1)) / count) ** 2
    both = (live[:, 1:] & live[:, :-1])[..., None]
    within = (both * (points[:, 1:] - points[:, :-1]) ** 2).sum((0, 1)) / jnp.maximum(2 * both.sum(), 1)
    share = jnp.where((total > 1e-6) & both.any(), jnp.minimum(within / total, 1), 0)
    return jnp.sqrt(13 / (1 + 12 * share)).astype(jnp.float32)


def _noise(distances: Array, mask: Array) -> Array:
    """A squared distance that noise alone rarely passes: the median plus four robust deviations."""
    ordered = jnp.sort(jnp.where(mask, distances, jnp.inf))
    count = mask.sum()
    lower = jnp.sqrt(ordered[count // 6])
    median = jnp.sqrt(ordered[count // 2])
    return jnp.maximum(jnp.where(count > 0, (median + 4 * (median - lower)) ** 2, 0), neighbours.SAME)


def _share_out(cover: neighbours.Cover, mask: Array, capacity: int) -> Array:
    """The centres, then further members of their cells in turn.

    Once the gaps are down to noise, more farthest points would be outliers of the commonest state.
    """
    count = len(mask)
    rows = jnp.arange(count, dtype=jnp.int32)
    slots = jnp.where(jnp.arange(capacity) < cover.size, cover.centres, count)
    is_centre = dropping(jnp.zeros(count, bool), slots).set(True, mode="drop")
    cell = jnp.where(mask, cover.owner, capacity)
    order = jnp.argsort(2 * cell + ~is_centre).astype(jnp.int32)
    cell = cell[order]
    turn = rows - jax.lax.cummax(jnp.where(cell != jnp.roll(cell, 1), rows, 0))
    order = order[jnp.argsort(jnp.where(cell < capacity, turn, count))]
    return jnp.resize(order, (capacity,))
