"""One iteration of the stream: choose the resets, step the batch, and fit."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from rvfs_jax.checks import check_key
from rvfs_jax.kernels.extremes import Extremes
from rvfs_jax.kernels.keys import fork, forks
from rvfs_jax.kernels.risk import Risk
from rvfs_jax.learners.stream import advantages, fit, hints, privileged, resets, waiver
from rvfs_jax.learners.stream.advantages import Experience
from rvfs_jax.learners.stream.carries import Rememberers
from rvfs_jax.learners.stream.collect import Batch, Collector, Rows, Steps, lent_rows
from rvfs_jax.learners.stream.config import Config
from rvfs_jax.learners.stream.core import Core
from rvfs_jax.learners.stream.loss import Losses, Weights
from rvfs_jax.learners.stream.multipliers import Multipliers, Prices
from rvfs_jax.learners.stream.muon import muon
from rvfs_jax.learners.stream.pooling import Devices
from rvfs_jax.learners.stream.schedule import Returns, Schedule
from rvfs_jax.learners.stream.searches import Slots, Sources, Trail
from rvfs_jax.learners.stream.starts import Starts
from rvfs_jax.learners.stream.state import Info, Shard, State
from rvfs_jax.learners.stream.tuning import Tuning
from rvfs_jax.learners.stream.units import Moments
from rvfs_jax.policies.actor import Actor
from rvfs_jax.policies.base import Policy
from rvfs_jax.protocol import Fault, Simulator, all_finite
from rvfs_jax.pytrees import Bundle, by_name, from_names, repeat, select, to_device

_LEAST_ON_POLICY = 1 / 8
"""An iteration in which searches leave the environments less than this share of the steps is not fitted."""

_CLONING_SPAN = 0.08
"""The share of a run that only clones a baseline."""

_BASELINE_SPAN = 0.25
"""The share of a run by which the baseline is let go."""

_BASELINE_WEIGHT = 0.3
"""Of its labels, when the cloning ends."""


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
    tuning: Tuning
    learning_rate: Array | None = None  # at the start. None is chosen, and so for the others.
    discount: Array | None = None
    temperature: Array | None = None
    network: Bundle[Any] | None = None
    optimizer: Bundle[Any] | None = None  # a transformation, or a function from a learning rate to one
    baseline: Bundle[Any] | None = None  # a rule or a policy, to clone at first
    risk: Risk | None = None  # with it, `config.draws` is 2
    limits: dict[str, Array] | None = None  # on the means of costs, in the order of their names

    @property
    def iterations(self) -> int:
        """How many calls of `step` the budget pays for. The learning rate reaches 0 after the last."""
        return self.config.iterations

    @property
    def actor(self) -> Actor:
        return self.config.actor(self.sim, self.network and self.network.value)

    @property
    def _rememberers(self) -> Rememberers:
        return Rememberers(
            self.sim, self.actor, self.baseline and self.baseline.value, len(self.limits or ())
        )

    @jax.jit
    def init(self, key: Array) -> State:
        """The state before the first iteration. It takes no simulator step."""
        check_key(key)
        sim = self.sim
        config = self.config
        starting, weighting = forks(key, 2)
        start = sim.init(starting)
        observation = sim.observe(start)
        params = self.actor.init(
            weighting, observation, self._discount(Schedule.begin(config)), len(self.limits or ())
        )
        blank = self._rememberers.blank()
        seen = observation, jnp.int32(0), sim.legal(start)
        heads = self.actor.heads(params, *seen, blank.actor)
        if (more := sim.observe_privileged(start)) is not None:
            params = privileged.added(fork(weighting, 1), params, more, len(heads.features), config.hidden)
        optimiser = self._optimiser(jnp.float32(0), jnp.float32(1))
        rows = Rows.starting(repeat(start, config.envs), blank)
        source = Sources(start, blank, self._rememberers.read(blank, heads.memory, *seen))
        slots = Slots.idle(sim, config, source) if config.slots else None
        shard = Shard(
            batch=Batch(rows, Starts.blank(start, config.start_batches * config.envs), slots),
            waiting=rows,
            trail=slots and Trail.blank(slots, config, sim.horizon),
            paths=Core.empty(start, blank, sim.actions.blank(), config.core_size),
            far=Core.empty(start, blank, sim.actions.blank(), max(config.far_size, 1)),
        )
        return State(
            iteration=jnp.int32(0),
            period=jnp.array([0, self.iterations], jnp.int32),
            model=fit.Model(params, optimiser.init(params["weights"]), Moments.zeros()),
            schedule=Schedule.begin(config),
            shards=shard if sim.mesh is None else repeat(shard, config.devices),
            multipliers=Multipliers.zeros(len(self.limits)) if self.limits else None,
        )

    def warm_start(self, key: Array, policy: Policy) -> State:
        """As `init`, with the weights of a trained policy."""
        return self.with_weights(self.init(key), policy)

    def with_weights(self, state: State, policy: Any) -> State:
        """`state` acting as `policy`, if that has this learner's network. New inputs start with no weight."""
        family = policy.family.value if isinstance(policy, Policy) else None
        if not isinstance(family, Actor) or family.network != self.actor.network:
            return state
        is_limited = "caution" in policy.params
        if (family.network is not None or is_limited) and family.memory_width != self.actor.memory_width:
            return state  # Memory adds a layer to such a network, and inputs before the caution.
        if policy.history_window != self.sim.history_window:
            return state
        params = by_name(state.model.params)
        given = by_name(policy.params)

        def fits(name: str) -> bool:
            old = np.shape(given[name])
            new = np.shape(params.get(name, 0))
            return name in params and len(old) == len(new) and old[1:] == new[1:] and old[:1] <= new[:1]

        if (family.horizon is None) != self.sim.endless or not all(map(fits, given)):
            return state
        if self.discount is not None:
            del given["discount"]
        given = {name: x for name, x in given.items() if name not in ("caution", "tilt")}
        for name, old in jax.device_get(given).items():
            params[name] = np.zeros(params[name].shape, params[name].dtype)
            params[name][tuple(map(slice, np.shape(old)))] = old
        params = to_device(from_names(state.model.params, params))
        return state._replace(model=state.model._replace(params=params))

    def _layout(self) -> State:
        """Which axes of a state are split among the devices."""
        assert self.sim.mesh is not None
        whole: Any = PartitionSpec()
        split: Any = PartitionSpec(self.sim.mesh.axis_names)
        return State(whole, whole, whole, whole, shards=split, multipliers=whole)

    def placed(self, state: State) -> State:
        """`state` on the devices as `step` returns it, so that it causes no second trace."""
        if (mesh := self.sim.mesh) is None:
            return jax.device_put(state)
        return jax.device_put(state, State(*(NamedSharding(mesh, spec) for spec in self._layout())))  # type: ignore[arg-type]

    @jax.jit
    def step(self, key: Array, state: State) -> tuple[State, Info]:
        """One iteration, at a cost of `info.simulator_steps`, which is the same for each."""
        _check(state)
        check_key(key)
        if (mesh := self.sim.mesh) is None:
            return self._iterate(key, state, Devices())
        devices = Devices(mesh.axis_names)

        def on_one_device(learner: Learner, key: Array, state: State) -> tuple[State, Info]:
            state = state._replace(shards=jax.tree.map(lambda x: x.squeeze(0), state.shards))
            state, info = learner._iterate(fork(key, devices.index), state, devices)
            return state._replace(shards=jax.tree.map(lambda x: x[None], state.shards)), info

        alone = dataclasses.replace(self, sim=dataclasses.replace(self.sim, mesh=None))
        whole = PartitionSpec()
        return jax.shard_map(
            on_one_device,
            mesh=mesh,
            in_specs=(whole, whole, self._layout()),
            out_specs=(self._layout(), whole),
            check_vma=False,
        )(alone, key, state)

    def _iterate(self, key: Array, state: State, devices: Devices) -> tuple[State, Info]:
        """Here `state.shards` is this device's own."""
        sim = self.sim
        config = self.config
        params = state.model.params
        resetting, collecting, fitting = forks(key, 3)
        shard, restarting = self._reset(resetting, state)
        bar = state.schedule.bar(self.tuning)
        slots_before = shard.batch.slots
        collector = Collector(
            sim,
            config,
            self._rememberers,
            params,
            shard.waiting,
            restarting,
            bar,
            params["units"]["value"],
            self.risk,
            state.multipliers and Prices(tuple(self.limits or ()), state.multipliers.values),
        )
        batch, steps, last, extremes = collector.collect(collecting, shard.batch)
        state = state._replace(shards=shard._replace(batch=batch))

        search_steps = config.draws * devices.sum((~steps.on_policy).sum(dtype=jnp.int32))
        searches = paths = jnp.int32(0)
        if slots_before is not None:
            state, searches, paths = self._settle_searches(state, slots_before, steps, search_steps, devices)
        shard = state.shards
        schedule = state.schedule
        if sim.endless:
            returns = Returns.of(steps.reward.mean(0), batch.rows.fresh, devices)
        else:
            returns = Returns.of(steps.earned.ravel(), (steps.ended & steps.fresh).ravel(), devices)
            elapsed = 1 / state.span
            age = (state.iteration + 1) / state.span
            rewarded = state.model.moments.rewarded
            schedule = schedule.after_episodes(returns, rewarded, elapsed, age, self.tuning)
        if config.far_size:
            shard = resets.keep_far_states(sim, config, shard, steps, last)
            fresh = steps.on_policy & steps.fresh
            restarted = steps.on_policy & ~steps.fresh
            schedule = schedule._replace(
                yields=schedule.yields.updated(steps.reward, fresh, restarted, devices)
            )

        state = state._replace(
            shards=shard, schedule=schedule, multipliers=self._steer(state, steps, devices)
        )
        model, losses, fitted = self._fit_if_fed(fitting, state, steps, last.value, devices)
        finite = all_finite((model.params["weights"], model.params["units"], model.moments))
        model = jax.lax.cond(finite, lambda: model, lambda: state.model)
        info = Info(
            simulator_steps=jnp.int32(config.batch),
            simulator_calls=jnp.int32(config.length),
            episodes=returns.episodes.astype(jnp.int32),
            return_sum=returns.episodes * returns.mean,
            core_size=devices.sum(shard.paths.size + shard.far.size),
            **_first_fault(steps, batch.starts.fault, devices),
            searches=searches,
            paths=paths,
            search_steps=search_steps,
            need=schedule.need,
            updates=(fitted * config.updates).astype(jnp.int32),
            diverged=(~finite).astype(jnp.int32),
            **jax.tree.map(lambda x: jnp.where(finite, x, 0), losses)._asdict(),
            blowups=devices.sum(steps.blowups.sum(dtype=jnp.int32)),
            extremes=extremes and _lowest(extremes, devices),
        )
        return state._replace(iteration=state.iteration + 1, model=model), info

    def _steer(self, state: State, steps: Steps, devices: Devices) -> Multipliers | None:
        """The multipliers after these steps. They rest while the actor only clones a baseline."""
        if self.limits is None or state.multipliers is None or steps.charges is None:
            return None
        charges = advantages.flat(steps.charges)
        bounds = jnp.stack(list(self.limits.values()))
        counted = steps.on_policy & steps.fresh & (steps.ended | self.sim.endless)
        excess = (charges.costs if self.sim.endless else charges.totals) - bounds
        rate = (1 - state.progress) * (self._baseline_progress(state) >= _CLONING_SPAN)
        sized = state.multipliers.sized(
            charges.reward, charges.costs, steps.on_policy.ravel(), state.progress, devices
        )
        return sized.steered(excess, counted.ravel(), 1 / state.span, rate, devices)

    def _baseline_progress(self, state: State) -> Array:
        """The run's progress while it holds to a baseline, which is in its first period; and else 1."""
        return jnp.where((state.period[0] > 0) | (self.baseline is None), 1, state.progress)

    def _settle_searches(
        self, state: State, before: Slots, steps: Steps, search_steps: Array, devices: Devices
    ) -> tuple[State, Array, Array]:
        """Keep the paths, and charge the steps. It also counts the searches that ended, and their paths."""
        assert steps.trail is not None
        config = self.config
        schedule = state.schedule
        shard, results = resets.keep_paths(
            config,
            state.shards,
            before,
            steps.trail,
            state.iteration,
            schedule.bar(self.tuning),
            state.model.params["discount"],
            self.sim.horizon,
        )
        searches, paths = devices.sum(jnp.stack([results.finished, results.found]).sum(1, dtype=jnp.int32))
        credit = schedule.credit + self._search_share(state) * config.batch - search_steps
        credit = jnp.minimum(credit, config.batch)  # What is unspent does not pile up into a burst.
        schedule = schedule.after_searches(results, devices)._replace(credit=credit)
        return state._replace(shards=shard, schedule=schedule), searches, paths

    def _search_share(self, state: State) -> Array:
        if self.config.search_share is not None:
            return jnp.float32(self.config.search_share)
        share = self.tuning.least_search_share + self.tuning.most_search_share * state.schedule.need
        return share * (1 - state.progress)

    def _far_share(self, state: State) -> Array:
        """At first no episode goes far, and at last the policy must suit its own starts."""
        share = self.tuning.far_restart_share
        schedule = state.schedule
        if self.sim.endless:
            return jnp.asarray(share / 2)
        midway = 4 * state.progress * (1 - state.progress)
        share *= midway * schedule.yields.relative**2  # Where an episode uses its rewards up, far is barren.
        return share * (1 + schedule.need / 2) * (1 - schedule.behind)

    def _reliance(self, schedule: Schedule) -> Array:
        """From 0 to 1: how far paths are used. A caller who sets the searches' share wants them used."""
        return jnp.float32(1) if self.config.search_share else schedule.need

    def _waiver(self, state: State) -> Array:
        """It ends late, since half of a cost can still stop the actor. A limit's price is never waived."""
        if self.limits:
            return jnp.float32(0)
        return self.tuning.waiver * self._reliance(state.schedule) * (1 - state.progress**4)

    def _reset(self, key: Array, state: State) -> tuple[Shard, Array]:
        """The shard as an iteration begins, and `[N]` flags for the rows that restart from a core set."""
        sim = self.sim
        config = self.config
        shard = state.shards
        schedule = state.schedule
        starting, restarting_key, renewing, planning = forks(key, 4)
        blank = self._rememberers.blank()
        far_share = self._far_share(state)
        restarts, restarting = resets.choose_restarts(restarting_key, config, shard.far, far_share)
        beginning = jnp.full(config.envs, state.iteration == 0)
        if sim.endless:
            beginning |= resets.renewals(renewing, config, restarting, state.span)
        batch = shard.batch._replace(starts=shard.batch.starts.refill(starting, sim, config.envs))
        shard = shard._replace(
            batch=resets.begin_episodes(config, batch, beginning, restarts, restarting, blank)
        )
        if shard.batch.slots is None:
            return shard._replace(waiting=restarts), restarting

        # More than their share are begun, since they end early. The credit holds them to it.
        wanted = jnp.ceil(1.5 * self._search_share(state) * config.envs / config.beam)
        wanted *= (schedule.credit > 0) & schedule.informed
        plan = schedule.plan(planning, config, sim.actions.real)
        shard = resets.launch_searches(sim, config, shard, wanted, plan, blank)
        lent = lent_rows(config, shard.batch.slots.active)  # type: ignore[union-attr]
        return shard._replace(waiting=select(lent, shard.waiting, restarts)), restarting & ~lent

    def _fit_if_fed(
        self, key: Array, state: State, steps: Steps, last_values: Array, devices: Devices
    ) -> tuple[fit.Model, Losses, Array]:
        def fitted() -> tuple[fit.Model, Losses]:
            return self._fit(key, state, steps, last_values, devices)

        if self.config.search_rows <= (1 - _LEAST_ON_POLICY) * self.config.envs:
            model, losses = fitted()
            return model, losses, jnp.array(True)
        fed = devices.min(steps.on_policy.mean(dtype=jnp.float32)) >= _LEAST_ON_POLICY
        unfitted = state.model, Losses(*(jnp.float32(0) for _ in Losses._fields))
        model, losses = jax.lax.cond(fed, fitted, lambda: unfitted)
        return model, losses, fed

    def _fit(
        self, key: Array, state: State, steps: Steps, last_values: Array, devices: Devices
    ) -> tuple[fit.Model, Losses]:
        actor = self.actor
        config = self.config
        schedule = state.schedule
        progress = state.progress
        shuffling, hinting = forks(key, 2)
        reliance = self._reliance(schedule)
        params = state.model.params | {"discount": self._discount(schedule)}
        moments = state.model.moments._replace(least=reliance * schedule.lead / 100)
        refunds = waiver.refunds(steps, schedule, moments.usual, self._waiver(state), devices)
        params, moments, experience = advantages.estimate(
            actor, params, moments, steps, last_values, schedule.path_peak, refunds, self.tuning, devices
        )
        # The scales of the inputs settle as the learning rate falls.
        rate = jnp.maximum(1 / moments.batches, moments.rate * (1 - progress) ** 2 / 2)
        params = fit.follow_inputs(actor, params, experience, rate, devices)

        weights = self._weights(state)
        if self.baseline is not None:
            experience, weights = self._hold_to_baseline(state, steps, experience, weights)
        model, losses = fit.descend(
            actor,
            fit.Model(params, state.model.optimiser_state, moments),
            self._optimiser(progress, moments.calm),
            weights,
            experience,
            fit.minibatches(shuffling, config, steps),
            hints.sample(hinting, self.sim, config, state.shards.paths),
            not config.accelerated,
            devices,
        )
        if self.sim.actions.real:
            floor = jnp.log(self.tuning.least_deviation * reliance * schedule.behind * (1 - progress))
            trained = model.params["weights"]
            trained = trained | {"spread": jnp.maximum(trained["spread"], floor)}
            model = model._replace(params=model.params | {"weights": trained})
        return model, losses

    def _weights(self, state: State) -> Weights:
        tuning = self.tuning
        schedule = state.schedule
        if self.config.counterfactuals:
            entropy = tuning.dense_entropy_weight
        elif self.sim.actions.real:
            entropy = tuning.entropy_weight
        else:
            density = 1 - state.model.moments.sparsity
            entropy = tuning.entropy_weight + density * (tuning.dense_entropy_weight - tuning.entropy_weight)
        imitation = tuning.imitation_weight * self._reliance(schedule) * schedule.behind
        imitation *= (state.shards.paths.size > 0) * (1 - state.progress)
        return Weights(
            policy=jnp.float32(1),
            value=tuning.value_weight,
            entropy=entropy * (1 - state.progress),
            imitation=imitation,
            baseline=jnp.float32(0),
            clip_range=tuning.clip_range,
        )

    def _hold_to_baseline(
        self, state: State, steps: Steps, experience: Experience, weights: Weights
    ) -> tuple[Experience, Weights]:
        """Label the actor's own states with the baseline's actions, as DAgger does, for less and less."""
        examples = experience.examples
        progress = self._baseline_progress(state)

        seen = advantages.flat(steps.carries.baseline), examples.observation, examples.layer, examples.legal
        labels = jax.lax.cond(
            progress < _BASELINE_SPAN,
            lambda: jax.vmap(self._rememberers.ask_baseline)(*seen)[1],
            lambda: examples.action,
        )
        cloning = progress < _CLONING_SPAN
        fading = ((_BASELINE_SPAN - progress) / (_BASELINE_SPAN - _CLONING_SPAN)).clip(0)
        return experience._replace(label=labels), weights._replace(
            policy=jnp.where(cloning, 0, weights.policy),
            entropy=jnp.where(cloning, 0, weights.entropy),
            imitation=jnp.where(cloning, 0, weights.imitation),
            baseline=jnp.where(cloning, 1, _BASELINE_WEIGHT * fading),
        )

    def _discount(self, schedule: Schedule) -> Array:
        if self.discount is not None:
            return self.discount
        tuning = self.tuning
        horizon = jnp.maximum(tuning.discount_horizon, tuning.delay_horizons * schedule.path_delay)
        is_short = self.sim.horizon <= tuning.discount_horizon
        return jnp.where(self.sim.endless | is_short | schedule.trial.is_undiscounted, 1, 1 - 1 / horizon)

    def _optimiser(self, progress: Array, calm: Array) -> optax.GradientTransformation:
        rate = self.learning_rate
        if rate is None:
            updates = float(max(self.iterations, 1) * self.config.updates)
            rate = self.tuning.learning_rate * jnp.sqrt(jnp.minimum(self.tuning.steady_updates / updates, 1))
        rate *= 1 - progress
        if self.optimizer is None:
            return muon(rate, calm, sum(self.sim.actions.sizes))
        own = self.optimizer.value
        return fit.at_rate(own, rate) if callable(own) else own

    def policy(self, state: State) -> Policy:
        """The executable policy, as `train` returns it."""
        _check(state)
        if self.temperature is not None:
            temperature = self.temperature
        elif self.sim.endless or self.sim.actions.real:
            temperature = jnp.float32(0)
        else:  # Where rewards are rare, a policy that is stuck gets no sign of it, and needs all its noise.
            least = 0.5 * (self.sim.actions.single and not self.limits)
            temperature = least + (1 - least) * state.model.moments.sparsity
        params = privileged.removed(state.model.params) | {"dither": temperature}
        return Policy.of(jax.random.key(0), self.sim, self.actor, params).acting_in(self.sim)


def _first_fault(steps: Steps, at_start: Array, devices: Devices) -> dict[str, Array]:
    """The fields of `Info` that name a fault: the first call's with one, on the first device with one."""
    call = steps.fault.any(1).argmax()
    row = steps.fault[call].argmax()
    code = jnp.where(at_start, 1, steps.fault[call, row]).astype(jnp.int32)
    layer = jnp.where(at_start, Fault.AT_START, steps.layer[call, row]).astype(jnp.int32)
    reports = devices.index == devices.min(jnp.where(code != Fault.NONE, devices.index, 1 << 30))
    found = {"fault": code, "fault_layer": layer, "fault_observation": steps.glimpse[call]}
    return devices.sum({name: jnp.where(reports & (code != Fault.NONE), x, 0) for name, x in found.items()})


def _lowest(extremes: Extremes, devices: Devices) -> Extremes:
    """Those of the device with the lowest reward."""
    if not devices.axes:
        return extremes
    holds_it = extremes.low == devices.min(extremes.low)
    reports = devices.index == devices.min(jnp.where(holds_it, devices.index, 1 << 30))
    return jax.tree.map(lambda x: devices.sum(jnp.where(reports, x, 0)).astype(x.dtype), extremes)
