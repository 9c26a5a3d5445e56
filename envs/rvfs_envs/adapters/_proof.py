"""Holding an adapter to the user's own Gymnasium object: the same episodes must give the same steps."""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from rvfs_envs.adapters._layers import REMEDY, Layers, Seen, new_seed
from rvfs_envs.adapters._snapshot import fingerprint

if TYPE_CHECKING:
    from rvfs_envs.adapters._host import HostSimulator, Outcome

_EPISODES, _MOST_EPISODES, _STEPS, _LONGEST = 3, 30, 400, 1000
_REPLAYS = 100


class Move(NamedTuple):
    """One call on the user's own object."""

    seed: int
    action: int | None  # None for a reset
    last: bool  # of the horizon, where a time limit that the adapter leaves out may end the episode
    seen: Seen
    attributes: dict[str, Any]  # fingerprints, by description


def _attributes(stack: Layers) -> dict[str, Any]:
    return {stack.describe(field): mark for field, mark in stack.fingerprints().items()}


def record(own: Layers, horizon: int, tell: bool) -> list[Move]:
    """Whole episodes, one after another, with no copy or restore. The first keeps to one action."""
    rng, moves = np.random.default_rng(2), list[Move]()
    for episode in range(_MOST_EPISODES):
        seen = own.reset(seed := new_seed(rng), tell)
        moves.append(Move(seed, None, False, seen, _attributes(own)))
        for layer in range(min(horizon, _LONGEST if episode < 2 else _STEPS // 4)):
            steady = not episode and (seen.mask is None or seen.mask[-1])
            action = len(own.actions) - 1 if steady else own.random_action(rng, seen.mask)
            seen = own.step(seed := new_seed(rng), action)
            moves.append(Move(seed, action, layer + 1 == horizon, seen, _attributes(own)))
            if seen.done:
                break
        if episode + 1 >= _EPISODES and len(moves) >= _STEPS:
            break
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


def compare(simulator: "HostSimulator", moves: list[Move]) -> None:
    """Make the same moves from snapshots. An attribute that differs is blamed only once a result does."""
    suspects: dict[str, bool] = {}  # whether it differed straight after a reset
    for move in moves:
        if move.action is None:
            now, layer = simulator.start(move.seed), 0
        else:
            now, layer = simulator.step([move.seed], [now.snapshot], [move.action])[0], layer + 1
        ours = _attributes(simulator.stack)
        differing = [name for name, mark in ours.items() if move.attributes.get(name, mark) != mark]
        suspects = {name: suspects.get(name, move.action is None) for name in differing}
        if (difference := _difference(move.seen, now.seen, move.last)) is None:
            continue
        if lasting := [name for name, at_reset in suspects.items() if at_reset]:
            cause = (
                f"The attribute {lasting[0]} carries over from one episode to the next, as in a wrapper that "
                "learns as it runs. Freeze it or take it out: the learner scales its inputs itself."
            )
        else:
            names = ", ".join(type(layer).__name__ for layer in simulator.stack.layers)
            where = f"the attribute {next(iter(suspects))}" if suspects else f"some state outside {names}"
            cause = f"A snapshot does not keep {where}. {REMEDY}"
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
        raise ValueError(
            f"{simulator.name} gave different results from the same snapshot and seed, so it has state or "
            f"randomness outside its attributes (np.random or the random module, say). {REMEDY}"
        )


def check_generators(stack: Layers, name: str, tell: bool) -> None:
    """A generator that `reset` always seeds alike is part of the state, and must not be drawn afresh."""

    def marks() -> dict[str, Any]:
        found = {stack.describe(field): fingerprint(x) for field, x in stack.generators()}
        return found | {"'np_random'": fingerprint(stack.layers[-1].np_random)}

    rng, after = np.random.default_rng(3), []
    for _ in range(2):
        now = stack.reset(new_seed(rng), tell)
        after.append(marks())
    fixed = [which for which, mark in after[0].items() if after[1].get(which) == mark]
    for _ in range(_REPLAYS if fixed else 0):
        stack.seed(seed := new_seed(rng))
        before, now = marks(), stack.step(seed, stack.random_action(rng, now.mask))
        for which in (which for which in fixed if marks()[which] != before[which]):
            raise ValueError(
                f"{name} seeds the generator {which} alike in every reset, so all its episodes draw the same "
                "numbers, which its adapter would not. Seed it from reset's own seed, or only once."
            )
        now = stack.reset(new_seed(rng), tell) if now.done else now
