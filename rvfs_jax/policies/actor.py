"""The stream's actor and its value, as one network."""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from rvfs_jax import encoding
from rvfs_jax.actions import Actions, Mixed, kind_of
from rvfs_jax.policies import memory, rows, trunk
from rvfs_jax.policies.trunk import Params
from rvfs_jax.protocol import Observation

# The logarithm of a real action's deviation, where its bounds are -1 and 1: at first, and its range.
_FIRST_SPREAD = -0.5
_SPREADS = (-12.0, 0.5)

_SELDOM = 0.05

_RAMP = 0.05
"""See `encoding.ranks`. Parameters that hold a `ramp` give a policy that is continuous in its observation."""


class Heads(NamedTuple):
    value: Array
    distribution: Array  # see `actions`
    advantages: Array | None  # [flags], in the units of the return
    features: Array  # the last hidden layer, in which the value is linear
    memory: Array | None = None  # its state, once it has read this step


@dataclasses.dataclass(frozen=True)
class Actor:
    """A value `V(x, h)` and a distribution `pi(. | x, h)`. The fields are part of the format.

    Their defaults are what a file that lacks them means, and not what a new run takes.
    """

    horizon: int | None
    num_actions: int | tuple[int, ...] | None
    hidden: int = 128
    shape: tuple[int, ...] = ()  # of a real action
    row_width: int = 0  # of the network that scores each row of the observation; 0 for none
    advantages: bool = False  # it has a head for them
    network: nn.Module | None = None  # the user's own
    memory_width: int = 0  # 0 for no memory
    mixed: bool = False  # it has both `num_actions` and a `shape`

    @staticmethod
    def of(horizon: int | None, kind: Actions, **fields: Any) -> Actor:
        mixed = isinstance(kind, Mixed)
        return Actor(horizon, kind.num_actions, shape=kind.real_shape, mixed=mixed, **fields)

    @property
    def kind(self) -> Actions:
        return kind_of(self.num_actions, self.shape if self.mixed or self.num_actions is None else None)

    def initial_carry(self) -> Array | None:
        """See `memory`. None if it has none."""
        return memory.blank(self.memory_width, self.kind) if self.memory_width else None

    def next_carry(self, state: Array | None, sample: Array) -> Array | None:
        """From `Heads.memory`, and the sample whose action was then taken."""
        return None if state is None else memory.carry_of(state, self.kind, sample)

    def _inputs(
        self, params: Params, observation: Observation, layer: Array, legal: Array, carry: Array | None
    ) -> tuple[Any, ...]:
        last_action = [] if carry is None else [carry[self.memory_width :]]
        caution = []
        if "caution" in params:
            caution = [
                params["caution"] + params["tilt"] * jnp.asarray(layer, jnp.float32) / (self.horizon or 1)
            ]
        leaves, structure = jax.tree.flatten(observation)
        time = [] if self.horizon is None else [encoding.encode_layer(layer, self.horizon)]
        if self.network is not None:
            scaled = jax.tree.unflatten(structure, map(encoding.scaled, params["scales"], leaves))
            return scaled, [*time, *last_action, *caution], None
        encoded = list(map(encoding.encode, params["scales"], leaves))
        rank = functools.partial(encoding.ranks, ramp=params.get("ramp"))
        inputs = [
            *encoded,
            *time,
            *map(rank, params["knots"], params["scales"], leaves),
            *last_action,
            *caution,
        ]
        if not self.row_width:
            return None, inputs, None
        count = rows.count(self.kind)
        kind = self.kind
        others = [x for x, leaf in zip(encoded, leaves, strict=True) if rows.as_rows(leaf, count) is None]
        context = jnp.concatenate([*(x for x in others if x.ndim == 1), *time, jnp.ones(1, jnp.float32)])
        open_ = legal if kind.single else jnp.ones(count, bool)
        return None, inputs, (rows.features(params["columns"], leaves, kind, legal), open_, context)

    def _encoder(self) -> nn.Module:
        return _Encoder(self.hidden, self.row_width, self.network)

    def _readout(self) -> nn.Module:
        has_layer = self.network is None or self.memory_width > 0
        return _Readout(self.hidden * has_layer, self.kind.outputs, self.advantages, self.kind.deviations)

    def init(self, key: Array, observation: Observation, discount: ArrayLike, limits: int = 0) -> Params:
        """Parameters under which play is uniform and every value is 0. `observation` gives the shapes.

        For each of the `limits` on costs it reads a `caution`: the logarithm of a factor on its price.
        That rises by `tilt` over an episode.
        """
        leaves = jax.tree.leaves(observation)
        params: Params = {
            "scales": [encoding.blank_scales(leaf) for leaf in leaves],
            "knots": [encoding.blank_knots(leaf) for leaf in leaves],
            "units": dict.fromkeys(("mean", "slope", "value"), jnp.float32(0)),
            "discount": jnp.asarray(discount, jnp.float32),
            "dither": jnp.float32(1),
        }
        if self.kind.real:
            params["ramp"] = jnp.float32(_RAMP)
        if limits:
            params["caution"] = params["tilt"] = jnp.zeros(limits, jnp.float32)
        if self.row_width:
            params["columns"] = encoding.blank_scales(rows.table(leaves, rows.count(self.kind))[0])
        carry = self.initial_carry()
        inputs = self._inputs(params, observation, jnp.int32(0), self.kind.joined(None), carry)
        encoded, variables = self._encoder().init_with_output(key, *inputs)
        if kept := sorted(set(variables) - {"params"}):
            raise ValueError(f"network keeps {kept[0]}, but may have only parameters. Use LayerNorm, say.")
        state = None if carry is None else carry[: self.memory_width]
        weights = {**variables["params"], **self._readout().init(key, encoded, state)["params"]}
        if self.memory_width:
            weights["memory"] = memory.init(key, self.hidden, self.memory_width, self.horizon)
        return params | {"weights": weights}

    def follow(self, params: Params, observations: Observation, rate: Array) -> Params:
        """Move the scales of the inputs by `rate` toward those of a batch."""
        leaves = jax.tree.leaves(observations)
        params = dict(params)
        for name, follow in (("scales", encoding.measure), ("knots", encoding.follow_knots)):
            params[name] = [follow(*pair, rate) for pair in zip(params[name], leaves, strict=True)]
        if self.row_width:
            tables = jax.vmap(lambda x: rows.table(x, rows.count(self.kind)))(leaves)
            params["columns"] = encoding.measure(params["columns"], jax.lax.collapse(tables, 0, 2), rate)
        return params

    def time_left(self, params: Params, layer: ArrayLike) -> Array:
        """The discounted steps to the horizon; 0 if there is none."""
        layer = jnp.asarray(layer)
        return trunk.time_left(
            params["discount"], 0 * layer if self.horizon is None else self.horizon - layer
        )

    def heads(
        self,
        params: Params,
        observation: Observation,
        layer: Array,
        legal: Array,
        carry: Array | None = None,
        caution: Array | None = None,
    ) -> Heads:
        """`caution` takes the place of the one in `params`."""
        encoded = self._encode(params, observation, layer, legal, carry, caution)
        state = None if carry is None else memory.step(params["weights"]["memory"], carry, encoded.features)
        return self._read_out(params, encoded, state, layer, legal)

    def along(
        self,
        params: Params,
        observation: Observation,
        layer: Array,
        legal: Array,
        carry: Array,
        follows: Array,
        caution: Array | None = None,
    ) -> Heads:
        """`heads` of `[T * B]` steps, which are `follows [T, B]` sequences: see `memory.unroll`."""
        encoded = jax.vmap(functools.partial(self._encode, params))(observation, layer, legal, carry, caution)
        carries, inputs = (x.reshape(*follows.shape, -1) for x in (carry, encoded.features))
        states = jax.lax.collapse(memory.unroll(params["weights"]["memory"], carries, inputs, follows), 0, 2)
        return jax.vmap(self._read_out, (None, 0, 0, 0, 0))(params, encoded, states, layer, legal)

    def _encode(
        self,
        params: Params,
        observation: Observation,
        layer: Array,
        legal: Array,
        carry: Array | None,
        caution: Array | None,
    ) -> Any:
        params = params if caution is None else params | {"caution": caution}
        inputs = self._inputs(params, observation, layer, legal, carry)
        return self._encoder().apply({"params": params["weights"]}, *inputs)

    def _read_out(
        self, params: Params, encoded: _Encoded, state: Array | None, layer: Array, legal: Array
    ) -> Heads:
        found: Any = self._readout().apply({"params": params["weights"]}, encoded, state)
        value, scores, advantages, features = found
        units = params["units"]
        kind = self.kind
        value = units["mean"] + units["slope"] * self.time_left(params, layer) + units["value"] * value
        distribution = kind.distribution(scores, legal)
        if advantages is not None:
            usual = kind.by_part(jax.lax.stop_gradient(jnp.exp(distribution)) * advantages, 0).sum(1)
            advantages = units["value"] * (advantages - usual[kind.owners])
        return Heads(value, distribution, advantages, features, state)

    def action_values(
        self, params: Params, observation: Observation, layer: Array, legal: Array, carry: Array | None = None
    ) -> Array | None:
        heads = self.heads(params, observation, layer, legal, carry)
        distribution = heads.distribution
        advantages = heads.advantages
        if advantages is None:
            return None
        # An action that the actor has given up is no longer measured, and was given up for being worse.
        kind = self.kind
        seldom = distribution < math.log(_SELDOM)
        usual = kind.by_part(jnp.where(seldom, -jnp.inf, advantages), -jnp.inf).max(1)[kind.owners]
        ceiling = jnp.where(
            seldom & jnp.isfinite(usual),
            usual + _SELDOM * params["units"]["value"] * jnp.tanh(distribution),
            jnp.inf,
        )
        return heads.value + jnp.minimum(advantages, ceiling)

    def discount(self, params: Params) -> Array:
        return params["discount"]

    def step(
        self, params: Params, carry: Array | None, observation: Observation, layer: Array, legal: Array
    ) -> tuple[Array | None, Array]:
        """The next carry, and the executable policy's draw."""
        heads = self.heads(params, observation, layer, legal, carry)
        sample = self._draw(params, heads.distribution, observation, layer, legal)
        return self.next_carry(heads.memory, sample), sample

    def _draw(
        self, params: Params, distribution: Array, observation: Observation, layer: Array, legal: Array
    ) -> Array:
        kind = self.kind
        if kind.sizes:
            allowed = jnp.pad(legal, (0, len(distribution) - kind.flags), constant_values=True)
            distribution = jnp.where(allowed, jnp.nan_to_num(distribution), -jnp.inf)
        return kind.sample(distribution, params["dither"] * self._noise(params, observation, layer))

    def _noise(self, params: Params, observation: Observation, layer: Array) -> Array:
        """What stands for `Actions.noise`, with no key."""
        kind = self.kind
        if not kind.real:
            return trunk.hashed_gumbel(observation, layer, kind.flags)
        if "ramp" not in params:
            # A file of version 4. The difference of two Gumbel numbers is nearly normal.
            gumbel = trunk.hashed_gumbel(observation, layer, 2 * kind.outputs).reshape(2, *kind.shape)
            return (gumbel[0] - gumbel[1]) / 1.8
        readings = map(encoding.scaled, params["scales"], jax.tree.leaves(observation))
        smooth = trunk.smooth_noise(jnp.concatenate([x.ravel() for x in readings]), layer, kind.deviations)
        if not kind.sizes:
            return smooth.reshape(kind.shape)
        return jnp.concatenate([trunk.hashed_gumbel(observation, layer, kind.flags), smooth])

    def describe(self, params: Params) -> str:
        if (temperature := float(params["dither"])) > 0:
            return f"The policy draws from its actor at a temperature of {temperature:.2g}, and needs no key."
        return f"The policy takes its actor's {self.kind.mode_name} action."


class _Encoded(NamedTuple):
    features: Array
    rows: tuple[Array, Array] | None  # the features of each row of a set, and their summary


class _Encoder(nn.Module):
    """All up to the first hidden layer. It shares one dict of weights with `_Readout`."""

    hidden: int
    row_width: int
    network: nn.Module | None

    @nn.compact
    def __call__(self, own: Observation, inputs: list[Array], table: Any) -> _Encoded:
        if self.network is not None:
            try:
                found = self.network(own)
            except Exception as error:
                raise ValueError(
                    f"network failed on one observation of shapes {jax.tree.map(jnp.shape, own)} "
                    f"({type(error).__name__}: {str(error).partition(chr(10))[0]}). It is called with that "
                    "alone: no batch axis, no other argument and no random key, so leave Dropout out."
                ) from error
            if not (isinstance(found, Array) and found.ndim == 1):
                raise ValueError(
                    f"network must give one vector of features, not {jax.tree.map(jnp.shape, found)}. It is "
                    "given one observation, with no batch axis: flatten its result with reshape(-1)."
                )
            inputs = [found, *inputs]
        features = trunk.torso(inputs, self.hidden, 1)
        return _Encoded(features, None if table is None else rows.Rows(self.row_width, name="rows")(*table))


class _Readout(nn.Module):
    """A second hidden layer, and last layers that start at 0: a value, the actions' scores and advantages."""

    hidden: int  # 0 for no such layer
    scores: int
    advantages: bool
    deviations: int

    @nn.compact
    def __call__(self, encoded: _Encoded, state: Array | None) -> tuple[Array, Array, Array | None, Array]:
        def last(name: str, size: int, x: Array) -> Array:
            return nn.Dense(size, kernel_init=nn.initializers.zeros, name=name)(x)

        x = encoded.features if state is None else jnp.concatenate([encoded.features, state])
        if self.hidden:
            x = trunk.hidden_layer(x, self.hidden, 1)
        if encoded.rows is not None:
            each, summary = encoded.rows
            x = jnp.concatenate([x, summary])
        raw = last("heads", 1 + self.scores, x)
        # Advantages are read off the features, and do not shape them.
        value = raw[0]
        scores = raw[1:]
        advantages = (
            last("advantage_heads", self.scores, jax.lax.stop_gradient(x)) if self.advantages else None
        )
        if encoded.rows is not None:
            scores += last("row_heads", self.scores // len(each), each).ravel()
            if advantages is not None:
                advantages += last(
                    "row_advantage_heads", self.scores // len(each), jax.lax.stop_gradient(each)
                ).ravel()
        if self.deviations:
            first = nn.initializers.constant(_FIRST_SPREAD)
            spread = self.param("spread", first, (self.deviations,), jnp.float32)
            scores = jnp.concatenate([scores, spread.clip(*_SPREADS)])
        return value, scores, advantages, x
