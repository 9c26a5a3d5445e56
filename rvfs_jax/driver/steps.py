"""Calling a pure learner from the host, and running any such learner as an algorithm."""

from __future__ import annotations

import dataclasses
from typing import Any, ClassVar, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rvfs_jax.driver import background, comparing, donation
from rvfs_jax.driver.base import Info, Ledger, Outcome, OutOfStepsError, Status, untrained
from rvfs_jax.driver.scoring import Score, metrics, run_episodes
from rvfs_jax.policies.base import as_policy
from rvfs_jax.protocol import Fault, Simulator
from rvfs_jax.pytrees import Bundle, PyTree, by_name, from_names, put

MOST_ITERATIONS = 32
"""Of one call to the device, so that a signal or a checkpoint waits seconds at most."""

_SCORES, _SCORING_SHARE, _LEAST_EPISODES, _MOST_EPISODES = 10, 0.04, 16, 1024


@runtime_checkable
class Learner(Protocol):
    """A run as pure functions. `train` takes any such object in place of an algorithm.

    `train(key, ...)` starts from `init(fold_in(key, 1))`, and gives step `i` the key
    `fold_in(fold_in(key, 2), i)`.
    """

    @property
    def iterations(self) -> int:
        """How often to call `step`."""

    def init(self, key: Array) -> PyTree:
        """The first state: a pytree of arrays."""

    def step(self, key: Array, state: PyTree) -> tuple[PyTree, Any]:
        """The next state, and a dict or a named tuple of arrays that has `simulator_steps`."""

    def policy(self, state: PyTree) -> Any:
        """A `Policy`; or `jax.tree_util.Partial(function, *arrays)`, of `(obs, layer, legal)`."""


def _chunk(
    learner: Bundle[Any], key: Array, state: PyTree, first: Array, count: Array
) -> tuple[PyTree, Any, Array]:
    # Inside the loop, XLA would copy the generator into each reader of a key.
    keys = jax.vmap(jax.random.fold_in, (None, 0))(key, first + np.arange(MOST_ITERATIONS, dtype=np.int32))

    def step(state: PyTree, index: Array) -> tuple[PyTree, dict[str, Array]]:
        state, info = learner.value.step(keys[index], state)
        info = info._asdict() if hasattr(info, "_asdict") else info
        if not (isinstance(info, dict) and "simulator_steps" in info):
            raise ValueError("A learner's step must give (state, info), where info has simulator_steps.")
        return state, info

    def body(carry: tuple[PyTree, Any, Array]) -> tuple[PyTree, Any, Array]:
        state, info = step(carry[0], carry[2])
        return state, put(carry[1], carry[2], info), carry[2] + 1

    def goes_on(carry: tuple[PyTree, Any, Array]) -> Array:
        return (carry[2] < count) & ~jnp.any(carry[1].get("fault", 0))

    like = jax.eval_shape(step, state, jnp.int32(0))[1]
    infos = jax.tree.map(lambda x: jnp.zeros((MOST_ITERATIONS, *x.shape), x.dtype), like)
    return jax.lax.while_loop(goes_on, body, (state, infos, jnp.int32(0)))


def advance(key: Array, learner: Any, state: PyTree, first: int, count: int) -> tuple[PyTree, dict[str, Any]]:
    """Call `step` up to `count` times, fewer after a fault. It takes the state's buffers."""
    span = np.int32(first), np.int32(min(count, MOST_ITERATIONS))
    chunk, *arguments = donation.call_of(_chunk, key, Bundle(learner), state, *span)
    background.prepare(chunk, *arguments)
    state, *rest = chunk(*arguments)
    infos, made = jax.device_get(rest)
    return state, jax.tree.map(lambda x: x[:made], infos)


def raise_fault(infos: dict[str, Any]) -> None:
    if "fault" in infos and "fault_layer" in infos:
        Fault.check(
            infos["fault"][-1], int(infos["fault_layer"][-1]), infos.get("fault_observation", [None])[-1]
        )


@dataclasses.dataclass(frozen=True)
class Driven:
    """A learner as an algorithm: call `step`, score now and then, and keep the best policy."""

    learner: Learner

    takes_any_task: ClassVar[bool] = True

    def init(self, ledger: Ledger, sim: Simulator) -> dict[str, Any]:
        if not self.learner.iterations >= 1:
            raise ValueError(f"A learner needs at least 1 iteration, and this has {self.learner.iterations}.")
        arrays = jax.tree.map(jnp.array, by_name(self.learner.init(ledger.next_key())))
        return {
            "arrays": arrays,
            "key": ledger.next_key(),
            "iteration": 0,
            "scored": 0,
            "cost": 0,
            "best": None,
        }

    def _state(self, arrays: dict[str, Any], ledger: Ledger) -> PyTree:
        return from_names(jax.eval_shape(self.learner.init, ledger.key), arrays)

    def _policy(self, arrays: dict[str, Any], ledger: Ledger, sim: Simulator) -> Any:
        state = self._state(jax.tree.map(jnp.array, arrays), ledger)
        return as_policy(ledger.key, sim, self.learner.policy(state))

    def step(
        self, state: dict[str, Any], ledger: Ledger, sim: Simulator, baseline: Any = None
    ) -> tuple[Any, Info]:
        total, done, cost = int(self.learner.iterations), state["iteration"], state["cost"]
        due = min(-(-(done * _SCORES // total + 1) * total // _SCORES), total)
        if not (count := min(due - done, ledger.remaining // cost if cost else 1)):
            raise OutOfStepsError
        now, infos = advance(state["key"], self.learner, self._state(state["arrays"], ledger), done, count)
        steps = infos["simulator_steps"]
        # A step's cost is known only afterwards, so the first may pass the budget.
        ledger.by_phase["learner"] = ledger.by_phase.get("learner", 0) + int(steps.sum(dtype=np.int64))
        ledger.calls += int(infos.get("simulator_calls", np.ones_like(steps)).sum(dtype=np.int64))
        state.update(arrays=by_name(now), iteration=done + len(steps), cost=max(cost, int(steps.max())))
        raise_fault(infos)
        if state["iteration"] < due:
            return state, Info("learner")

        wanted = _SCORING_SHARE * state["cost"] * total / (_SCORES * sim.horizon)
        batch = 1 << int(np.clip(wanted, _LEAST_EPISODES, _MOST_EPISODES)).bit_length() - 1
        policy, best = self._policy(state["arrays"], ledger, sim), state["best"]
        score = Score.of(run_episodes(ledger, sim, policy, batch).returns)
        pair = best and (self._policy(best["arrays"], ledger, sim), policy)
        if kept := not (best and comparing.stays_best(ledger, sim, best, pair, score, 1, batch)):
            state["best"] = {"arrays": jax.tree.map(jnp.array, state["arrays"]), "score": list(score)}
        said = {
            name: x[-1].item() for name, x in infos.items() if np.ndim(x) == 1 and name != "simulator_steps"
        }
        info = Info(
            "score", round=said | {x: y for x, y in metrics(score, best=kept).items() if y is not None}
        )
        if due < total:
            return state, info
        return state, info._replace(
            status=Status.ROUND_LIMIT, message=f"The learner made its {total:,} iterations."
        )

    def outcome(self, state: dict[str, Any], ledger: Ledger, sim: Simulator) -> Outcome:
        if not state["iteration"]:
            return untrained(ledger, sim, type(self.learner).__name__)
        return Outcome(
            self._policy((state["best"] or state)["arrays"], ledger, sim), None, type(self.learner).__name__
        )
