"""The state of one of Gymnasium's MuJoCo tasks, through MuJoCo's own calls."""

import sys
from typing import Any

import numpy as np

_POSITIONS = "xpos", "xipos", "site_xpos"
"""A step leaves these one substep old, and tasks read them so before the next. `mj_forward` would not."""


def is_mujoco(env: Any) -> bool:
    return "mujoco" in sys.modules and isinstance(getattr(env, "data", None), sys.modules["mujoco"].MjData)


def attributes(env: Any) -> tuple[str, ...]:
    """Those that `get_state` and `set_state` look after, or that never change."""
    return tuple(x for x in ("model", "data", "mujoco_renderer") if x in vars(env)) if is_mujoco(env) else ()


def shared(env: Any) -> list[Any]:
    return [env.mujoco_renderer] if "mujoco_renderer" in attributes(env) else []


def get_state(env: Any) -> np.ndarray:
    mujoco = sys.modules["mujoco"]
    state = np.empty(mujoco.mj_stateSize(env.model, kind := mujoco.mjtState.mjSTATE_INTEGRATION))
    mujoco.mj_getState(env.model, env.data, state, kind)
    return np.concatenate([state, *(getattr(env.data, name).ravel() for name in _POSITIONS)])


def set_state(env: Any, state: np.ndarray) -> None:
    mujoco = sys.modules["mujoco"]
    first = mujoco.mj_stateSize(env.model, kind := mujoco.mjtState.mjSTATE_INTEGRATION)
    mujoco.mj_setState(env.model, env.data, state[:first], kind)
    for held in (getattr(env.data, name) for name in _POSITIONS):
        held.flat, first = state[first : first + held.size], first + held.size
