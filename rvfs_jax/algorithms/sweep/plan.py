"""The sizes of one round, and how they grow."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

import jax
import numpy as np

from rvfs_jax.algorithms.base import Ledger
from rvfs_jax.algorithms.pilot import DRAWS, Pilot
from rvfs_jax.kernels.batches import Shape
from rvfs_jax.policies.base import PolicyClass
from rvfs_jax.protocol import Simulator
from rvfs_jax.pytrees import storable
from rvfs_jax.values.base import ValueClass

_FIRST_ROUND = 30_000
"""A random simulator gets about this many steps in the first round however small it is, for rare outcomes."""

_MOST_DRAWS = 1 << 20


class Recipe(NamedTuple):
    """A value class, a policy class, and the sizes that they need to begin with where there is noise."""

    name: str
    values: ValueClass
    policies: PolicyClass
    direct: bool  # the policy is fitted to the core states' own backups, with no cloning pass
    sites: int
    draws: int
    episodes: int
    max_sites: int
    effort: int  # roughly, the computing that one of its steps costs

    @property
    def pointwise(self) -> bool:
        return bool(getattr(self.values, "pointwise", False))


class Settings(NamedTuple):
    """What the caller fixed. None leaves a size to the pilot and the rounds."""

    epsilon: float
    core_size: int | None
    num_samples: int | None
    num_regression: int | None
    num_test: int | None
    clone_episodes: int | None
    stationary: bool


@storable
class Footprint(NamedTuple):
    """Bytes for one state and for one feature vector."""

    state: int
    features: int


@storable
@dataclasses.dataclass(frozen=True)
class Plan:
    """The sizes of one round."""

    recipe: str
    deterministic: bool
    exact: bool  # equal observations are merged
    shared: bool  # one pool of states and draws serves every layer
    sites: int  # M: room for regression states at a layer
    limit: int  # how many of them may be used
    least: int  # draws for every pair
    most: int  # draws for a pair whose rank is in doubt
    episodes: int  # for cloning
    caution: float = 0.0  # see `Regression`
    index: int = 0  # earlier rounds with this recipe
    typical: int = 0  # pairs at a layer in the last such round


class Sizes(NamedTuple):
    """The static shapes that follow from a plan."""

    shape: Shape
    chunk: int  # draws in one chunk of `sample`
    block: int  # rows in one chunk of `predict`
    capacity: int  # of a selection
    tested: int  # episodes whose states are tested
    batch: int  # episodes scored at once
    kept: int  # episodes whose states are kept


def _power(x: float) -> int:
    """The largest power of two up to `x`, and at least 1."""
    return 1 << (max(int(x), 1).bit_length() - 1)


def widest_chunk(ledger: Ledger, sim: Simulator, bytes_: Footprint, sites: int) -> int:
    """Enough draws at once to fill the devices, and few enough for the memory."""
    fill = (2048 if jax.default_backend() == "cpu" else 65536) * sim.num_devices
    return _power(min(fill, ledger.memory // (16 * (sum(bytes_) + 4 * sites))))


def sizes(
    plan: Plan,
    recipe: Recipe,
    settings: Settings,
    ledger: Ledger,
    sim: Simulator,
    bytes_: Footprint,
    fixed_start: bool,
) -> Sizes:
    widest, actions = widest_chunk(ledger, sim, bytes_, plan.sites), sim.num_actions
    if plan.exact:
        room = ledger.memory // (8 * plan.sites * actions * sum(bytes_))
        draws = 1 if plan.deterministic else min(plan.least, 64, _power(room))
        chunk = _power(np.clip(plan.typical * draws // 16, 16 if plan.deterministic else 64, max(widest, 16)))
        rows, tested = max(chunk // draws, 1), min(plan.sites, max(4, plan.typical // (16 * actions)))
        if not plan.deterministic:
            chunk = min(max(chunk, _power(plan.typical * plan.least // 16)), widest)
    else:
        draws, tested = min(plan.least, recipe.draws), max(plan.sites // (4 if recipe.pointwise else 8), 1)
        tested = min(tested, 64) if recipe.direct else min(tested, 32)
        rows = min(tested * actions, max(widest // draws, 1))
        chunk = min(plan.sites * draws * _power(plan.least // (2 * draws)), widest)
    rows = sim.round_up(rows)
    shape = Shape(
        -(-plan.sites * actions // rows) * rows, draws, rows, plan.exact or recipe.pointwise, plan.exact
    )
    if plan.deterministic and fixed_start:
        batch, tested = int(np.clip(_power(ledger.max_steps // (64 * sim.horizon)), 2, 8)), 1
    else:
        batch = 128 if plan.index == 0 or sim.horizon > 256 else 512
        batch = min(batch, max(_power(ledger.max_steps // (8 * sim.horizon)), 8))
    kept = min(batch, _power(ledger.memory // (8 * sim.horizon * bytes_.state)))
    capacity = plan.sites if shape.states else max(plan.sites // (settings.num_regression or 3), 1)
    block = _power(min(max(widest, 256), 4096 * 256 // plan.sites if widest <= 2048 else widest))
    tested = min(settings.num_test or tested, plan.sites)
    return Sizes(shape, sim.round_up(chunk), block, capacity, tested, batch, kept)


def memory_needed(plan: Plan, recipe: Recipe, sim: Simulator, bytes_: Footprint) -> int:
    """Bytes that a round cannot do without. Kept draws come on top, and only while there is room."""
    layer = plan.sites * (bytes_.state + 4 * bytes_.features * (1 if recipe.pointwise or plan.exact else 0.5))
    draws = plan.sites * sim.num_actions * (1 if plan.exact else min(plan.least, recipe.draws))
    cloning = 0 if recipe.direct else plan.episodes * 3 * (sum(bytes_) + 64 * sim.num_actions)
    return int(sim.horizon * layer + draws * (3 * sum(bytes_) + 200) + cloning)


def first_plan(
    recipe: Recipe,
    pilot: Pilot,
    settings: Settings,
    ledger: Ledger,
    sim: Simulator,
    bytes_: Footprint,
    vast: bool = False,
) -> Plan:
    """The cheapest round that has a fair chance, cut down to the memory and the steps that there are.

    `vast` says that the states have proved too many for one shared pool.
    """
    shared = settings.stationary and pilot.exact and not vast
    pairs = sim.horizon * sim.num_actions
    floor = min(_FIRST_ROUND * (4 if pilot.rare else 1), ledger.remaining // 8)
    if pilot.deterministic:
        sites, least = 256, 1
    elif vast:
        sites, least = 128, DRAWS
    elif shared:  # Enough for a pool of 8 states, so long as a full pool leaves most of the budget.
        sites, least = 128, max(32, _power(min(floor, ledger.remaining / 128) / (8 * sim.num_actions)))
    elif pilot.exact:
        sites, least = 128, max(32, _power(floor / (2 * pairs)))
    else:
        sites, least = recipe.sites, recipe.draws
        while recipe.pointwise and sites < 128 and 4 * sites * pairs * least <= floor:
            sites *= 2
        if 2 * sites * pairs * least < floor:
            least = _power(floor / (sites * pairs) + 1)
    if settings.num_regression and not (pilot.exact or recipe.pointwise):
        sites = max(sites, 4 * settings.num_regression)
    sites = min(sites, recipe.max_sites)
    least = settings.num_samples or least
    most = 4 * least if pilot.exact and not pilot.deterministic and not settings.num_samples else least
    episodes = settings.clone_episodes or (
        8 if pilot.deterministic and pilot.fixed_start else recipe.episodes
    )
    plan = Plan(recipe.name, pilot.deterministic, pilot.exact, shared, sites, sites, least, most, episodes)
    while plan.sites > 16 and memory_needed(plan, recipe, sim, bytes_) > ledger.memory:
        plan = dataclasses.replace(plan, sites=plan.sites // 2)
    return _within_budget(plan, recipe, ledger, sim)


def _within_budget(plan: Plan, recipe: Recipe, ledger: Ledger, sim: Simulator) -> Plan:
    """Shrink a first round until it is sure to leave a policy."""
    each = max(0.7 * ledger.remaining / (1 if plan.shared else sim.horizon), 1)
    each /= sim.num_actions + 1 if recipe.direct else 1.5 * (sim.num_actions + 1)
    least = plan.least
    while least > DRAWS and 32 * least > each:
        least //= 2
    limit = int(np.clip(each // least, 2, plan.sites))
    sites = sim.round_up(plan.sites if plan.exact else limit)
    most = plan.most if least == plan.least else least
    return dataclasses.replace(
        plan,
        sites=sites,
        limit=limit if plan.exact else sites,
        least=least,
        most=most,
        episodes=sim.round_up(plan.episodes),
    )


def grown(plan: Plan, recipe: Recipe, settings: Settings, sim: Simulator, sites: float, draws: int) -> Plan:
    """The next round's plan, with up to `sites` times the states and `draws` times the draws."""
    limit = max(min(int(plan.limit * sites), recipe.max_sites), plan.limit)
    room = max(plan.sites, min(1 << (limit - 1).bit_length(), recipe.max_sites)) if plan.exact else limit
    room = sim.round_up(room)
    least, most = plan.least, plan.most
    if draws > 1 and not plan.deterministic and not settings.num_samples:
        least = min(_power(max(least, DRAWS) * draws), _MOST_DRAWS)
        most = 4 * least
    episodes = plan.episodes if settings.clone_episodes else min(int(plan.episodes * min(sites, 2)), 1 << 15)
    return dataclasses.replace(
        plan,
        sites=room,
        limit=limit if plan.exact else room,
        least=least,
        most=most,
        episodes=sim.round_up(episodes),
        index=plan.index + 1,
    )
