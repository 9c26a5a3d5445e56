"""Backups over several steps."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike


def lambda_returns(backups: Array, baselines: Array, traces: ArrayLike) -> Array:
    """`G_t = backup_t + trace_t (G_{t+1} - baseline_{t+1})`, along the leading axis.

    With `baseline = V(x)` this is TD(lambda), or Peng's Q(lambda) if `V` is the largest action value. With
    `baseline = Q(x, a)` it corrects for actions that the policy would not have taken.

    Args:
        backups: `[T, ...]` one-step backups, `r + discount V(x')`.
        baselines: `[T, ...]` what is expected of each step.
        traces: `discount * lambda`, and 0 at a step that ends an episode. It is broadcast to `backups`.

    >>> import jax.numpy as jnp
    >>> lambda_returns(jnp.array([1.0, 2.0, 4.0]), jnp.zeros(3), 0.5).tolist()
    [3.0, 4.0, 4.0]
    """

    def back(surplus: Array, step: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        target = step[0] + step[2] * surplus
        return target - step[1], target

    traces = jnp.broadcast_to(jnp.asarray(traces, backups.dtype), backups.shape)
    return jax.lax.scan(back, jnp.zeros_like(backups[0]), (backups, baselines, traces), reverse=True)[1]
