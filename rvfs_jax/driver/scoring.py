"""Returns on fresh episodes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import scipy.special

from rvfs_jax.driver.base import Ledger
from rvfs_jax.driver.compiling import Program
from rvfs_jax.kernels.rollout import Episodes, act, play
from rvfs_jax.protocol import Simulator, State
from rvfs_jax.pytrees import Bundle, storable

playing = Program(play, static_argnames=("batch", "kept"))

SHORTFALL = "The executable policy returns"


class _Score(NamedTuple):
    mean: float
    stderr: float
    episodes: int


@storable
class Score(_Score):
    """The `mean` return of fresh `episodes`, and its `stderr`. It unpacks as those three.

    `returns` holds each episode's, if the score came straight from them, and is otherwise None.
    """

    returns: np.ndarray | None = None

    @staticmethod
    def of(returns: np.ndarray | jax.Array) -> Score:
        returns = np.asarray(returns, np.float64)
        spread = returns.std(ddof=1) if len(returns) > 1 else math.nan
        score = Score(float(returns.mean()), float(spread / math.sqrt(len(returns))), len(returns))
        score.returns = returns
        return score

    @property
    def interval(self) -> tuple[float, float]:
        """Student's 95% interval for the mean."""
        half = float(scipy.special.stdtrit(self.episodes - 1, 0.975)) * self.stderr
        return self.mean - half, self.mean + half


_METRICS = (
    *("schedule", "values", "best", "value_estimate", "core_pairs", "core_size", "core_capacity"),
    *("num_samples", "widths", "shortfall", "failed", "failed_layers"),
    *("searches", "paths", "search_steps"),
    *("loss", "policy_loss", "value_loss", "td_error", "entropy", "gradient_norm"),
)


def metrics(score: Score, **known: Any) -> dict[str, Any]:
    """A round's record. Every schedule gives the same keys, with None for what it does not measure."""
    scored = {"return_mean": score.mean, "return_stderr": score.stderr, "episodes": score.episodes}
    return scored | dict.fromkeys(_METRICS) | known


def returned_round(rounds: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """The record of the round whose policy a run returns. Where records do not say, the last one."""
    return next((one for one in reversed(rounds) if one.get("best")), rounds[-1] if rounds else {})


def score_of(record: dict[str, Any]) -> Score:
    """That of a round, with NaN for what its record lacks."""
    mean, stderr = (record.get(name, math.nan) for name in ("return_mean", "return_stderr"))
    return Score(mean, stderr, record.get("episodes", 0))


def pooled(first: Score, second: Score) -> Score:
    """The score of both sets of episodes together."""
    count = first.episodes + second.episodes
    mean = first.mean + (second.mean - first.mean) * second.episodes / count
    squares = sum(n * ((n - 1) * error**2 + (own - mean) ** 2) for own, error, n in (first, second))
    return Score(mean, math.sqrt(squares / (count - 1) / count), count)


@jax.jit
def worst_breach(
    key: jax.Array, sim: Simulator, policy: Bundle[Any], states: State, layers: Any
) -> jax.Array:
    """The largest `Actions.breach` of the policy's actions in these states. It takes no step."""

    def one(key: jax.Array, state: State, layer: jax.Array) -> jax.Array:
        action = act(key, key, sim, policy.value, state, layer)
        return sim.live(state) * sim.actions.breach(action, sim.legal(state), sim.bounds)

    return jax.vmap(one)(jax.random.split(key, len(layers)), states, layers).max(initial=0)


def run_episodes(
    ledger: Ledger,
    sim: Simulator,
    policy: Any,
    batch: int,
    kept: int = 0,
    phase: str = "score",
    key: jax.Array | None = None,
) -> Episodes:
    """One batch of episodes, paid for from the ledger and brought to the host, with returns in float64.

    Calls that are given one `key` play the same starts with the same luck.
    """
    batch = sim.round_up(batch)
    planning = getattr(policy, "steps_per_call", 0)
    per_layer = batch * (1 + planning)
    ledger.reserve(per_layer * sim.horizon)
    episodes = jax.device_get(
        playing(ledger.next_key() if key is None else key, sim, Bundle(policy), batch, kept)
    )
    ledger.spend(phase, per_layer * int(episodes.layers), (1 + bool(planning)) * int(episodes.layers))
    return episodes._replace(returns=episodes.totals())


def shortfall(clone: Score, planner: Score) -> str | None:
    """A warning, if the clone is under the planner by a tenth of their size and by three standard errors."""
    noise, size = math.hypot(clone.stderr, planner.stderr), max(abs(clone.mean), abs(planner.mean))
    if not planner.mean - clone.mean > max(3 * noise, 0.1 * size):
        return None
    return (
        f"{SHORTFALL} {clone.mean:.4g}, well under the planner's {planner.mean:.4g}. "
        "The observation may hide state that resets reveal (add it to observe), the policy class may "
        "not fit (try another as policies), or cloning may need more steps (raise max_steps)."
    )
