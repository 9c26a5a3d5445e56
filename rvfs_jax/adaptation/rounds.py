"""Running a round from the host: one call for each pass, with its steps paid for and its faults raised.

These are the passes of `Learner.step`. A long one is cut into a few stretches, so that a signal or a
checkpoint need not wait for its end.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypedDict

import jax
import numpy as np
from jax import Array

from rvfs_jax.adaptation import background, donation, hidden
from rvfs_jax.adaptation.base import Ledger, OutOfStepsError
from rvfs_jax.adaptation.scoring import run_episodes
from rvfs_jax.checks import TooLargeError
from rvfs_jax.kernels.pairs import StepCount
from rvfs_jax.kernels.rollout import Episodes, play
from rvfs_jax.learners.sweep import Learner, State
from rvfs_jax.learners.sweep.learner import Stretch
from rvfs_jax.learners.sweep.state import Findings
from rvfs_jax.protocol import Fault
from rvfs_jax.pytrees import Bundle, PyTree, by_name, concatenate, from_names, nbytes, take
from rvfs_jax.values.base import Traits

_STRETCH_WORK, _MOST_STRETCHES = 1 << 27, 32
"""A stretch reads about this many numbers, which takes a CPU a few seconds, unless that makes too many."""

_HOST_STEP = 1 << 14
"""A step of a simulator on the host counts as this many numbers."""

_SCORING_SHARE, _MOST_EPISODES = 0.1, 1 << 15
"""Scoring takes this share of what the round has cost. Returns that agree may still hide a rare loss."""

_AUDIT_STEPS, _AUDIT_PAIRS, _MOST_AUDITS, _AUDITS_AT_ONCE = 8000, 400, 512, 128
"""An audit draws each pair once more. With fewer pairs than this, a rare outcome would slip through
and draws are cheap, so it is repeated for up to this many steps."""


class Lasting(TypedDict):
    """What one round hands to the next."""

    core: dict[str, Any]  # the core sets' arrays by name, and `depths`
    values: PyTree


class Round(TypedDict):
    """A round under way."""

    phases: list[str]  # those still to come, the present one first
    index: int  # how far the present one has got
    key: Array
    began: int  # the ledger's steps at its start
    arrays: dict[str, Any]  # the learner's state, by name
    fitted: PyTree  # the last round's values
    overflowed: bool  # the test has found a core set or its pool too small
    played: dict[str, Any] | None  # the first batch of scored episodes
    returns: np.ndarray | None
    cut_short: bool  # the steps ran out after the score
    batches: int  # of episodes to test after the first
    audits: int  # how many more times each pair has been drawn


_PASSES: dict[str, Callable[..., tuple[State, Array]]] = {
    "forward": Learner.test,
    "backward": Learner.fit,
    "clone": Learner.clone,
    "verify": Learner.verify,
}


def begin(
    ledger: Ledger, learner: Learner, last: Lasting | None, bounds: tuple[float, float], tests: int | None
) -> Round:
    """A round that starts from the last one's core sets, and tests at least `tests` episodes."""
    like = _like(learner, ledger.key)
    if (fits := nbytes((like.values, like.policy))) > 2 * ledger.memory:
        raise TooLargeError(
            f"The fitted values and policies of {learner.sim.horizon:,} layers need {fits / 2**30:,.3g} GiB, "
            "far past memory. Raise memory (--memory-gib), or pass smaller classes, such as the defaults."
        )
    arrays = {name: np.zeros(x.shape, x.dtype) for name, x in by_name(like).items()}
    arrays["bounds"] = np.array(bounds, np.float32)
    for name, old in last["core"].items() if last else ():
        common = tuple(map(slice, np.minimum(old.shape, arrays[name].shape)))
        arrays[name][common] = old[common]
    shapes = learner.shapes
    batches = ((tests or 1) - 1) // shapes.tested
    return Round(
        phases=["forward", "backward", *["clone"] * (not shapes.direct), "score", "verify"]
        + ["further"] * (batches > 0)
        + ["audit"] * shapes.deterministic,
        index=0,
        key=ledger.next_key(),
        began=ledger.steps,
        arrays=arrays,
        fitted=last and last["values"],
        overflowed=False,
        played=None,
        returns=None,
        cut_short=False,
        batches=batches,
        audits=0,
    )


def _like(learner: Learner, key: Array) -> State:
    return Learner.init.eval_shape(learner, key)  # type: ignore[attr-defined]


def state_of(now: Round, learner: Learner) -> State:
    return from_names(_like(learner, now["key"]), now["arrays"])


def findings(now: Round) -> Findings:
    return Findings(*jax.device_get([now["arrays"][f"findings/{name}"] for name in Findings._fields]))


def core_sizes(now: Round, horizon: int) -> list[int]:
    return np.broadcast_to(np.asarray(now["arrays"]["core/size"]), horizon).tolist()


def starts_held(now: Round, learner: Learner) -> int:
    """How many start states a table holds."""
    size = int(np.asarray(now["arrays"]["core/size"])[0])
    return int((np.asarray(now["arrays"]["depths"])[:size] == 0).sum()) if learner.shapes.shared else size


def lasting(now: Round, learner: Learner) -> Lasting:
    core = {name: np.asarray(x) for name, x in now["arrays"].items() if name.startswith(("core/", "depths"))}
    return Lasting(core=core, values=state_of(now, learner).values)


def advance(now: Round, ledger: Ledger, learner: Learner, effort: int = 1) -> tuple[str, int]:
    """Make the next stretch, and say in which phase and up to which layer. The last empties `phases`."""
    phase, horizon = now["phases"][0], learner.sim.horizon
    length = horizon * (int(learner.config.clone_batches) if phase == "clone" else 1)
    try:
        if phase == "clone" and not now["index"]:
            ledger.reserve(int(learner.config.clone_batches) * learner.shapes.clone_batch)
        if phase in _PASSES:
            last = min(now["index"] + _stretch(learner, phase, length, effort), length)
            if not now["index"]:
                _compile(now, learner)
            watching = not now["overflowed"]
            reached = _run(now, ledger, learner, phase, now["key"], now["index"], last, watching)
        elif phase == "further":
            reached, length = now["index"] + 1, now["batches"]
            _test_further(now, ledger, learner)
        elif phase == "audit":
            reached = now["index"] + 1
            length = reached + _audit(now, ledger, learner)
        else:
            reached = length
            _score(now, ledger, learner)
    except OutOfStepsError:
        if now["returns"] is None:
            raise
        now["phases"], now["cut_short"] = [], True
        return "verify", horizon - 1
    now["index"] = reached % length
    if reached == length:
        now["phases"], now["key"] = now["phases"][1:], ledger.next_key()
        if phase == "forward":
            _check_features(now, learner)
    layer = (reached - 1) % horizon
    if phase == "backward":
        layer = horizon - 1 - layer
    return "verify" if phase in ("further", "audit") else phase, layer


def _stretch(learner: Learner, phase: str, length: int, effort: int) -> int:
    shapes, sim = learner.shapes, learner.sim
    states = {"clone": shapes.clone_batch, "verify": shapes.tested}.get(phase, shapes.rows)
    draws = states * sim.num_actions * int(learner.config.least) / (sim.horizon if shapes.shared else 1)
    draws += shapes.kept * (phase == "verify")  # It values the states of all the episodes kept.
    each = _HOST_STEP if getattr(sim.env.value, "host", False) else sum(np.prod(x) for x, _ in learner.spec)
    fits = (
        _STRETCH_WORK
        * (1 if jax.default_backend() == "cpu" else 64)
        / (draws * (each + shapes.rows) * effort**2)
    )
    return int(max(fits, -(-length // _MOST_STRETCHES)))


def _call(
    now: Round, learner: Learner, name: str, key: Array, state: State, stretch: Stretch, played: Any
) -> tuple[Any, ...]:
    """A pass, and its arguments."""
    stretch = stretch if name == "forward" else stretch._replace(until_full=None)
    rest = {"forward": [now["fitted"]], "verify": [played]}.get(name, [])
    return donation.call_of(_PASSES[name], key, learner, state, stretch, *rest)


def _compile(now: Round, learner: Learner) -> None:
    """Compile all the round's passes. A table's first goes alone, as it may show the plan wrong."""
    sim, shapes, phases = learner.sim, learner.shapes, now["phases"]
    if phases[0] != "forward" and not (shapes.exact and phases[0] == "backward"):
        return
    state = sim.replicated(state_of(now, learner))
    scoring = now["key"], sim, Bundle(learner.policy(state)), sim.round_up(shapes.episodes), shapes.kept
    stretch, played = Stretch(np.int32(0), np.int32(0), np.False_), play.eval_shape(*scoring)
    calls = {name: _call(now, learner, name, now["key"], state, stretch, played) for name in _PASSES}
    calls["score"] = play, *scoring
    wanted = phases[:1] if shapes.exact and phases[0] == "forward" else phases
    background.prepare(*(calls[name] for name in wanted if name in calls))


def _run(
    now: Round,
    ledger: Ledger,
    learner: Learner,
    name: str,
    key: Array,
    first: int,
    last: int,
    until_full: bool = False,
    pays: str = "",
) -> int:
    """One call to the device. Its steps are booked to the phase `pays`, or else to its own."""
    state = learner.sim.replicated(state_of(now, learner)._replace(spent=StepCount.up_to(ledger.remaining)))
    stretch = Stretch(np.int32(first), np.int32(last), np.bool_(until_full))
    played = now["played"] and Episodes(**now["played"])
    function, *arguments = _call(now, learner, name, key, state, stretch, played)
    state, reached = function(*arguments)
    now["arrays"] = by_name(state)
    count, reached, full, crowded = jax.device_get((state.spent, reached, *state.findings[:2]))
    now["overflowed"] = bool((full | crowded).any())
    if count.steps:
        ledger.spend(pays or name, int(count.steps))
    Fault.check(count.fault, int(count.fault_layer), count.glimpse)
    if count.starved:
        raise OutOfStepsError
    return int(reached)


def _check_features(now: Round, learner: Learner) -> None:
    """Let a class refuse features that it cannot work with."""
    if (check := Traits.of(learner.values).check) is None:
        return
    state, horizon = state_of(now, learner), learner.sim.horizon
    (features, used), kept = jax.device_get((_features(learner, state), state.kept))
    for layer in range(horizon):
        check(features[layer][used[layer]], layer)
        if kept is not None and layer + 1 < horizon:
            rows = kept.rows[learner.slot(layer)]
            check(kept.features[learner.slot(layer)][rows[rows >= 0]], layer + 1)


@jax.jit
def _features(learner: Learner, state: State) -> tuple[Array, Array]:
    def one(layer: Array) -> tuple[Array, Array]:
        rows = learner.rows(state, layer)
        return learner.features(learner.values, rows.states, rows.legal.any(1), layer), rows.legal.any(1)

    return jax.lax.map(one, np.arange(learner.sim.horizon, dtype=np.int32))


def _score(now: Round, ledger: Ledger, learner: Learner) -> None:
    sim, shapes = learner.sim, learner.shapes
    play = functools.partial(
        run_episodes, ledger, sim, learner.policy(state_of(now, learner)), shapes.episodes
    )
    steps = min(_SCORING_SHARE * (ledger.steps - now["began"]), ledger.remaining / 2)
    first = play(shapes.kept)
    batches = int(min(steps / sim.horizon, _MOST_EPISODES)) // shapes.episodes
    if shapes.deterministic and not np.ptp(first.returns):
        batches = 1
    returns = np.concatenate([first.returns, *(play(shapes.kept).returns for _ in range(batches - 1))])
    now["played"], now["returns"] = _stored(first), returns
    low, high = np.asarray(now["arrays"]["bounds"])
    now["arrays"]["bounds"] = np.array([min(low, returns.min()), max(high, returns.max())], np.float32)


def _stored(played: Episodes) -> dict[str, Any]:
    return played._replace(returns=played.returns.astype(np.float32))._asdict()


def _test_further(now: Round, ledger: Ledger, learner: Learner) -> None:
    """Test one more batch of episodes, and join its findings to those before."""
    sim, shapes, share = learner.sim, learner.shapes, 1 / (now["index"] + 2)
    old = jax.tree.map(np.array, findings(now))  # A copy, since the next pass takes the buffers.
    played = run_episodes(ledger, sim, learner.policy(state_of(now, learner)), shapes.episodes, shapes.kept)
    now["played"], now["returns"] = _stored(played), np.append(np.asarray(now["returns"]), played.returns)
    _run(now, ledger, learner, "verify", ledger.next_key(), 0, sim.horizon)
    new = findings(now)
    joined = old._replace(
        noisy=old.noisy | new.noisy,
        widths=np.maximum(old.widths, new.widths),
        tests=old.tests + new.tests,
        failures=old.failures + new.failures,
        shortfall=old.shortfall + share * (new.shortfall - old.shortfall),
        clear_shortfall=old.clear_shortfall + share * (new.clear_shortfall - old.clear_shortfall),
    )
    now["arrays"] |= by_name({"findings": joined})


def sources(now: Round, learner: Learner, rng: np.random.Generator) -> tuple[PyTree, np.ndarray]:
    """Live states with their layers: half from the policy's episodes, and half from the core sets."""
    assert now["played"] is not None
    state = state_of(now, learner)
    core, depths = jax.device_get((state.core, state.depths))
    held = np.arange(core.actions.shape[1]) < core.size[:, None]
    parts = []
    for states, live in ((now["played"]["states"], now["played"]["live"]), (core.states, held)):
        places = rng.permutation(np.argwhere(live))[: hidden.SOURCES // 2].T
        pooled = live is held and learner.shapes.shared
        parts.append((take(states, tuple(places)), depths[places[1]] if pooled else places[0]))
    return concatenate(parts)


def _audit(now: Round, ledger: Ledger, learner: Learner) -> bool:
    """Make the forward pass again before trusting that one draw a pair was enough. Says if more are due."""
    found = jax.tree.map(np.array, findings(now))  # A copy, since the next pass takes the buffers.
    if now["overflowed"] or found.failures.any() or found.noisy.any():
        return False
    horizon, chunk, kept = learner.sim.horizon, learner.shapes.chunk, by_name({"findings": found})
    allowance = min(_AUDIT_STEPS * (1 - found.drawn_pairs.sum() / _AUDIT_PAIRS), ledger.max_steps / 4)
    steps = max((-(-found.drawn_pairs // chunk) * chunk).sum(), 1)
    due = int(np.clip(allowance // steps, 1, _MOST_AUDITS)) - now["audits"]
    config = dataclasses.replace(learner.config, limit=np.int32(0), starts=np.int32(0))
    adding_none = dataclasses.replace(learner, config=config)
    at_once = int(np.clip(_STRETCH_WORK // (8 * nbytes(now["arrays"])), 1, _AUDITS_AT_ONCE))
    try:
        for _ in range(min(due, at_once)):
            _run(now, ledger, adding_none, "forward", ledger.next_key(), 0, horizon, pays="verify")
            if (differs := findings(now).outcomes != found.outcomes).any():
                kept["findings/noisy"] = differs
                return False
            now["audits"] += 1
    finally:
        now["arrays"], now["overflowed"] = now["arrays"] | kept, False
    return due > at_once
