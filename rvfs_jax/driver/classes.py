"""Which classes to try, in what order. This is the one place where RVFS knows the concrete classes."""

from __future__ import annotations

from typing import NamedTuple

import jax

from rvfs_jax import policies, values
from rvfs_jax.driver.base import Ledger
from rvfs_jax.driver.pilot import CLEAR, DRAWS, LOW_DIMENSION, VISIBLE, Pilot
from rvfs_jax.driver.probe import MAX_WHITENED
from rvfs_jax.features import fitted_to
from rvfs_jax.learners.sweep import Problem
from rvfs_jax.policies.base import observation_spec
from rvfs_jax.protocol import Simulator
from rvfs_jax.values.base import Traits
from rvfs_jax.values.projected import Projected

_NETWORK_EFFORT = 6
"""A step of a round with networks takes about this many times the computing of one without."""


_MOST_FOR_NETWORKS = 1 << 14
"""On a larger observation each layer's network takes minutes of a CPU. The stream's one network serves."""


class Recipe(NamedTuple):
    """A value class, a policy class, and the sizes that they need to begin with where there is noise."""

    name: str
    values: values.ValueClass
    policies: policies.PolicyClass
    problem: Problem
    direct: bool  # the policy is fitted to the core states' own backups, with no cloning pass
    states: int
    draws: int
    episodes: int
    core_size: int
    effort: int


class Choice(NamedTuple):
    """A class's place in the order."""

    name: str
    trusted: bool  # the pilot found that this class sees what actions do


def default(name: str, pilot: Pilot | None) -> values.ValueClass:
    if name == "Projected":
        assert pilot is not None
        return Projected(basis=jax.device_put(pilot["basis"]))
    return getattr(values, name)()


def recipe(
    ledger: Ledger,
    sim: Simulator,
    family: values.ValueClass,
    given: policies.PolicyClass | None,
    pilot: Pilot | None,
    core_size: int | None,
) -> Recipe:
    observation = [jax.ShapeDtypeStruct(*leaf) for leaf in observation_spec(ledger.key, sim)]
    family, rules = fitted_to(family, observation), fitted_to(given, observation)
    if rules is None and (usual := Traits.of(family).default_policies) is not None:
        rules = usual()
    if rules is None:
        rules = policies.Linear() if pilot is not None and _needs_whitening(pilot) else policies.Nearest()
    problem = Problem.of(ledger.key, sim, family, rules, ledger.memory, ledger.max_steps)
    dimension, direct = problem.dimension, given is None and isinstance(family, values.Nearest)
    if isinstance(family, values.Nearest):
        states, draws, episodes = 16 * max(1, round(10 / sim.num_actions)), 3, 256
        most = 4096 if dimension <= 32 else 2048 if dimension <= 128 else 1024
    elif isinstance(family, values.Neural):
        states, draws, episodes, most = max(128, -(-1280 // sim.num_actions // 64) * 64), 8, 1024, 4096
    else:
        # Whitening needs about eight draws a dimension, and a linear rule over two episodes a dimension.
        states, draws = max(48, -(-8 * dimension // (DRAWS * sim.num_actions * 8)) * 8), DRAWS
        episodes, most = -(-int(2.2 * min(dimension, 4096) + 32) // 32) * 32, max(4096, states)
        episodes = max(episodes, 128 if isinstance(rules, policies.Linear) else 256)
    effort = _NETWORK_EFFORT if isinstance(family, values.Neural) else 1
    sizes = states, draws, episodes, core_size or most, effort
    return Recipe(type(family).__name__, family, rules, problem, direct, *sizes)


def _needs_whitening(pilot: Pilot) -> bool:
    return not pilot["exact"] and pilot["linear_signal"] and pilot["contrast"] < CLEAR


def order(named: str | None, pilot: Pilot, dimension: int) -> list[Choice]:
    """The classes to try, or just the one that the caller has named."""
    distances = pilot["exact"] or dimension <= LOW_DIMENSION or pilot["contrast"] >= VISIBLE
    if named is not None:
        return [Choice(named, trusted=distances or named != "Nearest")]
    nearest, signal = Choice("Nearest", trusted=distances), pilot["linear_signal"]
    if pilot["exact"] or dimension > _MOST_FOR_NETWORKS:
        return [nearest]
    linear, neural = Choice("Linear", trusted=signal), Choice("Neural", trusted=True)
    if not LOW_DIMENSION < dimension <= MAX_WHITENED:
        return [nearest, neural]
    first = [] if pilot["basis"] is None else [Choice("Projected", trusted=True)]
    if _needs_whitening(pilot):
        return [*first, linear, nearest, neural]
    if signal or not pilot["moves"]:
        return [*first, nearest, linear, neural]
    return [*first, nearest, neural, linear] if distances else [*first, neural, nearest, linear]
