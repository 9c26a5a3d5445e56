"""Which schedule goes first, and when the sweep gives way."""

import signal

import jax
import jax.numpy as jnp
import pytest

import rvfs_jax as rvfs
from rvfs_jax.learners.facts import Facts
from rvfs_jax.ledger import Ledger
from rvfs_jax.probe import count_states, hidden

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
    assert chosen.simulator_steps < 1.6 * swept.simulator_steps


class Fuse:
    """Nothing shows until the fifth step, so a search of observations ends at once. Then none repeats."""

    horizon, num_actions = 100, 2

    def init(self, key):
        return jnp.zeros(2, jnp.int32)

    def step(self, key, state, action):
        return jnp.stack([state[0] + 1, (state[0] >= 4) * (2 * state[1] + action) % 99991]), 1.0 * action

    def observe(self, state):
        return state[1]


@pytest.mark.parametrize(("env", "many"), [(Fuse(), True), (Pyramid(), False)])
def test_a_hidden_clock_does_not_mislead_the_count(env, many):
    facts = Facts(
        deterministic=True, fixed_start=True, exact=True, whole=True, random_return=0, lowest=0, highest=0
    )
    sim = rvfs.Simulator.of(env).for_training(KEY, None)
    assert bool(count_states.too_many(Ledger(KEY, 10**6), sim, facts, pooled=False, memory=1 << 30)) == many


def test_both_schedules_give_a_callback_the_same_keys():
    seen = {"sweep": [], "stream": []}
    for name, rows in seen.items():
        rvfs.train(KEY, Pyramid(), rvfs.RVFS(schedule=name), max_steps=5000, callback=rows.append)
        assert {row["schedule"] for row in rows} == {name}
    assert len({tuple(row) for rows in seen.values() for row in rows}) == 1


@pytest.mark.filterwarnings("ignore")
def test_a_sweep_that_cannot_cover_its_states_leaves_most_of_the_budget_to_the_stream(monkeypatch):
    monkeypatch.setattr(count_states, "too_many", lambda *_: None)
    result = rvfs.train(KEY, Chaos(), rvfs.RVFS(search=False), max_steps=160_000)
    assert any("it chose the stream: the sweep" in note for note in result.notes)
    assert [row["failed"] for row in result.rounds if row["schedule"] == "sweep"][-1] == "wide"
    assert result.steps_by_phase["stream"] > 80_000


def until_the_stream(progress):
    if progress.phase == "stream":
        signal.raise_signal(signal.SIGINT)


class Unlit:
    """A turn that is drawn afresh is never shown, and every step costs the same."""

    horizon, num_actions = 3, 2

    def init(self, key):
        return jax.random.bernoulli(key), jnp.int32(0)

    def step(self, key, state, action):
        return (jax.random.bernoulli(key), jnp.int32(state[0] == action)), -1.0

    def observe(self, state):
        return state[1]


@pytest.mark.filterwarnings("ignore")
def test_a_sweep_that_passes_its_tests_and_finds_nothing_does_not_end_the_run():
    result = rvfs.train(KEY, Unlit(), rvfs.RVFS(search=False), max_steps=200_000)
    assert any("it chose the stream: the sweep found no reward" in note for note in result.notes)
    assert result.status == "step_budget" and result.steps_by_phase["stream"] > 100_000


@pytest.mark.filterwarnings("ignore")
def test_a_stream_that_was_wrongly_chosen_says_to_try_the_sweep(monkeypatch):
    monkeypatch.setattr(count_states, "too_many", lambda *_: "it was told to")
    result = rvfs.train(KEY, Unlit(), rvfs.RVFS(search=False), max_steps=20_000)
    assert result.schedule == "stream" and 'try schedule="sweep"' in result.message
    assert not any("--recurrent" in warning for warning in result.warnings)  # No past shows that coin.


@pytest.mark.filterwarnings("ignore")
def test_a_table_that_overflows_and_then_proves_to_hide_state_gives_way(monkeypatch):
    """Its first whole round scores above random play, which must not count as promise."""
    answers = iter([False])
    monkeypatch.setattr(count_states, "too_many", lambda *_: None)
    monkeypatch.setattr(hidden, "hides_state", lambda *_: next(answers, True))
    result = rvfs.train(KEY, Fuse(), rvfs.RVFS(search=False), max_steps=4_000_000, progress=until_the_stream)
    assert "it chose the stream: the observation hides state" in result.notes[3]
    assert result.simulator_steps < 1_000_000
