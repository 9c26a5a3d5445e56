"""The stream: as a pure learner, and through `train`."""

import dataclasses
import json
import signal
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import rvfs_envs
import rvfs_jax as rvfs
import traps
from rvfs_jax.cli import main
from rvfs_jax.driver import comparing
from rvfs_jax.learners.stream.period import first_period
from rvfs_jax.ledger import Ledger
from rvfs_jax.policies import trunk
from rvfs_jax.policies.lookahead import planner_of
from small_envs import Counted, Offers, Tree, Wrapper

STREAM = rvfs.RVFS(schedule="stream")
KEY = jax.random.key(0)
BUDGET = 20_000


def run(learner, key):
    first, rest = jax.random.split(key)
    keys = jax.random.split(rest, learner.iterations)
    return jax.lax.scan(lambda state, key: learner.step(key, state), learner.init(first), keys)


def test_a_whole_run_works_under_jit_and_vmap_at_any_scale_of_reward():
    def learn(key, scale):
        learner = rvfs.learner(Offers(scale), STREAM, max_steps=BUDGET)
        state, infos = run(learner, key)
        return learner.policy(state), infos

    scales = jnp.float32([1e-8, 1e8])
    traced = jax.jit(jax.vmap(learn)).trace(jax.random.split(KEY, 2), scales)
    assert "callback" not in str(traced.jaxpr)
    policies, infos = traced.lower().compile()(jax.random.split(KEY, 2), scales)
    steps = infos.simulator_steps.sum(1)
    assert (steps <= BUDGET).all() and (steps > BUDGET - 2048).all() and not infos.fault.any()
    assert infos.searches.sum(1).all() and (infos.simulator_steps == 32 * infos.simulator_calls).all()
    assert not infos.fault_layer.any()
    for seed in range(2):
        score = rvfs.evaluate(KEY, Offers(), jax.tree.map(lambda x, i=seed: x[i], policies), 4000)
        assert score.mean > Offers.optimal_return - 4 * score.stderr


@pytest.mark.parametrize("x64", [False, True])
def test_every_kind_of_leaf_keeps_the_state_stable(x64):
    class Everything(Wrapper):
        def init(self, key):
            return key

        def step(self, key, state, action):
            return key, 1.0

        def observe(self, state):
            shapes = {
                "uint8": (3, 70, 50),
                "bool": (4, 4, 31),
                "int32": (7, 7),
                "float32": (5, 2),
                "float16": (),
            }
            return {kind: jnp.zeros(shape, kind) for kind, shape in shapes.items()}

    with jax.enable_x64(x64):
        learner = rvfs.learner(Everything(rvfs_envs.make("lock")), STREAM, max_steps=1e6)
        _, infos = jax.eval_shape(run, learner, KEY)  # `scan` fails if a type changes
    assert infos.simulator_steps.shape == (976,)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    env, path = Counted(Offers()), tmp_path_factory.mktemp("stream") / "run"
    counts = []
    result = rvfs.train(
        KEY, env, max_steps=BUDGET, run_dir=path, progress=lambda _: counts.append(env.transitions)
    )
    return env, result, counts[-1]


def test_the_default_picks_the_stream_says_why_and_counts_every_step(trained):
    _, result, transitions = trained
    assert (result.schedule, result.status) == ("stream", "step_budget")
    assert "chose the stream: " in result.notes[0]
    assert 0.9 * BUDGET < result.simulator_steps == transitions <= BUDGET
    assert result.steps_by_phase["search"] == result.rounds[-1]["search_steps"] > 0
    assert any("They read the state" in note for note in result.notes)
    for score in (result.score, result.planner_score):
        assert score.mean > Offers.optimal_return - 4 * score.stderr


def test_a_stopped_run_resumes_to_the_same_policy(trained, tmp_path):
    env, whole, _ = trained

    def interrupt(progress):
        if progress.phase == "stream" and progress.simulator_steps > BUDGET / 4:
            signal.raise_signal(signal.SIGINT)

    stopped = rvfs.train(KEY, env, max_steps=BUDGET, run_dir=tmp_path, progress=interrupt)
    assert stopped.status == "interrupted" and stopped.simulator_steps < BUDGET / 2
    resumed = rvfs.train(KEY, env, max_steps=BUDGET, run_dir=tmp_path, resume=True)
    assert (resumed.simulator_steps, resumed.rounds) == (whole.simulator_steps, whole.rounds)
    jax.tree.map(np.testing.assert_array_equal, resumed.policy.params, whole.policy.params)


def test_the_policy_is_saved_exported_and_reported(trained, tmp_path):
    env, result, _ = trained
    observations = jax.vmap(lambda key: env.observe(env.init(key)))(jax.random.split(KEY, 20))
    rows = [jax.tree.map(lambda x, i=i: x[i], observations) for i in range(20)]
    rvfs.export(tmp_path / "policy.jax", result.policy, rows[0])
    exported = jax.export.deserialize(bytearray((tmp_path / "policy.jax").read_bytes()))
    legal = np.array([True, True, False])
    actions = [
        [int(act(row, np.int32(1), legal)) for row in rows]
        for act in (result.policy, rvfs.load(result.run_dir), jax.jit(exported.call))
    ]
    assert actions[0] == actions[1] == actions[2] and set(actions[0]) == {0, 1}
    assert main(["report", str(result.run_dir), "--out", str(tmp_path)]) == 0
    page, last = (tmp_path / "report.html").read_text("utf-8"), result.rounds[-1]
    assert "stream" in page and f"{last['searches']} searches ({last['paths']} found a path" in page
    assert json.loads((result.run_dir / "result.json").read_text())["schedule"] == "stream"


def test_a_nan_names_its_place_and_leaves_the_best_policy(tmp_path):
    class Spoils(Counted):
        def _count(self, bits):
            return super()._count(bits) + np.float32(np.nan if self.transitions > BUDGET / 2 else 0)

    with pytest.raises(
        rvfs.SimulatorError, match=r"non-finite reward at layer \d.*best policy so far"
    ) as caught:
        rvfs.train(KEY, Spoils(Offers()), STREAM, max_steps=BUDGET, run_dir=tmp_path)
    jax.tree.map(np.testing.assert_array_equal, rvfs.load(tmp_path).params, caught.value.policy.params)
    assert rvfs.evaluate(KEY, Offers(), caught.value.policy, 4000).mean > 0.95 * Offers.optimal_return


def learnt(env, algorithm, steps):
    learner = rvfs.learner(env, algorithm, max_steps=steps)
    state, infos = jax.jit(run)(learner, KEY)
    return rvfs.evaluate(KEY, env, learner.policy(state)).mean, infos.search_steps.sum() / steps


def test_resets_reach_a_far_goal_past_a_bet_and_without_them_the_bet_is_taken():
    env = dataclasses.replace(traps.bet, rooms=4, horizon=50)
    (mean, share), (alone, none) = (
        learnt(env, x, 150_000) for x in (STREAM, rvfs.Stream(search=False, shared_key=False))
    )
    assert mean > 0.9 and 0.1 < share < 0.3
    assert alone < 0.25 and none == 0


def test_a_dense_reward_is_searched_less():
    mean, share = learnt(rvfs_envs.make("lost-sales"), rvfs.Stream(), 200_000)
    assert mean > -7.186 and 0 < share < 0.2  # the best base-stock rule's return


@dataclasses.dataclass(frozen=True)
class Weather:
    """Each of 8 states has one right action of 4, which pays 1 under noise that is 300 times as large."""

    noise: float = 300.0
    horizon, num_actions = 1, 4

    def init(self, key):
        return jax.random.randint(key, (), 0, 8)

    def step(self, key, state, action):
        return state, (action == state % 4) + self.noise * jax.random.normal(key)

    def observe(self, state):
        return state


def test_paired_environments_cancel_noise_that_unpaired_ones_drown_in():
    def right(shared_key):
        stream = rvfs.Stream(search=False, shared_key=shared_key, hidden=16, temperature=0.0)
        learner = rvfs.learner(Weather(), stream, max_steps=BUDGET)
        return rvfs.evaluate(KEY, Weather(noise=0.0), learner.policy(jax.jit(run)(learner, KEY)[0])).mean

    assert right(shared_key=True) > 0.8 > right(shared_key=False)


def test_no_path_is_found_where_every_episode_costs_the_same():
    class Toll(Wrapper):
        horizon = 300

        def step(self, key, state, action):
            return 2 * state + action, -1.0

    learner = rvfs.learner(Toll(Tree()), STREAM, max_steps=40_000)
    state, infos = jax.jit(run)(learner, KEY)
    assert infos.searches.any() and not infos.paths.any()
    value = planner_of(learner.sim, learner.policy(state)).value(jnp.int32(1), 0)
    assert value == pytest.approx(-(1 - 0.99**300) / 0.01, abs=0.01)


def test_sees_observation_never_reads_the_state():
    class Secret(Wrapper):
        def describe_state(self, state):
            raise AssertionError("read")

    def trace(**settings):
        jax.eval_shape(
            run,
            rvfs.learner(Secret(Offers()), rvfs.RVFS(schedule="stream", **settings), max_steps=BUDGET),
            KEY,
        )

    trace(sees="observation")
    trace(search=False)
    with pytest.raises(AssertionError, match="read"):
        trace()


def test_pooling_has_the_derivative_of_a_maximum():
    inputs = [jax.random.normal(jax.random.key(i), shape) for i, shape in enumerate([(30, 5), (5, 7)])]
    ours = jax.grad(lambda *x: (trunk._pool(*x) ** 2).sum(), (0, 1))(*inputs)
    plain = jax.grad(lambda x, y: (jax.nn.relu(x @ y).max(0) ** 2).sum(), (0, 1))(*inputs)
    jax.tree.map(lambda *x: np.testing.assert_allclose(*x, atol=1e-3, rtol=1e-3), ours, plain)


def test_a_simulator_on_the_host_trains():
    pytest.importorskip("gymnasium")
    env = rvfs_envs.make("gymnasium:CartPole-v1", 50)
    assert rvfs.evaluate(KEY, env, rvfs.train(KEY, env, STREAM, max_steps=20_000).policy, 32).mean > 45


class Huge(Wrapper):
    def observe(self, state):
        return jnp.zeros((2048, 2048))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rvfs.train(KEY, Huge(Offers()), STREAM), "4,194,304 entries.*Raise memory"),
        (lambda: rvfs.learner(Huge(Offers()), STREAM, max_steps=1e6), "4,194,304 entries.*Raise memory"),
        (
            lambda: rvfs.learner(Offers(), dataclasses.replace(STREAM, core_size=10**9), max_steps=1e6),
            "core_size",
        ),
        (lambda: rvfs.learner(Offers(), rvfs.RVFS(), max_steps=1e6), 'schedule="stream"'),
        (lambda: rvfs.learner(Offers(), STREAM, max_steps=5), "Raise max_steps"),
        (lambda: rvfs.learner(Offers(), STREAM, max_steps=1e13), "max_steps.*past the limit"),
        (lambda: rvfs.Stream(sees="everything"), "sees must be 'state' or 'observation'"),
        (lambda: rvfs.RVFS(search="no"), "search must be True or False"),
        (lambda: rvfs.RVFS(schedule="stream", num_samples=4), "num_samples is a setting of the sweep"),
    ],
)
def test_bad_settings_are_refused_before_any_work(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_state_of_the_wrong_kind_is_named():
    learner = rvfs.learner(Offers(), STREAM, max_steps=BUDGET)
    states = jax.eval_shape(jax.vmap(learner.init), jax.random.split(KEY, 2))
    with pytest.raises(ValueError, match=r"batch of runs, of shape \(2,\)"):
        learner.policy(states)
    with pytest.raises(ValueError, match=r"step takes \(key, state\)"):
        jax.eval_shape(learner.step, states, KEY)


def test_lambda_returns_mix_the_n_step_returns():
    rng, steps, lam = np.random.default_rng(0), 6, 0.7
    rewards, values = rng.normal(size=steps), rng.normal(size=steps + 1)
    n_step = np.cumsum(rewards) + values[1:]
    weights = np.append((1 - lam) * lam ** np.arange(steps - 1), lam ** (steps - 1))
    found = rvfs.kernels.lambda_returns(jnp.asarray(rewards + values[1:]), jnp.asarray(values[:-1]), lam)
    assert found[0] == pytest.approx(weights @ n_step, abs=1e-5)


def test_draws_on_one_stream_share_their_luck_and_are_fair():
    env, count = rvfs_envs.make("lost-sales"), 4000
    states = jnp.tile(jnp.int32([30, 0, 0, 0]), (count, 1))
    moved = rvfs.kernels.draw_shared(KEY, env, states, jnp.arange(count) % 2, jnp.arange(count) // 2)
    demands = 30 - np.asarray(moved.state[:, 0]).reshape(-1, 2)
    assert (demands[:, 0] == demands[:, 1]).all()
    assert stats.ttest_1samp(demands[:, 0], 5).pvalue > 1e-4 and demands.var() == pytest.approx(5, rel=0.15)


@dataclasses.dataclass(frozen=True)
class Spot:
    """One cell of a 6 x 6 grid is lit, and the right action is its quarter."""

    horizon, num_actions = 2, 4

    def init(self, key):
        return jax.random.randint(key, (2,), 0, 6)

    def step(self, key, state, action):
        return self.init(key), action == 2 * (state[0] // 3) + state[1] // 3

    def observe(self, state):
        return jnp.zeros((6, 6, 1), bool).at[state[0], state[1]].set(True)


def test_a_grid_is_learnt_and_an_accelerator_reads_it_alike(monkeypatch):
    learner = rvfs.learner(Spot(), rvfs.Stream(search=False), max_steps=10_000)
    policy = learner.policy(jax.jit(run)(learner, KEY)[0])
    assert rvfs.evaluate(KEY, Spot(), policy).mean > 1.9

    def logit(weights):
        seen = Spot().observe(jnp.array([2, 4]))
        return policy.family.value.heads(policy.params | {"weights": weights}, seen, 0, jnp.ones(4, bool))[1][
            0
        ]

    here = jax.jit(jax.value_and_grad(logit))(policy.params["weights"])
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    there = jax.jit(jax.value_and_grad(logit))(policy.params["weights"])
    assert float(there[0]) == pytest.approx(float(here[0]), rel=1e-3)
    np.testing.assert_allclose(
        *(x[1]["grid0"]["placed"]["kernel"] for x in (here, there)), rtol=1e-2, atol=1e-3
    )
    other = rvfs.learner(Spot(), rvfs.Stream(), max_steps=20_000)
    program = jax.export.export(
        jax.jit(lambda key: other.step(key, other.init(key))[1].return_sum), platforms=["cuda", "tpu"]
    )
    assert "stablehlo.convolution" in program(KEY).mlir_module()


def test_a_policy_that_stops_at_once_gets_past_it():
    """Exercising the put at once pays 4, and is a local optimum whose returns differ."""
    env = rvfs_envs.make("put")
    learner = rvfs.learner(env, rvfs.Stream(), max_steps=1_000_000)
    score = rvfs.evaluate(KEY, env, learner.policy(jax.jit(run)(learner, KEY)[0]), 20_000)
    assert score.mean > 4 + 4 * score.stderr


@pytest.mark.parametrize(("horizon", "usual"), [(50, 100), (1, 103)])
def test_a_payment_for_stopping_is_not_the_usual_reward_of_a_step(horizon, usual):
    class Salaried(Wrapper):
        def step(self, key, state, action):
            after, _ = self.env.step(key, state, action)
            return after, 100.0 + 3 * (after.exercised | (horizon == 1))

    learner = rvfs.learner(Salaried(rvfs_envs.make("put", horizon)), rvfs.Stream(), max_steps=10**6)
    states = jax.vmap(lambda key: learner.step(key, learner.init(key))[0])(jax.random.split(KEY, 8))
    np.testing.assert_array_equal(states.model.moments.usual, usual)


def test_a_raised_budget_gives_a_tiny_stream_its_usual_sizes():
    def budget(steps, spent):
        return rvfs.Budget(steps - spent, spent, steps, is_given=True, memory=1 << 30, episode_steps=3)

    tiny = first_period(rvfs.Stream(), KEY, rvfs.Simulator.of(Offers()), budget(1000, 0))
    later = tiny.after([{"best_score": [0, 1, 16], "details": {"rare_losses": False}}], budget(60_000, 1000))
    assert (tiny.config["length"], later.config["length"], later.resized) == (1, 32, True)


@pytest.mark.parametrize(("last", "chosen"), [(0.0, 0.5), (2.0, 1.0)])
def test_a_temperature_with_an_infinite_loss_is_never_chosen(monkeypatch, last, chosen):
    returns = np.array([[1.0] * 4, [-np.inf, 1, 1, 1], [last] * 4])
    played = [[SimpleNamespace(returns=each, cost_totals=dict)] for each in returns]
    monkeypatch.setattr(comparing, "paired_episodes", lambda *_: played)
    sim = rvfs.Simulator.of(Offers())
    found = comparing.best_of(Ledger(KEY, 1000), sim, [0.5, 0.0, 1.0], KEY, 1, 4)
    assert (found.policy, found.score.mean) == (chosen, max(last, 1))
