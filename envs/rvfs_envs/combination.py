"""The latent dynamics that the locks share: two good states and a dead one at each layer."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rvfs_envs import _checks as check
from rvfs_envs._pytree import pytree, static
from rvfs_envs.tabular import Tabular

DEAD = 2
NUM_LATENTS = 3
MAX_HORIZON = 100_000
DECOY = 0.1


class LatentState(NamedTuple):
    """The state of an environment that emits a noisy observation of a finite latent state."""

    latent: jax.Array  # [] int32
    layer: jax.Array  # [] int32
    observation: jax.Array


@pytree
class Combination:
    """A correct action leads to either good state, evenly, and pays 1 at the last layer.

    Any other action leads to the dead state, and pays 0.1 half of the time.
    """

    correct: jax.Array  # [H, 2] int32: the action for each layer and good state
    reward_scale: jax.Array  # [] float32
    num_actions: int = static()

    @property
    def horizon(self) -> int:
        return len(self.correct)

    @property
    def optimal_return(self) -> float:
        # The shortest decimal that rounds to the float32: a scale of 1e-4 reads back as 1e-4.
        return float(str(np.float32(self.reward_scale)))

    @property
    def worst_return(self) -> float:
        return DECOY / 2 * self.optimal_return

    def first(self, coin: jax.Array) -> jax.Array:
        return coin.astype(jnp.int32)

    def move(
        self, coin: jax.Array, latent: jax.Array, layer: jax.Array, action: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """The next latent state and the reward. One fair coin serves whichever of the two is random."""
        alive = latent != DEAD
        right = alive & (action == self.correct[layer, jnp.minimum(latent, 1)])
        reward = jnp.where(right, layer == self.horizon - 1, jnp.float32(DECOY) * (alive & coin))
        return jnp.where(right, coin.astype(jnp.int32), DEAD), reward * self.reward_scale

    def model(self) -> Tabular:
        right = self._right()
        transitions = np.where(right[..., None], [0.5, 0.5, 0.0], [0.0, 0.0, 1.0])
        rewards = np.where(right, 0.0, DECOY / 2)
        rewards[-1][right[-1]] = 1
        rewards[:, DEAD] = 0
        return Tabular(transitions, rewards * self.optimal_return, start=[0.5, 0.5, 0.0])

    def _right(self) -> np.ndarray:
        """Which actions are correct, `[H, 3, A]`."""
        shape = (self.horizon, NUM_LATENTS, self.num_actions)
        check.fits("The model's transition table", (*shape, NUM_LATENTS), "the horizon or num_actions")
        right = np.zeros(shape, bool)
        right[:, :DEAD] = np.asarray(self.correct)[..., None] == np.arange(self.num_actions)
        return right


def draw_combination(
    rng: np.random.Generator, horizon: int, num_actions: int, reward_scale: float
) -> Combination:
    horizon = check.integer("horizon", horizon, high=MAX_HORIZON)
    num_actions = check.integer("num_actions", num_actions, 2)
    reward_scale = check.number("reward_scale", reward_scale, 1e-30)
    correct = jnp.asarray(rng.integers(num_actions, size=(horizon, 2)), jnp.int32)
    return Combination(correct, jnp.asarray(reward_scale, jnp.float32), num_actions)


@pytree
class LockBase:
    """What a lock takes from its combination, whatever it shows of it."""

    combination: Combination

    @property
    def horizon(self) -> int:
        return self.combination.horizon

    @property
    def num_actions(self) -> int:
        return self.combination.num_actions

    @property
    def optimal_return(self) -> float:
        return self.combination.optimal_return

    @property
    def worst_return(self) -> float:
        return self.combination.worst_return

    def model(self) -> Tabular:
        """The latent MDP: states 0 and 1 are good and state 2 is dead."""
        return self.combination.model()
