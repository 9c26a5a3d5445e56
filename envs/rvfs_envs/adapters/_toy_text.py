"""Exact optima of Gymnasium's toy-text environments, from their own transition tables."""

from typing import Any

import numpy as np


def has_exact_table(env: Any) -> bool:
    """Whether `env.P` is the whole truth. Taxi's fickle passenger acts outside the table."""
    stock = type(env).__module__.startswith("gymnasium.envs.toy_text.")
    return stock and hasattr(env, "P") and not getattr(env, "fickle_passenger", False)


def optimum(env: Any, horizon: int, masked: bool = False) -> float:
    """Backward induction. A next state may be listed twice, and it is the transition that terminates."""
    states, actions = len(env.P), int(env.action_space.n)
    rows = [(s * actions + a, *row) for s in env.P for a in env.P[s] for row in env.P[s][a]]
    pair, probability, after, reward, terminated = (np.array(column) for column in zip(*rows, strict=True))
    legal = np.array([env.action_mask(s) for s in range(states)], bool) if masked else True
    values = np.zeros(states)
    for _ in range(horizon):
        gains = probability * (reward + np.where(terminated, 0, values[after]))
        q = np.bincount(pair, gains, states * actions).reshape(states, actions)
        values, later = np.where(legal, q, -np.inf).max(-1), values
        if np.array_equal(values, later):
            break
    return float(env.initial_state_distrib @ values)
