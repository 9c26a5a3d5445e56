"""Finite collections of the user's functions: the members of a class, and decoders."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from rvfs_jax.checks import check_count
from rvfs_jax.protocol import Observation
from rvfs_jax.pytrees import PyTree, take

MAX_LATENTS = 1 << 20


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Stacked:
    """Many members as one function: member `i` is `function(params[i], ...)`.

    It is traced once, where a sequence of functions is traced once for each, so use it past a hundred
    members or so.

    Args:
        function: takes one member's parameters, then the arguments of a member.
        params: a pytree of arrays whose leading axis counts the members.

    >>> import numpy as np
    >>> len(Stacked(lambda table, obs, layer: table[layer, obs], np.zeros((1000, 4, 3))))
    1000
    """

    function: Callable[..., ArrayLike]
    params: PyTree

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise ValueError(f"Stacked takes a function and then its parameters, not {self.function!r}.")
        shapes = [np.shape(leaf) for leaf in jax.tree.leaves(self.params)]
        if not shapes or () in shapes or len({shape[0] for shape in shapes}) != 1:
            raise ValueError(
                f"params must be arrays with one leading axis that counts the members, not shapes {shapes}."
            )
        object.__setattr__(self, "params", jax.tree.map(jnp.array, self.params))

    def __len__(self) -> int:
        return len(jax.tree.leaves(self.params)[0])

    def __repr__(self) -> str:
        return f"Stacked({len(self)} members)"


Members = Sequence[Callable[..., ArrayLike]] | Stacked


def as_members(name: str, members: Any) -> Members:
    """`members` in a hashable form. Raises unless it holds at least one function, and nothing else."""
    if not isinstance(members, Stacked):
        if not isinstance(members, Iterable):
            raise ValueError(f"{name} must be a sequence of functions or a Stacked, not {members!r}.")
        members = tuple(members)
        for index, member in enumerate(members):
            if not callable(member):
                raise ValueError(f"{name}[{index}] must be a function, not a {type(member).__name__}.")
    if not len(members):
        raise ValueError(f"{name} is empty, and an empty class can fit nothing. Give at least one function.")
    return members


def _call(label: str, function: Callable[..., ArrayLike], shape: tuple[int, ...], *args: Any) -> Array:
    try:
        result = jnp.asarray(function(*args), jnp.float32)
    except (TypeError, IndexError) as error:
        cause = str(error).strip().split("\n")[0]
        raise ValueError(
            f"{label} failed when JAX traced it ({type(error).__name__}: {cause}). It must be a pure "
            "function of one example, written with jax.numpy."
        ) from error
    if result.size != math.prod(shape):
        wanted = f"an array of shape {shape}" if shape else "one number"
        raise ValueError(f"{label} must return {wanted}, not an array of shape {result.shape}.")
    return result.reshape(shape)


def call_all(noun: str, members: Members, shape: tuple[int, ...], *args: Any) -> Array:
    """Every member's result, `[M, *shape]` in float32. Errors call a member by `noun`."""
    if isinstance(members, Stacked):
        function = members.function
        return jax.vmap(lambda p: _call(f"The stacked {noun}", function, shape, p, *args))(members.params)
    return jnp.stack([_call(f"The {noun} at index {i}", f, shape, *args) for i, f in enumerate(members)])


def call_one(noun: str, members: Members, index: Array, shape: tuple[int, ...], *args: Any) -> Array:
    """The result of the member at `index`, which may be traced."""
    if isinstance(members, Stacked):
        return _call(f"The stacked {noun}", members.function, shape, take(members.params, index), *args)
    return call_all(noun, members, shape, *args)[index]


def check_finite(results: np.ndarray, layer: int) -> None:
    """Raise if any of `[..., M]` results, one for each member, is not finite."""
    results = np.asarray(results)
    if not (finite := np.isfinite(results)).all():
        where = tuple(np.argwhere(~finite)[0])
        raise ValueError(
            f"Member {where[-1]} of the class gave {results[where]} at layer {layer}. Make it finite on "
            "every observation, or take it out of the class."
        )


def norm(x: Array, weights: Array) -> Array:
    """`sqrt(sum_i weights_i x_i^2)` down the rows of `[N, M]`, without overflow or underflow at any scale."""
    x = jnp.where(weights[:, None] > 0, x, 0)
    unit = jnp.abs(x).max(0)
    return unit * jnp.sqrt((weights[:, None] * (x / jnp.where(unit > 0, unit, 1)) ** 2).sum(0))


@dataclasses.dataclass(frozen=True)
class Decoding:
    """Functions from an observation to a latent state in `range(num_latents)`."""

    decoders: Members
    num_latents: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "decoders", as_members("decoders", self.decoders))
        check_count("num_latents", self.num_latents, MAX_LATENTS)
        object.__setattr__(self, "num_latents", int(self.num_latents))

    def decode(self, observation: Observation) -> Array:
        """What each decoder says, `[D]`. It is float32, so that `check` sees a fraction or a NaN."""
        return call_all("decoder", self.decoders, (), observation)

    def in_range(self, codes: Any) -> Any:
        return (codes >= 0) & (codes < self.num_latents) & (codes == codes.round())

    def cells(self, codes: Array) -> Array:
        """Codes as indices that are always in range."""
        return jnp.where(self.in_range(codes), codes, 0).astype(jnp.int32)

    def totals(self, codes: Array, rows: Array) -> Array:
        """Sum `[N, ...]` rows by the latent state that each decoder gives them: `[D, S, ...]`."""
        return jax.vmap(lambda cells: jax.ops.segment_sum(rows, cells, self.num_latents), 1)(
            self.cells(codes)
        )

    def lookup(self, tables: Array, codes: Array) -> Array:
        """Each decoder's own entry of `[D, S, ...]`, for `[N, D]` codes: `[N, D, ...]`."""
        return tables[jnp.arange(len(tables)), self.cells(codes)]

    def check(self, features: np.ndarray, layer: int) -> None:
        """Raise if any of `[N, D]` codes is out of range."""
        features = np.asarray(features)
        if not (good := self.in_range(features)).all():
            where = tuple(np.argwhere(~good)[0])
            raise ValueError(
                f"Decoder {where[-1]} returned {features[where]:g} at layer {layer}, which is out of range: "
                f"it must be a whole number from 0 to {self.num_latents - 1}. Correct the decoder, or raise "
                "num_latents."
            )
