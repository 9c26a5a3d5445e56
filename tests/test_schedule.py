"""The choice between the sweep and the stream, in a run with no budget."""

import signal

import jax
import jax.numpy as jnp
import pytest

import rvfs_jax as rvfs
from rvfs_jax.algorithms.stream import Stream
from rvfs_jax.auto import Chooser, beats_random_play
from rvfs_jax.driver.base import Ledger
from rvfs_jax.driver.plans import Settings
from rvfs_jax.driver.sweep import Sweep

KEY = jax.random.key(0)


class Pyramid:
    """Few observations, but more than the sweep's first table holds."""

    horizon, num_actions, stationary = 30, 2, True

    def init(self, key):
        return jnp.zeros(2, jnp.int32)

    def step(self, key, state, action):
        return state + jnp.stack([1, action]), 1.0 * (state[1] == 29)

    def observe(self, state):
        return state


class Chaos:
    """One real coordinate, which no core set covers."""

    horizon, num_actions = 4, 2

    def init(self, key):
        return jax.random.uniform(key)

    def step(self, key, state, action):
        return (1000 * state + 0.37 * action) % 1, jnp.sin(1e5 * state * (1 + action))

    def observe(self, state):
        return state


def test_a_small_table_pays_little_for_the_choice():
    chosen, swept = (rvfs.train(KEY, Pyramid(), rvfs.RVFS(schedule=name)) for name in (None, "sweep"))
    assert (chosen.schedule, rvfs.evaluate(KEY, Pyramid(), chosen.policy).mean) == ("sweep", 1)
    assert chosen.simulator_steps < 1.25 * swept.simulator_steps


class Haze(Chaos):
    """Action 1 is better by a fifth of the noise."""

    horizon = 1

    def step(self, key, state, action):
        return state, 0.2 * action + jax.random.normal(key)


@pytest.mark.parametrize("action", [0, 1])
def test_a_lead_over_random_play_is_seen_through_noise(action):
    ledger = Ledger(KEY, 10**6, 1 << 30, by_phase={"stream": 500_000})
    sim, unsure = rvfs.Simulator.of(Haze()), rvfs.Score(0.1, 0.1, 100)
    assert beats_random_play(ledger, sim, lambda *_: action, unsure, 128) == bool(action)
    assert ledger.steps < 540_000


def test_both_schedules_give_a_callback_the_same_keys():
    seen = {"sweep": [], "stream": []}
    for name, rows in seen.items():
        rvfs.train(KEY, Pyramid(), rvfs.RVFS(schedule=name), max_steps=5000, callback=rows.append)
        assert {row["schedule"] for row in rows} == {name}
    assert len({tuple(row) for rows in seen.values() for row in rows}) == 1


def test_a_sweep_that_has_outgrown_its_core_sets_gives_way_after_one_idle_round(monkeypatch):
    def interrupt(progress):
        if progress.phase == "stream":
            signal.raise_signal(signal.SIGINT)

    sweep = Sweep(None, None, Settings(0.02, 16, None, None, None, None, False), gives_way=True)
    monkeypatch.setattr(Chooser, "_too_many", lambda *_: None)
    result = rvfs.train(KEY, Chaos(), Chooser(sweep, Stream()), progress=interrupt)
    assert any("ended as core_full" in note for note in result.notes)
    assert [record["core_size"] for record in result.rounds] == [16, 16]
