"""Which schedule goes first, and how the two share the budget."""

import dataclasses

import jax
import jax.numpy as jnp
import pytest

import rvfs_envs
import rvfs_jax as rvfs
from rvfs_jax.auto import Race
from rvfs_jax.driver import census
from rvfs_jax.driver.base import Info, Ledger, Outcome, Status
from rvfs_jax.driver.plans import Settings
from rvfs_jax.driver.sharing import next_turn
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
    ledger, pilot = Ledger(KEY, 10**6, 1 << 30), {"exact": True, "deterministic": True}
    sim = rvfs.Simulator.of(env).for_training(KEY, None)
    assert bool(census.too_many(ledger, sim, pilot, pooled=False)) == many


def test_both_schedules_give_a_callback_the_same_keys():
    seen = {"sweep": [], "stream": []}
    for name, rows in seen.items():
        rvfs.train(KEY, Pyramid(), rvfs.RVFS(schedule=name), max_steps=5000, callback=rows.append)
        assert {row["schedule"] for row in rows} == {name}
    assert len({tuple(row) for rows in seen.values() for row in rows}) == 1


@pytest.mark.parametrize(("favourite", "turns"), [(None, 45), ("first", 80), ("second", 10)])
def test_a_favourite_gets_eight_turns_for_each_of_the_other(favourite, turns):
    accounts = {"first": 0, "second": 0}
    for _ in range(90):
        accounts[next_turn(accounts, favourite)] += 1
    assert accounts["first"] == turns


class Flat(Chaos):
    def step(self, key, state, action):
        return state, 0.0


@dataclasses.dataclass(frozen=True)
class Scripted:
    """A schedule whose every turn costs a hundredth of the budget, and brings the same score."""

    name: str
    mean: float
    issue: str = "wide"
    converges_at: int | None = None  # the turn

    def init(self, ledger, sim):
        blank = {"best": None, "arrays": None, "period": None, "rare_losses": False, "overflowed": False}
        return blank | {"pilot": {"exact": False, "hidden": False}, "attempts": [{"spent": 0}]}

    def step(self, state, ledger, sim, baseline=None):
        ledger.spend(self.name, min(10_000, ledger.remaining), calls=1)
        state["attempts"][0]["spent"] += 10_000
        done = state["attempts"][0]["spent"] // 10_000 == self.converges_at
        state["best"] = {"score": [self.mean, 0.01, 100], "issue": "" if done else self.issue}
        status = Status.CONVERGED if done else None if ledger.remaining else Status.STEP_BUDGET
        return state, Info(self.name, round={"best": True}, status=status, message=self.name)

    def plan_again(self, state, ledger, sim):
        return (None, "") if ledger.remaining else (Status.STEP_BUDGET, self.name)

    def only_needs_draws(self, state):
        return state["best"]["issue"] in ("", "shortfall")

    def outcome(self, state, ledger, sim):
        return Outcome(lambda *_: int(self.mean > 0), None, "", schedule=self.name)

    @property
    def settings(self):
        return Pyramid


@pytest.mark.parametrize(
    ("first", "sweep", "stream", "hundredths", "winner"),
    [
        ("sweep", (1, "shortfall"), 2, (100, 0), "sweep"),  # It only needs draws.
        ("sweep", (1, "wide"), 2, (17, 83), "stream"),  # It gives way after a sixth, for good.
        ("sweep", (1, "wide"), 0.5, (38, 62), "sweep"),  # The rest is shared, one to three.
        ("sweep", (1, "wide", 20), 0.5, (20, 8), "sweep"),
        ("stream", (2, "shortfall"), 1, (0, 100), "stream"),  # It beats random play.
        ("stream", (-1, "shortfall"), 0, (13, 87), "stream"),  # It does not: the sweep joins halfway.
        ("stream", (-1, "wide", 1), 0, (1, 99), "stream"),  # A sweep that converges behind ends nothing.
        ("stream", (1, "shortfall", 5), 0, (5, 50), "sweep"),
    ],
)
def test_how_the_schedules_share_a_budget(first, sweep, stream, hundredths, winner):
    race, sim = Race(Scripted("sweep", *sweep), Scripted("stream", stream)), rvfs.Simulator.of(Flat())
    ledger = Ledger(KEY, 10**6, 1 << 30, patient=True, random=[0.0, 0.01, 100])
    state = race.init(ledger, sim) | {"first": first, "turn": first}
    state[first] = getattr(race, first).init(ledger, sim)
    while (info := race.step(state, ledger, sim)[1]).status is None:
        pass
    spent = [ledger.by_phase.get(name, 0) / 10_000 for name in ("sweep", "stream")]
    assert [bool(x) for x in spent] == [bool(x) for x in hundredths]
    assert spent == pytest.approx(hundredths, abs=3.5)  # Three go to the look at random play.
    assert race.outcome(state, ledger, sim).schedule == winner
    assert (info.status == Status.CONVERGED) == (len(sweep) == 3 and winner == "sweep")


class Haze(Chaos):
    """Action 1 is better by a fifth of the noise."""

    horizon = 1

    def step(self, key, state, action):
        return state, 0.2 * action + jax.random.normal(key)


@pytest.mark.parametrize("better", [False, True])
def test_a_stream_whose_lead_is_hidden_by_luck_keeps_its_turn(better):
    race, sim = Race(Scripted("sweep", 0), Scripted("stream", 0.01 * better)), rvfs.Simulator.of(Haze())
    ledger = Ledger(KEY, 10**6, 1 << 30, patient=True, random=[0.0, 0.1, 100])
    state = race.init(ledger, sim) | {"first": "stream", "turn": "stream"}
    state["stream"] = race.stream.init(ledger, sim)
    for _ in range(60):
        race.step(state, ledger, sim)
    assert ("sweep" in ledger.by_phase) != better
    assert ledger.by_phase["score"] < 33_000


def test_a_sweep_that_was_ruled_out_does_not_end_the_race_by_an_early_lead():
    race = Race(Scripted("sweep", 0.5, "shortfall"), Scripted("stream", 0.46))
    sim, ledger = rvfs.Simulator.of(Chaos()), Ledger(KEY, 10**5, 1 << 30, patient=True)
    state = race.step(race.init(ledger, sim) | {"first": "sweep"}, ledger, sim)[0]
    state |= {"turn": "stream", "stream": race.stream.init(ledger, sim), "ended": {"sweep": None}}
    assert race.step(state, ledger, sim)[1].status is None
    race = dataclasses.replace(race, stream=Scripted("stream", 0.9))
    while race.step(state, ledger, sim)[1].status is None:
        pass
    assert race.outcome(state, ledger, sim).schedule == "stream"


def test_a_larger_budget_brings_back_a_sweep_that_ran_out_of_steps():
    race = Race(Scripted("sweep", 1, "shortfall"), Scripted("stream", 0))
    sim, ledger = rvfs.Simulator.of(Chaos()), Ledger(KEY, 10**5, 1 << 30, patient=True)
    state = race.step(race.init(ledger, sim) | {"first": "sweep"}, ledger, sim)[0]
    state |= {
        "turn": "stream",
        "stream": race.stream.init(ledger, sim),
        "ended": {"sweep": ["step_budget", ""]},
    }
    assert race.step(state, ledger, sim)[0]["turn"] == "stream"
    ledger.max_steps *= 10
    assert race.step(state, ledger, sim)[0]["turn"] == "sweep"


@pytest.mark.filterwarnings("ignore")
def test_a_sweep_whose_core_sets_overflow_gives_way_to_the_stream(monkeypatch):
    monkeypatch.setattr("rvfs_jax.driver.census.too_many", lambda *_: None)
    sweep = Sweep(None, None, Settings(0.02, 16, None, None, None, None, False))
    result = rvfs.train(KEY, Chaos(), Race(sweep, rvfs.Stream(search=False, hidden=16)), max_steps=130_000)
    assert any("it chose the stream: the sweep" in note for note in result.notes)
    assert result.rounds[0]["failed"] == "full"
    assert result.steps_by_phase["stream"] > 80_000


def test_the_sweep_opens_a_lock_that_was_wrongly_given_to_the_stream(monkeypatch):
    """The budget leaves the sweep several chances to join, since a lucky score can hold it off for a turn."""
    monkeypatch.setattr("rvfs_jax.driver.census.too_many", lambda *_: "it was told to")
    lock = rvfs_envs.make("lock", 10)
    result = rvfs.train(KEY, lock, rvfs.RVFS(search=False), max_steps=600_000)
    assert (result.rounds[0]["schedule"], result.schedule, result.status) == ("stream", "sweep", "converged")
    assert rvfs.evaluate(KEY, lock, result.policy).mean > 0.95
