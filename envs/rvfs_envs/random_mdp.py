"""Random tabular MDPs, sparse or of low rank."""

import numpy as np

from rvfs_envs import _checks as check
from rvfs_envs.tabular import Tabular


def sparse_distributions(rng: np.random.Generator, shape: tuple[int, ...], support: int) -> np.ndarray:
    """Distributions along the last axis, each uniform on the simplex of `support` random outcomes."""
    chosen = rng.random(shape).argsort(-1)[..., :support]
    table = np.zeros(shape)
    np.put_along_axis(table, chosen, rng.dirichlet(np.ones(chosen.shape[-1]), shape[:-1]), -1)
    return table


def random_mdp(
    horizon: int = 10,
    *,
    num_states: int = 10,
    num_actions: int = 4,
    branching: int = 3,
    stationary: bool = False,
    one_hot: bool = False,
    seed: int = 0,
) -> Tabular:
    """A random tabular MDP with rewards in [0, 1] and `branching` successors for each pair."""
    horizon = check.integer("horizon", horizon)
    states, actions = check.integer("num_states", num_states), check.integer("num_actions", num_actions)
    branching = check.integer("branching", branching)
    check.flag("one_hot", one_hot)
    layers = () if check.flag("stationary", stationary) else (horizon,)
    shape = (*layers, states, actions, states)
    check.fits("The transition table", shape, "num_states, num_actions or the horizon")
    rng = np.random.default_rng(check.task_seed(seed))
    transitions = sparse_distributions(rng, shape, branching)
    start = sparse_distributions(rng, (states,), branching)
    return Tabular(transitions, rng.random(shape[:-1]), horizon, start=start, one_hot=one_hot)


def low_rank_mdp(
    horizon: int = 6,
    *,
    num_states: int = 30,
    num_actions: int = 4,
    rank: int = 3,
    one_hot: bool = False,
    seed: int = 0,
) -> Tabular:
    """A random tabular MDP whose transitions and rewards are linear in `rank` hidden features."""
    horizon = check.integer("horizon", horizon)
    states, actions = check.integer("num_states", num_states), check.integer("num_actions", num_actions)
    rank = check.integer("rank", rank, high=states)
    check.flag("one_hot", one_hot)
    shape = (horizon, states, actions, states)
    check.fits("The transition table", shape, "num_states, num_actions or the horizon")
    rng = np.random.default_rng(check.task_seed(seed))
    # T(s' | s, a) = features(s, a) . factors(s'). Both are peaked, so that the action matters.
    features = rng.dirichlet(np.full(rank, 0.3), shape[:3])
    factors = rng.dirichlet(np.full(states, 0.2), (horizon, 1, rank))
    rewards = (features * rng.random((horizon, 1, 1, rank))).sum(-1)
    start = rng.dirichlet(np.full(states, 0.2))
    return Tabular(features @ factors, rewards, start=start, one_hot=one_hot)
