"""Small costs on the way to a goal: when they are waived, and that the goal is then learnt."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import control
import rvfs_jax as rvfs
from rvfs_jax.learners.stream.pooling import Devices
from rvfs_jax.learners.stream.schedule import Returns, Schedule
from rvfs_jax.learners.stream.waiver import refunds

USUAL = -0.002
REWARDS = np.float32([[0, -0.001, -0.003, -0.5, 1, -0.009]])
ON_POLICY = np.array([[True, True, True, True, True, False]])


def schedule_after(step_reward, density=0.0):
    """Of a policy that is far behind paths of 100 steps, whose last pays 1 and the others `step_reward`."""
    worth = 1 + 99 * step_reward
    blank = Schedule(**dict.fromkeys(Schedule._fields, jnp.float32(0)))
    return blank._replace(
        recent=Returns.zeros(),
        paths=1.0,
        success=1.0,
        path_worth=worth,
        path_peak=1 - worth / 100,
        path_delay=100.0,
        density=density,
    )


def refunded(schedule, strength=1.0):
    steps = SimpleNamespace(reward=jnp.asarray(REWARDS), on_policy=jnp.asarray(ON_POLICY))
    return REWARDS + refunds(steps, schedule, USUAL, strength, Devices())


@pytest.mark.parametrize("step_reward", [-0.004, 0.0, 0.003])
def test_what_a_path_pays_on_its_way_is_told_from_its_goal(step_reward):
    assert schedule_after(step_reward).path_step_reward == pytest.approx(0.99 * step_reward, abs=1e-7)


def test_small_costs_that_paths_pay_more_of_are_levelled_and_large_ones_stay():
    levelled = np.float32([[USUAL, USUAL, USUAL, -0.5, 1, USUAL]])
    np.testing.assert_allclose(refunded(schedule_after(-0.002)), levelled, atol=1e-8)
    np.testing.assert_allclose(refunded(schedule_after(-0.002), 0.5), (levelled + REWARDS) / 2, atol=1e-8)


@pytest.mark.parametrize(
    "schedule",
    [
        pytest.param(lambda: schedule_after(-0.001), id="shaping that points the way"),
        pytest.param(lambda: schedule_after(-0.004, density=1.0), id="dense rewards"),
        pytest.param(lambda: schedule_after(-0.004)._replace(paths=0.0), id="no path"),
    ],
)
def test_nothing_else_is_waived(schedule):
    np.testing.assert_array_equal(refunded(schedule()), REWARDS)


@jax.jit
def trained(learner, key):
    keys = jax.random.split(jax.random.fold_in(key, 1), learner.iterations)
    state, _ = jax.lax.scan(lambda state, key: learner.step(key, state), learner.init(key), keys)
    return learner.policy(state)


def test_a_goal_is_learnt_though_the_way_costs_a_quarter_of_it():
    env = control.Car(cost=0.8)
    learner = rvfs.learner(env, rvfs.Stream(), max_steps=300_000)
    keys = jax.random.split(jax.random.key(0), 6)
    returns = np.array([rvfs.evaluate(key, env, trained(learner, key), 64).mean for key in keys])
    assert (returns > 60).sum() >= 5  # Keeping still returns 0.
