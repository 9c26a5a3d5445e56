"""Finding, by random play, which attributes of a simulator a snapshot must hold."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from rvfs_envs.adapters import _snapshot
from rvfs_envs.adapters._layers import REMEDY, Layers, new_seed
from rvfs_envs.adapters._objects import Objects
from rvfs_envs.adapters._snapshot import Field, Snapshots, fingerprint

_SMALL_BYTES = 1024
_PROBE_STEPS, _PROBE_EPISODES = 400, 40
_GROWTH_EPISODES, _GROWTH_STEPS = 3, 1 << 14


class Discovery(NamedTuple):
    snapshots: Snapshots
    fields: set[Field]
    room: int  # the bytes to set aside


def _wander(stack: Layers, horizon: int, tell: bool) -> Iterator[None]:
    """Play seeded random episodes, pausing after each reset and step."""
    rng, steps = np.random.default_rng(0), 0
    for _ in range(_PROBE_EPISODES):
        now = stack.reset(new_seed(rng), tell)
        yield
        for _ in range(min(horizon, _PROBE_STEPS // 4)):
            now, steps = stack.step(new_seed(rng), stack.random_action(rng, now.mask)), steps + 1
            yield
            if now.done:
                break
        if steps >= _PROBE_STEPS:
            return


def views(stack: Layers) -> dict[Field, Field]:
    """Arrays that share memory with another attribute of their layer. Copies of them would not."""
    arrays = [(field, x) for field, x in stack.attributes() if isinstance(x, np.ndarray)]
    return {
        one: other
        for (one, x), (other, y) in itertools.permutations(arrays, 2)
        if one[0] == other[0] and x is not y and np.shares_memory(x, y)
    }


def _aliased(stack: Layers) -> bool:
    """Whether one layer holds the same mutable value under two names."""
    held = [(f[0], id(x)) for f, x in stack.attributes() if isinstance(x, list | dict | set | np.ndarray)]
    return len(set(held)) < len(held)


def discover(stack: Layers, horizon: int, tell: bool, linked: dict[Field, Field], hooked: bool) -> Discovery:
    """The attributes that random play changes or rebinds.

    Random play may never pick up the key or open the door, so every small attribute of a user's class is
    saved as well. `linked` arrays cannot be, and must stay as they are. If `hooked`, what cannot be
    saved is left to the user's hooks.
    """
    before, held = stack.fingerprints(), dict(stack.attributes())
    objects = Objects(
        {f"layer {i}": layer for i, layer in enumerate(stack.layers)} | {"rng": stack.generator},
        lambda: stack.shared | stack.held(),
    )
    room: dict[Field, int] = {}
    plain, pickled = stack.stock or not _aliased(stack), 0

    def measure(field: Field, value: Any, most: float = np.inf) -> None:
        nonlocal plain
        try:
            size, simple = len(_snapshot.pack(value)), True
        except (TypeError, ValueError, OverflowError):
            size, simple = len(objects.pack(value)), False
        if size <= most:
            plain &= simple
            room[field] = max(2 * size + 8 * _snapshot.count_items(value), room.get(field, 0))

    for _ in _wander(stack, horizon, tell):
        for field, value in stack.attributes():
            changed = field in room or fingerprint(value, luck=False) != before.get(field)
            if changed and value is held.get(field) and field in linked:
                raise ValueError(
                    f"The attribute {stack.describe(field)} is a view of the same array as "
                    f"{linked[field][1]!r}, and a snapshot would part them. Keep only one of them."
                )
            try:
                if changed or value is not held[field]:
                    measure(field, value)
            except TypeError as error:
                if changed and hooked:
                    stack.left.add(stack.describe(field))
                elif changed:
                    raise ValueError(
                        f"The attribute {stack.describe(field)} changes during an episode and cannot be "
                        f"saved: it holds {error}. {REMEDY}"
                    ) from error
        if not plain:
            pickled = max(pickled, len(objects.pack([x for f, x in stack.attributes() if f in room])))
    for field, value in () if stack.stock else stack.attributes():
        if not (field in linked or callable(value) or field[1].startswith("_ezpickle")):
            with contextlib.suppress(TypeError):
                measure(field, value, _SMALL_BYTES)
    fields = sorted(room)
    if plain:
        return Discovery(Snapshots(stack.layers, fields), set(fields), sum(room.values()) + 16)
    snapshots = objects.snapshots(stack.layers, fields)
    return Discovery(snapshots, set(fields), 2 * max(pickled, len(snapshots.save())) + 512)


def growth(stack: Layers, horizon: int, tell: bool, save: Callable[[], bytes], most: int) -> tuple[int, int]:
    """The largest snapshot in some whole episodes, and what it would come to if one lasted the horizon.

    An episode is followed only while its snapshot grows each time that its length doubles, up to `most`.
    """
    rng, largest, longest = np.random.default_rng(5), 0, 0
    for _ in range(_GROWTH_EPISODES):
        now = stack.reset(new_seed(rng), tell)
        first = size = len(save())
        for age in range(1, min(horizon, _GROWTH_STEPS) + 1):
            now = stack.step(new_seed(rng), stack.random_action(rng, now.mask))
            if now.done or age == horizon or (age >= 32 and not age & (age - 1)):
                before, size = size, len(save())
                if now.done or not before < size <= most:
                    break
        largest, longest = max(largest, size), max(longest, first + (size - first) * horizon // age)
    return largest, longest
