"""Fresh layouts with a trap for a search: a decoy, a bet, a bridge that may fall, a wet floor or noise.

Each is `rooms` with one change, and runs by name, as in `rvfs train scripts/traps.py:bet --max-steps 5e5`.
The far goal pays 1, and each trap is worth a fifth of that at most.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

import rvfs_envs


@dataclasses.dataclass(eq=False)
class Trapped:
    """`rooms` with a fifth action, which in the first room takes the `offer` and elsewhere does nothing."""

    offer: str | None = None
    slip: float = 0.0  # the chance that a move goes in a random direction
    noise: float = 0.0  # the deviation of the noise on every reward
    horizon: int = 120
    rooms: int = 6

    num_actions = 5

    def __post_init__(self) -> None:
        self.inner = rvfs_envs.make("rooms", self.horizon, rooms=self.rooms, all_doors=True)

    def init(self, key: jax.Array) -> Any:
        return self.inner.init(key), jnp.array(False)

    def step(self, key: jax.Array, state: Any, action: jax.Array) -> tuple[Any, jax.Array]:
        before, (slipping, turning, betting, paying) = state[0], jax.random.split(key, 4)
        slips, won = jax.random.bernoulli(slipping, self.slip), jax.random.bernoulli(betting, 0.2)
        move = jnp.where(slips, jax.random.randint(turning, (), 0, 4, jnp.int32), action % 4)
        after, reward = self.inner.step(key, before, move)
        after = jax.tree.map(lambda old, new: jnp.where(action == 4, old, new), before, after)
        reward = reward * (action < 4) + self.noise * jax.random.normal(paying, (), jnp.float32)
        takes = (action == 4) & (before.column == 2) & (self.offer is not None)
        if self.offer == "bridge":  # It leads to the last room, or falls.
            column = jnp.where(takes & won, self.inner.columns - 3, after.column)
            return (after._replace(column=column), takes & ~won), reward
        return (after, takes), reward + takes * (won if self.offer == "bet" else 0.2)

    def observe(self, state: Any) -> jax.Array:
        return self.inner.observe(state[0])

    def is_terminal(self, state: Any) -> jax.Array:
        return state[1] | self.inner.is_terminal(state[0])


decoy, bet, bridge = Trapped("decoy"), Trapped("bet"), Trapped("bridge")
wet, noisy = Trapped(slip=0.25), Trapped("decoy", noise=0.02)
