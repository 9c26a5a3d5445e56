"""The paper's width test, for the class of values that are linear in the network's last features."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax import Array

from rvfs_jax.features import matmul, ratio


def squared_widths(features: Array, seen: Array, ridge: float = 0.01, steps: int = 24) -> Array:
    """`phi' S^-1 phi` for each of `features [N, F]`. It is large where `seen [M, F]` says little of `phi`.

    `S` is the sum of `phi phi'` over `seen`, plus `ridge` times its mean eigenvalue. It is inverted by
    `steps` of conjugate gradients, since LAPACK's threads would spin on the cores that XLA needs.
    """
    covariance = matmul(seen.T, seen)
    damping = ridge * jnp.diag(covariance).mean()

    def step(carry: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], Array]:
        residual, direction = carry
        product = matmul(direction, covariance) + damping * direction
        squared_norm = (residual**2).sum(1)
        size = ratio(squared_norm, (direction * product).sum(1))
        residual -= size[:, None] * product
        direction = residual + ratio((residual**2).sum(1), squared_norm)[:, None] * direction
        return (residual, direction), size * squared_norm

    return jax.lax.scan(step, (features, features), length=steps)[1].sum(0)
