"""Checkpoints of earlier forms, as today's. The best policy is kept, and a round begins again."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from rvfs_jax.driver.base import Ledger
from rvfs_jax.driver.boosting import ExoState
from rvfs_jax.driver.sweep import Best, Search, Searcher, Sweep, new_search
from rvfs_jax.learners.recursion.learner import Recursion, new_recursion
from rvfs_jax.protocol import Simulator

FORM = 2
"""Of the algorithms' states. A run of an earlier form goes on, but cannot be replayed."""


def _pilot(old: Any) -> Any:
    return old.pilot and {**vars(old.pilot), "basis": None, "hidden": False}


def search(old: Any, sweep: Sweep, ledger: Ledger, sim: Simulator) -> Search:
    state = new_search()
    state["pilot"], state["notes"] = _pilot(old), list(old.notes)
    if state["pilot"] is None:
        return state
    state["notes"] += old.search.notes
    state["rose_at"], state["warnings"] = old.search.rose_at, list(old.search.warnings)
    if (best := old.search.best) is not None:
        draws = 1 if best.plan.deterministic else int(np.clip(best.plan.most, 8, 256))
        state["best"] = Best(
            name=best.plan.recipe,
            score=list(best.score),
            policy=best.policy,
            values=best.values,
            num_samples=sweep.settings.num_samples or draws,
            shared=best.plan.shared,
            estimate=best.estimate,
            issue=best.issue,
            draws=[1, draws],
        )
    searcher = Searcher(sweep, state, ledger, sim, state["pilot"])
    searcher.choose_classes()
    sizes = old.search.round and old.search.round.plan
    for attempt in state["attempts"]:
        if sizes and attempt["name"] == sizes.recipe:
            plan = searcher.first_plan(
                attempt, vast=sweep.settings.stationary and sizes.exact and not sizes.shared
            )
            same = {"states": sizes.limit, "least": sizes.least, "most": sizes.most}
            searcher.begin(attempt, dataclasses.replace(plan, **same, clone_episodes=sizes.episodes))
    return state


def recursion(old: Any, sim: Simulator) -> Recursion:
    """The stack and the core sets carry over whole."""
    state = new_recursion(sim.horizon)
    state["pilot"], state["notes"] = _pilot(old), list(old.notes)
    if (held := old.recursion) is not None:
        state["stack"], state["cores"] = held.stack, [core._asdict() for core in held.cores]
        state["params"], state["widths"], state["policy"] = held.params, held.widths, held.policy
        state["residual"] = held.residual
        if "noise" in held.params and "points" in held.params:  # `Nearest` has since gained this.
            held.params["unit"] = held.params["noise"].copy()
    return state


def boosting(old: Any, fresh: ExoState) -> ExoState:
    best = old.best and {**vars(old.best), "score": list(old.best.score)}
    return {**fresh, "zeta": old.zeta, "num_samples": old.num_samples, "best": best}


def whole_rounds(state: Any, ledger: Ledger) -> None:
    """Bring up to date a state from when a round was made in pieces. One that was under way begins again."""
    search = state.get("sweep", state) if isinstance(state, dict) else None
    if not isinstance(search, dict) or "round" not in search or not {"attempts", "zeta"} & search.keys():
        return
    under_way, search["key"] = search.pop("round") is not None, ledger.next_key()
    if "zeta" in search:
        search["turn"] = -2 if search["turn"] < 0 else search["turn"]
        return
    search["overflowed"] = False
    for holder in (search, *search["attempts"]):
        holder.pop("eager", None)
        (holder["plan"] or {}).pop("tolerance", None)
    search["plan"] = search["plan"] if under_way else None


def race(state: Any) -> None:
    """Bring up to date a state from when each schedule had at most two turns."""
    if not (isinstance(state, dict) and "second_chance" in state):
        return
    began, waiting = state["stream"] is not None, bool(state["second_chance"] or state["deadline"])
    state.update(
        turn="stream" if began else "sweep",
        first="stream" if waiting else "sweep" if began or state["counted"] else None,
        ended={"sweep": state["ended"]} if began and (state["ended"] or not waiting) else {},
        records={
            name: state.pop(f"{name}_round") for name in ("sweep", "stream") if f"{name}_round" in state
        },
        winner=state.get("winner"),
        budget=None,
    )
    for name in ("counted", "glanced", "second_chance", "deadline"):
        state.pop(name, None)
