"""A Gymnasium environment as a pure function of a seed, a snapshot and an action. NumPy only."""

import itertools
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium import wrappers

from rvfs_envs.adapters import _ale, _copies, _discovery, _proof
from rvfs_envs.adapters._description import Describer
from rvfs_envs.adapters._layers import REMEDY, Layers, Seen, layers_of
from rvfs_envs.adapters._snapshot import fingerprint

MAX_SNAPSHOT_BYTES = 2**20

_BOOKKEEPERS = (wrappers.OrderEnforcing, wrappers.PassiveEnvChecker, wrappers.RecordEpisodeStatistics)
_RECORDERS = (wrappers.RecordVideo, wrappers.HumanRendering, wrappers.RenderCollection)


class Outcome(NamedTuple):
    snapshot: bytes
    seen: Seen


def time_limit(env: gymnasium.Env, outermost: bool = False) -> int | None:
    """The least limit of all, or of those that no other wrapper sees."""
    layers = layers_of(env)
    if outermost:
        layers = list(itertools.takewhile(lambda e: type(e) in (wrappers.TimeLimit, *_BOOKKEEPERS), layers))
    return min((e._max_episode_steps for e in layers if isinstance(e, wrappers.TimeLimit)), default=None)


def _needed(layers: list[Any]) -> list[Any]:
    """Without the wrappers that only keep count. The horizon stands for a time limit that no other sees."""
    kept = [layer for layer in layers if type(layer) not in _BOOKKEEPERS]
    while type(kept[0]) is wrappers.TimeLimit:
        kept.pop(0)
    for outer, inner in itertools.pairwise(kept):
        outer.env = inner
    return kept


class HostSimulator:
    """Works on a private copy of the environment, which must first prove equal to the user's own."""

    def __init__(
        self, env: gymnasium.Env, name: str, horizon: int, actions: Sequence[Any], capacity: int | None
    ) -> None:
        self.name, self._lock, theirs = name, threading.Lock(), layers_of(env)
        for layer in (layer for layer in theirs if isinstance(layer, _RECORDERS)):
            raise ValueError(f"{type(layer).__name__} would draw every simulator step. Leave it out.")
        self._emulator = _ale.Emulator(theirs[-1]) if _ale.is_atari(theirs[-1]) else None
        swaps = {id(theirs[-1].ale): self._emulator} if self._emulator else {}
        try:
            copies = _copies.clone(theirs, swaps)
        except TypeError as error:
            raise ValueError(f"{name} cannot be copied ({error}). {REMEDY}") from error
        self.stack = Layers(_needed(copies), actions, self._emulator)
        self.env, self.stock = self.stack.env, self.stack.stock

        with _copies.borrowed(theirs, [theirs[-1].ale] if self._emulator else []):
            if self._emulator:
                theirs[-1].ale = self._emulator
            own = Layers(theirs, actions, self._emulator)
            own.reset(0, tell=False)  # It may only now build a generator of its own, or a view.
            self._tell = own.seed(0)
            places = {i: self.stack.layers.index(x) for i, x in enumerate(copies) if x in self.stack.layers}
            views = _discovery.views(own).items()
            linked = {(places[which], name): other for (which, name), other in views if which in places}
            moves = _proof.record(own, horizon, self._tell)
            self.outlasts_horizon = any(move.last and not move.seen.done for move in moves)
            _proof.check_generators(own, name, self._tell)

        self._snapshots, self._fields, room = _discovery.discover(self.stack, horizon, self._tell, linked)
        room += 2 * len(self._emulator.origin) if self._emulator else 0
        self.capacity = room if capacity is None else capacity
        if self.capacity > MAX_SNAPSHOT_BYTES:
            raise ValueError(
                f"A snapshot of {name} needs {self.capacity:,} bytes, past the limit of "
                f"{MAX_SNAPSHOT_BYTES:,}. Keep less in the attributes that change."
            )
        self._constants = self.stack.fingerprints(self._fields)
        self._origin = self._save()
        self.example = self.start(1)
        self._describer = Describer(self._values())
        drawn = fingerprint(self.stack.generator)
        self.stack.seed(1)
        self._one_start = not self._tell and drawn == fingerprint(self.stack.generator)
        _proof.check_replay(self, horizon)
        _proof.compare(self, moves)

    def start(self, seed: int) -> Outcome:
        self._restore(self._origin)
        seen = self.stack.reset(seed, self._tell)
        return Outcome(self._save(), seen)

    def reset(self, seeds: Sequence[int]) -> list[Outcome]:
        if self._one_start:  # It draws nothing, and an emulator's takes milliseconds.
            return [self.example] * len(seeds)
        with self._lock:
            outcomes = [self.start(seed) for seed in seeds]
            self._check_constants()
        return outcomes

    def step(self, seeds: Sequence[int], snapshots: Sequence[bytes], actions: Sequence[int]) -> list[Outcome]:
        with self._lock:
            outcomes = []
            for seed, snapshot, action in zip(seeds, snapshots, actions, strict=True):
                self._restore(snapshot)
                seen = self.stack.step(seed, action)
                outcomes.append(Outcome(self._save(), seen))
            self._check_constants()
        return outcomes

    def describe(self, snapshots: Sequence[bytes]) -> list[tuple[np.ndarray, np.ndarray]]:
        with self._lock:
            descriptions = []
            for snapshot in snapshots:
                self._restore(snapshot)
                descriptions.append(self._describer(self._values()))
        return descriptions

    def _values(self) -> list[Any]:
        return [*self._snapshots.values(), *([self._emulator.getRAM()] if self._emulator else [])]

    def _save(self) -> bytes:
        snapshot = self._snapshots.save()
        if self._emulator:
            snapshot = len(snapshot).to_bytes(4, "little") + snapshot + self._emulator.save()
        if len(snapshot) > self.capacity:
            raise ValueError(
                f"A snapshot of {self.name} grew to {len(snapshot)} bytes, past its room of {self.capacity}. "
                f"Pass the argument snapshot_bytes={2 * len(snapshot)}, or more."
            )
        return snapshot

    def _restore(self, snapshot: bytes) -> None:
        if self._emulator:
            end = 4 + int.from_bytes(snapshot[:4], "little")
            self._emulator.restore(snapshot[end:])
            snapshot = snapshot[4:end]
        self._snapshots.restore(snapshot)

    def _check_constants(self) -> None:
        if self.stock:
            return
        for field, _ in self.stack.fingerprints(self._fields).items() ^ self._constants.items():
            raise ValueError(
                f"The attribute {self.stack.describe(field)} changed, but it is not in the snapshot because "
                f"it never changed in trial episodes. Assign it a fresh copy in reset(). {REMEDY}"
            )
