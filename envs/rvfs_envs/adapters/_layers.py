"""A Gymnasium environment under its wrappers, called with the randomness of a seed. NumPy only."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from rvfs_envs.adapters import _generators, _hooks, _masks
from rvfs_envs.adapters._snapshot import Field, fingerprint
from rvfs_envs.adapters._spaces import Space

REMEDY = f"Keep what changes in attributes that can be copied, and set them all in reset(). {_hooks.REMEDY}"
_NOT_STATE = {"env", "spec", "metadata", "render_mode", "_cached_spec", "_saved_kwargs", "_np_random_seed"}
_STOCK = ("gymnasium.envs.toy_text.", "gymnasium.envs.classic_control.")


class Seen(NamedTuple):
    """What one call gave."""

    observation: Any
    reward: float
    done: bool
    mask: Any  # None where the simulator gives none
    costs: dict[str, float]


def layers_of(env: Any) -> list[Any]:
    """Outermost first."""
    return [env, *layers_of(env.env)] if isinstance(env, gymnasium.Wrapper) else [env]


def _checked(result: Any, call: str, *parts: str) -> Any:
    if not (isinstance(result, tuple | list) and len(result) == len(parts)):
        gave = f"{len(result)} values" if isinstance(result, tuple | list) else f"a {type(result).__name__}"
        raise ValueError(
            f"The simulator's {call} returned {gave}, as in the old gym. Return ({', '.join(parts)})."
        )
    return result


def _costs(info: Any) -> dict[str, float]:
    """`info["cost"]`, which is a number, an array or a dict of them. An array's entries are numbered."""
    given = info.get("cost") if isinstance(info, Mapping) else None
    if given is None:
        return {}
    named = given if isinstance(given, Mapping) else {"cost": given}
    costs: dict[str, float] = {}
    for name, value in named.items():
        if (entries := np.ravel(value)).dtype.kind in "biuf":
            names = [str(name)] if entries.size == 1 else [f"{name}_{index}" for index in range(entries.size)]
            costs |= dict(zip(names, map(float, entries), strict=True))
    return costs


class Layers:
    """An action here is in the library's form, which `actions` turns into the simulator's own."""

    def __init__(self, layers: Sequence[Any], actions: Space, emulator: Any = None) -> None:
        self.layers, self.env, self.actions, self.emulator = layers, layers[0], actions, emulator
        self.stock = type(self.env).__module__.startswith(_STOCK)
        self.generator = layers[-1].np_random
        if type(getattr(self.generator, "bit_generator", None)) is not np.random.PCG64:
            self.generator = np.random.default_rng(0)
        owners = (i for i, layer in enumerate(layers) if callable(getattr(layer, "action_masks", None)))
        self.mask_owner, self.flags = next(owners, None), actions.flags
        self.places: np.ndarray | None = None  # of each action among the mask's flags; -1 if it has none
        self.heeds_truncation = True  # False in a task with no end
        self.left: set[str] = set()  # the attributes that the user's hooks look after, by description
        self.helpers: list[Field] = []  # attributes with a generator inside
        self.shared = {} if self.stock else _generators.shared(layers)
        for name in () if self.stock else ("action_space", "observation_space"):
            if (space := getattr(layers[-1], name, None)) is not None:
                self.shared[f"of the {name}"] = space.np_random
        self.find_helpers()

    def find_helpers(self) -> None:
        held = () if self.stock else self.attributes(left_too=True)
        self.helpers = sorted({*self.helpers, *(field for field, x in held if _generators.inside(x))})

    def seed(self, seed: int) -> None:
        _generators.reseed(self.generator, seed)
        self.layers[-1]._np_random = self.generator
        if self.stock:
            return
        if self.emulator is not None:
            self.emulator.generator = self.generator
        others = {id(x): x for x in (*self.shared.values(), *self.generators().values())}
        others.pop(id(self.generator), None)
        for stream, generator in enumerate(others.values(), 1):
            _generators.reseed(generator, seed, stream)

    def held(self) -> dict[str, Any]:
        """The generators that are attributes themselves, beyond `np_random`, by description."""
        return {
            self.describe((which, name)): value
            for which, layer in enumerate(self.layers)
            for name, value in vars(layer).items()
            if isinstance(value, _generators.GENERATORS) and name != "_np_random"
        }

    def generators(self) -> dict[str, Any]:
        """Those, and the ones inside helpers."""
        return self.held() | {
            f"number {number} inside {self.describe((which, name))}": generator
            for which, name in self.helpers
            for number, generator in enumerate(_generators.inside(vars(self.layers[which]).get(name)), 1)
        }

    def reset(self, seed: int, tell: bool) -> Seen:
        """With `tell`, `reset` is given a seed, from which it may build a generator of its own."""
        self.seed(seed)
        result = self.env.reset(seed=seed >> 96) if tell else self.env.reset()
        observation, info = _checked(result, "reset", "observation", "info")
        self.find_helpers()
        return self._seen(observation, 0.0, False, info)

    def step(self, seed: int, action: Any) -> Seen:
        self.seed(seed)
        theirs = self.actions.own(action)
        try:
            result = self.env.step(copy.copy(theirs))
        except Exception as error:
            error.add_note(f"It was raised in the simulator's step, with action {theirs}.")
            raise
        parts = "observation", "reward", "terminated", "truncated", "info"
        observation, reward, terminated, truncated, info = _checked(result, "step", *parts)
        return self._seen(observation, reward, terminated or (truncated and self.heeds_truncation), info)

    def legal(self, mask: Any) -> Any:
        """The simulator's mask, with a flag for each of the stack's own actions."""
        mask = self.actions.flags_of(mask)
        if np.shape(mask) != (self.flags,):
            raise ValueError(
                f"The action mask has shape {np.shape(mask)}. Give one flag for each of the "
                f"{self.flags} actions."
            )
        return mask if self.places is None else np.append(mask, True)[self.places]

    def _seen(self, observation: Any, reward: Any, done: Any, info: dict[str, Any]) -> Seen:
        if self.mask_owner is None or done:
            mask = _masks.given(observation, info, None if self.actions.parts else self.flags)
        else:
            mask = self.layers[self.mask_owner].action_masks()
        if (mask := mask if self.actions.has_choices else None) is not None:
            mask = self.legal(mask)
            done = done or not (self.stock or all(map(np.any, np.split(np.asarray(mask), self.actions.cuts))))
        if not self.stock:  # the simulator may write the next step into the same buffers
            observation, mask = copy.deepcopy(observation), copy.copy(mask)
        return Seen(observation, float(np.asarray(reward).item()), bool(done), mask, _costs(info))

    def random_action(self, rng: np.random.Generator, mask: Any, steady: bool = False) -> Any:
        return self.actions.random(rng, mask, steady)

    def attributes(self, left_too: bool = False) -> Iterator[tuple[Field, Any]]:
        """Those that may hold state."""
        for which, layer in enumerate(self.layers):
            for name, value in vars(layer).items():
                apart = isinstance(value, (gymnasium.Space, gymnasium.Env, *_generators.GENERATORS))
                emulator = value is not None and value is self.emulator
                left = self.left and not left_too and self.describe((which, name)) in self.left
                if not (apart or emulator or left or name in _NOT_STATE or name == "_np_random"):
                    yield (which, name), value

    def fingerprints(self, skip: Any = ()) -> dict[Field, Any]:
        return {
            field: fingerprint(value, luck=False) for field, value in self.attributes() if field not in skip
        }

    def describe(self, field: Field) -> str:
        return f"{field[1]!r} of {type(self.layers[field[0]]).__name__}"


def new_seed(rng: np.random.Generator) -> int:
    return int.from_bytes(rng.bytes(16), "little")
