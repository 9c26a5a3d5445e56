"""Random Block MDPs: a small tabular MDP behind rich observations."""

import jax
import jax.numpy as jnp

from rvfs_envs import _checks as check
from rvfs_envs import _hadamard
from rvfs_envs._pytree import pytree, static
from rvfs_envs.combination import MAX_HORIZON, LatentState
from rvfs_envs.decoders import Decoder, Layout, checked_count, decoder_class
from rvfs_envs.random_mdp import random_mdp
from rvfs_envs.tabular import Tabular, TabularState


@pytree
class BlockMDP:
    """The observation mixes noisy one-hots of the latent state and the layer with fresh fair bits."""

    latent: Tabular
    noise: jax.Array  # [] float32
    distractors: int = static()
    num_decoders: int = static()

    @property
    def horizon(self) -> int:
        return self.latent.horizon

    @property
    def num_actions(self) -> int:
        return self.latent.num_actions

    @property
    def num_latents(self) -> int:
        return self.latent.num_states

    @property
    def optimal_return(self) -> float:
        return self.latent.optimal_return

    @property
    def worst_return(self) -> float:
        return self.latent.worst_return

    @property
    def decoders(self) -> tuple[Decoder, ...]:
        return decoder_class(self._layout, self.num_decoders)

    @property
    def _layout(self) -> Layout:
        return Layout(self.num_latents, self.horizon, self.distractors)

    def model(self) -> Tabular:
        return self.latent

    def init(self, key: jax.Array) -> LatentState:
        move_key, noise_key = jax.random.split(key)
        return self._emit(noise_key, *self.latent.init(move_key))

    def step(self, key: jax.Array, state: LatentState, action: jax.Array) -> tuple[LatentState, jax.Array]:
        move_key, noise_key = jax.random.split(key)
        after, reward = self.latent.step(move_key, TabularState(state.latent, state.layer), action)
        return self._emit(noise_key, after.latent, state.layer + 1), reward

    def observe(self, state: LatentState) -> jax.Array:
        return state.observation

    def _emit(self, key: jax.Array, latent: jax.Array, layer: jax.Array) -> LatentState:
        draws = jax.random.normal(key, (self.distractors + self._layout.size,), jnp.float32)
        bits, noise = draws[: self.distractors] > 0, self.noise * draws[self.distractors :]
        return LatentState(latent, layer, self._layout.emit(latent, layer, bits, noise))


def block_mdp(
    horizon: int = 6,
    *,
    num_latents: int = 4,
    num_actions: int = 3,
    branching: int = 2,
    noise: float = 0.1,
    distractors: int = 4,
    num_decoders: int = 64,
    seed: int = 0,
) -> BlockMDP:
    """A random tabular MDP behind noisy observations; it brings a class of decoders."""
    horizon = check.integer("horizon", horizon, high=MAX_HORIZON)
    states, distractors = (
        check.integer("num_latents", num_latents, 2),
        check.integer("distractors", distractors),
    )
    noise, num_decoders = check.number("noise", noise), checked_count(num_decoders)
    width = _hadamard.padded_size(Layout(states, horizon, distractors).size)
    check.fits("The decoders", (num_decoders, states + 1, width), "num_decoders, num_latents or distractors")
    shape = (horizon, states, check.integer("num_actions", num_actions), states)
    check.fits("The transition table", shape, "num_latents, num_actions or the horizon")
    latent = random_mdp(horizon, num_states=states, num_actions=num_actions, branching=branching, seed=seed)
    return BlockMDP(latent, jnp.asarray(noise, jnp.float32), distractors, num_decoders)
