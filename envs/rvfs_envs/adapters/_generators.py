"""A simulator's random generators, set from a seed before each call."""

import random
from collections.abc import Sequence
from typing import Any

import numpy as np

GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)

_INCREMENT = 0xDA3E39CB94B95BDB5851F42D4C957F2D


def reseed(generator: Any, seed: int, stream: int = 0) -> None:
    """In place, since the simulator may hold it under several names. `seed` has 128 bits."""
    if isinstance(generator, random.Random):
        generator.seed(seed + (stream << 128))
        return
    bits = generator._bit_generator
    if type(bits) is np.random.PCG64:  # Overwriting the state is several times cheaper than seeding anew.
        words: Any = {"state": seed, "inc": _INCREMENT + (stream << 100)}
        bits.state = {"bit_generator": "PCG64", "state": words, "has_uint32": 0, "uinteger": 0}
    else:
        bits.state = type(bits)([seed, stream]).state
    if isinstance(generator, np.random.RandomState):
        generator.set_state({**bits.state, "has_gauss": 0, "gauss": 0.0})


def own(layers: Sequence[Any]) -> list[tuple[int, str]]:
    """The attributes, beyond `np_random`, that hold a generator."""
    return [
        (which, name)
        for which, layer in enumerate(layers)
        for name, value in vars(layer).items()
        if isinstance(value, GENERATORS) and name != "_np_random"
    ]
