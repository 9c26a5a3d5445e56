import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize

from rvfs_jax import features, neighbours, policies, values
from rvfs_jax.values.base import PASS, Candidates, Regression

KEY = jax.random.key(0)


def _problem(seed, pairs, draws, dimension):
    rng = np.random.default_rng(seed)
    x = (rng.normal(size=(pairs, 1, dimension)) + 0.5 * rng.normal(size=(pairs, draws, dimension))).astype(
        np.float32
    )
    return x, rng.normal(size=(5, dimension)).astype(np.float32) + 1


def _solve_constrained(x, query, ridge, radius):
    """Maximise the query's mean change, subject to the bound on the core set's squared change."""
    cost = {"type": "ineq", "fun": lambda u: radius**2 - ((x @ u) ** 2).mean(1).sum() - ridge * u @ u}
    start = np.zeros(x.shape[2])
    found = scipy.optimize.minimize(
        lambda u: -(query @ u).mean(), start, constraints=cost, method="SLSQP", tol=1e-12
    )
    return -found.fun


@pytest.mark.parametrize(("pairs", "draws", "dimension"), [(4, 6, 3), (3, 8, 10), (2, 3, 12)])
def test_the_linear_width_solves_the_constrained_problem(pairs, draws, dimension):
    x, query = _problem(pairs, pairs, draws, dimension)
    family = values.Linear(ridge=0.05, normalise=False)
    params = family.fit(KEY, Regression.of(jnp.asarray(x), jnp.ones((pairs, draws))))
    expected = _solve_constrained(x.astype(float), query.astype(float), 0.05, 0.3)
    assert family.width(params, query, jnp.full(5, 0.2), 0.3) == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (1e-20, 0), (1e20, 0), (1e3, 1e6)])
def test_linear_recovers_a_linear_function_at_any_scale(scale, offset):
    x, query = _problem(0, 6, 4, 5)
    theta, family = np.arange(5, dtype=np.float32), values.Linear()
    params = family.fit(KEY, Regression.of(jnp.asarray(x * scale + offset), jnp.asarray(x @ theta - 40)))
    found = jax.vmap(family.predict, (None, 0))(params, query * scale + offset)
    np.testing.assert_allclose(found, query @ theta - 40, atol=0.05)


def _hidden_signal(rng, kinds, draws):
    """One coordinate tells the kinds apart. It is rotated among 39 of far larger noise."""
    x = rng.normal(size=(len(kinds), draws, 40)) * np.r_[0.15, np.full(39, 5.0)]
    x[..., 0] += kinds[:, None]
    return jnp.asarray(x @ np.linalg.qr(np.random.default_rng(0).normal(size=(40, 40)))[0], jnp.float32)


def test_whitening_finds_a_rare_pair_and_noise_does_not_shrink_its_fit():
    rng, family, kinds = np.random.default_rng(1), values.Linear(), (np.arange(200) % 10 == 3).astype(float)
    found = family.select(
        KEY, Candidates(_hidden_signal(rng, kinds, 4), jnp.ones((200, 4), bool)), 8, 8, None
    )
    assert not found.full and sorted(kinds[found.chosen[: found.size]]) == [0, 1]

    both = np.array([0.0, 1.0])
    data = Regression.of(_hidden_signal(rng, both, 2000), jnp.repeat(both[:, None], 2000, 1))
    params = family.fit(KEY, data._replace(frame=found.frame))
    fresh = _hidden_signal(rng, np.array([0.0, 1.0, 6.0]), 2000)
    means = jax.vmap(jax.vmap(lambda x: family.predict(params, x)))(fresh).mean(1)
    np.testing.assert_allclose(means[:2], both, atol=0.025)  # A fit to single draws would give 0.04 and 0.96.
    widths = [family.width(params, x, jnp.full(2000, 1 / 2000), 1.0) for x in fresh]
    assert max(widths[:2]) < PASS < widths[2]


def test_whitening_finds_nothing_in_pure_noise():
    x = _hidden_signal(np.random.default_rng(2), np.zeros(200), 4)
    found = values.Linear().select(KEY, Candidates(x, jnp.ones((200, 4), bool)), 8, 8, None)
    assert found.size == 1 and not found.frame["basis"].any()


@pytest.mark.parametrize(("rows", "dimension"), [(20, 3), (700, 3), (700, 40)])
def test_nearest_neighbours_equal_brute_force(rows, dimension):
    rng = np.random.default_rng(rows)
    x, mask = rng.normal(size=(rows, dimension)).astype(np.float32), rng.random(rows) < 0.8
    index, queries = neighbours.build(jnp.asarray(x), jnp.asarray(mask)), x[:15] + 0.3
    found, _ = jax.vmap(lambda q: neighbours.nearest(index, q, 4))(queries)
    distances = (((queries[:, None] - x) / np.asarray(index["scale"])) ** 2).sum(2)
    np.testing.assert_array_equal(
        np.sort(found), np.sort(np.argsort(np.where(mask, distances, np.inf))[:, :4])
    )


@pytest.mark.parametrize("resolution", [0.0, 0.1])
def test_nearest_interpolates_between_noiseless_states_at_any_resolution(resolution):
    family, x = values.Nearest(2), jnp.array([0.0, 1.0]).reshape(2, 1, 1)
    candidates = Candidates(x, jnp.ones((2, 1), bool), resolution=resolution)
    frame = family.select(KEY, candidates, 2, 2, None).frame
    params = family.fit(KEY, Regression.of(x, x[..., 0])._replace(frame=frame))
    # The weights are the inverse squared distances, 81 to 1.
    assert family.predict(params, jnp.array([0.1])) == pytest.approx(1 / 82, rel=1e-4)


def test_nearest_is_a_table_on_ids_that_float32_cannot_tell_apart():
    family, ids = values.Nearest(), jnp.array([2**30, 2**30 + 1, 5, -(2**31) + 1], jnp.int32)
    x = jax.vmap(family.features)(ids)
    params = family.fit(KEY, Regression.of(x[:3, None], jnp.array([[1.0], [2.0], [3.0]])))
    np.testing.assert_array_equal(jax.vmap(family.predict, (None, 0))(params, x[:3]), [1, 2, 3])
    widths = jax.vmap(lambda row: family.width(params, row[None], jnp.ones(1), 1.0))(x)
    np.testing.assert_array_equal(widths > PASS, [False, False, False, True])


def test_a_sketch_and_a_fingerprint_keep_every_pixel_apart():
    images = jnp.eye(2500, dtype=jnp.float32).reshape(-1, 50, 50)
    sketches = jax.vmap(lambda x: features.flatten(x, sketch=True))(images)
    assert len(np.unique(sketches, axis=0)) == 2500 and sketches.shape[1] == 263
    assert len(np.unique(jax.vmap(features.fingerprint)(images), axis=0)) == 2500
    np.testing.assert_array_equal(
        features.fingerprint(jnp.float32(0.0)), features.fingerprint(jnp.float32(-0.0))
    )


class Identity(nn.Module):
    def __call__(self, x):
        return x


@pytest.mark.parametrize(("method", "tolerance"), [("features", 0.01), ("lagrangian", 0.05)])
def test_both_neural_widths_are_exact_for_a_network_that_is_linear(method, tolerance):
    x, query = _problem(3, 4, 8, 4)
    family = values.Neural(Identity(), steps=20, width_method=method)
    params = jax.jit(family.fit)(KEY, Regression.of(jnp.asarray(x), jnp.asarray(x[..., 0])))
    affine = [np.concatenate([a, np.ones((*a.shape[:-1], 1))], -1) for a in (x, query)]
    found = jax.jit(family.width)(params, query, jnp.full(5, 0.2), 0.3)
    assert found == pytest.approx(_solve_constrained(*affine, 0, 0.3), rel=tolerance)


@pytest.mark.parametrize(
    "family",
    [policies.Linear(), policies.Nearest(), policies.Neural(hidden=16, shape=(8, 8))],
    ids=lambda x: type(x).__name__,
)
def test_a_policy_class_learns_a_rule_and_shuns_an_action_that_it_never_saw(family):
    rng = np.random.default_rng(0)
    side = rng.integers(2, size=400)
    images = (
        rng.normal(size=(400, 8, 8)) * 20 + 100 * (np.arange(8) // 4 == side[:, None, None]) + 60
    ).astype(np.float32)
    x, known = jax.vmap(family.features)(images), np.tile([False, True, True], (300, 1))
    scores = np.c_[np.full(300, 9.0), np.eye(2)[side[:300]] - 5].astype(np.float32)
    params = jax.jit(family.fit)(KEY, policies.Examples(x[:300], scores, known))
    np.testing.assert_array_equal(
        jax.vmap(family.scores, (None, 0))(params, x[300:]).argmax(1), 1 + side[300:]
    )


def test_blended_linear_rules_average_their_scores():
    rng, family, known = np.random.default_rng(0), policies.Linear(), np.ones((50, 3), bool)
    batches = [np.float32(rng.normal(shift, 1 + shift, (50, 7))) for shift in (0, 3)]
    old, new = (family.fit(KEY, policies.Examples(x[:, :4], x[:, 4:], known)) for x in batches)
    x = batches[0][0, :4]
    expected = 0.75 * family.scores(old, x) + 0.25 * family.scores(new, x)
    np.testing.assert_allclose(family.scores(family.blend(old, new, 0.25), x), expected, atol=1e-5)
