"""Policies, and the classes that they are fitted from. Implement `PolicyClass` to add your own."""

from rvfs_jax.policies.base import Examples, Policy, PolicyClass
from rvfs_jax.policies.decoder import DecoderPolicies
from rvfs_jax.policies.finite import FinitePolicies
from rvfs_jax.policies.linear import Linear
from rvfs_jax.policies.mixture import Mixture
from rvfs_jax.policies.nearest import Nearest
from rvfs_jax.policies.neural import Neural
from rvfs_jax.policies.planner import Planner

__all__ = [
    "DecoderPolicies",
    "Examples",
    "FinitePolicies",
    "Linear",
    "Mixture",
    "Nearest",
    "Neural",
    "Planner",
    "Policy",
    "PolicyClass",
]
