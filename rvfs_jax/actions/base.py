"""What every kind of action provides: its masks, its neighbours, and an actor's distribution over it."""

from __future__ import annotations

import abc
import dataclasses
import math
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array

Bounds = tuple[Array, Array]


@dataclasses.dataclass(frozen=True)
class Actions(abc.ABC):
    """Inside the library a mask is one vector, with the parts end to end.

    A *sample* is a draw from a distribution. It is the action itself, but that a real one is not yet
    clipped or scaled. `bounds` are None unless the action has real entries.
    """

    sizes: tuple[int, ...]  # of each discrete part
    shape: tuple[int, ...]

    dtype: ClassVar[Any]
    single: ClassVar[bool] = False  # it is one number from a list, so every action can be tried
    real: ClassVar[bool] = False  # it has real entries
    blank_name: ClassVar[str]  # of the action that an untrained policy takes
    mode_name: ClassVar[str]

    @property
    @abc.abstractmethod
    def num_actions(self) -> int | tuple[int, ...] | None:
        """As an environment states it."""

    @property
    @abc.abstractmethod
    def range_remedy(self) -> str:
        """For an action that is out of range."""

    @abc.abstractmethod
    def unlistable(self, most: int) -> str | None:
        """Why the actions are no list of at most this many."""

    @property
    def real_shape(self) -> tuple[int, ...]:
        return ()

    def blank(self) -> Array:
        return jnp.zeros(self.shape, self.dtype)

    # Masks

    @property
    def flags(self) -> int:
        """The length of a mask. With no discrete part there is one flag, which is always true."""
        return sum(self.sizes) or 1

    @property
    def offsets(self) -> np.ndarray:
        """`[P]`: where each part begins in a mask."""
        return np.cumsum((0, *self.sizes[:-1]), dtype=np.int32)

    @property
    def owners(self) -> np.ndarray:
        """`[flags]`: the part that each flag belongs to."""
        return np.repeat(np.arange(len(self.sizes), dtype=np.int32), self.sizes)

    def by_part(self, flat: Array, padding: Any) -> Array:
        """`[flags]` as `[P, largest size]`."""
        if len(set(self.sizes)) == 1:
            return flat.reshape(len(self.sizes), -1)
        places = np.arange(max(self.sizes))
        inside = places < np.array(self.sizes)[:, None]
        return jnp.where(inside, flat[(self.offsets[:, None] + places) * inside], padding)

    def chosen(self, action: Array) -> Array:
        """`[flags]` booleans: the choices that make up an action."""
        return np.arange(self.flags) == (action.ravel() + self.offsets)[self.owners]

    def listing(self) -> np.ndarray:
        """`[product of the sizes, P]`: every action, in row-major order."""
        return np.indices(self.sizes, np.int32).reshape(len(self.sizes), -1).T

    def listed_mask(self, legal: Array) -> Array:
        """A flag for each row of `listing`."""
        return legal[self.listing() + self.offsets].all(1)

    @abc.abstractmethod
    def masks(self, mask: Any) -> list[Any]:
        """A caller's mask as one for each discrete part."""

    @abc.abstractmethod
    def as_mask(self, masks: list[Any]) -> Any:
        """The reverse of `masks`."""

    @abc.abstractmethod
    def check_mask(self, mask: Any) -> None:
        """Raise unless these are the shapes and types that `legal_actions` should return."""

    @abc.abstractmethod
    def joined(self, mask: Any) -> Array:
        """A caller's mask, with None for all, as one vector."""

    @abc.abstractmethod
    def split(self, legal: Array) -> Any:
        """The reverse of `joined`."""

    def read_mask(self, mask: Any) -> tuple[Array, Array]:
        """An environment's mask as one vector, and whether it allows an action."""
        legal = self.joined(mask)
        return legal, self.by_part(legal, False).any(1).all()

    def with_stand_in(self, legal: Array, masked: bool) -> Array:
        """A part that allows nothing gets its first choice. `masked` is False if no part can be so."""
        if not masked:
            return legal
        return legal | self.chosen(self.blank()) & ~self.by_part(legal, False).any(1)[self.owners]

    # Actions

    def packed(self, action: Any) -> Array:
        """A caller's action as one array."""
        return jnp.asarray(action)

    def packed_batch(self, actions: Any) -> Array:
        """`[B, ...]` actions of a caller's, or of the library's own, as one array of `dtype`."""
        return jnp.asarray(actions, self.dtype)

    def unpacked(self, action: Array) -> Any:
        """The reverse of `packed`, under any leading axes."""
        return action

    @abc.abstractmethod
    def read(self, action: Array, points: Array | None, by_value: bool) -> Array:
        """What `step` takes for a `packed` action, which may be one of an environment's `action_points`.

        A choice that is no whole number, or no point, becomes -1. Points that are a simulator's own
        numbers are known by their dtype, or with `by_value` are what any vector means.
        """

    def _shaped(self, action: Array) -> Array:
        if action.size != math.prod(self.shape):
            wanted = self.shape or "one number"
            raise ValueError(f"The policy gave an action of shape {action.shape}. Give {wanted}.")
        return action.reshape(self.shape)

    def point(self, action: Array, points: Array | None) -> Any:
        """The reverse of `packed` and `read`. What is out of range stays so."""
        return action

    def refuse(self, breach: Any, name: str) -> None:
        """Raise unless the worst `breach` of the policy `name` is 0."""
        if breach == 2:
            raise ValueError(f"{name} chose an action out of range. {self.range_remedy}")
        if breach:
            raise ValueError(
                f"{name} chose an illegal action. Have it choose among those that `legal` allows."
            )

    @abc.abstractmethod
    def breach(self, action: Array, legal: Array, bounds: Bounds | None) -> Array:
        """0 for a legal action, 1 for a masked one, and 2 for one that is out of range or of any `bounds`."""

    @abc.abstractmethod
    def uniform(self, key: Array, legal: Array, bounds: Bounds | None) -> Array:
        """Each legal action with equal probability."""

    @abc.abstractmethod
    def neighbours(self, action: Array, legal: Array, bounds: Bounds | None) -> tuple[Array, Array]:
        """The actions `[N, ...]` that differ from this one in one part, and which of them are legal."""

    def action_of(self, sample: Array, bounds: Bounds | None) -> Array:
        return sample

    def sample_of(self, action: Array, bounds: Bounds | None) -> Array:
        return action

    @property
    def encoded_size(self) -> int:
        return self.outputs

    def encoded(self, sample: Array) -> Array:
        """`[encoded_size]` floats, as a network reads an action that was taken."""
        return self.chosen(sample).astype(jnp.float32)

    # An actor's distribution

    @property
    @abc.abstractmethod
    def outputs(self) -> int:
        """How many numbers a network computes for it from a state."""

    @property
    def deviations(self) -> int:
        """How many log-deviations follow those. They do not depend on the state."""
        return 0

    @property
    @abc.abstractmethod
    def distribution_shape(self) -> tuple[int, ...]: ...

    @abc.abstractmethod
    def distribution(self, scores: Array, legal: Array) -> Array:
        """From those numbers and log-deviations, or from one 0, which gives the widest."""

    def flattened(self, distributions: Array, legal: Array, keep: Array) -> Array:
        """`[N, ...]` as they are if `keep`, and else the widest, from which a search draws its offers."""
        return distributions * keep

    @abc.abstractmethod
    def noise(self, key: Array, *lead: int) -> Array: ...

    @abc.abstractmethod
    def sample(self, distribution: Array, noise: Array) -> Array:
        """A draw, given `noise`. With 0 it is the mode."""

    @abc.abstractmethod
    def log_prob(self, distribution: Array, sample: Array) -> Array:
        """`[P]`, for each part or real entry. A density's constant is left out."""

    @abc.abstractmethod
    def entropy(self, distribution: Array) -> Array: ...

    # Its terms in the actor's loss, of `[N, ...]` distributions

    def entropy_bonus(self, distributions: Array, entropy: Array) -> Array:
        """The part of their mean `entropy` that is worth rewarding."""
        return entropy

    def penalty(self, distributions: Array) -> Array | None:
        return None

    @abc.abstractmethod
    def cloning_loss(self, distributions: Array, labels: Array, legal: Array) -> Array:
        """`[N]`: toward a rule's samples, with enough noise left to learn from."""

    @abc.abstractmethod
    def imitation_loss(self, distributions: Array, samples: Array) -> Array:
        """`[N]`: toward a path's samples."""
