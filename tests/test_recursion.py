import jax
import pytest

import rvfs_envs
import rvfs_jax as rvfs
from rvfs_jax.algorithms.recursion import Recurser
from small_envs import Counted, Tree

KEY = jax.random.key(0)


def search(recurser, state, layer):
    """The paper's recursion, written as one."""
    while (failed := recurser.test(state, layer)) is not None:
        for deeper in range(failed, layer, -1):
            search(recurser, state, deeper)
    recurser.fit(state, layer)


def test_the_stack_opens_the_lock_with_the_calls_of_the_plain_recursion(monkeypatch):
    env, algorithm, calls = rvfs_envs.make("lock", horizon=6), rvfs.RVFS(schedule="recursive"), []

    def logged(method):
        def call(self, state, layer):
            result = method(self, state, layer)
            calls.append((method.__name__, layer, result, self.ledger.steps))
            return result

        return call

    monkeypatch.setattr(Recurser, "test", logged(Recurser.test))
    monkeypatch.setattr(Recurser, "fit", logged(Recurser.fit))
    result = rvfs.train(KEY, env, algorithm)
    assert result.status == "converged" and result.values == "Linear"
    assert rvfs.evaluate(jax.random.key(1), env, result.policy).mean >= 0.95
    by_stack, calls[:] = list(calls), []

    step = Recurser.step

    def plain(self, state):
        search(self, state, state.stack.pop())
        return step(self, state)

    monkeypatch.setattr(Recurser, "step", plain)
    rvfs.train(KEY, env, algorithm)
    assert calls == by_stack and len(calls) > 30


@pytest.mark.filterwarnings("ignore:The run ended before")
def test_the_recursion_counts_its_steps_and_says_why_it_stopped():
    env = Counted(Tree(5))
    result = rvfs.train(KEY, env, rvfs.RVFS(schedule="recursive", core_size=10))
    assert result.status == "core_full" and "core_size" in result.message
    assert max(result.rounds[0]["core_pairs"]) == 10 and result.simulator_steps == env.transitions
    assert rvfs.evaluate(KEY, env, result.policy, 2).mean >= 0.5

    result = rvfs.train(KEY, env, rvfs.RVFS(schedule="recursive", core_size=10), max_steps=1000)
    assert result.status == "step_budget" and result.simulator_steps <= 1000
    assert rvfs.evaluate(KEY, env, result.policy, 2).mean >= 0.5
