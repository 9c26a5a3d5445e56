"""The protocol of a policy class, and the executable policy."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from rvfs_jax.kernels.backup import greedy
from rvfs_jax.policies.action_values import ActionValues
from rvfs_jax.policies.actor import Actor
from rvfs_jax.protocol import Observation, Simulator
from rvfs_jax.pytrees import Bundle, PyTree, take, to_device


class Examples(NamedTuple):
    """What an expert thinks of each action, at states of one layer."""

    features: Array  # [N, d]
    scores: Array  # [N, A] float32: backups, or 1 for the expert's action and 0 for the others
    known: Array  # [N, A] bool: false for an action that is illegal or was not scored; all false for padding
    frame: PyTree = None  # the value class's, where the examples are its own core states

    def regrets(self) -> Array:
        """`[N, A]`: how far each action falls short of the best one; 0 where not known."""
        best = jnp.where(self.known, self.scores, -jnp.inf).max(1, keepdims=True)
        return jnp.where(self.known, best - self.scores, 0)


@runtime_checkable
class PolicyClass(Protocol):
    """A class of rules for one layer. Methods and parameters are as for a value class."""

    def features(self, observation: Observation) -> Array:
        """`[d]`: all that the other methods need to know of one observation."""

    def fit(self, key: Array, examples: Examples, previous: PyTree = None) -> PyTree:
        """The rule that loses least on the examples. `previous` is a neighbouring layer's, or None."""

    def scores(self, params: PyTree, features: Array) -> Array:
        """`[A]` from `[d]`. The policy takes the legal action of highest score."""


Spec = tuple[tuple[tuple[int, ...], str], ...]
"""The shape and dtype of each leaf of an observation."""


def observation_spec(key: Array, sim: Simulator) -> Spec:
    leaves = jax.tree.leaves(jax.eval_shape(Simulator.observe, sim, jax.eval_shape(Simulator.init, sim, key)))
    return tuple((tuple(leaf.shape), str(leaf.dtype)) for leaf in leaves)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Policy:
    """An executable policy: `policy(obs, layer, legal=None)` is an int32 action. It is a pytree.

    Where the environment has `action_points`, as an adapter with `bins` does, it gives that action's point.
    """

    family: Bundle[Any]  # a `PolicyClass`, or the stream's network
    params: PyTree  # [H, ...] for a `PolicyClass`
    horizon: int = dataclasses.field(metadata={"static": True})
    num_actions: int = dataclasses.field(metadata={"static": True})
    spec: Spec = dataclasses.field(metadata={"static": True})
    points: Array | None = None  # [A, ...]

    def acting_in(self, sim: Simulator) -> Policy:
        """This policy, giving actions as the simulator's own code takes them."""
        points = getattr(sim.env.value, "action_points", None)
        return self if points is None else dataclasses.replace(self, points=jnp.asarray(points, jnp.float32))

    @staticmethod
    def of(key: Array, sim: Simulator, family: PolicyClass, params: PyTree) -> Policy:
        """The policy for `sim` with these parameters, stacked by layer. `key` is read for its type."""
        params = to_device(params)
        return Policy(Bundle(family), params, sim.horizon, sim.num_actions, observation_spec(key, sim))

    def __call__(self, obs: Observation, layer: ArrayLike, legal: ArrayLike | None = None) -> Array:
        if isinstance(layer, int) and not 0 <= layer < self.horizon:
            raise ValueError(f"layer must be from 0 to {self.horizon - 1}, not {layer}.")
        return self._act(obs, layer, None if legal is None else jnp.asarray(legal, bool))

    @jax.jit
    def _act(self, obs: Observation, layer: Array, legal: Array | None) -> Array:
        leaves, structure = jax.tree.flatten(obs)
        shapes, expected = [leaf.shape for leaf in leaves], [shape for shape, _ in self.spec]
        if shapes != expected:
            raise ValueError(
                f"This policy takes one observation with leaves of shape {expected}, not {shapes}. "
                "Pass what env.observe returns, and use jax.vmap for a batch."
            )
        if legal is not None and legal.shape != (self.num_actions,):
            raise ValueError(f"legal must be a mask of shape ({self.num_actions},), not {legal.shape}.")
        leaves = [
            x.astype(jax.dtypes.canonicalize_dtype(t)) for x, (_, t) in zip(leaves, self.spec, strict=True)
        ]
        family, obs = self.family.value, jax.tree.unflatten(structure, leaves)
        with jax.default_matmul_precision("highest"):  # So that it acts alike on every device.
            if isinstance(family, Actor | ActionValues):
                legal = jnp.ones(self.num_actions, bool) if legal is None else legal
                action = greedy(family.scores_at(self.params, obs, layer, legal), legal)
            else:
                action = greedy(family.scores(take(self.params, layer), family.features(obs)), legal)
        return action if self.points is None else self.points[action]

    def __repr__(self) -> str:
        name = type(self.family.value).__name__
        return f"Policy({name}, horizon={self.horizon}, num_actions={self.num_actions})"


@dataclasses.dataclass(frozen=True)
class Constant:
    """One ranking of the actions for each layer. A run that stops before it has learnt gives this."""

    def features(self, observation: Observation) -> Array:
        return jnp.zeros(1, jnp.float32)

    def fit(self, key: Array, examples: Examples, previous: PyTree = None) -> PyTree:
        return -examples.regrets().sum(0)

    def scores(self, params: PyTree, features: Array) -> Array:
        return params
