"""What a simulator carries from one episode to the next. An adapter starts every episode alike."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from rvfs_envs.adapters._layers import Layers, new_seed
from rvfs_envs.adapters._snapshot import Field

_EPISODES, _STEPS = 200, 50

_ERRORS, _SHARE = 4, 0.05
"""Returns differ if their means do by this many standard errors, and by this share of their range."""


def cause(attribute: str) -> str:
    return (
        f"The attribute {attribute} carries over from one episode to the next, as in a curriculum or a "
        "wrapper that learns as it runs. Freeze it, draw it in reset() or take it out: the learner scales "
        "its inputs itself."
    )


def _episode(stack: Layers, seed: int, tell: bool, steps: int) -> float:
    """The return of random play, or for an odd seed of one action wherever it is legal."""
    rng = np.random.default_rng(seed)
    now, total, steady = stack.reset(new_seed(rng), tell), 0.0, len(stack.actions) - 1
    for _ in range(steps):
        keeps = seed % 2 and (now.mask is None or now.mask[steady])
        now = stack.step(new_seed(rng), steady if keeps else stack.random_action(rng, now.mask))
        total += now.reward
        if now.done:
            break
    return total


def lasting(own: Layers, horizon: int, tell: bool) -> dict[Field, float]:
    """The attributes that differ after resets on one seed, with their growth in an episode if they count."""
    marks, numbers = [], []
    for seed in range(4):
        own.reset(1 << 96, tell)
        marks.append(own.fingerprints())
        numbers.append({f: x for f, x in own.attributes() if isinstance(x, int | float | np.number)})
        _episode(own, seed, tell, min(horizon, _STEPS))
    found = {}
    for field in (f for f in marks[-1] if any(mark.get(f) != marks[-1][f] for mark in marks)):
        values: Any = [x.get(field, np.nan) for x in numbers]
        counts = (np.diff(values) > 0).all() or (np.diff(values) < 0).all()
        found[field] = values[-1] - values[-2] if counts else 0
    return found


def age(own: Layers, growth: dict[Field, float]) -> Iterator[None]:
    """Pause before each of many more episodes. The last ones find every counter far ahead."""
    yield from [None] * _EPISODES
    for jump in (7 * 10**power // 9 for power in range(3, 8) for _ in range(3) if any(growth.values())):
        for (which, name), rate in growth.items():
            if rate:
                vars(own.layers[which])[name] += jump * rate
        yield


def returns(stack: Layers, horizon: int, tell: bool, before: Callable[[], None] = lambda: None) -> np.ndarray:
    """Of many short episodes, with `before` called ahead of each."""
    found = []
    for seed in range(_EPISODES):
        before()
        found.append(_episode(stack, seed, tell, min(horizon, _STEPS)))
    return np.array(found)


def differ(theirs: np.ndarray, ours: np.ndarray) -> bool:
    """Under either kind of play."""
    gaps, span = (theirs - ours).reshape(-1, 2), np.ptp([theirs, ours])
    least = np.maximum(_ERRORS * gaps.std(0) / np.sqrt(len(gaps)), _SHARE * span)
    return bool((np.abs(gaps.mean(0)) > least).any())
