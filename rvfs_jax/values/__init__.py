"""Value classes: functions to fit, with confidence sets to test. Implement `ValueClass` to add your own."""

from rvfs_jax.values.base import Regression, ValueClass
from rvfs_jax.values.decoder import Decoder
from rvfs_jax.values.finite import Finite
from rvfs_jax.values.linear import Linear
from rvfs_jax.values.nearest import Nearest
from rvfs_jax.values.neural import Neural

__all__ = ["Decoder", "Finite", "Linear", "Nearest", "Neural", "Regression", "ValueClass"]
