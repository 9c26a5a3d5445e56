"""A Gymnasium environment as a pure function of a seed, a snapshot and an action. NumPy only."""

import copy
import threading
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker, TimeLimit

from rvfs_envs.adapters import _snapshot
from rvfs_envs.adapters._snapshot import Field, Snapshots

MAX_SNAPSHOT_BYTES = 2**20
_SMALL_BYTES = 1024
_PROBE_STEPS, _PROBE_EPISODES, _REPLAYS = 400, 40, 100
_NOT_STATE = {"env", "spec", "metadata", "render_mode", "_cached_spec", "_saved_kwargs", "_np_random_seed"}
_STOCK = ("gymnasium.envs.toy_text.", "gymnasium.envs.classic_control.")
_REMEDY = (
    "Keep what changes in attributes that hold numbers, strings, arrays or plain containers of them, "
    "and draw all randomness from self.np_random."
)


class Outcome(NamedTuple):
    snapshot: bytes
    observation: Any
    reward: float
    done: bool
    mask: Any  # None where the simulator gives none


def time_limit(env: gymnasium.Env) -> int | None:
    return min((e._max_episode_steps for e in _layers(env) if isinstance(e, TimeLimit)), default=None)


def _layers(env: Any) -> list[Any]:
    return [env, *_layers(env.env)] if isinstance(env, gymnasium.Wrapper) else [env]


class HostSimulator:
    """Works on a private copy of the environment, without the wrappers that only keep count."""

    def __init__(self, env: gymnasium.Env, name: str, horizon: int, capacity: int | None) -> None:
        try:
            layers = _layers(copy.deepcopy(env))
        except Exception as error:
            raise ValueError(f"{name} cannot be copied ({error}). {_REMEDY}") from error
        self._layers = [
            e for e in layers if not isinstance(e, TimeLimit | OrderEnforcing | PassiveEnvChecker)
        ]
        for outer, inner in zip(self._layers, self._layers[1:], strict=False):
            outer.env = inner
        self.env, self.name = self._layers[0], name
        self.stock = type(self.env).__module__.startswith(_STOCK)
        self._lock = threading.Lock()
        self._first_action = int(self.env.action_space.start)
        self._generator = self.env.unwrapped.np_random
        if not isinstance(self._generator.bit_generator, np.random.PCG64):
            self._generator = np.random.Generator(np.random.PCG64(0))
        self._words = {"state": 0, "inc": 0xDA3E39CB94B95BDB5851F42D4C957F2D}
        self._rng_state = {"bit_generator": "PCG64", "state": self._words, "has_uint32": 0, "uinteger": 0}

        fields, room = self._discover(horizon)
        self.capacity = room if capacity is None else capacity
        if self.capacity > MAX_SNAPSHOT_BYTES:
            raise ValueError(
                f"A snapshot of {name} needs {self.capacity:,} bytes, past the limit of "
                f"{MAX_SNAPSHOT_BYTES:,}. Keep less in the attributes that change."
            )
        self._snapshots, self._fields = Snapshots(self._layers, fields), set(fields)
        self._constants = self._fingerprints(self._fields)
        self._origin = self._snapshots.save()
        self.example = self.reset([1])[0]
        self._check_replay(horizon)

    def reset(self, seeds: Sequence[int]) -> list[Outcome]:
        with self._lock:
            outcomes = []
            for seed in seeds:
                self._snapshots.restore(self._origin)
                self._seed(seed)
                observation, info = self.env.reset()
                outcomes.append(self._outcome(observation, 0.0, False, info))
            self._check_constants()
        return outcomes

    def step(self, seeds: Sequence[int], snapshots: Sequence[bytes], actions: Sequence[int]) -> list[Outcome]:
        with self._lock:
            outcomes = []
            for seed, snapshot, action in zip(seeds, snapshots, actions, strict=True):
                self._snapshots.restore(snapshot)
                self._seed(seed)
                observation, reward, terminated, truncated, info = self.env.step(action + self._first_action)
                outcomes.append(self._outcome(observation, reward, terminated or truncated, info))
            self._check_constants()
        return outcomes

    def _seed(self, seed: int) -> None:
        # Overwriting the generator's 128-bit state is several times cheaper than seeding a new one.
        self._words["state"] = seed
        self._generator.bit_generator.state = self._rng_state  # type: ignore[assignment]
        self._layers[-1]._np_random = self._generator

    def _outcome(self, observation: Any, reward: Any, done: Any, info: dict[str, Any]) -> Outcome:
        snapshot, mask = self._snapshots.save(), info.get("action_mask")
        if len(snapshot) > self.capacity:
            raise ValueError(
                f"A snapshot of {self.name} grew to {len(snapshot)} bytes, past its room of {self.capacity}. "
                f"Pass the argument snapshot_bytes={2 * len(snapshot)}, or more."
            )
        if not self.stock:  # the simulator may write the next step into the same buffers
            observation, mask = copy.deepcopy(observation), copy.copy(mask)
        return Outcome(snapshot, observation, float(reward), bool(done), mask)

    def _attributes(self) -> Iterator[tuple[Field, Any]]:
        for which, layer in enumerate(self._layers):
            for name, value in vars(layer).items():
                ours = value is self._generator or name == "_np_random"
                if not (ours or name in _NOT_STATE or isinstance(value, gymnasium.Space)):
                    yield (which, name), value

    def _fingerprints(self, skip: set[Field]) -> dict[Field, Any]:
        return {
            field: _snapshot.fingerprint(value) for field, value in self._attributes() if field not in skip
        }

    def _check_constants(self) -> None:
        if self.stock:
            return
        for (_, name), _ in self._fingerprints(self._fields).items() ^ self._constants.items():
            raise ValueError(
                f"The attribute {name!r} of {self.name} changed, but it is not in the snapshot because it "
                f"never changed in trial episodes. Assign it a fresh copy in reset(). {_REMEDY}"
            )

    def _random_action(self, rng: np.random.Generator, mask: Any) -> int:
        if mask is None or not np.any(mask):
            return int(rng.integers(self.env.action_space.n))
        return int(rng.choice(np.flatnonzero(mask)))

    def _wander(self, horizon: int) -> Iterator[None]:
        """Play seeded random episodes, pausing after each reset and step."""
        rng, steps = np.random.default_rng(0), 0
        for _ in range(_PROBE_EPISODES):
            self._seed(int.from_bytes(rng.bytes(16), "little"))
            _, info = self.env.reset()
            yield
            for _ in range(min(horizon, _PROBE_STEPS // 4)):
                action = self._random_action(rng, info.get("action_mask")) + self._first_action
                _, _, terminated, truncated, info = self.env.step(action)
                steps += 1
                yield
                if terminated or truncated:
                    break
            if steps >= _PROBE_STEPS:
                return

    def _discover(self, horizon: int) -> tuple[list[Field], int]:
        """The attributes to save, and the bytes to set aside for them.

        These are the attributes that random play changes or rebinds. Random play may never pick up
        the key or open the door, so every small attribute of a user's class is saved as well.
        """
        before, objects = self._fingerprints(set()), dict(self._attributes())
        room: dict[Field, int] = {}

        def measure(field: Field, value: Any) -> int:
            size = 2 * len(_snapshot.pack(value)) + 8 * _snapshot.count_items(value)
            return max(size, room.get(field, 0))

        for _ in self._wander(horizon):
            for field, value in self._attributes():
                changed = field in room or _snapshot.fingerprint(value) != before.get(field)
                if changed or value is not objects[field]:
                    try:
                        room[field] = measure(field, value)
                    except (TypeError, ValueError) as error:
                        if changed:
                            raise ValueError(
                                f"The attribute {field[1]!r} of {self.name} changes during an episode and "
                                f"cannot be saved: it holds {error}. {_REMEDY}"
                            ) from error
        if not self.stock:
            for field, value in self._attributes():
                try:
                    if len(_snapshot.pack(value)) <= _SMALL_BYTES:
                        room[field] = measure(field, value)
                except (TypeError, ValueError):
                    continue
        return sorted(room), sum(room.values()) + 16

    def _check_replay(self, horizon: int) -> None:
        """Steps taken again, out of order, must repeat: else some state or randomness escapes us."""
        rng, now, age, record = np.random.default_rng(1), self.example, 0, []
        for _ in range(_REPLAYS):
            seed = int.from_bytes(rng.bytes(16), "little")
            if now.done or age == horizon:
                now, age = self.reset([seed])[0], 0
            inputs = [seed], [now.snapshot], [self._random_action(rng, now.mask)]
            now, age = self.step(*inputs)[0], age + 1
            record.append((inputs, now))
        pairs = [(self.step(*inputs)[0], outcome) for inputs, outcome in reversed(record)]
        pairs += [(self.reset([1])[0], self.example) for _ in range(10)]
        if any(_snapshot.fingerprint(again) != _snapshot.fingerprint(first) for again, first in pairs):
            raise ValueError(
                f"{self.name} gave different results from the same snapshot and seed, so it has state or "
                f"randomness outside its attributes (np.random or the random module, say). {_REMEDY}"
            )
