"""A Gymnasium environment under its wrappers, called with the randomness of a seed. NumPy only."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from rvfs_envs.adapters import _generators
from rvfs_envs.adapters._snapshot import Field, fingerprint

REMEDY = (
    "Keep what changes in attributes that can be copied, set them all in reset(), and draw all randomness "
    "from self.np_random."
)
_NOT_STATE = {"env", "spec", "metadata", "render_mode", "_cached_spec", "_saved_kwargs", "_np_random_seed"}
_STOCK = ("gymnasium.envs.toy_text.", "gymnasium.envs.classic_control.")


class Seen(NamedTuple):
    """What one call gave."""

    observation: Any
    reward: float
    done: bool
    mask: Any  # None where the simulator gives none


def layers_of(env: Any) -> list[Any]:
    """Outermost first."""
    return [env, *layers_of(env.env)] if isinstance(env, gymnasium.Wrapper) else [env]


class Layers:
    """`actions` holds what the simulator takes for each action's number."""

    def __init__(self, layers: Sequence[Any], actions: Sequence[Any], emulator: Any = None) -> None:
        self.layers, self.env, self.actions, self.emulator = layers, layers[0], actions, emulator
        self.stock = type(self.env).__module__.startswith(_STOCK)
        self.generator = layers[-1].np_random
        if type(self.generator.bit_generator) is not np.random.PCG64:
            self.generator = np.random.default_rng(0)
        owner = next((x for x in layers if callable(getattr(x, "action_masks", None))), None)
        self._masks, self.has_masks = owner and owner.action_masks, owner is not None

    def seed(self, seed: int) -> bool:
        """Says whether there are generators beyond `np_random`."""
        _generators.reseed(self.generator, seed)
        self.layers[-1]._np_random = self.generator
        if self.stock:
            return False
        if self.emulator is not None:
            self.emulator.generator = self.generator
        others = [x for _, x in self.generators() if x is not self.generator]
        for stream, generator in enumerate(others, 1):
            _generators.reseed(generator, seed, stream)
        return bool(others)

    def generators(self) -> list[tuple[Field, Any]]:
        return [(field, vars(self.layers[field[0]])[field[1]]) for field in _generators.own(self.layers)]

    def reset(self, seed: int, tell: bool) -> Seen:
        """With `tell`, `reset` is given a seed, from which it may build a generator of its own."""
        self.seed(seed)
        observation, info = self.env.reset(seed=seed >> 96) if tell else self.env.reset()
        return self._seen(observation, 0.0, False, info)

    def step(self, seed: int, action: int) -> Seen:
        self.seed(seed)
        theirs = self.actions[action]
        try:
            observation, reward, terminated, truncated, info = self.env.step(copy.copy(theirs))
        except Exception as error:
            error.add_note(f"It was raised in the simulator's step, with action {theirs}.")
            raise
        return self._seen(observation, reward, terminated or truncated, info)

    def _seen(self, observation: Any, reward: Any, done: Any, info: dict[str, Any]) -> Seen:
        mask = info.get("action_mask") if self._masks is None or done else self._masks()
        if mask is not None and np.shape(mask) != (len(self.actions),):
            raise ValueError(
                f"The action mask has shape {np.shape(mask)}. Give one flag for each of the "
                f"{len(self.actions)} actions."
            )
        if not self.stock:  # the simulator may write the next step into the same buffers
            observation, mask = copy.deepcopy(observation), copy.copy(mask)
        return Seen(observation, float(np.asarray(reward).item()), bool(done), mask)

    def random_action(self, rng: np.random.Generator, mask: Any) -> int:
        if mask is None or not np.any(mask):
            return int(rng.integers(len(self.actions)))
        return int(rng.choice(np.flatnonzero(mask)))

    def attributes(self) -> Iterator[tuple[Field, Any]]:
        """Those that may hold state."""
        for which, layer in enumerate(self.layers):
            for name, value in vars(layer).items():
                apart = isinstance(value, (gymnasium.Space, gymnasium.Env, *_generators.GENERATORS))
                emulator = value is not None and value is self.emulator
                if not (apart or emulator or name in _NOT_STATE or name == "_np_random"):
                    yield (which, name), value

    def fingerprints(self, skip: Any = ()) -> dict[Field, Any]:
        return {field: fingerprint(value) for field, value in self.attributes() if field not in skip}

    def describe(self, field: Field) -> str:
        return f"{field[1]!r} of {type(self.layers[field[0]]).__name__}"


def new_seed(rng: np.random.Generator) -> int:
    return int.from_bytes(rng.bytes(16), "little")
