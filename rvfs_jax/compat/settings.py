"""The settings in an old `run.json`, as the same call would write them today."""

from __future__ import annotations

from typing import Any

RULE = "baseline (its code or constants)"
CLASS = "learner"
"""Settings that formats 1 and 2 lack: the first, and those whose names begin with the second."""

HOST_COSTS = "costs (on the host)"
"""A run from before costs were read has a state without them, and so another digest of its simulator."""

_NEW_DEFAULTS = {"algorithm.schedule": ("sweep", None), "algorithm.max_samples": (512, 2048)}
"""What they were in format 1, and are now. The call that started such a run must still resume it."""

_SIZES = ("algorithm.config", "algorithm.tuning")
"""Of what `rvfs.learner` gives. They are the library's choices, and have changed since."""


def upgraded(old: dict[str, Any], new: dict[str, Any], host: bool, program: str) -> dict[str, Any]:
    """`new` are this call's settings. `program` is the name of the digest of the simulator's code."""
    old = dict(old)
    if "stationary" not in old:  # Format 1 has it only where it was an attribute of the object itself.
        old["stationary"] = old.get("env.stationary", new["stationary"])
        if host:  # The digest shows only the room for a snapshot, which format 1 sized otherwise.
            old[program] = new[program]
        for name, (before, now) in _NEW_DEFAULTS.items():
            if (old.get(name), new.get(name)) == (before, now):
                old[name] = now
    if new.get(HOST_COSTS) and HOST_COSTS not in old:
        old |= {HOST_COSTS: True, program: new[program]}
    if RULE not in old:
        has_parts = isinstance(new["num_actions"], list)  # They were counted from 0, and had no points.
        added = (RULE, f"{CLASS}.", *(("action_points", "env.action_points") if has_parts else ()))
        old |= {
            name: value
            for name, value in new.items()
            if name.startswith((*added, "env.time_limit", "env.always_legal"))
        }
    if old["algorithm"] == "Driven" and "algorithm.learner" in old:  # Format 2 wrapped the caller's learner.
        del old["algorithm"]
        old = {name.replace("algorithm.learner", "algorithm", 1): value for name, value in old.items()}
        if old.get("algorithm.sim") == "Simulator" and old.get("algorithm.config") == "Config":
            old = {name: value for name, value in old.items() if not name.startswith(_SIZES)}
            old |= {name: value for name, value in new.items() if name.startswith(_SIZES)}
    return old
