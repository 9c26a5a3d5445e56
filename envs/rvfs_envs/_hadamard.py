"""The +1/-1 Hadamard matrix in Sylvester's order, which mixes the locks' observations."""

import jax
import jax.numpy as jnp
import numpy as np

_LARGEST_DENSE = 128


def padded_size(size: int) -> int:
    """The least power of two that is at least `size`."""
    return 1 << (size - 1).bit_length()


def rows(indices: np.ndarray, size: int) -> np.ndarray:
    """Some rows of the matrix, `[len(indices), size]`: entry (i, j) is -1 to the bits that i and j share."""
    odd = np.bitwise_count(indices[:, None] & np.arange(size)) & 1
    return 1 - 2 * odd.astype(np.float32)


def mix(first: jax.Array | np.ndarray, second: jax.Array | np.ndarray) -> jax.Array:
    """A product in full float32, so that a task is the same on an accelerator, whose default is coarser."""
    return jnp.matmul(first, second, precision="highest")


def transform(vector: jax.Array) -> jax.Array:
    """Pad a vector with zeros to a power of two and multiply it by the matrix."""
    size = padded_size(len(vector))
    if size <= _LARGEST_DENSE:
        return mix(vector, rows(np.arange(len(vector)), size))
    # The matrix is a Kronecker product of two small ones, so this costs size^1.5 and not size^2.
    inner = 1 << (size.bit_length() // 2)
    outer = size // inner
    grid = mix(jnp.pad(vector, (0, size - len(vector))).reshape(outer, inner), rows(np.arange(inner), inner))
    return mix(rows(np.arange(outer), outer), grid).reshape(size)
