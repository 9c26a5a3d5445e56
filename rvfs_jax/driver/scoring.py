"""Returns on fresh episodes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from rvfs_jax.compiling import Program
from rvfs_jax.driver import scenarios
from rvfs_jax.kernels.rollout import Episodes, first_action, play
from rvfs_jax.ledger import Ledger
from rvfs_jax.protocol import Simulator, State
from rvfs_jax.pytrees import Bundle, concatenate
from rvfs_jax.scores import Score

playing = Program(play, static_argnames=("batch", "kept"))

LEARNT = "The learner's policy"
SHORTFALL = "The executable policy returns"

_PLANNER_EPISODES = range(8, 65)


@jax.jit
def worst_breach(
    key: jax.Array, sim: Simulator, policy: Bundle[Any], states: State, layers: Any
) -> jax.Array:
    """The largest `Actions.breach` of the policy's actions in these states. It takes no step."""

    def one(key: jax.Array, state: State, layer: jax.Array) -> jax.Array:
        action = first_action(key, sim, policy.value, state, layer)
        return sim.live(state) * sim.actions.breach(action, sim.legal(state), sim.bounds)

    return jax.vmap(one)(jax.random.split(key, len(layers)), states, layers).max(initial=0)


def run_episodes(
    ledger: Ledger,
    sim: Simulator,
    policy: Any,
    batch: int,
    phase: str = "score",
    key: jax.Array | None = None,
    name: str = LEARNT,
) -> Episodes:
    """One batch of episodes, paid for from the ledger and brought to the host, with returns in float64.

    Calls that are given one `key` draw on common random numbers.
    """
    batch = sim.round_up(batch)
    planning = getattr(policy, "steps_per_call", 0)
    per_layer = batch * (1 + planning)
    ledger.reserve(per_layer * sim.horizon)
    key = ledger.next_key() if key is None else key
    episodes = jax.device_get(playing(key, sim, Bundle(policy), batch, 0))
    layers = int(episodes.layers)
    ledger.spend(phase, per_layer * layers, calls=2 * layers if planning else layers)
    ledger.note(episodes.extremes and episodes.extremes.rewards(), episodes.blowups)
    sim.own_actions.refuse(episodes.breach, name)
    scenarios.watch(ledger, episodes)
    return episodes._replace(returns=episodes.totals())


def returns_of(played: Sequence[Episodes]) -> np.ndarray:
    """Of batches from `run_episodes`."""
    return np.concatenate([batch.returns for batch in played])


def costs_of(played: Sequence[Episodes]) -> dict[str, np.ndarray]:
    return concatenate([batch.cost_totals() for batch in played])


def score_of(played: Sequence[Episodes]) -> Score:
    return Score.of(returns_of(played), costs_of(played))


def score_planner(ledger: Ledger, sim: Simulator, planner: Any) -> Score | None:
    """For a tenth of the steps so far; None if that buys too few episodes."""
    steps = min(ledger.remaining, max(ledger.steps // 10, 20_000))
    episodes = min(
        steps // (sim.horizon * (1 + getattr(planner, "steps_per_call", 0))), _PLANNER_EPISODES[-1]
    )
    episodes -= episodes % sim.num_devices
    if episodes not in _PLANNER_EPISODES:
        return None
    return Score.of(run_episodes(ledger, sim, planner, episodes).returns)


def shortfall(clone: Score, planner: Score) -> str | None:
    """A warning, if the clone is under the planner by a tenth of their size and by three standard errors."""
    noise = math.hypot(clone.stderr, planner.stderr)
    size = max(abs(clone.mean), abs(planner.mean))
    if not planner.mean - clone.mean > max(3 * noise, 0.1 * size):
        return None
    return (
        f"{SHORTFALL} {clone.mean:.4g}, well under the planner's {planner.mean:.4g}. "
        "The observation may hide state that resets reveal (add it to observe, or if the past shows it "
        "try --recurrent), the policy class may not fit (try another as policies), "
        "or cloning may need more steps (raise max_steps)."
    )
