"""The stream's stored policies, and a new learner that goes on from one.

A checkpoint of schema 1 holds action values, and a later one an actor. Both have the same trunk.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import unflatten_dict
from jax import Array

from rvfs_jax.driver.compiling import Program
from rvfs_jax.features import ratio
from rvfs_jax.learners import stream
from rvfs_jax.policies.action_values import ActionValues
from rvfs_jax.policies.actor import Actor
from rvfs_jax.policies.base import Policy
from rvfs_jax.policies.trunk import Params
from rvfs_jax.protocol import Simulator
from rvfs_jax.pytrees import by_name, from_names, take

_SHARPNESS = 3.0
"""The spread of the logits that action values become: mostly greedy, yet still able to learn."""


def policy_of(state: dict[str, Any]) -> dict[str, Any] | None:
    """The arrays of a run's best policy; before its first score, of its latest; None if it has none."""
    if state["best"] is not None:
        return state["best"]["arrays"]
    if not state["iteration"]:
        return state.get("inherited")
    prefix = "params/" if state["schema"] == 1 else "model/params/"
    return {name.removeprefix(prefix): x for name, x in state["arrays"].items() if name.startswith(prefix)}


def _params(arrays: dict[str, Any]) -> Params:
    params = unflatten_dict({name: jnp.array(x) for name, x in arrays.items()}, sep="/")
    lists = {name: params[name] for name in ("scales", "knots") if name in params}
    return params | {name: [x[str(i)] for i in range(len(x))] for name, x in lists.items()}


def as_policy(key: Array, learner: stream.Learner, arrays: dict[str, Any]) -> Policy:
    """On a copy of the arrays, since the next chunk takes their buffers. `key` is read for its type."""
    sim, actor, params = learner.sim, learner.actor, _params(arrays)
    has: Any = {
        "row_width": actor.row_width * ("columns" in params),
        "advantages": "advantage_heads" in params["weights"],
    }
    family = (
        ActionValues(sim.horizon, sim.num_actions) if "head" in arrays else dataclasses.replace(actor, **has)
    )
    return Policy.of(key, sim, family, params).acting_in(sim)


def weights_of(policy: Policy, learner: stream.Learner, key: Array) -> dict[str, Any] | None:
    """The arrays of a trained policy, if the learner's network is its own."""
    family, actor = policy.family.value, learner.actor
    if not isinstance(family, Actor) or (family.network, family.horizon is None) != (
        actor.network,
        actor.horizon is None,
    ):
        return None
    arrays, like = (
        by_name(policy.params),
        by_name(jax.eval_shape(stream.Learner.init, learner, key).model.params),
    )
    return arrays if all(name in like and like[name].shape == x.shape for name, x in arrays.items()) else None


_init = Program(stream.Learner.init, brief=True)


def begin(key: Array, learner: stream.Learner, arrays: dict[str, Any] | None) -> stream.State:
    """The learner's first state, whose actor prefers what the policy of these arrays does."""
    state = _init(learner, key)
    if arrays is None:
        return state
    if "head" in arrays:
        arrays = by_name(_as_actor(key, learner.sim, state, _params(arrays)))
    params = by_name(state.model.params)
    for name in params.keys() & arrays.keys():  # New inputs start with no weight.
        old, like = jnp.array(arrays[name]), params[name]
        params[name] = (
            jnp.pad(old, np.c_[[0] * old.ndim, np.subtract(like.shape, old.shape)]) if old.ndim else old
        )
    if learner.discount is not None:
        params["discount"] = state.model.params["discount"]
    return state._replace(model=state.model._replace(params=from_names(state.model.params, params)))


@jax.jit
def _as_actor(key: Array, sim: Simulator, state: stream.State, old: Params) -> Params:
    """The head that the policy followed, with its advantages as logits. New inputs start with no weight."""
    new, first = state.model.params, old["weights"]["hidden0"]
    extra = len(new["weights"]["hidden0"]["kernel"]) - len(first["kernel"])
    first = first | {"kernel": jnp.pad(first["kernel"], ((0, extra), (0, 0)))}
    heads = jax.tree.map(
        lambda x: x.reshape(*x.shape[:-1], -1, 1 + sim.num_actions)[..., old["head"], :],
        old["weights"]["heads"],
    )
    units = take({name: old["units"][name] for name in new["units"]}, old["head"])
    params = new | {
        "scales": old["scales"],
        "units": units,
        "weights": old["weights"] | {"hidden0": first, "heads": heads},
    }
    params["discount"] = ActionValues(sim.horizon, sim.num_actions).discount(old)

    def spread(start: Any) -> Array:
        logits = (
            Actor(sim.horizon, sim.num_actions)
            .heads(params, sim.observe(start), jnp.int32(0), sim.legal(start))
            .law
        )
        return logits.std(where=sim.legal(start))

    starts = jax.vmap(sim.init)(jax.random.split(key, 32))
    gain = jnp.clip(ratio(jnp.float32(_SHARPNESS), jax.vmap(spread)(starts).mean()), 1, 30)
    gains = jnp.where(jnp.arange(1 + sim.num_actions) == 0, 1, gain)
    return params | {"weights": params["weights"] | {"heads": jax.tree.map(lambda x: x * gains, heads)}}
