"""What an environment is. Terminal states, masks and faults are handled here and nowhere else."""

from __future__ import annotations

import dataclasses
import inspect
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import ArrayLike

from rvfs_jax import programs, reaching
from rvfs_jax.actions import Actions, Bounds, kind_of
from rvfs_jax.pytrees import Bundle, PyTree

State = PyTree
Observation = PyTree

MAX_ACTIONS = 4096
"""Of one choice, of all parts together, of the entries of a real action, or of a list of joint actions."""

RUN_STEPS = 20_000
"""How long a run of a task with no end lasts, unless the caller says."""


class Environment(Protocol):
    """A simulator as pure functions of one example. It needs no base class and no hash.

    `horizon` is None for a task with no end. `num_actions` is a tuple for an action with parts. For real
    actions, give `action_bounds = (low, high)` in its place. With both, an action is `(choice, real)`.

    Optional members: `is_terminal(state)`, from where on the state is frozen and pays nothing;
    `legal_actions(state)`, a boolean vector or one for each part; `stationary`, true if nothing depends on
    the layer; `host`, true if `step` calls back to the host; `action_points`, real numbers `[A, ...]` that a
    trained policy then gives in place of an action's number; `describe_state(state)`, arrays that a
    search reads in place of the state's own; `observe_privileged(state)`, more for the stream's value to
    see in training; and `costs(state, action, next_state)`, a dict of scalars to score and to limit.
    """

    @property
    def horizon(self) -> int | None: ...
    def init(self, key: Array) -> State: ...
    def step(self, key: Array, state: State, action: Array) -> tuple[State, ArrayLike]: ...
    def observe(self, state: State) -> Observation: ...


class Transition(NamedTuple):
    """One draw from the simulator. Batches of draws add leading axes."""

    state: State
    observation: Observation
    reward: Array  # [] float32
    live: Array  # [] bool: the new state is not terminal
    fault: Array  # [] int32: see `Fault`


class SimulatorError(ValueError):
    """The simulator gave a NaN or an infinity. From `train`, `policy` is the best one so far, or None."""

    policy: Any = None


class Fault:
    """Codes that say which action gave a non-finite draw. Zero is none, so batches reduce by `max`."""

    NONE = 0
    AT_START = -1  # in place of a layer: the observation came from `init`
    SHOWN = 8  # entries of the observation that an error gives
    BLOWUP_RATE = 1e-3  # of the steps, the most that may end an episode with a NaN
    FEW_BLOWUPS = 3  # and so many more

    @staticmethod
    def encode(observation_bad: Array, reward_bad: Array, action: Array) -> Array:
        return jnp.where(observation_bad | reward_bad, 1 + 2 * action + reward_bad, 0).astype(jnp.int32)

    @staticmethod
    def glimpse(observation: Observation) -> Array:
        """The first entries of an observation, for the report of a fault. Infinities pad a short one."""
        size = Fault.SHOWN + 1
        parts = [x.ravel()[:size].astype(jnp.float32) for x in jax.tree.leaves(observation)]
        return jnp.concatenate([*parts, jnp.full(size, jnp.inf, jnp.float32)])[:size]

    @staticmethod
    def check(code: ArrayLike, layer: int, glimpse: ArrayLike | None = None) -> None:
        """Raise if `code`, one draw's or the largest of a batch at `layer`, is a fault.

        `glimpse` is `Simulator.glimpse` of the state that was stepped.
        """
        if (worst := int(np.max(code))) != Fault.NONE:
            if layer == Fault.AT_START:
                raise SimulatorError("init gave a non-finite observation. Make it finite for every start.")
            action, in_reward = divmod(worst - 1, 2)
            seen = [f"{x:.7g}" for x in np.ravel([] if glimpse is None else glimpse) if np.isfinite(x)]
            shown = ", ".join(seen[: Fault.SHOWN] + ["..."] * (len(seen) > Fault.SHOWN))
            which = f", action {action}" * (action < MAX_ACTIONS)
            raise SimulatorError(
                f"step gave a non-finite {'reward' if in_reward else 'observation'} at layer {layer}"
                f"{which}{shown and f', from the state with observation [{shown}]'}. Make it finite "
                "for every state that can be reached, or rule the action out with legal_actions."
            )

    @staticmethod
    def check_cost(name: str, finite: Any) -> None:
        if not finite:
            raise SimulatorError(f"costs gave a non-finite {name!r}. Make it finite for every step.")

    @staticmethod
    def check_blowups(count: int, steps: int) -> None:
        """Raise if more than a rare episode has ended in a NaN."""
        if count > Fault.FEW_BLOWUPS + Fault.BLOWUP_RATE * steps:
            raise SimulatorError(
                f"step gave a non-finite reward or observation as it ended an episode, {count:,} times in "
                f"{steps:,} steps. Make it finite for every state that can be reached."
            )

    @staticmethod
    def blowups_text(count: int) -> str:
        return f"{count:,} episodes ended in a NaN or an infinity. A reward that was not finite counted as 0."

    @staticmethod
    def check_layers(codes: ArrayLike, glimpses: ArrayLike | None = None) -> None:
        """Raise for the first fault in `codes`, whose leading axis is the layer."""
        codes = np.asarray(codes)
        if codes.any():
            layer = int(np.nonzero(codes)[0][0])
            Fault.check(codes[layer], layer, None if glimpses is None else np.asarray(glimpses)[layer])


def is_key(leaf: Any) -> bool:
    return jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def steady_key(key: Array) -> Array:
    """A key whose numbers depend on it alone. Under `vmap`, those of an `rbg` key depend on its row."""
    if "rbg" not in str(jax.random.key_impl(key)):
        return key
    words = jax.random.key_data(key)
    steady = jax.random.wrap_key_data(words[:2], impl="threefry2x32")
    return jax.random.fold_in(jax.random.fold_in(steady, words[2]), words[3])


def as_arrays(tree: PyTree) -> PyTree:
    """Make every leaf an array with a firm dtype, so that Python scalars cause no second trace."""

    def firm(leaf: Any) -> Array:
        leaf = jnp.asarray(leaf)
        return leaf if is_key(leaf) else jax.lax.convert_element_type(leaf, leaf.dtype)

    return jax.tree.map(firm, tree)


def all_finite(tree: PyTree) -> Array:
    """Whether every entry is finite in float32, the precision that the learner works in."""
    floats = [leaf for leaf in jax.tree.leaves(tree) if jnp.issubdtype(leaf.dtype, jnp.floating)]
    # A product is several times as fast as a test of each entry, and these weights cannot overflow it.
    sums = [
        jnp.dot(x.astype(jnp.float32).ravel(), jnp.full(x.size, 2.0**-40, jnp.float32), precision="highest")
        for x in floats
    ]
    return jnp.isfinite(jnp.array(sums, jnp.float32)).all()


def actions_of(env: Any) -> Actions:
    if (bounds := getattr(env, "action_bounds", None)) is None:
        return kind_of(env.num_actions)
    shape = np.broadcast_shapes(*(jnp.asarray(x).shape for x in bounds))
    return kind_of(getattr(env, "num_actions", None), shape, getattr(env, "action_form", None))


def bounds_of(env: Any) -> Bounds | None:
    if not (actions := actions_of(env)).real:
        return None
    low, high = (jnp.asarray(x, jnp.float32) for x in env.action_bounds)
    return jnp.broadcast_to(low, actions.real_shape), jnp.broadcast_to(high, actions.real_shape)


def costs_of(env: Any) -> Callable[[State, Any, State], dict[str, Any]] | None:
    """None too if the environment's `costs` means something else, as a table of prices would."""
    costs: Any = getattr(env, "costs", None)
    try:
        inspect.signature(costs).bind("state", "action", "next_state")
    except TypeError:
        return None
    return costs


def _every_member(bundle: Bundle[Any]) -> PyTree:
    """All of an environment that a run depends on."""
    env = bundle.value
    key = jax.random.key(0)
    state = as_arrays(env.init(key))
    readers = (
        getattr(env, x, None) for x in ("observe", "is_terminal", "legal_actions", "observe_privileged")
    )
    bounds = getattr(env, "action_bounds", None)
    points = getattr(env, "action_points", None)
    kind = actions_of(env)
    action = kind.unpacked(kind.blank())
    costs = costs_of(env)
    return (
        env.step(key, state, action),
        None if costs is None else costs(state, action, state),
        [read(state) for read in readers if read is not None],
        None if bounds is None else [jnp.asarray(x) for x in bounds],
        None if points is None else jnp.asarray(points),
    )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Simulator:
    """An environment as the kernels see it: a pytree whose optional members are all filled in.

    `num_actions` is the length of a mask. If the task has no end, `horizon` is the length of one run.
    """

    env: Bundle[Any]
    horizon: int = dataclasses.field(metadata={"static": True})
    num_actions: int = dataclasses.field(metadata={"static": True})
    mesh: Mesh | None = dataclasses.field(default=None, metadata={"static": True})
    layout: Any = dataclasses.field(default=None, metadata={"static": True})
    endless: bool = dataclasses.field(default=False, metadata={"static": True})
    kind: Actions | None = dataclasses.field(default=None, metadata={"static": True})  # unless one choice
    is_listed: bool = dataclasses.field(default=False, metadata={"static": True})

    @classmethod
    def of(cls, env: Environment | Simulator) -> Simulator:
        """It traces `env`, so that compiled code is used again only while that computes the same."""
        if isinstance(env, Simulator):
            return env
        actions = actions_of(env)
        if not getattr(env, "host", False):  # There, steps read the object itself.
            reaching.notice_changes(env)
        revision = programs.revision(_every_member, Bundle(env))
        horizon = RUN_STEPS if env.horizon is None else int(env.horizon)
        kind = None if actions.single else actions
        return cls(Bundle(env, revision), horizon, actions.flags, endless=env.horizon is None, kind=kind)

    @property
    def own_actions(self) -> Actions:
        """What the environment's `step` takes."""
        return self.kind or kind_of(self.num_actions)

    @property
    def actions(self) -> Actions:
        """What this object's `step` takes."""
        return kind_of(self.num_actions) if self.is_listed else self.own_actions

    @property
    def bounds(self) -> Bounds | None:
        return bounds_of(self.env.value) if self.actions.real else None

    @property
    def history_window(self) -> int:
        """The length of its observation's window, if it is from `rvfs_envs.with_history`; else 0."""
        return getattr(self.env.value, "history_window", 0)

    def without_history(self) -> Simulator:
        """The one whose observations a window holds, to be read for its shapes and its actions."""
        if not self.history_window:
            return self
        return dataclasses.replace(self.for_users(), env=Bundle(self.env.value.env))

    def unlistable(self, most: int = MAX_ACTIONS, needs_horizon: bool = True) -> str | None:
        """Why the paper's algorithms, which try every action at every layer, cannot take this task."""
        if self.endless and needs_horizon:
            return "the task has no end"
        return self.actions.unlistable(most)

    def listed(self, needs_horizon: bool = True) -> Simulator:
        """A simulator in which an action with parts is one number, in row-major order."""
        if reason := self.unlistable(needs_horizon=needs_horizon):
            remedy = "" if self.actions.sizes else ", or put the actions on a grid with an adapter's bins"
            raise ValueError(
                f"This tries every action at every layer, but {reason}. Use the stream "
                f"(rvfs.Stream, or the default){remedy}."
            )
        if self.actions.single:
            return self
        return dataclasses.replace(self, num_actions=math.prod(self.actions.sizes), is_listed=True)

    def lasting(self, steps: int) -> Simulator:
        """If the task has no end, one whose runs last this long."""
        return dataclasses.replace(self, horizon=steps) if self.endless else self

    def for_training(self, key: Array, mesh: Mesh | None = None) -> Simulator:
        """A simulator that spreads its batches over `mesh` and whose states are tuples of plain arrays.

        Such states can be held in NumPy and stored, whatever classes the user's own are made of.
        """
        leaves, structure = jax.tree.flatten(jax.eval_shape(Simulator.init, self, key))
        keys = tuple(leaf.dtype if is_key(leaf) else None for leaf in leaves)
        return dataclasses.replace(
            self, env=jax.tree.map(jnp.asarray, self.env), mesh=mesh, layout=(structure, keys)
        )

    def for_users(self) -> Simulator:
        """The reverse of `for_training`."""
        return dataclasses.replace(self, mesh=None, layout=None)

    def _pack(self, state: State) -> State:
        state = as_arrays(state)
        if self.layout is None:
            return state
        return tuple(jax.random.key_data(x) if is_key(x) else x for x in jax.tree.leaves(state))

    def unpack(self, state: State) -> State:
        """The state in the form that the environment itself uses."""
        if self.layout is None:
            return state
        structure, keys = self.layout
        leaves = [
            x if k is None else jax.random.wrap_key_data(x, dtype=k) for x, k in zip(state, keys, strict=True)
        ]
        return jax.tree.unflatten(structure, leaves)

    # Each method is its own `jit`, so the user's code is traced once however many kernels use it.
    # Run folders hold a digest of the operations of `init` and `step`, so a change to those refuses a resume.

    @jax.jit
    def init(self, key: Array) -> State:
        return self._pack(self.env.value.init(steady_key(key)))

    @jax.jit
    def observe(self, state: State) -> Observation:
        return as_arrays(self.env.value.observe(self.unpack(state)))

    @jax.jit
    def observe_privileged(self, state: State) -> Observation | None:
        """None if the environment has no such member."""
        observe = getattr(self.env.value, "observe_privileged", None)
        return None if observe is None else as_arrays(observe(self.unpack(state)))

    @jax.jit
    def costs(self, state: State, action: Array, moved: Transition) -> dict[str, Array]:
        """Those of one step, as float32. A terminal state has none, nor has physics that blew up."""
        if (costs := costs_of(self.env.value)) is None:
            return {}
        given = costs(self.unpack(state), self.own(action), self.unpack(moved.state))
        paid = {name: jnp.asarray(x, jnp.float32).reshape(()) for name, x in given.items()}
        live = self.live(state)
        return {name: jnp.where(live & (moved.live | jnp.isfinite(x)), x, 0) for name, x in paid.items()}

    @property
    def cost_names(self) -> tuple[str, ...]:
        """In the order in which JAX keeps a dict, which is sorted."""
        if costs_of(self.env.value) is None:
            return ()
        return tuple(_blank_costs.eval_shape(self.for_users()))

    @jax.jit
    def describe(self, state: State) -> PyTree:
        """What a search reads of a state: all its arrays, unless the environment says otherwise."""
        describe = getattr(self.env.value, "describe_state", None)
        state = self.unpack(state)
        return state if describe is None else as_arrays(describe(state))

    @jax.jit
    def glimpse(self, state: State) -> Array:
        return Fault.glimpse(self.observe(state))

    @jax.jit
    def _status(self, state: State) -> tuple[Array, Array]:
        env = self.env.value
        state = self.unpack(state)
        own = self.own_actions
        masked = getattr(env, "legal_actions", None) is not None
        legal = own.joined(None)
        live = jnp.array(True)
        if masked:
            legal, live = own.read_mask(env.legal_actions(state))
        if getattr(env, "is_terminal", None) is not None:
            live &= ~jnp.asarray(env.is_terminal(state), bool).reshape(())
        legal = own.with_stand_in(legal, masked)
        return live, own.listed_mask(legal) if self.is_listed else legal

    def live(self, state: State) -> Array:
        """False at a terminal state, and at one with no legal action."""
        return self._status(state)[0]

    def legal(self, state: State) -> Array:
        """`[A]` booleans. A state with no legal action is terminal, and action 0 stands in there."""
        return self._status(state)[1]

    @property
    def is_masked(self) -> bool:
        """Whether some action may be illegal. An adapter has `legal_actions` in any case."""
        env = self.env.value
        return getattr(env, "legal_actions", None) is not None and not getattr(env, "always_legal", False)

    def mask(self, state: State) -> Any:
        """`legal` in the form that a policy takes."""
        own = self.own_actions
        whole = dataclasses.replace(self, num_actions=own.flags, is_listed=False)
        return own.split(whole.legal(state))

    def own(self, action: Array) -> Any:
        """An action as the environment takes it."""
        own = self.own_actions
        return jnp.asarray(own.listing())[action] if self.is_listed else own.unpacked(action)

    @property
    def action_points(self) -> Array | None:
        """What a trained policy gives for each action: float32, or a simulator's own numbers."""
        if (points := getattr(self.env.value, "action_points", None)) is None:
            return None
        numbers = getattr(points, "dtype", None) in (np.int16, np.uint32)
        return jnp.asarray(points, None if numbers else jnp.float32)

    def index_of(self, action: Any, by_value: bool = False) -> Array:
        """What `step` takes for the action that a policy gave: see `Actions.read`."""
        own = self.own_actions
        action = own.read(own.packed(action), self.action_points, by_value)
        if not self.is_listed:
            return action
        number = jnp.ravel_multi_index(tuple(action), own.sizes, mode="clip").astype(jnp.int32)
        return jnp.where(own.breach(action, own.joined(None), None), -1, number)

    @jax.jit
    def step(self, key: Array, state: State, action: Array) -> Transition:
        """One simulator step. A terminal state stays as it is and pays nothing."""
        live = self.live(state)
        moved, reward = self.env.value.step(steady_key(key), self.unpack(state), self.own(action))
        state = jax.tree.map(lambda new, old: jnp.where(live, new, old), self._pack(moved), state)
        reward = jnp.where(live, jnp.asarray(reward, jnp.float32).reshape(()), 0)
        observation = self.observe(state)
        number = action if self.actions.single else jnp.int32(MAX_ACTIONS)
        fault = Fault.encode(live & ~all_finite(observation), ~jnp.isfinite(reward), number)
        return Transition(state, observation, reward, self.live(state), fault)

    @property
    def on_host(self) -> bool:
        """Whether its steps are calls of Python code."""
        return bool(getattr(self.env.value, "host", False))

    @property
    def num_devices(self) -> int:
        return 1 if self.mesh is None else self.mesh.size

    def round_up(self, batch: int) -> int:
        """The smallest batch of at least this size that the devices can share evenly."""
        return -(-batch // self.num_devices) * self.num_devices

    def replicated(self, tree: PyTree) -> PyTree:
        """`tree` whole on each device, as compiled code returns it, so that it causes no second trace."""
        whole = None if self.mesh is None else NamedSharding(self.mesh, PartitionSpec())
        return jax.device_put(tree, whole)

    def map(self, fn: Callable[..., Any], *batches: PyTree, shared: tuple[PyTree, ...] = ()) -> Any:
        """`vmap(fn)`, each device taking an equal share. The batch size must come from `round_up`.

        `fn` gets `shared` whole, after its rows. Fitted parameters must come that way, since JAX refuses to
        gather from an array of the mesh that `fn` closes over.
        """

        def mapped(batches: tuple[PyTree, ...], shared: tuple[PyTree, ...]) -> Any:
            return jax.vmap(lambda *rows: fn(*rows, *shared))(*batches)

        if self.mesh is None:
            return mapped(batches, shared)
        shares = PartitionSpec(self.mesh.axis_names)
        split = jax.shard_map(
            mapped, mesh=self.mesh, in_specs=(shares, PartitionSpec()), out_specs=shares, check_vma=False
        )
        # Whole on both sides, or the split spreads to a caller's results, which no one process could read.
        whole = NamedSharding(self.mesh, PartitionSpec())
        batches = jax.lax.with_sharding_constraint(batches, whole)
        return jax.lax.with_sharding_constraint(split(batches, shared), whole)


@jax.jit
def _blank_costs(sim: Simulator) -> dict[str, Array]:
    state = sim.init(jax.random.key(0))
    zero = jnp.float32(0)
    return sim.costs(state, sim.actions.blank(), Transition(state, None, zero, zero == 0, jnp.int32(0)))
