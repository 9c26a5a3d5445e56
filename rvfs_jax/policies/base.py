"""The protocol of a policy class, and the executable policy."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from rvfs_jax import windows
from rvfs_jax.actions import Actions, Form, kind_of
from rvfs_jax.checks import CarryError, check_within
from rvfs_jax.features import fitted_to
from rvfs_jax.kernels.backup import greedy
from rvfs_jax.policies import inputs, memory
from rvfs_jax.policies.action_values import ActionValues
from rvfs_jax.policies.actor import Actor
from rvfs_jax.policies.inputs import Spec
from rvfs_jax.policies.rule import Rule
from rvfs_jax.protocol import Observation, Simulator
from rvfs_jax.pytrees import Bundle, PyTree, T, take, to_device

MOST_TEMPERATURE = 100.0
"""Past this a policy is noise alone."""


class Examples(NamedTuple):
    """What an expert thinks of each action, at states of one layer."""

    features: Array  # [N, d]
    scores: Array  # [N, A] float32: backups, or 1 for the expert's action and 0 for the others
    known: Array  # [N, A] bool: false for an action that is illegal or was not scored; all false for padding
    frame: PyTree = None  # the value class's, where the examples are its own core states
    values: Array | None = None  # [N]: of each state, where the scores are backups less the best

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


_BATCH = (
    "This is a batch of policies, as jax.vmap makes. Call it under jax.vmap too, or pick one with "
    "jax.tree.map(lambda x: x[0], policy)."
)


def observation_shapes(key: Array, sim: Simulator) -> Observation:
    return jax.eval_shape(Simulator.observe, sim, jax.eval_shape(Simulator.init, sim, key))


def observation_spec(key: Array, sim: Simulator) -> Spec:
    leaves = jax.tree.leaves(observation_shapes(key, sim))
    return tuple((tuple(leaf.shape), str(leaf.dtype)) for leaf in leaves)


def observation_size(key: Array, sim: Simulator) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(observation_shapes(key, sim)))


def class_for(key: Array, sim: Simulator, family: T) -> T:
    """A value or policy class, told the shapes of this simulator's observation."""
    return fitted_to(family, [jax.ShapeDtypeStruct(*leaf) for leaf in observation_spec(key, sim)])


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Policy:
    """An executable policy: `policy(obs, layer, legal=None)` is an action. It is a pytree.

    Any policy can be called as `carry, action = policy.step(carry, obs, layer, legal=None)`, from
    `carry = policy.initial_carry()`. One with memory must be.

    For a task with no end, leave `layer` out. `legal` is needed if the task has a mask, and has one
    for each part of an action.
    Where the environment has `action_points`, as an adapter with `bins` does, it gives that action's point.
    A wrong key in the observation is an error, and so are a NaN, an empty mask and a layer out of range.
    Where those three are traced, a NaN gives some legal action, an empty mask the first action, and a layer
    is taken as the nearest that there is.
    """

    family: Bundle[Any]  # a `PolicyClass`, the stream's network, or a `Rule`
    params: PyTree  # [H, ...] for a `PolicyClass`
    horizon: int | None = dataclasses.field(metadata={"static": True})
    num_actions: int | tuple[int, ...] | None = dataclasses.field(metadata={"static": True})
    spec: Spec = dataclasses.field(metadata={"static": True})
    points: Array | None = None  # [A, ...]
    names: inputs.Names | None = dataclasses.field(default=None, metadata={"static": True})
    bounds: tuple[Array, Array] | None = None  # of real actions
    masked: bool = dataclasses.field(default=False, metadata={"static": True})  # so it must be given `legal`
    history_window: int = dataclasses.field(default=0, metadata={"static": True})  # `spec` is then a window's
    action_form: Form | None = dataclasses.field(default=None, metadata={"static": True})  # of a mixed action

    @property
    def kind(self) -> Actions:
        shape = None if self.bounds is None else jnp.shape(self.bounds[0])
        return kind_of(self.num_actions, shape, self.action_form)

    def acting_in(self, sim: Simulator) -> Policy:
        """This policy, reading observations and giving actions as the simulator's own code does."""
        sim = sim if self.history_window else sim.without_history()
        names = self.names
        if self.history_window == sim.history_window:
            names = inputs.names_of(observation_shapes(jax.random.key(0), sim.for_users()))
        reads_mask = getattr(getattr(self.family.value, "function", None), "reads_mask", True)
        return dataclasses.replace(
            self, points=sim.action_points, names=names, masked=sim.is_masked and reads_mask
        )

    @staticmethod
    def of(key: Array, sim: Simulator, family: Any, params: PyTree) -> Policy:
        """The policy for `sim` with these parameters, stacked by layer. `key` is read for its type."""
        sizes = None if sim.endless else sim.horizon, sim.own_actions.num_actions
        policy = Policy(
            Bundle(family),
            to_device(params),
            *sizes,
            observation_spec(key, sim),
            bounds=sim.bounds,
            action_form=getattr(sim.own_actions, "form", None),
        )
        if not sim.history_window:
            return policy
        names = inputs.names_of(observation_shapes(key, sim))
        return dataclasses.replace(policy, names=names, history_window=sim.history_window)

    @property
    def has_memory(self) -> bool:
        """Whether it has a carry other than `()`."""
        return bool(self.history_window) or self._remembers

    @property
    def _remembers(self) -> bool:
        """Whether its network or its rule does, beside any window."""
        family = self.family.value
        return family.has_carry if isinstance(family, Rule) else bool(getattr(family, "memory_width", 0))

    @property
    def own_spec(self) -> Spec:
        """That of one observation, where `spec` may be a window's."""
        if not self.history_window:
            return self.spec
        assert self.names is not None
        return tuple(leaf for leaf, name in zip(self.spec, self.names, strict=True) if name[0] == "now")

    @property
    def own_names(self) -> inputs.Names | None:
        if not self.history_window or self.names is None:
            return self.names
        return tuple(name[1:] for name in self.names if name[0] == "now")

    def initial_carry(self) -> PyTree:
        """What it holds as an episode begins: `()` if it has no memory, and zeros if it was learnt."""
        own = self.family.value.initial_carry() if self._remembers else ()
        if not self.history_window:
            return own
        leaves = [jax.ShapeDtypeStruct(x, jax.dtypes.canonicalize_dtype(t)) for x, t in self.own_spec]
        return windows.blank(leaves, self.kind, self.history_window), own

    def step(
        self, carry: PyTree, obs: Observation, layer: ArrayLike | None = None, legal: Any = None
    ) -> tuple[PyTree, Any]:
        """The carry for the episode's next step, and the action."""
        if self.masked and legal is None:
            raise ValueError(
                "This policy's task has a mask, and without it the policy would take illegal actions. Pass "
                "legal=env.legal_actions(state)."
            )
        if layer is None and self.horizon:  # It may be the carry that was left out.
            self._check_carry(carry)
        if not isinstance(self.family.value, Rule):
            inputs.check_no_nan(carry, "carry", "Begin again from initial_carry().")
        carry, action, number = self._act(carry, obs, *self._checked(obs, layer, legal))
        if number is not None and not isinstance(number, jax.core.Tracer):
            self.kind.refuse(self.kind.breach(number, self.kind.joined(None), None), "The rule")
        return carry, action

    def __call__(self, obs: Observation, layer: ArrayLike | None = None, legal: Any = None) -> Any:
        _, action = self.step(self._no_carry(obs), obs, layer, legal)
        return action

    def _no_carry(self, obs: Observation) -> PyTree:
        """What stands for the carry where the caller gave none."""
        if self._remembers or (self.history_window and not windows.is_window(obs)):
            raise CarryError(f"This policy has memory, so it needs its carry. {self._right_call}")
        return self.initial_carry()

    @property
    def _right_call(self) -> str:
        arguments = "carry, observation" + ", layer" * bool(self.horizon) + ", legal=legal" * self.masked
        return (
            "Begin each episode with carry = policy.initial_carry(), and at each step call "
            f"carry, action = policy.step({arguments})."
        )

    def _check_carry(self, carry: PyTree) -> None:
        is_learnt = not isinstance(self.family.value, Rule)
        inputs.check_carry(carry, self.initial_carry(), is_learnt, self._right_call)

    def overruled(self, carry: PyTree, action: Array) -> PyTree:
        """The carry from `step`, had it chosen `action`, in the form that a simulator takes."""
        kind = self.kind
        sample = kind.sample_of(action, self.bounds)
        past, own = carry if self.history_window else (None, carry)
        if self._remembers and isinstance(family := self.family.value, Actor):
            own = memory.carry_of(own[: family.memory_width], kind, sample)
        return own if past is None else (windows.overruled(past, kind, sample), own)

    def with_temperature(self, temperature: ArrayLike) -> Policy:
        """This policy with other noise: 0 gives the likeliest action or the mean, and 1 is as in training.

        Raises:
            ValueError: if the policy is not the stream's, since no other has noise.
        """
        if not isinstance(self.family.value, Actor | ActionValues):
            raise ValueError(
                f"{self!r} has no noise, so it takes no temperature. Only the stream's policies do."
            )
        check_within("temperature", temperature, MOST_TEMPERATURE, usual=0.5)
        filled = jnp.full_like(self.params["dither"], temperature, jnp.float32)
        return dataclasses.replace(self, params=self.params | {"dither": filled})

    def action_values(
        self, obs: Observation, layer: ArrayLike | None = None, legal: Any = None, carry: PyTree = None
    ) -> Any:
        """What each action is thought to return, and `-inf` if it is illegal. It is an estimate, no evidence.

        For an action with parts it is a tuple: the value of each choice of each part. A stream's values are
        under its discount, and with no end they are relative: only their differences mean anything.
        A policy with memory needs the `carry` that its `step` would be given.

        Raises:
            ValueError: if the policy has none, as a cloned one, a rule and one of real actions do not.
        """
        carry = self._no_carry(obs) if carry is None else carry
        if (values := self.values_of(carry, obs, *self._checked(obs, layer, legal))) is None:
            raise ValueError(
                f"{self!r} has no action values. Those of the stream have them, unless actions have real "
                "entries, and so do those of the sweep's default class. To plan, use rvfs.lookahead."
            )
        return self.kind.split(values)

    def _checked(self, obs: Observation, layer: ArrayLike | None, legal: Any) -> tuple[Any, Array]:
        inputs.check_values(obs, layer, legal, self.horizon, self.kind)
        return 0 if layer is None else layer, self.kind.joined(legal)

    def _read(self, carry: PyTree, obs: Observation, layer: Array) -> tuple[PyTree, Observation, Array]:
        """The network's or the rule's own carry, what it sees, and the layer."""
        family = self.family.value
        self._check_carry(carry)
        past, own = carry if self.history_window else (None, carry)
        if past is None or windows.is_window(obs):
            obs = inputs.conformed(obs, self.names, self.spec)
        else:
            obs = windows.view(past, inputs.conformed(obs, self.own_names, self.own_spec))
        if isinstance(family, Actor | ActionValues) and jnp.ndim(self.params["dither"]):
            raise ValueError(_BATCH)
        if not isinstance(family, Rule) or self.horizon:
            layer = jnp.clip(layer, 0, (self.horizon or 1) - 1)
        if isinstance(family, Actor):
            own = own.astype(jnp.float32) if self._remembers else None
        return own, obs, layer.astype(jnp.int32)

    @jax.jit
    def _act(
        self, carry: PyTree, obs: Observation, layer: Array, legal: Array
    ) -> tuple[PyTree, Any, Array | None]:
        """The next carry, the action, and for a rule's choice its number, which may be out of range."""
        own, obs, layer = self._read(carry, obs, layer)
        kind = self.kind
        number = None
        if isinstance(family := self.family.value, Rule):
            own, given = family.call(kind, self.params, own, obs, layer, legal)
            action = kind.read(given, self.points, by_value=True)
            number = action if kind.sizes else None
        else:
            with jax.default_matmul_precision("highest"):  # So that it acts alike on every device.
                own, action = self._choose(own, obs, layer, legal)
        if self.history_window:
            own = windows.after(obs, kind, kind.sample_of(action, self.bounds)), own
        return own, kind.point(action, self.points), number

    def _choose(self, own: PyTree, obs: Observation, layer: Array, legal: Array) -> tuple[PyTree, Array]:
        family = self.family.value
        kind = self.kind
        if isinstance(family, Actor):
            own, sample = family.step(self.params, own, obs, layer, legal)
            return () if own is None else own, kind.action_of(sample, self.bounds)
        if isinstance(family, ActionValues):
            return (), family.sample(self.params, obs, layer, legal)
        if kind.single:
            return (), greedy(self._scores(obs, layer), legal)
        return (), jnp.asarray(kind.listing())[greedy(self._scores(obs, layer), kind.listed_mask(legal))]

    @jax.jit
    def values_of(self, carry: PyTree, obs: Observation, layer: Array, legal: Array) -> Array | None:
        """`action_values` for a mask that is one vector; None if there are none."""
        own, obs, layer = self._read(carry, obs, layer)
        family = self.family.value
        kind = self.kind
        if isinstance(family, Actor):
            values = family.action_values(self.params, obs, layer, legal, own)
        elif isinstance(family, ActionValues):
            values = family.action_values(self.params, obs, layer, legal)
        elif hasattr(family, "action_values"):
            values = family.action_values(take(self.params, layer), family.features(obs))
            if values is not None and not kind.single:  # each choice, with the best of the other parts
                makes = jax.vmap(kind.chosen)(jnp.asarray(kind.listing())) & kind.listed_mask(legal)[:, None]
                values = jnp.where(makes, values[:, None], -jnp.inf).max(0)
        else:
            values = None
        return None if values is None else jnp.where(legal, values, -jnp.inf)

    def value_of(self, carry: PyTree, obs: Observation, layer: Array, legal: Array) -> Array | None:
        """The estimate of the return from here; None if there is none."""
        if isinstance(family := self.family.value, Actor):
            own, obs, layer = self._read(carry, obs, layer)
            return family.heads(self.params, obs, layer, legal, own).value
        values = self.values_of(carry, obs, layer, legal)
        return None if values is None else jnp.where(jnp.isfinite(values.max()), values.max(), 0)

    def _scores(self, obs: Observation, layer: Array) -> Array:
        family = self.family.value
        shapes = [jnp.shape(x) for x in jax.tree.leaves(self.params)]
        features = family.features(obs)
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
