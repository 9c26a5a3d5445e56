"""The gradient steps of one iteration. Each device has its own minibatches, and gradients are averaged."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from rvfs_jax.kernels.keys import hashed_bits
from rvfs_jax.learners.stream import privileged
from rvfs_jax.learners.stream.advantages import Examples, Experience
from rvfs_jax.learners.stream.collect import Steps
from rvfs_jax.learners.stream.config import Config
from rvfs_jax.learners.stream.loss import Losses, Weights, loss, paths_loss
from rvfs_jax.learners.stream.pooling import Devices
from rvfs_jax.learners.stream.units import Moments
from rvfs_jax.policies.actor import Actor
from rvfs_jax.policies.trunk import Params
from rvfs_jax.pytrees import take

_NEGLIGIBLE = 1e-3
"""A weight of imitation."""


class Model(NamedTuple):
    """All that the fit changes. It is the same on every device."""

    params: Params
    optimiser_state: optax.OptState
    moments: Moments


def at_rate(make: Callable[[Array], Any], rate: Array) -> optax.GradientTransformation:
    """The caller's optimiser. One from `optax.inject_hyperparams` reads its rate from its state."""
    optimiser = make(rate)
    if isinstance(optimiser, optax.MultiSteps):
        optimiser = optimiser.gradient_transformation()

    def update(gradient: Params, state: optax.OptState, params: Params, **extra: Any) -> tuple[Any, Any]:
        def renewed(path: Any, old: Array, new: Array) -> Array:
            return new if getattr(path[-1], "key", None) == "learning_rate" else old

        state = jax.tree.map_with_path(renewed, state, optimiser.init(params))
        return optax.with_extra_args_support(optimiser).update(gradient, state, params, **extra)

    return optax.GradientTransformationExtraArgs(optimiser.init, update)


def follow_inputs(
    actor: Actor, params: Params, experience: Experience, rate: Array, devices: Devices
) -> Params:
    """Move the scales of the network's inputs by `rate` toward those of all devices' observations."""
    params = actor.follow(params, experience.examples.observation, rate)
    params = privileged.follow(params, experience.privileged, rate)
    pools = {"low": devices.min, "high": devices.max, "span": devices.max}
    scales = {
        name: params[name] for name in ("scales", "knots", "columns", privileged.SCALES) if name in params
    }
    return params | jax.tree.map_with_path(
        lambda path, x: pools.get(getattr(path[-1], "key", ""), devices.mean)(x), scales
    )


class Minibatches(NamedTuple):
    rows: Array  # [updates, minibatch]: of the iteration's `[T * N]` steps, pair by pair
    follows: Array | None  # [updates, length, minibatch / length], with memory: see `Examples`


def _cycle(config: Config, ranks: Array, wanted: Array) -> Array:
    """The `wanted` pairs by rank, repeated until there are enough for all updates."""
    order = jnp.argsort(jnp.where(wanted, ranks >> 1, jnp.uint32(1 << 31)).ravel(), stable=True)
    return order[jnp.arange(config.updates * config.minibatch // 2) % wanted.sum().clip(1)]


def minibatches(key: Array, config: Config, steps: Steps) -> Minibatches:
    """They cycle through a shuffle of the steps on policy."""
    if config.memory_width:
        return _sequences(key, config, steps)
    wanted = steps.on_policy[:, ::2].ravel()
    pairs = _cycle(config, hashed_bits(key, wanted.shape), wanted)
    return Minibatches((2 * pairs[:, None] + jnp.arange(2)).reshape(config.updates, -1), None)


def _sequences(key: Array, config: Config, steps: Steps) -> Minibatches:
    """The pairs of environments are shuffled, and each one's steps stay in their order."""
    wanted = steps.on_policy[:, ::2]
    pairs = _cycle(config, hashed_bits(key, wanted.shape[1:]), wanted)
    length = config.length
    pairs = pairs.reshape(config.updates, -1, length).swapaxes(1, 2)
    rows = (2 * pairs[..., None] + jnp.arange(2)).reshape(config.updates, length, -1)
    before = jnp.roll(rows, 1, 1)
    follows = (rows == before + config.envs) & ~steps.ended.ravel()[before]
    return Minibatches(rows.reshape(config.updates, -1), follows)


def descend(
    actor: Actor,
    model: Model,
    optimiser: optax.GradientTransformation,
    weights: Weights,
    experience: Experience,
    batches: Minibatches,
    hints: Examples | None,
    skips: bool,
    devices: Devices,
) -> tuple[Model, Losses]:
    """One gradient step for each minibatch. `hints` has the same leading axis.

    With `skips`, sequences of paths that weigh next to nothing are not computed.
    """

    def update(model: Model, given: tuple[Minibatches, Examples | None]) -> tuple[Model, Losses]:
        chosen, hints = given
        batch = take(experience, chosen.rows)
        batch = batch._replace(examples=batch.examples._replace(follows=chosen.follows))
        trained = model.params["weights"]
        are_sequences = hints is not None and hints.follows is not None

        def objective(trained: Params) -> tuple[Array, Losses]:
            params = model.params | {"weights": trained}
            return loss(actor, params, model.moments, weights, batch, None if are_sequences else hints)

        def with_paths(gradient: Params, losses: Losses) -> tuple[Params, Losses]:
            assert hints is not None
            term, more = jax.value_and_grad(
                lambda x: paths_loss(actor, model.params | {"weights": x}, weights, hints)
            )(trained)
            return optax.tree.add(gradient, more), losses._replace(loss=losses.loss + term)

        found = jax.grad(objective, has_aux=True)(trained)
        if are_sequences and skips:
            found = jax.lax.cond(weights.imitation > _NEGLIGIBLE, with_paths, lambda *x: x, *found)
        elif are_sequences:
            found = with_paths(*found)
        gradient, losses = devices.mean(found)
        change, optimiser_state = optax.with_extra_args_support(optimiser).update(
            gradient, model.optimiser_state, trained, value=losses.loss
        )
        params = model.params | {"weights": optax.apply_updates(trained, change)}
        losses = losses._replace(gradient_norm=optax.tree.norm(gradient))
        return model._replace(params=params, optimiser_state=optimiser_state), losses

    model, losses = jax.lax.scan(update, model, (batches, hints))
    return model, jax.tree.map(lambda x: x.mean().astype(jnp.float32), losses)
