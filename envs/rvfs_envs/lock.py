"""The diabolical combination lock (Misra et al. 2020), with optional distractors and negation."""

import jax
import jax.numpy as jnp
import numpy as np

from rvfs_envs import _checks as check
from rvfs_envs import _hadamard
from rvfs_envs._pytree import pytree, static
from rvfs_envs.combination import NUM_LATENTS, LatentState, LockBase, draw_combination


@pytree
class Lock(LockBase):
    """A lock seen through noisy one-hots of its latent state and layer, mixed by a fixed matrix."""

    deviations: jax.Array  # [n]: the noise of each entry before mixing
    rotation: jax.Array | None  # [n, n]; None means padding and the Hadamard matrix
    negate: bool = static()

    def init(self, key: jax.Array) -> LatentState:
        draws = self._draws(key)
        return self._emit(draws, self.combination.first(draws[0] > 0), jnp.zeros((), jnp.int32))

    def step(self, key: jax.Array, state: LatentState, action: jax.Array) -> tuple[LatentState, jax.Array]:
        draws = self._draws(key)
        latent, reward = self.combination.move(draws[0] > 0, state.latent, state.layer, action)
        return self._emit(draws, latent, state.layer + 1), reward

    def observe(self, state: LatentState) -> jax.Array:
        return state.observation

    def _draws(self, key: jax.Array) -> jax.Array:
        """All of a step's randomness in one call: the signs of the first two entries are its coins."""
        return jax.random.normal(key, (2 + len(self.deviations),), jnp.float32)

    def _emit(self, draws: jax.Array, latent: jax.Array, layer: jax.Array) -> LatentState:
        position = np.arange(len(self.deviations), dtype=np.int32)
        signal = (latent == position) | (NUM_LATENTS + layer == position)
        if self.rotation is not None:
            # The distractors follow the H + 3 noisy entries, so layer H has no entry of its own.
            signal &= position < self.horizon + NUM_LATENTS
        vector = signal + self.deviations * draws[2:]
        if self.negate:
            vector = jnp.where(draws[1] > 0, vector, -vector)
        mixed = _hadamard.transform(vector) if self.rotation is None else _hadamard.mix(vector, self.rotation)
        return LatentState(latent, layer, mixed)


def lock(
    horizon: int = 10,
    *,
    num_actions: int = 10,
    reward_scale: float = 1.0,
    noise: float = 0.1,
    distractors: int = 0,
    negate: bool = False,
    seed: int = 0,
) -> Lock:
    """A combination lock with noisy observations: one right action at each layer, and a decoy reward."""
    noise, negate = check.number("noise", noise), check.flag("negate", negate)
    distractors = check.integer("distractors", distractors, 0)
    rng = np.random.default_rng(check.task_seed(seed))
    combination = draw_combination(rng, horizon, num_actions, reward_scale)
    noisy = np.full(combination.horizon + NUM_LATENTS, noise)
    if not distractors:
        return Lock(combination, jnp.asarray(np.append(noisy, 0), jnp.float32), None, negate)
    size = len(noisy) + distractors
    check.fits("The rotation", (size, size), "the horizon or distractors")
    q, r = np.linalg.qr(rng.standard_normal((size, size)))
    rotation = q * np.sign(np.diag(r))  # the signs make it uniform, and the same under any LAPACK
    deviations = np.append(noisy, np.ones(distractors))
    return Lock(combination, jnp.asarray(deviations, jnp.float32), jnp.asarray(rotation, jnp.float32), negate)
