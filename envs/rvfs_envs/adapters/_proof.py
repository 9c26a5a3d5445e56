"""Holding an adapter to the user's own Gymnasium object: the same episodes must give the same steps."""

import collections
import contextlib
import copy
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from rvfs_envs.adapters import _carry, _copies
from rvfs_envs.adapters._layers import REMEDY, Layers, Seen, new_seed
from rvfs_envs.adapters._snapshot import Field, fingerprint

if TYPE_CHECKING:
    from rvfs_envs.adapters._host import HostSimulator, Outcome

_EPISODES, _MOST_EPISODES, _STEPS, _LONGEST = 3, 30, 400, 1000
_REPLAYS, _LATER_EPISODES = 100, 200


class Move(NamedTuple):
    """One call on the user's own object."""

    seed: int
    action: Any  # None for a reset
    last: bool  # of the horizon, where a time limit that the adapter leaves out may end the episode
    seen: Seen
    attributes: dict[str, Any]  # fingerprints, by description
    helpers: dict[
        str, Any
    ]  # for a reset, copies of the attributes with a generator inside, from just before it


def _attributes(stack: Layers) -> dict[str, Any]:
    return {stack.describe(field): mark for field, mark in stack.fingerprints().items()}


def helpers_of(stack: Layers) -> dict[str, Field]:
    """Those of the innermost layer. Such a helper may carry its sampler's memory into the next episode."""
    last = len(stack.layers) - 1
    return {field[1]: field for field, _ in stack.attributes() if field[0] == last and field in stack.helpers}


def _episode(
    own: Layers, rng: np.random.Generator, horizon: int, tell: bool, steps: int, steady: bool
) -> list[Move]:
    held, live = (
        vars(own.layers[-1]),
        (*own.layers, own.generator, *own.shared.values(), *own.held().values()),
    )
    memo = _copies.memo_of(live) if (names := helpers_of(own)) else {}
    helpers = {name: copy.deepcopy(held[name], memo) for name in names}
    seen = own.reset(seed := new_seed(rng), tell)
    moves = [Move(seed, None, False, seen, _attributes(own), helpers)]
    for layer in range(0 if seen.done else min(horizon, steps)):
        action = own.random_action(rng, seen.mask, steady)
        seen = own.step(seed := new_seed(rng), action)
        moves.append(Move(seed, action, layer + 1 == horizon, seen, _attributes(own), {}))
        if seen.done:
            break
    return moves


def record(own: Layers, horizon: int, tell: bool) -> list[Move]:
    """Whole episodes, one after another, with no copy or restore. The first keeps to one action."""
    rng, moves = np.random.default_rng(2), list[Move]()
    for episode in range(_MOST_EPISODES):
        moves += _episode(own, rng, horizon, tell, _LONGEST if episode < 2 else _STEPS // 4, not episode)
        if episode + 1 >= _EPISODES and len(moves) >= _STEPS:
            break
    return moves


def record_later(own: Layers, horizon: int, tell: bool, counters: dict[_carry.Place, Any]) -> list[Move]:
    """Episodes of a simulator that grows older, in case what it carries over matters only then."""
    rng, moves = np.random.default_rng(6), list[Move]()
    for episode in range(_LATER_EPISODES):
        moves += _episode(own, rng, horizon, tell, 2 if (episode + 1) % 20 else _STEPS // 4, False)
    # A counter that was moved on may index a log that was not.
    with contextlib.suppress(LookupError, OverflowError), _carry.ageing(own, counters) as age:
        for turn in _carry.turns(counters):
            age(turn)
            moves += _episode(own, rng, horizon, tell, _STEPS if turn % 3 == 2 else 20, bool(turn % 2))
    return moves


def _difference(theirs: Seen, ours: Seen, last: bool) -> str | None:
    if not np.array_equal(theirs.reward, ours.reward, equal_nan=True):
        return f"pays {theirs.reward:g} where its adapter pays {ours.reward:g}"
    if theirs.done != ours.done and not last:
        return "ends where its adapter does not" if theirs.done else "goes on where its adapter ends"
    if fingerprint(theirs.observation) != fingerprint(ours.observation):
        return "gives another observation than its adapter"
    if not (theirs.done or ours.done or np.array_equal(theirs.mask, ours.mask)):
        return "gives another action mask than its adapter"
    return None


def compare(simulator: "HostSimulator", moves: list[Move], counter: str | None) -> None:
    """Make the same moves from snapshots. An attribute that differs is blamed only once a result does.

    `counter` is blamed if none differs: one of the class, which the copy shares.
    """
    suspects: dict[str, bool] = {}  # whether it differed straight after a reset
    counts = collections.Counter[str]()
    for move in moves:
        if move.action is None:
            now, layer = simulator.start(move.seed, move.helpers), 0
        else:
            now, layer = simulator.step([move.seed], [now.snapshot], [move.action])[0], layer + 1
        ours = _attributes(simulator.stack)
        differing = [name for name, mark in ours.items() if move.attributes.get(name, mark) != mark]
        suspects = {name: suspects.get(name, move.action is None) for name in differing}
        counts.update(differing)
        if (difference := _difference(move.seen, now.seen, move.last)) is None:
            continue
        if lasting := [name for name, at_reset in suspects.items() if at_reset]:
            # What carries over is the first to differ, and for the longest.
            cause = _carry.cause(max(lasting, key=counts.__getitem__))
        elif counter and not suspects:
            cause = _carry.cause(counter)
        else:
            names = ", ".join(type(layer).__name__ for layer in simulator.stack.layers)
            where = f"the attribute {next(iter(suspects))}" if suspects else f"some state outside {names}"
            cause = f"A snapshot does not keep {where}. {REMEDY}"
        cause = simulator.known_cause() or cause
        raise ValueError(f"After {layer} steps of an episode, {simulator.name} {difference}. {cause}")


def check_replay(simulator: "HostSimulator", horizon: int) -> None:
    """Steps taken again, out of order, must repeat: else some state or randomness escapes the snapshot."""
    rng, now, age, made = np.random.default_rng(1), simulator.example, 0, []
    for _ in range(_REPLAYS):
        seed = new_seed(rng)
        if now.seen.done or age == horizon:
            now, age = simulator.start(seed), 0
        inputs = [seed], [now.snapshot], [simulator.stack.random_action(rng, now.seen.mask)]
        now, age = simulator.step(*inputs)[0], age + 1
        made.append((inputs, now))
    pairs: list[tuple[Outcome, Outcome]] = [(simulator.step(*x)[0], first) for x, first in reversed(made)]
    pairs += [(simulator.start(1), simulator.example) for _ in range(10)]
    if any(_difference(first.seen, again.seen, False) for again, first in pairs):
        cause = simulator.known_cause() or (
            "It has state or randomness that its copy does not reach: a global, the clock, a generator that "
            f"it builds with no seed, or a lambda that refers to the original object. {REMEDY}"
        )
        raise ValueError(f"{simulator.name} gave different results from the same snapshot and seed. {cause}")


def check_generators(stack: Layers, name: str, tell: bool) -> None:
    """A generator that `reset` always seeds alike is part of the state, and must not be drawn afresh."""

    def marks() -> dict[str, Any]:
        found = {name: fingerprint(x) for name, x in (stack.shared | stack.generators()).items()}
        return found | {"'np_random'": fingerprint(stack.layers[-1].np_random)}

    rng, after = np.random.default_rng(3), []
    for _ in range(2):
        now = stack.reset(new_seed(rng), tell)
        after.append(marks())
    fixed = [which for which, mark in after[0].items() if after[1].get(which) == mark]
    for _ in range(_REPLAYS if fixed else 0):
        stack.seed(seed := new_seed(rng))
        before, now = marks(), stack.step(seed, stack.random_action(rng, now.mask))
        for which in (which for which in fixed if marks().get(which) != before.get(which)):
            raise ValueError(
                f"{name} seeds the generator {which} alike in every reset, so all its episodes draw the same "
                "numbers, which its adapter would not. Seed it from reset's own seed, or only once."
            )
        now = stack.reset(new_seed(rng), tell) if now.done else now
