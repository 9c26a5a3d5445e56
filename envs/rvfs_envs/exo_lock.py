"""A lock whose observations carry an exogenous Markov chain (Efroni et al. 2022)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rvfs_envs import _checks as check
from rvfs_envs._pytree import pytree, static
from rvfs_envs.combination import DEAD, NUM_LATENTS, Combination, LockBase, draw_combination
from rvfs_envs.decoders import Decoder, Layout, checked_count, decoder_class
from rvfs_envs.tabular import Tabular

MAX_BITS = 100_000
PRIZES = (1.0, 0.1, 0.0)  # for ending on the first chain, on the second, and dead


@pytree
class Chains(Combination):
    """Deterministic moves: from state 0 one action enters each of two chains, and one continues each."""

    @property
    def worst_return(self) -> float:
        return 0.0 if (self.horizon, self.num_actions) != (1, 2) else PRIZES[1] * self.optimal_return

    def first(self, coin: jax.Array) -> jax.Array:
        return jnp.zeros((), jnp.int32)

    def move(
        self, coin: jax.Array, latent: jax.Array, layer: jax.Array, action: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        chain = jnp.where(layer == 0, action == self.correct[0, 1], latent)
        right = (latent != DEAD) & (action == self.correct[layer, jnp.minimum(chain, 1)])
        after = jnp.where(right, chain, DEAD)
        prize = jnp.asarray(PRIZES, jnp.float32)[after]
        return after, prize * (layer == self.horizon - 1) * self.reward_scale

    def model(self) -> Tabular:
        after = np.where(self._right(), np.arange(NUM_LATENTS)[:, None], DEAD)
        after[0, :DEAD] = after[0].min(0)
        rewards = np.zeros(after.shape)
        rewards[-1] = np.asarray(PRIZES)[after[-1]] * self.optimal_return
        return Tabular(np.eye(NUM_LATENTS)[after], rewards)


class ExoState(NamedTuple):
    latent: jax.Array  # [] int32
    layer: jax.Array  # [] int32
    exogenous: jax.Array  # [bits] bool
    observation: jax.Array


@pytree
class ExoLock(LockBase):
    """A lock beside fair bits that flip at random, whatever the action."""

    noise: jax.Array  # [] float32
    bits: int = static()
    flip_probability: float = static()
    num_decoders: int = static()

    num_latents = NUM_LATENTS

    @property
    def decoders(self) -> tuple[Decoder, ...]:
        return decoder_class(self._layout, self.num_decoders)

    @property
    def _layout(self) -> Layout:
        return Layout(NUM_LATENTS, self.horizon, self.bits)

    def init(self, key: jax.Array) -> ExoState:
        coin, bits, noise = self._draws(key, 0.5)
        latent, layer = self.combination.first(coin), jnp.zeros((), jnp.int32)
        return ExoState(latent, layer, bits, self._layout.emit(latent, layer, bits, noise))

    def step(self, key: jax.Array, state: ExoState, action: jax.Array) -> tuple[ExoState, jax.Array]:
        coin, flips, noise = self._draws(key, self.flip_probability)
        latent, reward = self.combination.move(coin, state.latent, state.layer, action)
        layer, bits = state.layer + 1, state.exogenous ^ flips
        return ExoState(latent, layer, bits, self._layout.emit(latent, layer, bits, noise)), reward

    def observe(self, state: ExoState) -> jax.Array:
        return state.observation

    def _draws(self, key: jax.Array, probability: float) -> tuple[jax.Array, jax.Array, jax.Array]:
        """A fair coin, bits that are set with this probability, and the observation's noise."""
        bit_key, noise_key = jax.random.split(key)
        uniform = jax.random.uniform(bit_key, (1 + self.bits,), jnp.float32)
        noise = self.noise * jax.random.normal(noise_key, (self._layout.size,), jnp.float32)
        return uniform[0] < 0.5, uniform[1:] < probability, noise


def exo_lock(
    horizon: int = 10,
    *,
    bits: int = 10,
    flip_probability: float = 0.1,
    stochastic: bool = False,
    num_actions: int = 10,
    reward_scale: float = 1.0,
    noise: float = 0.1,
    num_decoders: int = 64,
    seed: int = 0,
) -> ExoLock:
    """A lock seen together with exogenous bits that flip at random; it brings a class of decoders."""
    bits, num_decoders = check.integer("bits", bits, 1, MAX_BITS), checked_count(num_decoders)
    flip_probability = check.number("flip_probability", flip_probability, 0, 1)
    noise, stochastic = check.number("noise", noise), check.flag("stochastic", stochastic)
    rng = np.random.default_rng(check.task_seed(seed))
    moves = draw_combination(rng, horizon, num_actions, reward_scale)
    if not stochastic:
        correct = np.array(moves.correct)
        correct[0] = rng.choice(moves.num_actions, 2, replace=False)
        moves = Chains(jnp.asarray(correct), moves.reward_scale, moves.num_actions)
    return ExoLock(moves, jnp.asarray(noise, jnp.float32), bits, flip_probability, num_decoders)
