"""The built-in environments against their definitions and their exact models."""

import itertools
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.linalg import hadamard

import rvfs_envs
from rvfs_envs import Tabular, make
from rvfs_jax.protocol import actions_of
from test_envs_support import assert_mean, assert_simulates, episode, keys, returns

BUILT_IN = {entry.name: entry.arguments for entry in rvfs_envs.describe() if ":" not in entry.name}


def build(name, *horizon, **args):
    if name == "image-lock":
        pytest.importorskip("sklearn")
    return make(name, *horizon, **args)


def after_one_step(env, count=2000):
    """Start states, and the states that uniformly spread actions lead to."""

    def both(key, action):
        first_key, key = jax.random.split(key)
        state = env.init(first_key)
        return state, env.step(key, state, action)[0]

    return jax.device_get(jax.jit(jax.vmap(both))(keys(count), np.arange(count) % env.num_actions))


@pytest.mark.parametrize(
    ("name", "args", "optimum"),
    [
        ("lock", {"num_actions": 3, "reward_scale": 1e-4}, 1e-4),
        ("exo-lock", {"num_actions": 3}, 1),
        ("exo-lock", {"stochastic": True, "reward_scale": 1e4}, 1e4),
        ("image-lock", {}, 1),
        ("deep-sea", {}, 0.99),
        ("deep-sea", {"stochastic": True}, 0.75**3 - 0.01 * (1 - 0.75**4)),
        ("random-mdp", {"stationary": True}, None),
        ("block-mdp", {}, None),
        ("low-rank-mdp", {}, None),
    ],
)
def test_simulator_matches_its_model(name, args, optimum):
    env = build(name, 4, **args)
    model = env.model()
    assert_simulates(env, model, lambda state: state[0])
    assert env.optimal_return == pytest.approx(model.optimal_return, rel=1e-6)
    if optimum is not None:
        assert env.optimal_return == pytest.approx(optimum, rel=1e-9)
    if hasattr(env, "worst_return"):
        assert env.worst_return == pytest.approx(model.worst_return, rel=1e-6)


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("name", BUILT_IN)
def test_seeds_share_a_trace_and_types_are_stable(name, x64):
    traces = []

    @jax.jit
    def run(env, key):
        traces.append(name)
        kind = actions_of(env)
        shape = kind.shape if kind.real else ()
        return episode(env, lambda key, state, layer: kind.unpacked(jnp.full(shape, layer % 2)), key)

    other = {"noise": 0.01} if name == "maze" else {"seed": 1} if "seed" in BUILT_IN[name] else {}
    with jax.enable_x64(x64):
        for args in (other, {}):
            total, _ = run.eval_shape(build(name, **args), jax.random.PRNGKey(0))
    assert len(traces) == 1
    assert total.dtype == np.float32


@pytest.mark.parametrize(("horizon", "size"), [(4, 8), (5, 16), (300, 512)])
def test_lock_observation(horizon, size):
    _, states = after_one_step(make("lock", horizon))
    residual = states.observation @ hadamard(size) / size - np.eye(size)[states.latent] - np.eye(size)[4]
    assert np.abs(residual.mean(0)).max() < 5 * 0.1 / np.sqrt(2000)
    np.testing.assert_allclose(residual.std(0), 0.1 * (np.arange(size) < horizon + 3), atol=0.008)


def test_noisy_negated_lock_observation():
    env = make("lock", 5, distractors=20, negate=True)
    _, states = after_one_step(env)
    plain = states.observation @ np.asarray(env.rotation).T
    sign = np.sign(plain[:, 4:5])
    residual = sign * plain - np.eye(28)[states.latent] - np.eye(28)[4]
    np.testing.assert_allclose(residual.std(0), [0.1] * 8 + [1] * 20, rtol=0.08)
    for latent in range(3):
        assert_mean(sign[states.latent == latent], 0)


def test_deep_sea_replay_wins_and_constant_actions_lose():
    env = make("deep-sea", 20)
    winning = np.diag(env.right)
    plans = jnp.asarray(np.stack([winning, np.zeros(20, int), np.ones(20, int)]))

    def replay(plan, key):
        return episode(env, lambda key, state, layer: plan[layer], key)[0]

    totals = jax.jit(jax.vmap(jax.vmap(replay, (None, 0)), (0, None)))(plans, keys(100))
    np.testing.assert_allclose(totals[0], 0.99, rtol=1e-5)
    assert totals[1:].max() <= 0
    assert (np.diag(make("deep-sea", size=20, seed=1).right) != winning).any()
    assert np.argwhere(env.observe(env.init(jax.random.key(0)))).tolist() == [[0, 0]]


def test_maze_rewards_a_controller_and_not_a_random_walk():
    env = make("maze")

    def act(key, state, layer):
        x, y = state
        low = jnp.where(x < 0.82, 2, 1)
        middle = jnp.where((y < 0.43) | (x < 0.18), 1, 4)
        top = jnp.where(y < 0.81, 1, jnp.where(y > 0.91, 3, 2))
        scripted = jnp.where(y < 1 / 3, low, jnp.where(y < 2 / 3, middle, top))
        return jnp.stack([scripted, jax.random.randint(key, (), 0, 5), 0, 1])

    def run(policy, key):
        return episode(env, lambda *args: act(*args)[policy], key)

    totals, last = jax.jit(jax.vmap(jax.vmap(run, (None, 0)), (0, None)))(np.arange(4), keys(4000))
    scripted, random, idle, _ = np.asarray(totals)
    assert (scripted > 0.5).mean() > 0.99
    assert random.max() < 0.1
    np.testing.assert_allclose(idle, 0.1, rtol=1e-5)
    assert np.median(last[3, :, 1]) < 1 / 3, "walking straight up stops at the first wall"
    np.testing.assert_array_equal(totals > 0.5, jax.vmap(jax.vmap(env.is_terminal))(last))


@pytest.mark.parametrize(
    ("name", "args"), [("exo-lock", {"bits": 1000, "stochastic": True}), ("block-mdp", {"branching": 4})]
)
def test_one_decoder_is_true_and_the_rest_are_not(name, args):
    env = make(name, 2, num_actions=2, **args)
    assert len(env.decoders) == 64
    assert env.decoders[0].kind != "true"
    _, states = after_one_step(env, 500)
    some = [decoder for i, decoder in enumerate(env.decoders) if i < 8 or decoder.kind == "true"]
    labels = np.asarray(jax.jit(jax.vmap(lambda obs: jnp.stack([d(obs) for d in some])))(states.observation))
    assert set(labels.flat) == set(range(env.num_latents))
    for decoder, column in zip(some, labels.T, strict=True):
        pairs = set(zip(column, states.latent, strict=True))
        assert (len(pairs) == len(set(column)) == env.num_latents) == (decoder.kind == "true")
    np.testing.assert_array_equal(labels[:, -1], states.latent)


def test_exogenous_bits_are_fair_and_flip_at_their_rate():
    before, after = after_one_step(make("exo-lock", 3, bits=9, flip_probability=0.2))
    assert_mean(before.exogenous.ravel(), 0.5)
    assert_mean((before.exogenous ^ after.exogenous).ravel(), 0.2)
    np.testing.assert_allclose((after.observation @ hadamard(16) / 16)[:, 7:], after.exogenous, atol=0.55)


def test_image_lock_keeps_its_splits_apart():
    env = build("image-lock", num_actions=2)
    shown = []
    for split in (env, env.for_evaluation()):
        digit_of = {image.tobytes(): digit for image, digit in zip(*split.dataset(), strict=True)}
        _, states = after_one_step(split)
        digits = [digit_of[image.tobytes()] for image in states.observation]
        np.testing.assert_array_equal(digits, np.asarray(env.classes)[1, states.latent])
        assert len({image.tobytes() for image in states.observation}) > 100
        shown.append(set(digit_of))
    assert not shown[0] & shown[1]


def test_low_rank_mdp_has_its_rank():
    layers = make("low-rank-mdp", rank=3).transitions.reshape(6, -1, 30)
    assert np.linalg.matrix_rank(layers, tol=1e-5).tolist() == [3] * 6


def test_solver_matches_brute_force():
    rng = np.random.default_rng(0)
    moves, pay = rng.dirichlet(np.ones(3), (2, 3, 2)), rng.normal(size=(2, 3, 2))
    terminal, legal = np.array([False, False, True]), np.array([[True, True], [False, True], [True, True]])
    env = Tabular(moves, pay, start=[0.6, 0.4, 0], terminal=terminal, legal=legal, one_hot=True)
    totals = []
    for actions in itertools.product(range(2), repeat=2):
        policy, occupancy, total = np.array([[a, 1, 0] for a in actions]), np.array([0.6, 0.4, 0]), 0
        for layer in range(2):
            chosen = (layer, np.arange(3), policy[layer])
            total += occupancy @ pay[chosen]
            occupancy = occupancy @ moves[chosen] * ~terminal
        assert env.policy_value(policy).expected_return == pytest.approx(total, abs=1e-6)
        totals.append(total)
    assert (env.optimal_return, env.worst_return) == pytest.approx((max(totals), min(totals)), abs=1e-6)
    assert np.isneginf(env.solve().q[:, 1, 0]).all()
    greedy = jnp.asarray(env.solve().greedy)
    assert_mean(returns(env, lambda _, s, h: greedy[h, env.observe(s).argmax()], 4000), max(totals))
    with pytest.raises(ValueError, match="illegal"):
        env.policy_value([0, 0, 0])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"transitions": np.ones((2, 1, 2))}, r"transitions\[0, 0\] must be non-negative and sum to 1"),
        ({"transitions": np.full((2, 1, 2), np.nan)}, "sum to 1"),
        ({"transitions": np.ones((2, 1, 3)) / 3}, "shape"),
        ({"rewards": [[0], [np.inf]]}, "finite"),
        ({"rewards": np.zeros((4, 2, 1))}, "4 layers"),
        ({"horizon": None}, "give a horizon"),
        ({"start": 2}, "at most 1"),
        ({"start": [0.5, 0.6]}, "start must"),
        ({"terminal": [0, 1]}, "booleans"),
        ({"legal": [[True], [False]]}, "State 1 has no legal action"),
    ],
)
def test_tabular_refuses(changes, message):
    good = {"transitions": np.full((2, 1, 2), 0.5), "rewards": np.zeros((2, 1)), "horizon": 3}
    with pytest.raises(ValueError, match=message):
        Tabular(**good | changes)


@pytest.mark.parametrize(
    ("name", "args", "message"),
    [
        ("lokc", {}, "Did you mean 'lock'"),
        ("gymnaxx:Catch-bsuite", {}, "Did you mean 'gymnax:Catch-bsuite'"),
        ("lock", {"distractor": 3}, "Did you mean 'distractors'"),
        ("lock", {"horizon": 0}, "horizon must be at least 1"),
        ("lock", {"horizon": 2.5}, "horizon must be an integer"),
        ("lock", {"horizon": 10**9}, "at most"),
        ("lock", {"noise": "low"}, "noise must be a number"),
        ("lock", {"noise": float("nan")}, "noise must be between"),
        ("lock", {"negate": "no"}, "True or False"),
        ("lock", {"distractors": 10**7}, "Lower the horizon or distractors"),
        ("deep-sea", {"horizon": 5, "size": 6}, "horizon is its size"),
        ("deep-sea", {"size": 10**6}, "Lower size"),
        ("random-mdp", {"num_states": 10**6}, "Lower num_states"),
        ("exo-lock", {"flip_probability": 2}, "between 0 and 1"),
    ],
)
def test_make_refuses(name, args, message):
    with pytest.raises(ValueError, match=message):
        make(name, **args)


def test_model_refuses_what_does_not_fit():
    with pytest.raises(ValueError, match="past the limit"):
        make("deep-sea", 1000).model()


def test_import_and_describe_load_nothing():
    code = (
        "import sys, jax, rvfs_envs; rvfs_envs.describe();"
        "optional = {'gymnax', 'pgx', 'jumanji', 'gymnasium', 'sklearn', 'rvfs_jax'};"
        "print(sorted(optional & set(sys.modules)), len(jax.live_arrays()))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True, timeout=120).strip() == "[] 0"
