"""Searches and restarts in the stream's own batch, on grids and on physics."""

import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import control
import rvfs_envs
import rvfs_jax as rvfs
from rvfs_jax.cli import main
from rvfs_jax.kernels.beam import End, ancestry
from rvfs_jax.learners import stream
from rvfs_jax.learners.stream import config as sizes
from rvfs_jax.learners.stream.core import Core, Entries
from rvfs_jax.learners.stream.findings import has_rare_losses
from rvfs_jax.learners.stream.pooling import Devices
from rvfs_jax.learners.stream.schedule import Bandit, Returns, Schedule
from rvfs_jax.learners.stream.starts import Starts
from rvfs_jax.learners.stream.widths import squared_widths
from small_envs import Offers, Tree, Wrapper

KEY = jax.random.key(0)


@jax.jit
def run(learner, key):
    keys = jax.random.split(jax.random.fold_in(key, 1), learner.iterations)
    return jax.lax.scan(lambda state, key: learner.step(key, state), learner.init(key), keys)


@pytest.fixture(scope="module")
def car():
    learner = rvfs.learner(control.car, rvfs.Stream(), max_steps=200_000)
    return learner.policy(run(learner, KEY)[0])


def test_a_cost_on_force_does_not_hide_the_goal(car):
    assert rvfs.evaluate(KEY, control.car, car, 64).mean > 90  # Keeping still returns 0.


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_controller_is_continuous_in_its_readings(car, temperature):
    policy = car.with_temperature(temperature)
    # Where quantiles coincide, as at a stop or a wall, a rank would jump.
    policy = dataclasses.replace(policy, params=policy.params | {"knots": [0 * policy.params["knots"][0]]})
    readings, knot = rvfs.rollout(KEY, control.car, car).observations, jnp.zeros((1, 2))
    act = jax.vmap(policy, (0, None))
    assert np.abs(act(readings + 5e-7, 7) - act(readings - 5e-7, 7)).max() < 0.005
    assert np.abs(act(knot + 5e-9, 7) - act(knot - 5e-9, 7)).max() < 0.0005  # It is steep, but has no jump.


def test_a_controller_gives_its_mean_and_its_noise_has_the_size_asked_for(car, tmp_path):
    reading, layers = jnp.array([-0.5, 0.0]), jnp.arange(300)
    quiet = dataclasses.replace(
        car, params=car.params | {"weights": car.params["weights"] | {"spread": jnp.log(jnp.float32([0.01]))}}
    )
    with jax.default_matmul_precision("highest"):  # as a policy acts
        distributions = jax.vmap(
            lambda h: car.family.value.heads(car.params, reading, h, jnp.ones(1, bool)).distribution
        )(layers)
    np.testing.assert_allclose(
        jax.vmap(car, (None, 0))(reading, layers), distributions[:, 0].clip(-1, 1), atol=1e-5
    )
    step = jax.vmap(car.family.value.step, (None, None, None, 0, None))
    _, samples = step(quiet.with_temperature(2).params, None, reading, layers, jnp.ones(1, bool))
    noise = samples - distributions[:, 0]
    assert noise.std() == pytest.approx(0.02, rel=0.1) and abs(noise.mean()) < 4 * 0.02 / 300**0.5
    rvfs.save(tmp_path / "warm.safetensors", car.with_temperature(5))
    loaded, warm, cold = (
        jax.vmap(policy, (None, 0))(reading, layers)
        for policy in (rvfs.load(tmp_path / "warm.safetensors"), car.with_temperature(5), car)
    )
    assert (loaded == warm).all() and (loaded != cold).any()


def test_only_the_streams_policies_take_a_temperature(car):
    with pytest.raises(ValueError, match="temperature must be one number from 0"):
        car.with_temperature(-1)
    with pytest.raises(ValueError, match="takes no temperature"):
        rvfs.clone(KEY, Tree(2), lambda obs, layer, legal=None: 0, episodes=8).with_temperature(1)


def test_holding_an_action_moves_a_heavy_body():
    env = rvfs_envs.make("raft", 300, walls=2)

    def reaches(hold, key):
        return rvfs.kernels.search(key, env, env.init(key), beam=32, enough=0.5, hold=hold).worth > 0.5

    shares = jax.jit(jax.vmap(jax.vmap(reaches, (None, 0)), (0, None)))(
        jnp.array([1, 16]), jax.random.split(KEY, 16)
    )
    assert shares[0].mean() <= 0.25 and shares[1].mean() >= 0.75


@dataclasses.dataclass(frozen=True)
class Odometer:
    """The state is all that has been done, as digits. Only the largest first part at every step pays."""

    num_actions: int | tuple = 3
    horizon: int = 9

    def init(self, key):
        return jnp.int32(0)

    def step(self, key, state, action):
        after = 3 * state + action.ravel()[0]
        return after, after == 3**self.horizon - 1

    def observe(self, state):
        return jnp.float32(0)


@pytest.mark.parametrize("actions", [3, (3, 2)])
def test_many_searches_give_true_paths_with_held_choices(actions):
    settings = rvfs.Stream(num_envs=128, hidden=8, beam=16, hold=9, search_share=0.5, learning_rate=1e-9)
    learner = rvfs.learner(Odometer(actions), settings, max_steps=70_000)
    state, infos = run(learner, KEY)
    paths = jax.tree.map(lambda x: x[: state.shards.paths.size], state.shards.paths.entries)
    assert infos.paths.max() > 1 and len(paths.layer) == 9 * infos.paths.sum()
    np.testing.assert_array_equal(paths.state, 3**paths.layer - 1)
    assert (paths.action.reshape(len(paths.layer), -1)[:, 0] == 2).all() and (paths.worth == 1).all()


def test_a_path_that_spans_iterations_is_whole_at_any_stride():
    env = rvfs_envs.make("rooms", rooms=5)
    learner = rvfs.learner(env, rvfs.Stream(hidden=8, search_share=0.5, hold=1), max_steps=30_000)
    learner = dataclasses.replace(learner, config=dataclasses.replace(learner.config, stride=2))
    state, infos = run(learner, KEY)
    paths = jax.tree.map(lambda x: np.asarray(x[: state.shards.paths.size]), state.shards.paths.entries)
    assert infos.search_steps.sum() / infos.simulator_steps.sum() == pytest.approx(0.5, abs=0.1)
    assert (paths.layer == 0).sum() == infos.paths.sum() > 2 and paths.layer.max() > learner.config.length
    follows = paths.layer[1:] > 0
    assert (np.diff(paths.layer)[follows] == 2).all()
    moves = np.abs(np.diff(paths.state.row)) + np.abs(np.diff(paths.state.column))
    assert (moves[follows] <= 2).all() and (paths.state.column[:-1][~follows] >= env.columns - 3).all()


def test_ancestry_follows_each_parent():
    parents = np.random.default_rng(0).integers(5, size=(11, 5), dtype=np.int32)
    rows = [3]
    for layer in range(9, 0, -1):
        rows.insert(0, parents[layer, rows[0]])
    assert ancestry(jnp.asarray(parents), End(0.0, jnp.int32(9), jnp.int32(3)))[:10].tolist() == rows


def loops_in(jaxpr, inside_scan=False):
    """The primitives that make a GPU wait for the host, within any loop of a fixed count."""
    for equation in jaxpr.eqns:
        name = equation.primitive.name
        if inside_scan and name in ("while", "cond"):
            yield name
        for inner in jax.tree.leaves(dict(equation.params)):
            if hasattr(inner := getattr(inner, "jaxpr", inner), "eqns"):
                yield from loops_in(inner, inside_scan or name == "scan")


def test_on_an_accelerator_the_batch_is_wide_and_no_call_waits_for_the_host(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    env = rvfs_envs.make("raft")
    learner = rvfs.learner(env, rvfs.Stream(), max_steps=2e8, memory=10 << 30)
    config = learner.config
    assert (config.num_envs, config.search_rows) == (
        16384,
        8192,
    ) and config.iterations * config.updates > 3000
    assert not list(loops_in(jax.make_jaxpr(learner.step)(KEY, jax.eval_shape(learner.init, KEY)).jaxpr))
    with jax.default_device(jax.devices("cpu")[0]):
        assert rvfs.learner(env, rvfs.Stream(), max_steps=2e8).config.num_envs == 1024


class Calls(Wrapper):
    """Counts the batched calls of `step`."""

    calls = 0

    def step(self, key, state, action):
        def count(bits):
            self.calls += 1
            return np.zeros(bits.shape, np.float32)

        bits = jax.random.bits(key, (), jnp.uint32) + jnp.sum(action).astype(jnp.uint32)
        zero = jax.pure_callback(
            count, jax.ShapeDtypeStruct((), jnp.float32), bits, vmap_method="expand_dims"
        )
        state, reward = self.env.step(key, state, action + zero.astype(jnp.int32))
        return state, reward + zero


@pytest.mark.parametrize("schedule", ["stream", "sweep", "recursive"])
def test_a_result_gives_its_calls(schedule):
    env = Calls(Offers() if schedule == "stream" else Tree(3))
    result = rvfs.train(KEY, env, rvfs.RVFS(schedule=schedule), max_steps=20_000)
    assert result.simulator_calls == result.summary()["simulator_calls"] == env.calls > 0


def test_a_run_whose_searches_all_fail_names_the_settings(tmp_path, capsys):
    flags = (
        "--search-share 0.3 --beam 16 --hold 2 --temperature 0.25 --hidden 8 --max-steps 2e4 --quiet --json"
    )
    assert main(["train", "rooms", "--horizon", "20", "--out", str(tmp_path), *flags.split()]) == 0
    result = json.loads(capsys.readouterr().out)
    (said,) = (text for text in result["warnings"] if text.startswith("No search found a path"))
    assert all(words in said for words in ("from 16 (beam, --beam)", "than 2", "--search-share"))
    assert result["steps_by_phase"]["search"] / result["simulator_steps"] == pytest.approx(0.27, abs=0.06)
    assert rvfs.load(tmp_path).params["dither"] == 0.25


def test_a_policy_that_has_not_learnt_its_paths_says_so():
    settings = rvfs.Stream(hidden=8, learning_rate=1e-9)
    with pytest.warns(UserWarning) as caught:
        rvfs.train(KEY, rvfs_envs.make("rooms"), settings, max_steps=30_000)
    assert any("paths that return about 1, and the policy returns 0." in str(x.message) for x in caught)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"search_share": 0.9}, "search_share must be one number from 0 to 0.75"),
        ({"beam": 0}, "beam must be"),
        ({"hold": 1.5}, "hold must be"),
        ({"temperature": float("nan")}, "temperature must be"),
        ({"search": False, "hold": 4}, "hold is a setting of the search"),
        ({"num_envs": 32, "beam": 64}, "Lower beam"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        rvfs.learner(Offers(), rvfs.Stream(**settings), max_steps=10**6)


def need_after(means, deviation):
    """The need once 32 episodes of each of these mean returns have ended, over half a run."""
    config = sizes.configure(KEY, rvfs.Simulator.of(Offers()), 10**6, 1 << 30, stream.Wishes())
    elapsed, noise = 0.5 / len(means), deviation * jax.random.normal(KEY, (len(means), 32))

    def follow(schedule, given):
        new = Returns.of(given[1], jnp.ones(32, bool), Devices())
        return schedule.after_episodes(new, 0.0, elapsed, (given[0] + 1) * elapsed, stream.Tuning()), None

    given = jnp.arange(len(means)), jnp.asarray(means, jnp.float32)[:, None] + noise
    return float(jax.lax.scan(follow, Schedule.begin(config), given)[0].need)


def test_need_follows_a_stall_whatever_the_rewards_look_like():
    time = np.linspace(0, 1, 200)
    assert need_after(0 * time, 0) == 1
    assert need_after(-10 * np.exp(-20 * time), 0.1) > 0.9  # A cost on force has been learnt, and no more.
    assert need_after(1e4 + 10 * time, 1) == 0


@pytest.mark.parametrize(
    ("density", "peak", "share"),
    [(0, 0.1, 1), (1, 2, 1), (1, 50, 1), (1, 0.2, 0.01), (0.5, 1, 0.625)],
)
def test_paths_count_unless_they_only_hold_more_of_the_policys_own_small_rewards(density, peak, share):
    config = sizes.configure(KEY, rvfs.Simulator.of(Offers()), 10**6, 1 << 30, stream.Wishes())
    schedule = Schedule.begin(config)._replace(
        recent=Returns.zeros()._replace(deviation=jnp.float32(1)),
        success=jnp.float32(1),
        paths=jnp.float32(1),
        path_worth=jnp.float32(2),
        path_peak=jnp.float32(peak),
        density=jnp.float32(density),
    )
    assert schedule.behind == pytest.approx(share * 4 / 5, rel=1e-4)


def test_the_trend_is_the_least_squares_slope():
    returns, trend = np.random.default_rng(0).normal(np.arange(6.0)[:, None], 1, (6, 50)), Returns.zeros()
    for batch in returns:
        trend = trend.followed_by(Returns.of(jnp.float32(batch), jnp.ones(50, bool), Devices()), 1, 0.1)
    slope = np.polyfit(np.arange(6).repeat(50) / 10, returns.ravel(), 1)[0]
    assert -trend.covariance / trend.age_variance == pytest.approx(slope, rel=1e-4)
    assert (trend.mean, trend.deviation) == pytest.approx((returns.mean(), returns.std()), rel=1e-4)


def test_the_hold_that_finds_paths_is_favoured_and_none_is_dropped():
    arms = Bandit(paths=jnp.float32([0, 0, 9]), cost=jnp.float32([9, 9, 9])).sample(KEY, np.ones(3), 4000)
    np.testing.assert_allclose(
        np.bincount(arms) / 4000, np.array([1, 1, 100]) * 0.75 / 102 + 1 / 12, atol=0.02
    )


def test_a_core_set_keeps_the_wanted_entries_and_then_the_newest():
    core = Core.empty(jnp.int32(-1), None, jnp.int32(0), 8)
    for first in (0, 10, 20, 30):
        numbers = first + jnp.arange(6)
        entries = Entries(numbers, None, numbers, numbers, jnp.zeros(6))
        core = core.add(entries, jnp.arange(6) % 2 == 1)
    assert sorted(core.entries.state[: core.size].tolist()) == [21, 23, 25, 31, 33, 35]


def test_only_used_starts_are_drawn_anew_and_a_pair_shares_one():
    sim = rvfs.Simulator.of(Offers())
    starts = Starts.blank(sim.init(KEY), 12).refill(KEY, sim, 4)
    after, given = starts.hand_out(jnp.arange(12) < 10, jnp.arange(12) // 2)
    np.testing.assert_array_equal(given[0][:10], starts.state[0][:5].repeat(2))
    again = after.refill(jax.random.key(1), sim, 4)
    assert (again.state[0] != starts.state[0]).tolist() == [True] * 4 + [False] * 8 and again.used == 1


def test_widths_agree_with_a_direct_solve_and_are_0_with_nothing_seen():
    random = np.random.default_rng(0)
    mixing = random.normal(size=(128, 128)) / np.arange(1, 129)[:, None]
    seen, features = (np.maximum(random.normal(size=(n, 128)) @ mixing, 0) for n in (1024, 32))
    covariance = seen.T @ seen
    covariance += 0.01 * np.diag(covariance).mean() * np.eye(128)
    exact = np.diag(features @ np.linalg.inv(covariance) @ features.T)
    np.testing.assert_allclose(squared_widths(features, seen, steps=200), exact, rtol=1e-3)
    np.testing.assert_allclose(squared_widths(features, seen), exact, rtol=0.2)
    assert np.corrcoef(squared_widths(features, seen), exact)[0, 1] > 0.98
    np.testing.assert_array_equal(squared_widths(features, 0 * seen), 0)


def test_restarts_die_down_where_an_episode_uses_its_rewards_up():
    class PaidOnce(Wrapper):
        horizon = 100

        def init(self, key):
            return jnp.int32(0)

        def observe(self, state):
            return jnp.zeros(1)

        def step(self, key, state, action):
            return state + 1, 1.0 * (state == 0)

    learner = rvfs.learner(PaidOnce(Tree()), rvfs.Stream(search=False, hidden=8), max_steps=200_000)
    infos = run(learner, KEY)[1]
    assert infos.core_size[-1] > 0 and infos.episodes.sum() * 100 / infos.simulator_steps.sum() > 0.85


def test_a_stalled_policy_restarts_from_far_states_unless_resets_are_off():
    class Paid(Wrapper):
        horizon = 100

        def step(self, key, state, action):
            return state, 1.0

    shares = []
    for shared_key in (True, False):
        settings = rvfs.Stream(search=False, shared_key=shared_key, hidden=8)
        infos = run(rvfs.learner(Paid(Tree()), settings, max_steps=200_000), KEY)[1]
        shares.append(infos.episodes.sum() * 100 / infos.simulator_steps.sum())
    assert shares == pytest.approx([0.5, 1], abs=0.05)  # of the steps: those in episodes from fresh starts


@pytest.mark.parametrize(
    ("gains", "losses", "peak", "rare"), [(1e-6, 0.1, 1, False), (1, 100, 2, True), (1, 5, 0, False)]
)
def test_a_goal_that_is_seldom_missed_is_no_rare_loss(gains, losses, peak, rare):
    state = jax.eval_shape(rvfs.learner(Tree(), rvfs.Stream(), max_steps=10_000).init, KEY)
    model = state.model._replace(moments=state.model.moments._replace(gains=gains, losses=losses))
    state = state._replace(model=model, schedule=state.schedule._replace(path_peak=peak))
    assert has_rare_losses(state, horizon=10) == rare
