"""A private copy of a stack of wrappers, and putting the user's own back as it was."""

import contextlib
import copy
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from rvfs_envs.adapters._snapshot import fingerprint


def clone(layers: Sequence[Any], swaps: dict[int, Any], shares: bool) -> list[Any]:
    """Copies of the attributes as they are now. `deepcopy` of an `EzPickle` would build it anew instead.

    `swaps` gives, by `id`, what stands in for an object that cannot be copied. If `shares`, an attribute that
    cannot be copied stands for itself, and is added to `swaps`.
    """
    copies = [object.__new__(type(layer)) for layer in layers]
    memo = swaps | {id(layer): twin for layer, twin in zip(layers, copies, strict=True)}
    for layer, twin in zip(layers, copies, strict=True):
        for name, value in vars(layer).items():
            known = len(memo)
            try:
                vars(twin)[name] = copy.deepcopy(value, memo)
            except Exception as error:
                if not shares:
                    raise TypeError(f"its attribute {name!r}: {error}") from error
                for half_made in [x for x in list(memo)[known:] if x != id(memo)]:
                    del memo[half_made]
                vars(twin)[name] = memo[id(value)] = swaps[id(value)] = value
    return copies


def _write_back(live: Any, saved: Any) -> Any:
    """`saved`'s contents, in `live` itself where that can be changed in place."""
    if isinstance(live, np.ndarray) and live.shape == saved.shape:
        live[...] = saved
    elif isinstance(live, list | deque):
        live.clear()
        live.extend(saved)
    elif isinstance(live, dict | set):
        live.clear()
        live.update(saved)
    elif isinstance(live, np.random.Generator):
        live.bit_generator.state = saved.bit_generator.state
    elif getattr(live, "__dict__", None):
        vars(live).update(vars(saved))
    else:
        return saved
    return live


@contextlib.contextmanager
def borrowed(layers: Sequence[Any], shared: Sequence[Any]) -> Iterator[None]:
    """Whatever is done to `layers` inside is undone afterwards. `shared` objects are left alone."""
    memo = {id(x): x for x in (*layers, *shared)}
    held = [dict(vars(layer)) for layer in layers]
    saved = [{name: (copy.deepcopy(x, memo), fingerprint(x)) for name, x in own.items()} for own in held]
    try:
        yield
    finally:
        for layer, own, before in zip(layers, held, saved, strict=True):
            for name, (value, mark) in before.items():
                if value is not own[name] and fingerprint(own[name]) != mark:
                    own[name] = _write_back(own[name], value)
            vars(layer).clear()
            vars(layer).update(own)
