"""One iteration of the stream: reset, walk, test the width, fit."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from rvfs_jax.learners.stream import fit
from rvfs_jax.learners.stream.config import Config
from rvfs_jax.learners.stream.core import Core, Places
from rvfs_jax.learners.stream.fit import Moments, rows
from rvfs_jax.learners.stream.muon import optimiser
from rvfs_jax.learners.stream.survey import Survey, coordinates
from rvfs_jax.learners.stream.trials import HEADS, Trials
from rvfs_jax.learners.stream.walk import FRESH, Roles, Steps, Walkers, leaders, walk
from rvfs_jax.policies.action_values import DISCOUNTED, ActionValues, Params
from rvfs_jax.policies.base import Policy, observation_spec
from rvfs_jax.policies.planner import Planner, SharedKeyPlanner
from rvfs_jax.protocol import Fault, Simulator, all_finite
from rvfs_jax.pytrees import Bundle, select, take

_PAIRS_FROM, _PAIRS_UNTIL = 0.7, 0.9
"""The correlation of a pair's backups at which more walkers get a shadow, and at which all do."""

_EXPLORING_DENSE, _EXPLORING_SPARSE = 0.1, 0.4
"""The share of a period in which width is sought: if the reward changes at every step, and if it hardly does.

Far states cost the network precision where the policy goes, and a dense reward is a guide of its own.
"""

_TRIAL_SHARE = 0.1
"""The trials remember about this share of a run."""

_PLANNER_SAMPLES = 8


class State(NamedTuple):
    """A run of the stream between two iterations."""

    iteration: Array  # [] int32
    period: Array  # [2] int32: the iterations between which the learning rate falls to 0
    params: Params
    momenta: optax.OptState
    moments: Moments
    walkers: Walkers
    survey: Survey
    core: Core
    trials: Trials
    density: Array  # [] float32: how often the reward changes within an episode, its last step aside


class Info(NamedTuple):
    """What one iteration did."""

    simulator_steps: Array  # [] int32
    episodes: Array  # [] int32: those that ended, of the walkers that began at a fresh start
    return_sum: Array  # [] float32: their returns, which exploration lowers
    core_size: Array  # [] int32
    fault: Array  # [] int32: not 0 if the simulator gave a NaN or an infinity. That episode was ended.
    fault_layer: Array  # [] int32: 0 if there is no fault
    fault_observation: Array  # [9] float32: the first entries of the stepped state's, padded with infinities


def _check(state: State) -> None:
    if not isinstance(state, State):
        raise ValueError(
            f"state must come from init or step, but is of type {type(state).__name__}. "
            "step takes (key, state) and gives (state, info)."
        )
    if state.iteration.ndim:
        raise ValueError(
            f"state holds a batch of runs, of shape {state.iteration.shape}. "
            "Use jax.vmap, or pick one with jax.tree.map(lambda x: x[0], state)."
        )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Learner:
    """A run of the stream as pure functions, for use under `jit`, `vmap` and `scan`. It is a pytree."""

    sim: Simulator
    config: Config = dataclasses.field(metadata={"static": True})

    @property
    def iterations(self) -> int:
        """How many calls of `step` the budget pays for. The learning rate reaches 0 after the last."""
        return self.config.iterations

    @property
    def _network(self) -> ActionValues:
        return ActionValues(self.sim.horizon, self.sim.num_actions)

    def _fresh(self, key: Array, count: int) -> tuple[Places, Array]:
        """Fresh starts, and whether any had an observation that is not finite."""
        drawing, naming = jax.random.split(key)
        states = jax.vmap(self.sim.init)(jax.random.split(drawing, count))
        finite = jax.vmap(lambda x: all_finite(self.sim.observe(x)))(states)
        states = take(states, jnp.where(finite, jnp.arange(count), finite.argmax()))
        lineage = jax.random.randint(naming, (), 0, 1 << 24, jnp.int32) + jnp.arange(count, dtype=jnp.int32)
        return Places(states, jnp.zeros(count, jnp.int32), lineage), ~finite.all()

    @jax.jit
    def init(self, key: Array) -> State:
        """The state before the first iteration. It takes no simulator step."""
        starting, weighting = jax.random.split(key)
        network, starts = self._network, self._fresh(starting, self.config.walkers)[0]
        observations = jax.vmap(self.sim.observe)(starts.state)
        reached = coordinates(observations)
        survey, cells, _ = Survey.around(reached[0]).visit(reached, jnp.zeros(len(reached), jnp.float32))
        trials = Trials.begin(self.sim.horizon, network.discounts[DISCOUNTED])
        params = network.init(weighting, take(observations, 0)) | trials.choice()
        return State(
            jnp.int32(0),
            jnp.array([0, self.iterations], jnp.int32),
            params,
            optimiser().init(params["weights"]),
            Moments.zeros(len(network.discounts)),
            Walkers.at(starts),
            survey,
            Core.empty(starts, cells, self.config.core_size),
            trials,
            jnp.float32(0),
        )

    @jax.jit
    def step(self, key: Array, state: State) -> tuple[State, Info]:
        """One iteration, at a cost of `info.simulator_steps`."""
        _check(state)
        sim, config, network = self.sim, self.config, self._network
        resetting, walking, admitting, fitting = jax.random.split(key, 4)
        span = jnp.maximum(state.period[1] - state.period[0], 1).astype(jnp.float32)
        progress = ((state.iteration - state.period[0]).astype(jnp.float32) / span).clip(0, 1)
        until = _EXPLORING_SPARSE + state.density * (_EXPLORING_DENSE - _EXPLORING_SPARSE)
        pairs, roles = self._pairs(state), Roles.of(config, (progress < until) | state.trials.flat)
        walks = leaders(config.walkers, pairs) == jnp.arange(config.walkers)

        core, walkers, starts, bad_start = self._reset(resetting, state, roles.origin, walks)
        age = state.iteration.astype(jnp.float32) / state.period[1].clip(1).astype(jnp.float32)
        walkers, steps = walk(walking, sim, config, network, state.params, roles, walkers, starts, pairs, age)
        survey, core, bonus = self._test(state.survey, core, steps, walkers, roles.origin, pairs)

        data = fit.examples(network, steps, bonus, pairs, state.density)
        errors = data.error[:, state.params["head"]]
        core = core.admit_surprising(
            admitting, rows(steps.places), errors, config.walkers // 4, state.iteration
        )
        params, moments = fit.rescale(network, state.params, state.moments, data, state.iteration, progress)
        params, momenta = fit.descend(
            fitting, config, network, params, state.momenta, moments, data, progress
        )

        whole = steps.ended & walks & (roles.origin == FRESH)
        counted = whole & (roles.candidate == np.arange(len(HEADS))[:, None, None])
        keep = jnp.exp(-1 / (_TRIAL_SHARE * span))
        trials = state.trials.record(steps.earned.ravel(), counted.reshape(len(HEADS), -1), keep)
        worst = steps.fault.argmax()
        info = Info(
            jnp.int32(config.batch),
            whole.sum(dtype=jnp.int32),
            (whole * steps.earned).sum(),
            core.size,
            jnp.maximum(steps.fault.max(), bad_start),
            jnp.where(bad_start, Fault.AT_START, steps.places.layer.ravel()[worst] * steps.fault.any()),
            sim.glimpse(take(steps.places.state, jnp.unravel_index(worst, steps.fault.shape))),
        )
        params |= trials.choice()
        changes = (steps.reward != jnp.roll(steps.reward, 1, 0)) & ~(
            steps.ended | jnp.roll(steps.ended, 1, 0)
        )
        density = state.density + (changes.mean(dtype=jnp.float32) - state.density) / (
            state.iteration.astype(jnp.float32) + 1
        )
        parts = params, momenta, moments, walkers, survey, core, trials, density
        return State(state.iteration + 1, state.period, *parts), info

    def _pairs(self, state: State) -> Array:
        """A shadow costs a step that could have shown a new state. It pays where it cancels most noise."""
        correlation = state.moments.correlation[state.params["head"]]
        share = ((correlation - _PAIRS_FROM) / (_PAIRS_UNTIL - _PAIRS_FROM)).clip(
            1 / 8, 1
        ) * self.config.resets
        return jnp.round(share * (self.config.walkers // 2)).astype(jnp.int32)

    def _reset(
        self, key: Array, state: State, origin: Array, walks: Array
    ) -> tuple[Core, Walkers, Places, Array]:
        """Draw this iteration's starts of each kind, and send half of the core's walkers to one at once."""
        config = self.config
        count = config.walkers + max(2 * config.batch // self.sim.horizon, config.walkers)
        keys = jax.random.split(key, 4)
        fresh, bad_start = self._fresh(keys[0], count)
        core, wide = state.core.widest(keys[1], state.survey, count)
        starts = jax.tree.map(lambda *x: jnp.stack(x), fresh, core.surprising(keys[2], count), wide)
        sent = walks & (origin != FRESH) & jax.random.bernoulli(keys[3], 0.5, origin.shape)
        walkers = select(sent, Walkers.at(take(starts, (origin, np.arange(config.walkers)))), state.walkers)
        return core.worn(walkers.places.lineage, jnp.zeros_like(sent), sent), walkers, starts, bad_start

    def _test(
        self, survey: Survey, core: Core, steps: Steps, walkers: Walkers, origin: Array, pairs: Array
    ) -> tuple[Survey, Core, Array]:
        """Measure the width of each state reached and keep the widest. Gives the exploring head's rewards."""
        config, slots = self.config, jnp.arange(self.config.walkers)
        walks, half = leaders(config.walkers, pairs) == slots, config.walkers // 2
        before, after = map(jax.vmap(coordinates), (take(steps.observation, np.s_[:, :half]), steps.reached))
        if config.shared_key:
            both = (slots < pairs) & ~steps.ended & ~steps.ended[:, ::-1]
            survey = survey.compare(
                *rows((before, after[:, :half], after[:, ::-1][:, :half], both[:, :half]))
            )
        time = (steps.places.layer + 1).astype(jnp.float32) / self.sim.horizon
        survey, cells, widths = survey.visit(*rows((after, time)))
        widths = widths.reshape(time.shape)

        following = jax.tree.map(
            lambda x, last: jnp.concatenate([x[1:], last[None]]), steps.places, walkers.places
        )
        restarted, fresh = steps.ended & walks, origin == FRESH
        core = core.worn(*rows((following.lineage, restarted & fresh, restarted & ~fresh)))
        core = core.admit_wide(rows(following), cells, (widths * (walks & ~steps.ended)).ravel())
        # Rewarding the rise, and only once, keeps an explorer from loitering where the width is large.
        earlier = jnp.concatenate([widths[:1], widths[:-1]])[:, leaders(config.walkers, pairs)]
        again = jnp.concatenate([steps.repeated[1:], steps.repeated[-1:]]) & walks
        return survey, core, jnp.maximum(widths - earlier / 2, 0) * ~again

    def policy(self, state: State) -> Policy:
        """The executable policy, as `train` returns it."""
        _check(state)
        spec = observation_spec(jax.random.key(0), self.sim)
        return Policy(
            Bundle(self._network), state.params, self.sim.horizon, self.sim.num_actions, spec
        ).acting_in(self.sim)

    def planner(self, policy: Policy) -> Planner:
        """The best backup of the values behind `policy`, from fresh draws."""
        return SharedKeyPlanner(self.sim.for_users(), policy.family, policy.params, _PLANNER_SAMPLES)
