"""One iteration of the stream: search if it is due, then walk and fit."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from rvfs_jax.checks import check_key
from rvfs_jax.kernels import sampling
from rvfs_jax.kernels.keys import forks
from rvfs_jax.kernels.rollout import ask
from rvfs_jax.kernels.search import BATCH, search
from rvfs_jax.learners.stream import fit
from rvfs_jax.learners.stream.config import Config
from rvfs_jax.learners.stream.core import Core
from rvfs_jax.learners.stream.effort import Effort
from rvfs_jax.learners.stream.muon import muon
from rvfs_jax.learners.stream.units import Moments
from rvfs_jax.learners.stream.walk import Starts, Walkers, streams_of, walk
from rvfs_jax.policies.actor import Actor
from rvfs_jax.policies.base import Policy
from rvfs_jax.policies.lookahead import Lookahead
from rvfs_jax.policies.planner import Planner, SharedKeyPlanner
from rvfs_jax.protocol import Fault, Simulator, all_finite
from rvfs_jax.pytrees import Bundle, if_so, select, take

_LEARNING_RATE = 6e-3

_ENTROPY, _CLONED_ENTROPY, _PARTS_ENTROPY = 0.02, 0.06, 0.1
"""Its weight. A clone of a baseline starts out too sure, and parts must stay unsure until they act as one."""

_DISCOUNT = 0.99
"""It is a device for learning, which a horizon within its reach does not get, nor a task with no end."""

_SENT = 0.5
"""The share of walkers that start on paths, at the most need. It falls to 0 over the run."""

_IMITATION, _UNTIL, _SHOWN = 0.3, 0.5, 1 / 8
"""Its weight at the most need; the share of the run in which that falls to 0; its share of a minibatch."""

_LONGEST_SEARCH = 0.05
"""The share of a run that one search may take at the most need."""

_CLONING, _HELD, _HOLD = 0.08, 0.25, 0.3
"""The share of a run that only clones a baseline; the share by which it is let go; its weight at first."""

_LIFE, _SHORT_LIFE, _FROM_CORE = 64, 8, 0.25
"""With no end: the iterations that a walker lasts, if fresh or from the core set; the latter's share."""

_PLANNER_SAMPLES, _PLANNER_STEPS = 8, 256


class State(NamedTuple):
    """A run of the stream between two iterations."""

    iteration: Array  # [] int32
    period: Array  # [2] int32: the iterations between which the learning rate falls to 0
    owed: Array  # [] int32: the steps taken beyond a batch for each iteration. It is at most 0 at the end.
    model: fit.Model
    walkers: Walkers
    starts: Starts
    core: Core
    effort: Effort

    @property
    def span(self) -> Array:
        return jnp.maximum(self.period[1] - self.period[0], 1).astype(jnp.float32)

    @property
    def progress(self) -> Array:
        return ((self.iteration - self.period[0]).astype(jnp.float32) / self.span).clip(0, 1)


class Info(NamedTuple):
    """What one iteration did. All but `fault_observation` are `[]`."""

    simulator_steps: Array  # int32, a search's included
    episodes: Array  # int32: those from fresh starts that ended; with no end, those under way
    return_sum: Array  # float32: their returns, or mean rewards, with actions drawn from the actor
    core_size: Array  # int32
    fault: Array  # int32: not 0 if the simulator gave a NaN or an infinity. That episode was ended.
    fault_layer: Array  # int32: 0 if there is no fault
    fault_observation: Array  # [9] float32: the first entries of the stepped state's, padded with infinities
    searches: Array  # int32: 0 or 1
    paths: Array  # int32: 1 if the search beat the policy
    search_steps: Array  # int32
    diverged: Array  # int32: 1 if the fit gave weights that are not finite, and was undone
    loss: (
        Array  # float32, as are the rest: see `fit.Losses`. All are 0 in an iteration that pays for a search.
    )
    policy_loss: Array
    value_loss: Array
    td_error: Array
    entropy: Array
    gradient_norm: Array

    @staticmethod
    def zeros() -> Info:
        floats = dict.fromkeys(("return_sum", *fit.Losses._fields), jnp.float32(0))
        floats["fault_observation"] = jnp.zeros(Fault.SHOWN + 1, jnp.float32)
        return Info(**dict.fromkeys(Info._fields, jnp.int32(0)) | floats)

    def faulted(self, code: Array, layer: Array, glimpse: Array) -> Info:
        """With this fault, if it is one and the first."""
        first, old = (code != Fault.NONE) & (self.fault == Fault.NONE), self[4:7]
        code, layer, glimpse = (
            jnp.where(first, x, y).astype(y.dtype) for x, y in zip((code, layer, glimpse), old, strict=True)
        )
        return self._replace(fault=code, fault_layer=layer, fault_observation=glimpse)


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
    learning_rate: Array | None = None  # at the start. None is the usual one, and so for the others.
    discount: Array | None = None
    network: Bundle[Any] | None = None
    optimizer: Bundle[Any] | None = None  # a transformation, or a function from a learning rate to one
    baseline: Bundle[Any] | None = None  # a rule or a policy, to clone at first

    @property
    def iterations(self) -> int:
        """How many calls of `step` the budget pays for. The learning rate reaches 0 after the last."""
        return self.config.iterations

    @property
    def actor(self) -> Actor:
        return self.config.actor(self.sim, self.network and self.network.value)

    def _optimiser(self, progress: Array, calm: Array) -> optax.GradientTransformation:
        # A long run is held back by the noise of its steps, and not by their number.
        usual = _LEARNING_RATE * min(2e6 / max(self.iterations * self.config.batch, 1), 1) ** 0.5
        rate = (usual if self.learning_rate is None else self.learning_rate) * (1 - progress)
        if self.optimizer is None:
            return muon(rate, calm)
        return own(rate) if callable(own := self.optimizer.value) else own

    @jax.jit
    def init(self, key: Array) -> State:
        """The state before the first iteration. It takes no simulator step."""
        check_key(key)
        (starting, weighting), sim, streams = forks(key, 2), self.sim, streams_of(self.config)
        starts = Starts.draw(starting, sim, self.config.walkers, jnp.array(False))
        one, usual = (
            take(starts.state, 0),
            jnp.where(sim.endless | (sim.horizon * (1 - _DISCOUNT) < 1.001), 1, _DISCOUNT),
        )
        params = self.actor.init(
            weighting, sim.observe(one), usual if self.discount is None else self.discount
        )
        momenta = self._optimiser(jnp.float32(0), jnp.float32(1)).init(params["weights"])
        return State(
            jnp.int32(0),
            jnp.array([0, self.iterations], jnp.int32),
            jnp.int32(0),
            fit.Model(params, momenta, Moments.zeros()),
            Walkers.at(take(starts.state, streams), jnp.zeros_like(streams), fresh=True),
            starts._replace(used=streams[-1] + 1),
            Core.empty(one, sim.actions.blank(), self.config.core_size),
            Effort.begin(),
        )

    @jax.jit
    def step(self, key: Array, state: State) -> tuple[State, Info]:
        """One iteration, at a cost of `info.simulator_steps`.

        Each is worth one batch of steps. Those after a search do nothing until it is paid for.
        """
        _check(state)
        check_key(key)
        (searching, learning), effort, batch = forks(key, 2), state.effort, self.config.batch
        effort = effort._replace(credit=effort.credit + effort.share * (1 - state.progress) * batch)
        both = state._replace(effort=effort), Info.zeros()
        if self.config.beam:
            due = effort.due & (state.owed <= 0) & (state.iteration < state.period[1] - 1)
            both = if_so(due, functools.partial(self._search, searching), both)
        state, info = if_so(both[0].owed <= 0, functools.partial(self._learn, learning), both)
        info = info._replace(core_size=state.core.size)
        return state._replace(iteration=state.iteration + 1, owed=state.owed - batch), info

    def _search(self, key: Array, both: tuple[State, Info]) -> tuple[State, Info]:
        """Search from a fresh start, guided by the network, and keep the path if it beats the policy."""
        (state, info), config, (picking, searching) = both, self.config, forks(key, 2)
        effort, params = state.effort, state.model.params
        longest = jnp.minimum(effort.share / 4, _LONGEST_SEARCH) * state.span
        longest = jnp.minimum(longest, (state.period[1] - state.iteration - 1).astype(jnp.float32))

        def guide(*seen: Any) -> tuple[Array, Array]:
            value, law, _ = self.actor.heads(params, *seen)
            return value, effort.trust * law

        path = search(
            searching,
            self.sim,
            take(state.starts.state, jax.random.bits(picking, dtype=jnp.uint32) % config.walkers),
            beam=config.beam,
            narrowed=jnp.round(effort.beam / BATCH) * BATCH,
            enough=effort.bar,
            max_steps=jnp.minimum(config.batch * longest, 2**27),
            guide=guide,
            surprise=jnp.where(effort.lucky, params["units"]["value"], jnp.inf),
            sees=config.sees,
        )
        # A discounted value makes too little of the costs that a path cut short has yet to pay.
        found, steps = path.live.any() & (path.rest >= 0) & (path.worth > effort.bar), path.simulator_steps
        core = state.core.add(path, params["discount"], found)
        effort = effort.searched(path, found, config.beam)
        info = info._replace(
            simulator_steps=steps, searches=jnp.int32(1), paths=found.astype(jnp.int32), search_steps=steps
        )
        return state._replace(owed=state.owed + steps, core=core, effort=effort), info.faulted(*path[-3:])

    def _learn(self, key: Array, both: tuple[State, Info]) -> tuple[State, Info]:
        """Walk on fresh keys, some walkers from the paths, and fit. The paths count for less and less."""
        (state, info), sim, config, actor = both, self.sim, self.config, self.actor
        (sending, showing, walking, fitting), progress = forks(key, 4), state.progress
        use = state.effort.need * (state.core.size > 0)
        places = take(state.core.sample(sending, config.walkers), streams_of(config))
        on_paths = Walkers.at(places.state, places.layer, fresh=False)
        sent = jnp.arange(config.walkers) // 2 * 2 < _SENT * use * (1 - progress) * config.walkers
        if sim.endless:
            state = self._renew(showing, state, on_paths)
        walkers, starts, steps, last = walk(
            walking, sim, config, actor, state.model.params, state.walkers, state.starts, on_paths, sent
        )

        hints = state.core.sample(
            showing, config.updates * int(_SHOWN * config.minibatch) * bool(config.beam)
        )
        seen, legal = jax.vmap(lambda x: (sim.observe(x), sim.legal(x)))(hints.state)
        shown = fit.Examples(
            seen, hints.layer, legal, sampling.as_pick(hints.action, sim.bounds), hints.worth
        )
        model, walked = fit.prepare(actor, state.model, steps, last, state.effort, progress)
        imitation = _IMITATION * use * state.effort.behind * (1 - progress / _UNTIL).clip(0)
        bonus = _ENTROPY if self.baseline is None or sim.actions.real else _CLONED_ENTROPY
        entropy = (1 - progress) * (_PARTS_ENTROPY if config.rivals else bonus)
        weights, data = fit.Weights(jnp.float32(1), entropy, imitation, jnp.float32(0)), walked.examples
        if self.baseline is not None:
            walked, weights = self._hold_to_baseline(state, walked, weights)
        optimiser = self._optimiser(progress, model.moments.calm)
        model, losses = fit.descend(fitting, config, actor, model, walked, shown, weights, optimiser)
        sound = all_finite((model.params["weights"], model.params["units"], model.moments))
        model = jax.tree.map(lambda new, old: jnp.where(sound, new, old), model, state.model)

        worst = steps.fault.argmax()
        info = info.faulted(starts.fault, jnp.int32(Fault.AT_START), info.fault_observation)
        info = info.faulted(
            steps.fault.max(), data.layer[worst], Fault.glimpse(take(data.observation, worst))
        )
        whole, earned, core, effort = steps.whole, steps.earned, state.core, state.effort
        if sim.endless:
            whole, earned = walkers.fresh, steps.reward.mean(0)
            core = core.keep(take(walkers.state, jnp.where(walkers.fresh, last, jnp.inf).argmin()))
        else:
            effort = effort.walked(earned.ravel(), whole.ravel(), (data.layer == 0) & (sim.horizon > 1))
        info = info._replace(
            simulator_steps=info.simulator_steps + config.batch,
            episodes=whole.sum(dtype=jnp.int32),
            return_sum=(whole * earned).sum(),
            diverged=(~sound).astype(jnp.int32),
            **jax.tree.map(lambda x: jnp.where(sound, x, 0), losses)._asdict(),
        )
        return State(*state[:2], state.owed + config.batch, model, walkers, starts, core, effort), info

    def _renew(self, key: Array, state: State, on_core: Walkers) -> State:
        """With no end, twins now and then begin again together: afresh, or from the core set."""
        (ending, starting), streams = forks(key, 2), streams_of(self.config)
        sent = (jnp.arange(self.config.walkers) // 2 * 2 + 2 <= _FROM_CORE * self.config.walkers) & (
            state.core.size > 0
        )
        life = jnp.where(sent, _SHORT_LIFE, jnp.maximum(_LIFE, state.span / 32))
        ends = jax.random.uniform(ending, life.shape, jnp.float32)[streams] * life < 1
        starts, fresh = state.starts.hand_out(starting, self.sim, ends & ~sent, streams)
        return state._replace(
            walkers=select(ends, select(sent, on_core, fresh), state.walkers), starts=starts
        )

    def _hold_to_baseline(
        self, state: State, walked: fit.Walked, weights: fit.Weights
    ) -> tuple[fit.Walked, fit.Weights]:
        """Label the actor's own states with the baseline's actions, as DAgger does, for less and less."""
        assert self.baseline is not None
        sim, rule, progress = self.sim, self.baseline.value, jnp.where(state.period[0] > 0, 1, state.progress)

        def label(observation: Any, layer: Array, legal: Array) -> Array:
            action = ask(rule, sim.endless, observation, layer, sim.actions.split(legal))
            return sampling.as_pick(sim.index_of(action), sim.bounds)

        x, cloning = walked.examples, progress < _CLONING
        labels = jax.lax.cond(progress < _HELD, lambda: jax.vmap(label)(*x[:3]), lambda: x.action)
        hold = jnp.where(cloning, 1, _HOLD * ((_HELD - progress) / (_HELD - _CLONING)).clip(0))
        return walked._replace(label=labels), fit.Weights._make([*(w * ~cloning for w in weights[:3]), hold])

    def policy(self, state: State) -> Policy:
        """The executable policy, as `train` returns it."""
        _check(state)
        # Where rewards are rare, a policy that is stuck gets no sign of it, and needs all its actor's noise.
        least = 0.5 * (self.sim.actions.single and not self.sim.endless)
        params = state.model.params | {"dither": least + (1 - least) * state.effort.need}
        return Policy.of(jax.random.key(0), self.sim, self.actor, params).acting_in(self.sim)

    def planner(self, policy: Policy) -> Planner | Lookahead:
        """The best backup of the value behind `policy`, from fresh draws."""
        if self.sim.endless or not self.sim.actions.single:
            return Lookahead(self.sim.for_users(), Bundle(policy), _PLANNER_STEPS)
        return SharedKeyPlanner(self.sim.for_users(), policy.family, policy.params, _PLANNER_SAMPLES)
