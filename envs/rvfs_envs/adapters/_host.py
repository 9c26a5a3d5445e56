"""A Gymnasium environment as a pure function of a seed, a snapshot and an action. NumPy only."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium import wrappers

from rvfs_envs.adapters import (
    _ale,
    _carry,
    _copies,
    _discovery,
    _dm_control,
    _generators,
    _masks,
    _mujoco,
    _proof,
)
from rvfs_envs.adapters._description import Describer
from rvfs_envs.adapters._hooks import Hooks
from rvfs_envs.adapters._layers import REMEDY, Layers, Seen, layers_of
from rvfs_envs.adapters._snapshot import Field, fingerprint
from rvfs_envs.adapters._spaces import Space

MAX_SNAPSHOT_BYTES = 2**20

_DIRECTLY = "Give its functions to rvfs directly, as init, step and observe, which is far faster."
_BOOKKEEPERS = (wrappers.OrderEnforcing, wrappers.PassiveEnvChecker, wrappers.RecordEpisodeStatistics)
_RECORDERS = (wrappers.RecordVideo, wrappers.HumanRendering, wrappers.RenderCollection)


class Outcome(NamedTuple):
    snapshot: bytes
    seen: Seen


class _Trial(NamedTuple):
    """What the user's own object did."""

    moves: list[_proof.Move]
    linked: dict[Field, Field]  # views, and the arrays that they share
    returns: np.ndarray | None  # of episodes in a row, if a helper carries something over
    carrier: str
    counter: str | None  # an attribute that counts from one episode to the next


def time_limit(env: gymnasium.Env, outermost: bool = False) -> tuple[int | None, str]:
    """The least limit of all, or of those that no wrapper may overrule; and the argument that sets it."""
    layers = every = layers_of(env)
    if outermost:
        layers = list(itertools.takewhile(lambda e: type(e) in (wrappers.TimeLimit, *_BOOKKEEPERS), layers))
    limits = [
        (e._max_episode_steps, "max_episode_steps") for e in layers if isinstance(e, wrappers.TimeLimit)
    ]
    # MiniGrid keeps its own limit, which BabyAI's levels choose anew in each reset.
    bases, steps = {cls.__name__ for cls in type(every[-1]).__mro__}, getattr(every[-1], "max_steps", 0)
    if "MiniGridEnv" in bases and steps and getattr(every[-1], "fixed_max_steps", True):
        limits.append((steps, "max_steps"))
    return min(limits, default=(None, ""))


def _needed(layers: list[Any]) -> list[Any]:
    """Without the wrappers that only keep count. The horizon stands for a time limit that no other sees."""
    kept = [layer for layer in layers if type(layer) not in _BOOKKEEPERS]
    while type(kept[0]) is wrappers.TimeLimit:
        kept.pop(0)
    for outer, inner in itertools.pairwise(kept):
        outer.env = inner
    return kept


def proven(
    env: gymnasium.Env, name: str, horizon: int, actions: Space, capacity: int | None, hooks: Hooks | None
) -> "HostSimulator":
    """With the caller's hooks, or else MuJoCo's: first the quick ones, and then those that keep more."""

    def build(hooks: Hooks | None) -> HostSimulator:
        try:
            return HostSimulator(env, name, horizon, actions, capacity, hooks)
        except ValueError:
            raise
        except Exception as error:
            said = " ".join([f"{type(error).__name__}: {error}", *getattr(error, "__notes__", ())])
            raise ValueError(f"{name} failed in a trial episode: {said}") from error

    if hooks is None and _dm_control.is_dm_control(env.unwrapped):
        hooks = Hooks(_dm_control.get_state, _dm_control.set_state, built_in=True)
    if hooks is not None or not _mujoco.is_mujoco(env.unwrapped):
        return build(hooks)
    try:
        return build(Hooks(_mujoco.get_state, _mujoco.set_state, built_in=True))
    except ValueError:
        return build(Hooks(_mujoco.get_all, _mujoco.set_all, built_in=True))


class HostSimulator:
    """Works on a private copy of the environment, which must first prove equal to the user's own."""

    def __init__(
        self,
        env: gymnasium.Env,
        name: str,
        horizon: int,
        actions: Space,
        capacity: int | None,
        hooks: Hooks | None,
    ) -> None:
        self.name, theirs = name, layers_of(env)
        for layer in (layer for layer in theirs if isinstance(layer, _RECORDERS)):
            raise ValueError(f"{type(layer).__name__} would draw every simulator step. Leave it out.")
        if any(cls.__name__ == "FunctionalJaxEnv" for cls in type(theirs[-1]).__mro__):
            raise ValueError(f"{name} is written in JAX, and draws from a key that it keeps. {_DIRECTLY}")
        self._emulator = _ale.Emulator(theirs[-1], name) if _ale.is_atari(theirs[-1]) else None
        swaps = {id(theirs[-1].ale): self._emulator} if self._emulator else {}
        alone = [*_generators.shared(theirs).values(), *([theirs[-1].ale] if self._emulator else [])]
        alone += _mujoco.shared(theirs[-1])
        for (which, attribute), error in _copies.uncopyable(theirs, alone).items():
            if hooks is None:
                raise ValueError(f"{name} cannot be copied (its attribute {attribute!r}: {error}). {REMEDY}")
            alone.append(vars(theirs[which])[attribute])
        copies = _copies.clone(theirs, alone, swaps)
        self.stack = Layers(_needed(copies), actions, self._emulator)
        self.env, self.stock, self._hooks = (
            self.stack.env,
            self.stack.stock,
            hooks and hooks._replace(env=copies[-1]),
        )
        self._outside: list[Any] = [x for x in (self._emulator, self._hooks) if x]
        self._shared = list(self.stack.shared.values())
        with _generators.borrowed(self._shared):
            with _copies.borrowed(theirs, alone):
                trial = self._try(theirs, copies, horizon)
            self._prepare(horizon, trial, capacity)
            _proof.check_replay(self, horizon)
            _proof.compare(self, trial.moves, trial.counter)
            if trial.returns is not None:
                ours = _carry.returns(
                    self.stack, horizon, self._tell, lambda i: self._restore(self._origins[i])
                )
                if _carry.differ(trial.returns, ours):
                    raise ValueError(
                        f"{name} returns other amounts than its adapter. {_carry.cause(trial.carrier)}"
                    )

    def _try(self, theirs: list[Any], copies: list[Any], horizon: int) -> _Trial:
        """Play on the user's own object."""
        if self._emulator:
            theirs[-1].ale = self._emulator  # It has been held to the user's own.
        own, stack = Layers(theirs, self.stack.actions, self._emulator), self.stack
        own.seed(0)
        seeded = [fingerprint(x) for x in own.shared.values()]
        own.env.reset()  # It may only now build a generator of its own, or a view.
        draws = seeded != [fingerprint(x) for x in own.shared.values()]
        own.find_helpers()
        if self._hooks:
            left: Any = _copies.uncopyable(theirs, [*own.shared.values(), self._emulator])
            inner = theirs[-1]
            physics = (
                _dm_control.ATTRIBUTES if _dm_control.is_dm_control(inner) else _mujoco.attributes(inner)
            )
            left = [*left, *((len(theirs) - 1, name) for name in physics)]
            own.left = stack.left = set(map(own.describe, left))
        self._tell = draws or bool(own.generators())
        if len(stack.layers) > 1 and stack.actions.listed and not self._emulator:
            _masks.locate(stack, self._tell)
            own.places, own.flags = stack.places, stack.flags
        places = {i: stack.layers.index(x) for i, x in enumerate(copies) if x in stack.layers}
        views = _discovery.views(own).items()
        linked = {(places[which], name): other for (which, name), other in views if which in places}
        moves = _proof.record(own, horizon, self._tell)
        self.outlasts_horizon = any(move.last and not move.seen.done for move in moves)
        self.observations = [move.seen.observation for move in moves[:: len(moves) // 200 + 1]]
        self.cost_names = sorted({name for move in moves for name in move.seen.costs})
        _proof.check_generators(own, self.name, self._tell)
        fields, counters = (set(), {}) if self.stock else _carry.lasting(own, horizon, self._tell)
        fields = {field for field in fields if field[0] in places and own.describe(field) not in own.left}
        counters = {place: step for place, step in counters.items() if place[:2] in fields}
        carriers = [own.describe(field) for field in _proof.helpers_of(own).values() if field in fields]
        returns = _carry.own_returns(own, horizon, self._tell, counters) if carriers else None
        moves += _proof.record_later(own, horizon, self._tell, counters) if fields else []
        return _Trial(
            moves, linked, returns, " or ".join(carriers), next((own.describe(x[:2]) for x in counters), None)
        )

    def _prepare(self, horizon: int, trial: _Trial, capacity: int | None) -> None:
        """Find what a snapshot must hold, and the room for it."""
        stack, tell, hooked = self.stack, self._tell, self._hooks is not None
        self._snapshots, self._fields, room = _discovery.discover(stack, horizon, tell, trial.linked, hooked)
        room += 2 * len(self._emulator.origin) if self._emulator else 0
        room += 2 * len(self._outside[-1].save()) + 256 if hooked else 0
        largest, longest = (
            (0, 0) if self.stock else _discovery.growth(stack, horizon, tell, self._bytes, MAX_SNAPSHOT_BYTES)
        )
        self._ample = 3 * longest // 2
        room = room if largest <= room else max(min(3 * largest // 2, MAX_SNAPSHOT_BYTES), largest)
        self.capacity = room if capacity is None else capacity
        if self.capacity > MAX_SNAPSHOT_BYTES:
            raise ValueError(
                f"A snapshot of {self.name} needs {self.capacity:,} bytes, past the limit of "
                f"{MAX_SNAPSHOT_BYTES:,}. Keep less in the attributes that change, or shorten the horizon."
            )
        self._constants = stack.fingerprints(self._fields)
        # What a helper carries over, such as a half-used bag of pieces, is as one of many episodes left it.
        self._origins = [self._bytes()]
        for seed in range(1, _carry.EPISODES if trial.carrier else 1):
            _carry.episode(stack, 1000 + seed, tell, horizon)
            self._origins.append(self._bytes())
        self.example = self.start(1)
        self._describer = Describer(self._values())
        drawn = fingerprint(stack.generator)
        stack.seed(1)
        self._one_start = not tell and drawn == fingerprint(stack.generator)

    def known_cause(self) -> str | None:
        """Why this kind of simulator would fail its proof."""
        if self._emulator and len(self.stack.layers) == 1:
            return _ale.CANNOT_RESTORE
        if self._hooks and not self._hooks.built_in:
            return "Its get_state and set_state may leave some state out. Have them cover all that changes."
        for field, value in self.stack.attributes():
            if type(value).__module__.partition(".")[0] in ("jax", "jaxlib"):
                return f"It keeps a JAX key or state in {self.stack.describe(field)}. {_DIRECTLY}"
        return None

    def lift_time_limit(self) -> None:
        for layer in (layer for layer in self.stack.layers if isinstance(layer, wrappers.Autoreset)):
            raise ValueError(
                f"{type(layer).__name__} would restart {self.name} at its time limit. Leave it out."
            )
        if _dm_control.is_dm_control(self.stack.layers[-1]):
            _dm_control.lift_time_limit(self.stack.layers[-1])
        self.stack.heeds_truncation = False

    def start(self, seed: int, helpers: Mapping[str, Any] | None = None) -> Outcome:
        """`helpers` are attributes that the simulator is to have before its reset."""
        self._restore(self._origins[seed % len(self._origins)])
        vars(self.stack.layers[-1]).update(helpers or {})
        seen = self.stack.reset(seed, self._tell)
        return Outcome(self._save(), seen)

    def reset(self, seeds: Sequence[int]) -> list[Outcome]:
        if self._one_start:  # It draws nothing, and an emulator's takes milliseconds.
            return [self.example] * len(seeds)
        with _generators.borrowed(self._shared):
            outcomes = [self.start(seed) for seed in seeds]
            self._check_constants()
        return outcomes

    def step(self, seeds: Sequence[int], snapshots: Sequence[bytes], actions: Any) -> list[Outcome]:
        with _generators.borrowed(self._shared):
            outcomes = []
            for seed, snapshot, action in zip(seeds, snapshots, actions, strict=True):
                self._restore(snapshot)
                seen = self.stack.step(seed, action)
                outcomes.append(Outcome(self._save(), seen))
            self._check_constants()
        return outcomes

    def describe(self, snapshots: Sequence[bytes]) -> list[tuple[np.ndarray, np.ndarray]]:
        with _generators.borrowed(self._shared):
            descriptions = []
            for snapshot in snapshots:
                self._restore(snapshot)
                descriptions.append(self._describer(self._values()))
        return descriptions

    def _values(self) -> list[Any]:
        outside = [x.get_state(x.env) if isinstance(x, Hooks) else x.getRAM() for x in self._outside]
        return [*self._snapshots.values(), *outside]

    def _bytes(self) -> bytes:
        snapshot = self._snapshots.save()
        for part in self._outside:
            snapshot = len(snapshot).to_bytes(4, "little") + snapshot + part.save()
        return snapshot

    def _save(self) -> bytes:
        if len(snapshot := self._bytes()) > self.capacity:
            ample = min(
                self._ample if self._ample > len(snapshot) else 16 * len(snapshot), MAX_SNAPSHOT_BYTES
            )
            raise ValueError(
                f"A snapshot of {self.name} grew to {len(snapshot)} bytes, past its room of {self.capacity}. "
                + (
                    f"Pass the argument snapshot_bytes={ample}, or more."
                    if ample > len(snapshot)
                    else "That is the limit: keep less in the attributes that change."
                )
            )
        return snapshot

    def _restore(self, snapshot: bytes) -> None:
        parts = []
        for part in reversed(self._outside):
            end = 4 + int.from_bytes(snapshot[:4], "little")
            parts.append((part, snapshot[end:]))
            snapshot = snapshot[4:end]
        self._snapshots.restore(snapshot)
        for part, data in parts:
            part.restore(data)

    def _check_constants(self) -> None:
        if self.stock:
            return
        for field, _ in self.stack.fingerprints(self._fields).items() ^ self._constants.items():
            raise ValueError(
                f"The attribute {self.stack.describe(field)} changed, but it is not in the snapshot because "
                f"it never changed in trial episodes. Assign it a fresh copy in reset(). {REMEDY}"
            )
