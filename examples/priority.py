"""The usual rule for the criss-cross network, as a baseline."""

import jax.numpy as jnp


def rule(obs, layer=None, legal=None):
    """Serve class 1 if any waits, else class 3, else idle."""
    return jnp.where(obs[0] > 0, 0, jnp.where(obs[2] > 0, 1, 2))
