"""A lock seen through images of handwritten digits.

The images are the test set of "Optical Recognition of Handwritten Digits" (E. Alpaydin and C. Kaynak,
UCI Machine Learning Repository), as scikit-learn ships it.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from rvfs_envs import _checks as check
from rvfs_envs._pytree import pytree
from rvfs_envs.combination import NUM_LATENTS, LatentState, LockBase, draw_combination

DIGITS = 10
TRAINING_SHARE = 0.75


@pytree
class ImageLock(LockBase):
    """Each step shows a fresh image `[8, 8]` of the digit that stands for the latent state at its layer."""

    classes: jax.Array  # [H + 1, 3] int32: three distinct digits for each layer
    images: jax.Array  # [N, 8, 8] in [0, 1], grouped by digit
    split: jax.Array  # [10, 2] int32: for each digit, the range of images that this environment shows
    held_out: jax.Array  # [10, 2] int32
    noise: jax.Array  # [] float32

    def for_evaluation(self) -> "ImageLock":
        """The same task, on images that training never shows."""
        return dataclasses.replace(self, split=self.held_out)

    def dataset(self) -> tuple[np.ndarray, np.ndarray]:
        """The images that this environment shows, `[n, 8, 8]`, and their digits, `[n]`."""
        split = np.asarray(self.split)
        shown = np.concatenate([np.arange(first, end) for first, end in split])
        return np.asarray(self.images)[shown], np.repeat(np.arange(DIGITS), split[:, 1] - split[:, 0])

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
        """All of a step's randomness in one call: a coin, the choice of image, and the pixels' noise."""
        return jax.random.normal(key, (2 + 8 * 8,), jnp.float32)

    def _emit(self, draws: jax.Array, latent: jax.Array, layer: jax.Array) -> LatentState:
        first, end = self.split[self.classes[layer, latent]]
        offset = (jax.scipy.special.ndtr(draws[1]) * (end - first)).astype(jnp.int32)
        image = self.images[jnp.minimum(first + offset, end - 1)]
        return LatentState(latent, layer, image + self.noise * draws[2:].reshape(8, 8))


def image_lock(
    horizon: int = 10, *, num_actions: int = 10, reward_scale: float = 1.0, noise: float = 0.0, seed: int = 0
) -> ImageLock:
    """A lock seen through 8 x 8 images of handwritten digits, scored on held-out ones (extra: images)."""
    noise = check.number("noise", noise)
    rng = np.random.default_rng(check.task_seed(seed))
    combination = draw_combination(rng, horizon, num_actions, reward_scale)
    classes = rng.random((combination.horizon + 1, DIGITS)).argsort(-1)[:, :NUM_LATENTS]

    digits = check.require("sklearn.datasets", "images").load_digits()
    # The split is the same for every task seed, so that one classifier's accuracy describes them all.
    order = np.lexsort((np.random.default_rng(0).random(len(digits.target)), digits.target))
    counts = np.bincount(digits.target)
    end = counts.cumsum()
    cut = end - counts + (TRAINING_SHARE * counts).astype(int)
    return ImageLock(
        combination,
        classes=jnp.asarray(classes, jnp.int32),
        images=jnp.asarray(digits.images[order] / 16, jnp.float32),
        split=jnp.asarray(np.stack([end - counts, cut], -1), jnp.int32),
        held_out=jnp.asarray(np.stack([cut, end], -1), jnp.int32),
        noise=jnp.asarray(noise, jnp.float32),
    )
