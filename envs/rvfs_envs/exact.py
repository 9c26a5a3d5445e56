"""Backward induction on a finite model, in float64 NumPy."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike


class Model(Protocol):
    """The tables of a finite-horizon MDP with H layers, S states and A actions."""

    @property
    def transitions(self) -> np.ndarray: ...  # [H, S, A, S]
    @property
    def rewards(self) -> np.ndarray: ...  # [H, S, A]
    @property
    def start(self) -> np.ndarray: ...  # [S]
    @property
    def terminal(self) -> np.ndarray: ...  # [S]
    @property
    def legal(self) -> np.ndarray: ...  # [S, A]


class Solution(NamedTuple):
    """The exact values of one policy."""

    v: np.ndarray  # [H + 1, S]; 0 at the last layer and at terminal states
    q: np.ndarray  # [H, S, A]; -inf for an illegal action, 0 for a legal one at a terminal state
    expected_return: float

    @property
    def greedy(self) -> np.ndarray:
        """The action with the largest `q`, `[H, S]`."""
        return self.q.argmax(-1)


def optimal(model: Model) -> Solution:
    legal = model.legal
    return _induct(model, lambda _, q: np.where(legal, q, -np.inf).max(-1))


def worst(model: Model) -> Solution:
    legal = model.legal
    return _induct(model, lambda _, q: np.where(legal, q, np.inf).min(-1))


def of_policy(model: Model, policy: ArrayLike) -> Solution:
    shape = horizon, states, actions = model.rewards.shape
    table = np.asarray(policy)
    if table.dtype.kind in "iu" and table.shape in ((states,), (horizon, states)):
        if table.min() < 0 or table.max() >= actions:
            raise ValueError(f"The policy's actions must lie in range({actions}).")
        table = table[..., None] == np.arange(actions)
    elif table.dtype.kind != "f" or table.shape not in (shape, shape[1:]):
        raise ValueError(
            f"A policy is integer actions of shape {shape[:2]} or {shape[1:2]}, or float probabilities of "
            f"shape {shape} or {shape[1:]}; got {table.dtype} of shape {table.shape}."
        )
    elif (table < 0).any() or not np.allclose(table.sum(-1), 1, atol=1e-4):
        raise ValueError("The policy's probabilities must be non-negative and sum to 1 over the actions.")
    if ((table > 0) & ~model.legal & ~model.terminal[:, None]).any():
        raise ValueError("The policy takes an illegal action. Choose only actions that `legal` allows.")
    weights = np.broadcast_to(table, shape)
    return _induct(model, lambda layer, q: (weights[layer] * q).sum(-1))


def _induct(model: Model, choose: Callable[[int, np.ndarray], np.ndarray]) -> Solution:
    transitions, rewards, alive = model.transitions, model.rewards, ~model.terminal
    horizon, states, _ = rewards.shape
    v, q = np.zeros((horizon + 1, states)), np.zeros(rewards.shape)
    for layer in reversed(range(horizon)):
        q[layer] = alive[:, None] * (rewards[layer] + transitions[layer] @ v[layer + 1])
        v[layer] = choose(layer, q[layer])
    return Solution(v, np.where(model.legal, q, -np.inf), float(model.start @ v[0]))
