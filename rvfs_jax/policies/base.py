"""The protocol of a policy class, and the executable policy."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from rvfs_jax.kernels.backup import greedy
from rvfs_jax.policies import inputs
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


_BATCH = (
    "This is a batch of policies, as jax.vmap makes. Call it under jax.vmap too, or pick one with "
    "jax.tree.map(lambda x: x[0], policy)."
)


def _observation(key: Array, sim: Simulator) -> Observation:
    return jax.eval_shape(Simulator.observe, sim, jax.eval_shape(Simulator.init, sim, key))


def observation_spec(key: Array, sim: Simulator) -> Spec:
    leaves = jax.tree.leaves(_observation(key, sim))
    return tuple((tuple(leaf.shape), str(leaf.dtype)) for leaf in leaves)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Policy:
    """An executable policy: `policy(obs, layer, legal=None)` is an int32 action. It is a pytree.

    Where the environment has `action_points`, as an adapter with `bins` does, it gives that action's point.
    A wrong key in the observation is an error, and so are a NaN, an empty mask and a layer out of range.
    Where those three are traced, a NaN gives some legal action, an empty mask the first action, and a layer
    is taken as the nearest that there is.
    """

    family: Bundle[Any]  # a `PolicyClass`, or the stream's network
    params: PyTree  # [H, ...] for a `PolicyClass`
    horizon: int = dataclasses.field(metadata={"static": True})
    num_actions: int = dataclasses.field(metadata={"static": True})
    spec: Spec = dataclasses.field(metadata={"static": True})
    points: Array | None = None  # [A, ...]
    names: inputs.Names | None = dataclasses.field(default=None, metadata={"static": True})

    def acting_in(self, sim: Simulator) -> Policy:
        """This policy, reading observations and giving actions as the simulator's own code does."""
        names = inputs.names_of(_observation(jax.random.key(0), sim.for_users()))
        return dataclasses.replace(self, points=sim.action_points, names=names)

    @staticmethod
    def of(key: Array, sim: Simulator, family: PolicyClass, params: PyTree) -> Policy:
        """The policy for `sim` with these parameters, stacked by layer. `key` is read for its type."""
        params = to_device(params)
        return Policy(Bundle(family), params, sim.horizon, sim.num_actions, observation_spec(key, sim))

    def __call__(self, obs: Observation, layer: ArrayLike, legal: ArrayLike | None = None) -> Array:
        inputs.check_values(obs, layer, legal, self.horizon)
        return self._act(obs, layer, None if legal is None else jnp.asarray(legal, bool))

    @jax.jit
    def _act(self, obs: Observation, layer: Array, legal: Array | None) -> Array:
        leaves, structure = jax.tree.flatten(inputs.arranged(obs, self.names))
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
        obs, layer = (
            jax.tree.unflatten(structure, leaves),
            jnp.clip(layer, 0, self.horizon - 1).astype(jnp.int32),
        )
        legal = jnp.ones(self.num_actions, bool) if legal is None else legal
        with jax.default_matmul_precision("highest"):  # So that it acts alike on every device.
            action = greedy(self._scores(obs, layer, legal), legal)
        return action if self.points is None else self.points[action]

    def _scores(self, obs: Observation, layer: Array, legal: Array) -> Array:
        family = self.family.value
        if isinstance(family, Actor | ActionValues):
            if jnp.ndim(self.params["dither"]):
                raise ValueError(_BATCH)
            return family.scores_at(self.params, obs, layer, legal)
        shapes, features = [jnp.shape(x) for x in jax.tree.leaves(self.params)], family.features(obs)
        stacked = all(shape[1:2] == (self.horizon,) for shape in shapes)  # as a batch would be
        if any(shape[:1] != (self.horizon,) for shape in shapes):
            raise ValueError(_BATCH)
        try:
            scores = family.scores(take(self.params, layer), features)
        except (TypeError, IndexError) as error:
            raise (ValueError(_BATCH) if stacked else error) from None
        if stacked and jnp.ndim(scores) > 1:
            raise ValueError(_BATCH)
        return scores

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
