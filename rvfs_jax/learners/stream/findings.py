"""What a period reads from the stream's state at a score, and what it then tells the caller."""

from __future__ import annotations

import math
from typing import Any

import jax
import numpy as np

from rvfs_jax.history import Searches
from rvfs_jax.learners.stream.config import Config
from rvfs_jax.learners.stream.state import State
from rvfs_jax.protocol import Simulator
from rvfs_jax.scores import Score, leads
from rvfs_jax.stages import Row


def has_rare_losses(state: State, horizon: int) -> bool:
    """Whether a few losses outweigh a whole episode's gains.

    A policy that nearly always reaches a goal has no gains left, and to miss that goal is no such loss.
    """
    gains = float(state.model.moments.gains)
    losses = float(state.model.moments.losses)
    return 0 < gains * horizon < losses and float(state.schedule.path_peak) < losses


def core_pairs(state: State, sim: Simulator) -> list[int]:
    """The states in the core sets of all devices, by layer."""
    found = []
    for core in (state.shards.paths, state.shards.far):
        layers = np.asarray(core.entries.layer)
        sizes = np.asarray(core.size)
        found.append(layers[np.arange(layers.shape[-1]) < sizes[..., None]])
    layers = np.concatenate(found)
    return [len(layers)] if sim.endless else np.bincount(layers, minlength=sim.horizon).tolist()


def details(state: State) -> dict[str, Any]:
    """The returns of the environments' recent episodes, and of recent paths."""
    schedule = jax.device_get(state.schedule)
    return {
        "path_worth": float(schedule.path_worth),
        "episodes": float(schedule.recent.episodes),
        "mean": float(schedule.recent.mean),
        "deviation": float(schedule.recent.deviation),
    }


def beats_random_play(row: Row) -> bool:
    """By the best score or, if they are more, by the environments' recent episodes."""
    recent = row["details"]
    if recent["rare_losses"] or row["random_score"] is None:  # Random play may well have met no such loss.
        return True
    score = Score(*row["best_score"])
    if recent["episodes"] > score.episodes:
        score = Score(
            recent["mean"], recent["deviation"] / math.sqrt(recent["episodes"]), int(recent["episodes"])
        )
    return leads(score, Score(*row["random_score"]))


def remarks(row: Row, config: Config, endless: bool, spent: int) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The notes and the warnings of a run whose last row this is."""
    notes: list[str] = []
    warnings: list[str] = []
    searches = Searches.of(row)
    if searches is not None and searches.made:
        read = 'the state; to forbid that, set sees="observation" (--sees observation)'
        read = "only observations" if config.sees == "observation" else read
        notes.append(f"It made {searches.text(spent)}. They read {read}.")
        # Paths and random play need not keep within limits, so a policy that does may well earn less.
        has_limits = bool(row.get("multipliers"))
        if not searches.found:  # That is no cause for alarm where the policy has learnt without them.
            (notes if has_limits or beats_random_play(row) else warnings).append(_no_path(config))
        elif not has_limits:
            warnings += _unlearnt_paths(row)
    elif config.search_share != 0 and not (config.slots or endless):
        warnings.append("A search would not fit in memory, so there was none. Raise memory (--memory-gib).")
    if diverged := row["details"]["diverged"]:
        warnings.append(
            f"The weights stopped being finite in {diverged:,} iterations, which were undone. "
            "The policy is the best one so far. Look for rewards near the limit of float32, 3.4e38."
        )
    return tuple(notes), tuple(warnings)


def _no_path(config: Config) -> str:
    return (
        "No search found a path that beat the policy. If a better reward may be within reach, widen the "
        f"beam from {config.beam} (beam, --beam), hold each action for longer than {max(config.holds)} "
        "steps if the body is heavy (hold, --hold), or give searches more steps (search_share, "
        "--search-share). If not, save their steps with search=False (--no-search)."
    )


def _unlearnt_paths(row: Row) -> list[str]:
    """A warning, if recent paths lead the policy by more than all of its return, and beyond its spread."""
    recent = row["details"]
    mean = max(recent["mean"], Score(*row["best_score"]).mean)
    if recent["path_worth"] - mean <= max(abs(mean), 3 * recent["deviation"]):
        return []
    return [
        f"Searches found paths that return about {recent['path_worth']:.4g}, and the policy returns "
        f"{mean:.4g}. It has not learnt them. Raise max_steps (--max-steps) or search_share "
        "(--search-share), lengthen the horizon if they take nearly all of it, and check that the "
        "observation shows what they depend on."
    ]
