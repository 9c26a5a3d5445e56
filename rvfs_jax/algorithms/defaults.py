"""Which classes to try, in what order. This is the one place where RVFS knows the concrete classes."""

from __future__ import annotations

from typing import Any

import jax
from jax import Array

from rvfs_jax import policies, values
from rvfs_jax.algorithms.pilot import DRAWS, MAX_WHITENED, Pilot
from rvfs_jax.algorithms.sweep.plan import Footprint, Recipe
from rvfs_jax.algorithms.sweep.state import Track
from rvfs_jax.features import fitted_to
from rvfs_jax.protocol import Observation, Simulator
from rvfs_jax.pytrees import Bundle, nbytes

_CLEAR, _VISIBLE = 7.2, 3.0
"""The contrast at which distances can be relied on at every layer, and at which they show anything."""

LOW_DIMENSION = 6
"""Up to this many coordinates, distances tell states apart with no whitening."""


@jax.jit
def _example(key: Array, sim: Simulator, family: Bundle[Any]) -> tuple[Any, Array]:
    state = sim.init(key)
    return state, family.value.features(sim.observe(state), 0)


def footprint(key: Array, sim: Simulator, family: values.ValueClass) -> Footprint:
    state, features = _example.eval_shape(key, sim, Bundle(family))
    if getattr(features, "ndim", None) != 1:
        raise ValueError(
            f"{type(family).__name__}.features must return one vector, not {features}. Flatten it."
        )
    return Footprint(nbytes(state), 4 * features.size)


def candidates(chosen: values.ValueClass | None, observation: Observation) -> dict[str, values.ValueClass]:
    """The classes that a run may use, by name."""
    families = (values.Nearest(), values.Linear(), values.Neural()) if chosen is None else (chosen,)
    return {type(family).__name__: fitted_to(family, observation) for family in families}


def recipe(
    name: str,
    family: values.ValueClass,
    given: policies.PolicyClass | None,
    pilot: Pilot | None,
    bytes_: Footprint,
    sim: Simulator,
    core_size: int | None,
) -> Recipe:
    """A class with its policies and its first sizes."""
    dimension, rules = bytes_.features // 4, given
    if rules is None and hasattr(family, "default_policies"):
        rules = family.default_policies()
    if rules is None:
        rules = policies.Linear() if pilot is not None and _needs_whitening(pilot) else policies.Nearest()
    direct = given is None and isinstance(family, values.Nearest)
    if isinstance(family, values.Nearest):
        sites, draws, episodes = 16 * max(1, round(10 / sim.num_actions)), 3, 256
        most = 4096 if dimension <= 32 else 2048 if dimension <= 128 else 1024
    elif isinstance(family, values.Neural):
        sites, draws, episodes, most = max(128, -(-1280 // sim.num_actions // 64) * 64), 8, 1024, 4096
    else:
        # Whitening needs about eight draws a dimension, and a linear rule over two episodes a dimension.
        sites, draws = max(48, -(-8 * dimension // (DRAWS * sim.num_actions * 8)) * 8), DRAWS
        episodes, most = -(-int(2.2 * min(dimension, 4096) + 32) // 32) * 32, max(4096, sites)
        episodes = max(episodes, 128 if isinstance(rules, policies.Linear) else 256)
    return Recipe(
        name,
        family,
        rules,
        direct,
        sites,
        draws,
        episodes,
        core_size or most,
        6 if isinstance(family, values.Neural) else 1,
    )


def _needs_whitening(pilot: Pilot) -> bool:
    return not pilot.exact and pilot.linear_signal and pilot.contrast < _CLEAR


def tracks(names: list[str], pilot: Pilot, dimension: int) -> list[Track]:
    """The order in which to try the classes."""
    distances = pilot.exact or dimension <= LOW_DIMENSION or pilot.contrast >= _VISIBLE
    if len(names) == 1:
        return [Track(names[0], trusted=distances or names[0] != "Nearest", eager=True)]
    nearest = Track("Nearest", trusted=distances, eager=True)
    if pilot.exact:
        return [nearest]
    linear = Track("Linear", trusted=pilot.linear_signal, eager=pilot.linear_signal or not pilot.moves)
    neural = Track("Neural", trusted=True, eager=not (distances or pilot.linear_signal) and pilot.moves)
    if not LOW_DIMENSION < dimension <= MAX_WHITENED:
        return [nearest, neural]
    if _needs_whitening(pilot):
        return [linear, nearest, neural]
    if neural.eager:
        return [neural, nearest, linear]
    return [nearest, linear, neural] if linear.eager else [nearest, neural, linear]


def recursion_class(pilot: Pilot) -> str:
    """The recursion regresses on single draws: a table where observations repeat, else linear functions."""
    return "Nearest" if pilot.exact else "Linear"
