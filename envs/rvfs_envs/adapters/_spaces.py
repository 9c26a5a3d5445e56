"""A Gymnasium action space as one choice, as parts, as real numbers or as a mix, and the way back."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from rvfs_envs.adapters import _grid


class JointMaskError(ValueError):
    """The simulator masks joint actions, so they must be listed."""


def _leaves(space: Any) -> list[Any]:
    if isinstance(space, spaces.Tuple | spaces.Dict):
        inner = space.values() if isinstance(space, spaces.Dict) else space
        return [leaf for x in inner for leaf in _leaves(x)]
    return [space]


def _choices(space: Any) -> tuple[np.ndarray, np.ndarray] | None:
    """The first value and the size of each part; None unless the space is made of choices."""
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return np.ravel(space.start), np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec)
    if isinstance(space, spaces.MultiBinary):
        return np.zeros(math.prod(space.shape), int), np.full(math.prod(space.shape), 2)
    if isinstance(space, spaces.Box) and np.dtype(space.dtype).kind in "iu" and space.is_bounded():
        return space.low.ravel(), space.high.ravel().astype(float) - space.low.ravel() + 1
    return None


def _flags(space: Any, mask: Any) -> np.ndarray:
    if isinstance(space, spaces.Dict) and isinstance(mask, Mapping):
        return np.concatenate([_flags(part, mask.get(name)) for name, part in space.items()])
    if isinstance(space, spaces.Tuple) and isinstance(mask, tuple | list) and len(mask) == len(space):
        return np.concatenate([_flags(*pair) for pair in zip(space, mask, strict=True)])
    if mask is None:
        sizes = [found[1] for leaf in _leaves(space) if (found := _choices(leaf))]
        return np.ones(int(sum(map(np.sum, sizes))), bool)
    if isinstance(space, spaces.MultiBinary) and isinstance(mask, np.ndarray) and mask.shape == space.shape:
        return np.stack([mask != 1, mask != 0], -1).ravel()  # 0 and 1 force a bit, and 2 leaves it free.
    if isinstance(mask, tuple | list) and any(map(np.iterable, mask)):
        return np.concatenate([_flags(None, row) for row in mask])
    return np.ravel(mask)


def _form(space: Any, places: dict[str, int]) -> tuple[Any, ...]:
    """`places` are the next free ones in a mixed action's vector, and move on as they are taken."""
    if isinstance(space, spaces.Dict):
        return "dict", *((name, _form(inner, places)) for name, inner in space.items())
    if isinstance(space, spaces.Tuple):
        return "tuple", *(_form(inner, places) for inner in space)
    found = _choices(space)
    kind = "real" if found is None else "choice"
    place = places[kind]
    places[kind] += math.prod(space.shape)
    starts = () if found is None else (tuple(found[0].tolist()),)
    return kind, place, tuple(space.shape), *starts


def _owner(env: Any) -> str:
    """The outermost wrapper that changes the space of actions."""
    while hasattr(env, "env") and env.action_space == env.env.action_space:
        env = env.env
    return f" under {type(env).__name__}" if hasattr(env, "env") else ""


class Space:
    """What the adapter declares, and `own`, which gives the simulator its action."""

    def __init__(self, env: Any, name: str, bins: int | None, joint: bool = False) -> None:
        self.space = space = env.action_space
        self.bounds: Any = None
        self.points: np.ndarray | None = None
        self.listed: Any = ()  # the simulator's own form of each action, where there is one choice
        self.parts: tuple[int, ...] = ()  # their sizes, if the simulator's own action has any
        self.form: Any = None  # of a mixed action: see `rvfs_jax.actions.forms`
        self._starts = np.zeros(0, int)
        self._settings = 0  # the points of the grid beside each choice, for a mixed action with `bins`
        name, leaves = name + _owner(env), _leaves(space)
        parts = [found for leaf in leaves if (found := _choices(leaf)) is not None]
        boxes = [leaf for leaf in leaves if isinstance(leaf, spaces.Box) and _choices(leaf) is None]
        if not leaves or len(parts) + len(boxes) < len(leaves):
            raise ValueError(
                f"The actions of {name} are {space}, which holds more than choices and real numbers. Wrap it "
                "so that it has only those."
            )
        if not boxes:
            _grid.refuse_bins(name, bins)
        if isinstance(space, spaces.Discrete):
            _grid.refuse_many(name, int(space.n), "Wrap it so that it has fewer.")
            self.listed = range(int(space.start), int(space.start) + int(space.n))
            self.points = _grid.numbers(name, self.listed) if space.start else None
        elif isinstance(space, spaces.Box) and bins is not None:
            self.points = _grid.points(name, bins, space.low, space.high, space.shape, space.dtype)
            self.listed = [np.asarray(point, space.dtype) for point in self.points]
        elif not boxes:
            self._take_parts(name, parts)
            if joint:
                _grid.refuse_many(name, math.prod(self.parts), "Give a mask for each part.")
                every = np.indices(self.parts).reshape(len(self.parts), -1).T + self._starts
                self.points = _grid.numbers(name, every)
                self.listed = [self._build(row) for row in every]
            elif self._starts.any():
                own = [start + np.arange(self.parts[index]) for index, start in enumerate(self._starts)]
                self.points = _grid.numbers(name, np.concatenate(own))
        else:
            ends = [_grid.bounds(name, x.low, x.high, x.shape, x.dtype) for x in boxes]
            joined = tuple(np.concatenate([x.ravel() for x in end]) for end in zip(*ends, strict=True))
            self.bounds = ends[0] if isinstance(space, spaces.Box) else joined
            if parts:
                self._take_parts(name, parts)
            if bins is not None:
                self._list_on_a_grid(name, bins)
            elif joint and parts:
                raise ValueError(
                    f"{name} has real actions too, so give it a mask for each part, or set bins."
                )
            elif parts:
                self.form = _form(space, {"choice": 0, "real": len(self.parts)})
        self._sizes = (len(self.listed),) if self.listed else self.parts or (1,)
        self.num_actions: Any = len(self.listed) or self.parts or None
        if self.form and len(self.parts) == 1:
            (self.num_actions,) = self.parts
        self.shape = self.bounds[0].shape if self.bounds else (len(self._sizes),) * (not self.listed)
        self.shape = (len(self.parts) + self.shape[0],) if self.form else self.shape
        self.flags, self.cuts = sum(self._sizes), np.cumsum(self._sizes[:-1], dtype=int).tolist()

    @property
    def has_choices(self) -> bool:
        return self.num_actions is not None

    def _take_parts(self, name: str, parts: list[tuple[np.ndarray, np.ndarray]]) -> None:
        self._starts, sizes = map(np.concatenate, zip(*parts, strict=True))
        if sizes.sum() > _grid.MAX_ACTIONS:
            raise ValueError(
                f"The parts of {self.space} in {name} have {sizes.sum():,.0f} choices in all, past the "
                f"limit of {_grid.MAX_ACTIONS:,}. Wrap it so that it has fewer."
            )
        self.parts = tuple(sizes.astype(int).tolist())

    def _list_on_a_grid(self, name: str, bins: int) -> None:
        """Every choice beside every point of a grid. A point is the choices, and then the real numbers."""
        low, high = self.bounds
        grid = _grid.points(name, bins, low, high, low.shape, low.dtype)
        count = math.prod(self.parts)
        _grid.refuse_many(name, count * len(grid), "Lower bins, or leave it out.")
        every = np.indices(self.parts).reshape(len(self.parts), count).T + self._starts
        self.points = np.c_[every.repeat(len(grid), 0), np.tile(grid, (count, 1))].astype(np.float32)
        self.listed = [self._build(point) for point in self.points]
        self._settings = len(grid)
        self.bounds = None

    def within_range(self, actions: np.ndarray) -> np.ndarray:
        """`[N, n]` mixed actions."""
        low, high = self.bounds
        return np.nan_to_num(actions).clip(
            np.r_[0 * self._starts, low], np.r_[np.subtract(self.parts, 1), high]
        )

    def own(self, action: Any) -> Any:
        if self.listed:
            return self.listed[int(action)]
        values = np.ravel(action)
        return self._build(values + np.pad(self._starts, (0, len(values) - len(self._starts))))

    def _build(self, values: np.ndarray) -> Any:
        """From the simulator's own numbers for the choices, and then the real ones."""
        choices, reals = map(iter, np.split(values, [len(self.parts)]))

        def build(space: Any) -> Any:
            if isinstance(space, spaces.Dict):
                return {name: build(x) for name, x in space.items()}
            if isinstance(space, spaces.Tuple):
                return tuple(map(build, space))
            is_real = np.dtype(space.dtype).kind == "f"
            found = np.fromiter(reals if is_real else choices, space.dtype, math.prod(space.shape))
            found = found.reshape(space.shape)
            if is_real:  # No float32 may lie within bounds of 64 bits.
                return np.asarray(found.clip(space.low, space.high))
            return int(found) if isinstance(space, spaces.Discrete) else found

        return build(self.space)

    def flags_of(self, mask: Any) -> Any:
        """The simulator's mask as one vector, if it has one of the forms that its space's `sample` takes.

        Raises:
            JointMaskError: for one over the joint actions of parts, unless those are listed.
        """
        if not self.parts:
            return mask
        if self._settings:
            legal = _flags(self.space, mask).astype(bool)
            masks = np.split(legal, np.cumsum(self.parts[:-1], dtype=int))
            return functools.reduce(np.multiply.outer, masks).ravel().repeat(self._settings)
        if self.listed:
            return np.ravel(mask)
        is_array = isinstance(mask, np.ndarray) and len(self.parts) > 1
        if is_array and mask.shape == self.parts == (2, 2):
            raise ValueError(
                "An action mask of shape (2, 2) could have a row for each part, or a flag for each joint "
                "action. For the first, give a tuple of the rows. For the second, pass joint=True."
            )
        if is_array and mask.shape != (self.flags,) and mask.shape in (self.parts, (math.prod(self.parts),)):
            raise JointMaskError
        return _flags(self.space, mask)

    def random(self, rng: np.random.Generator, mask: Any, steady: bool = False) -> Any:
        """A legal action. With `steady` it is the last one, wherever that is legal."""
        if not self.bounds:
            return self._random_choices(rng, mask, steady)
        real = self.bounds[1] if steady else np.asarray(rng.uniform(*self.bounds), np.float32)
        return np.r_[self._random_choices(rng, mask, steady), real].astype(np.float32) if self.form else real

    def _random_choices(self, rng: np.random.Generator, mask: Any, steady: bool) -> Any:
        picks = []
        for flags in np.split(np.ones(self.flags, bool) if mask is None else np.asarray(mask), self.cuts):
            legal = np.flatnonzero(flags) if flags.any() else np.arange(len(flags))
            picks.append(len(flags) - 1 if steady and flags[-1] else int(rng.choice(legal)))
        return picks[0] if self.listed else np.array(picks, np.int32)
