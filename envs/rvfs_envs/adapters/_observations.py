"""A Gymnasium environment's observations as arrays of at most 32 bits. NumPy only."""

import functools
import warnings
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

_WORDS = 32

_LOST = 0.01
"""A warning is due where a cast moves a reading by this share of its range."""


@functools.lru_cache(4096)
def _words(text: str) -> list[int]:
    """A hash of each word in its place, from 1 to 255, then zeros. A longer text wraps around."""
    codes = [0] * _WORDS
    for place, word in enumerate(text.split()):
        codes[place % _WORDS] = zlib.crc32(word.encode(), codes[place % _WORDS]) % 255 + 1
    return codes


def gather(space: Any, observations: Sequence[Any]) -> Any:
    """A pytree with a leading batch axis."""
    if isinstance(space, spaces.Dict):
        return {key: gather(part, [o[key] for o in observations]) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(gather(part, [o[i] for o in observations]) for i, part in enumerate(space))
    if isinstance(observations[0], str):
        return np.array([_words(text) for text in observations], np.uint8)
    if not isinstance(space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        raise ValueError(f"A {type(space).__name__} observation has no fixed shape. Encode it as a Box.")
    wide = np.array(observations, space.dtype).reshape(len(observations), *(space.shape or ()))
    narrow = wide.astype(f"{wide.dtype.kind}4") if wide.itemsize > 4 else wide
    if wide.dtype.kind in "iu" and (narrow != wide).any():
        raise ValueError("An integer observation does not fit in 32 bits. Split it into smaller ones.")
    return narrow


def _leaves(name: str, space: Any, observations: Sequence[Any]) -> Iterator[tuple[str, Any, Sequence[Any]]]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, part in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from _leaves(f"{name}[{key!r}]", part, [o[key] for o in observations])
    elif not isinstance(observations[0], str):
        yield name, space, observations


def warn_of_losses(name: str, space: Any, observations: Sequence[Any]) -> None:
    """Name each leaf that its space's dtype, or float32, would garble in these observations."""
    for leaf, part, seen in _leaves("observation", space, observations):
        kept = gather(part, seen).reshape(len(seen), -1)
        if (given := np.array(seen).reshape(kept.shape)).dtype == kept.dtype:
            continue
        given = given.astype(np.float64)
        error, span = np.abs(given - kept).max(0), np.ptp(given, axis=0)
        if (lost := (span > 0) & (error > _LOST * span)).any():
            entry, real = int(lost.argmax()), kept.dtype.kind == "f"
            remedy = (
                "Subtract its offset in the simulator" if real else "Give its space the dtype that it has"
            )
            warnings.warn(
                f"In {name}, entry {entry} of {leaf} ranges over {span[entry]:.3g}, and as {kept.dtype} "
                f"it is off by up to {error[entry]:.3g}, so the policy cannot read it. {remedy}.",
                stacklevel=3,
            )
