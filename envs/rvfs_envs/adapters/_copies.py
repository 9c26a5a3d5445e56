"""A private copy of a stack of wrappers, and putting the user's own back as it was."""

import contextlib
import copy
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from rvfs_envs.adapters._snapshot import Field, fingerprint


def memo_of(uncopied: Iterable[Any]) -> dict[int, Any]:
    """For `deepcopy`, in which these and every module stand for themselves."""
    return {id(x): x for x in (*list(sys.modules.values()), *uncopied)}


def uncopyable(layers: Sequence[Any], shared: Sequence[Any]) -> dict[Field, Exception]:
    """The attributes that cannot be copied, and why."""
    found, memo = {}, memo_of((*layers, *shared))
    for which, layer in enumerate(layers):
        for name, value in vars(layer).items():
            try:
                copy.deepcopy(value, dict(memo))
            except Exception as error:
                found[which, name] = error
    return found


def clone(layers: Sequence[Any], shared: Sequence[Any], swaps: dict[int, Any]) -> list[Any]:
    """Copies of the attributes as they are now. `deepcopy` of an `EzPickle` would build it anew instead.

    `shared` objects are not copied, and `swaps` gives by `id` what stands in for some others.
    """
    copies = [object.__new__(type(layer)) for layer in layers]
    memo = memo_of(shared) | swaps | {id(layer): twin for layer, twin in zip(layers, copies, strict=True)}
    for layer, twin in zip(layers, copies, strict=True):
        vars(twin).update({name: copy.deepcopy(value, memo) for name, value in vars(layer).items()})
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
    memo = memo_of((*layers, *shared))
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
