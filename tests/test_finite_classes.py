"""The finite and decoder classes, against brute force."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize

from rvfs_jax import Stacked, policies, values
from rvfs_jax.policies import Examples
from rvfs_jax.values import Regression

KEY = jax.random.key(0)
LABELS = np.array([[0, 0, 1, 1, 2, 2], [0, 1, 1, 1, 2, 0], [0, 1, 2, 0, 1, 2], [1, 1, 0, 0, 2, 0]])
DECODERS = Stacked(lambda labels, obs: labels[obs], LABELS)


def regression(features, targets, weights):
    rows = np.arange(len(targets), dtype=np.int32)
    return Regression(*(np.float32(x) for x in (features, targets, weights)), rows)


@pytest.mark.parametrize("scale", [1e-25, 1, 1e25])
def test_finite_fit_and_width_match_a_loop_over_members(scale):
    rng = np.random.default_rng(0)
    table = rng.normal(size=(30, 6))
    finite = values.Finite(Stacked(lambda row, obs, layer: row[obs], table * scale))
    features = np.asarray(jax.vmap(finite.features, (0, None))(np.arange(6), 0))
    core, weights, targets = [0, 1, 1, 5], np.array([0.5, 0.25, 0.25, 0]), rng.normal(size=4)
    params = jax.jit(finite.fit)(KEY, regression(features[core], targets * scale, weights))

    best = min(table, key=lambda f: weights @ (f[core] - targets) ** 2)
    assert finite.predict(params, features[4]) == pytest.approx(best[4] * scale, rel=1e-5, abs=0)
    query, mass, widths = [1, 2, 3], np.array([0.5, 0.2, 0.3]), set()
    for radius in (0, 0.4, 1, 10):
        kept = [f - best for f in table if weights @ (f - best)[core] ** 2 <= radius**2]
        widths.add(expected := max(abs(mass @ f[query]) for f in kept))
        found = jax.jit(finite.width)(params, features[query], np.float32(mass), np.float32(radius * scale))
        assert found == pytest.approx(expected * scale, rel=1e-4, abs=0)
    assert len(widths) >= 3


def test_with_no_weight_the_whole_class_fits():
    finite = values.Finite([lambda obs, layer: 0, lambda obs, layer: 7 * layer])
    params = finite.fit(KEY, regression([[0, 100]], [0], [0]))
    assert finite.width(params, finite.features(0, 2)[None], np.ones(1), 0.01) == 14


@pytest.mark.parametrize("radius", [0.05, 0.45, 3.0])
def test_decoder_width_matches_a_numerical_solver(radius):
    decoder = values.Decoder(DECODERS, 3, ridge=0.02)
    core, weights = np.array([0, 1, 2, 3, 3, 5]), np.array([0.5, 0.5, 0.25, 0.25, 0.5, 0])
    targets = np.array([1.0, 1.2, 0.1, 0.0, -0.1, 50])
    params = jax.jit(decoder.fit)(KEY, regression(LABELS.T[core], targets, weights))
    estimate = np.array([decoder.predict(params, np.float32(codes)) for codes in LABELS.T])
    np.testing.assert_allclose(estimate[:4], [1.1, 1.1, -0.025, -0.025], atol=1e-6)

    query, mass, reaches = np.array([1, 3, 4]), np.array([0.6, 0.3, 0.1]), []
    for labels in LABELS:
        design, mean = np.sqrt(weights)[:, None] * np.eye(3)[labels[core]], weights @ targets / weights.sum()
        centre = mean + np.linalg.lstsq(design, np.sqrt(weights) * (estimate[core] - mean))[0]

        def slack(g, labels=labels, centre=centre):
            loss = weights @ (g[labels[core]] - estimate[core]) ** 2 + 0.02 * ((g - centre) ** 2).sum()
            return 1 - loss / radius**2

        for sign in (1, -1) if slack(centre) >= 0 else ():
            found = optimize.minimize(
                lambda g, sign=sign, labels=labels: sign * mass @ (g[labels[query]] - estimate[query]),
                centre,
                method="SLSQP",
                constraints={"type": "ineq", "fun": slack},
                tol=1e-10,
            )
            reaches.append(-found.fun)
    width = jax.jit(decoder.width)(params, np.float32(LABELS.T[query]), np.float32(mass), radius)
    assert width == pytest.approx(max(reaches), rel=1e-3)


def test_decoder_policy_has_the_least_regret_of_all_tables():
    rng, family = np.random.default_rng(1), values.Decoder(DECODERS, 3).default_policies()
    fit = jax.jit(family.fit)
    for _ in range(5):
        obs, scores = rng.integers(6, size=40), rng.normal(size=(40, 3)).astype(np.float32)
        examples = Examples(np.float32(LABELS.T[obs]), scores, np.tile(np.arange(40)[:, None] < 35, 3))
        regrets, rows = np.asarray(examples.regrets()), np.arange(40)
        tables = [np.array(table) for table in itertools.product(range(3), repeat=3)]
        least = min(regrets[rows, table[labels[obs]]].sum() for labels in LABELS for table in tables)
        actions = jax.vmap(family.scores, (None, 0))(fit(KEY, examples), examples.features).argmax(1)
        assert regrets[rows, actions].sum() == pytest.approx(least, rel=1e-5)


def test_decoder_policy_ranks_an_action_that_was_never_scored_last():
    family = policies.DecoderPolicies([lambda obs: 0], 1)
    examples = Examples(
        np.zeros((2, 1)), np.float32([[0, -1, -2], [0, -2, -1.5]]), np.tile([False, True, True], (2, 1))
    )
    assert list(np.argsort(-family.scores(family.fit(KEY, examples), jnp.zeros(1)))) == [1, 2, 0]


def test_finite_policy_has_the_fewest_disagreements():
    rng = np.random.default_rng(2)
    rules, obs, expert = rng.integers(3, size=(20, 6)), rng.integers(6, size=50), rng.integers(3, size=50)
    rules[0] = 7  # No such action, so the first legal one is taken.
    family = policies.FinitePolicies(Stacked(lambda rule, obs: rule[obs], rules))
    features = jax.vmap(family.features)(obs)
    params = jax.jit(family.fit)(
        KEY, Examples(features, np.eye(3, dtype=np.float32)[expert], np.ones((50, 3), bool))
    )
    actions = jax.vmap(family.scores, (None, 0))(params, features).argmax(1)
    assert (actions != expert).sum() == (np.where(rules == 7, 0, rules)[:, obs] != expert).sum(1).min()


@pytest.mark.parametrize("value", [3, -1, 0.5, np.nan])
def test_check_names_the_decoder_the_value_and_the_layer(value):
    decoder = values.Decoder([lambda obs: 0, lambda obs: obs], 3)
    decoder.check(np.asarray(decoder.features(2))[None], 4)
    with pytest.raises(ValueError, match=f"Decoder 1 returned {value} at layer 4"):
        decoder.check(np.asarray(decoder.features(value))[None], 4)


def test_check_names_a_member_that_is_not_finite():
    finite = values.Finite([lambda obs, layer: 0, lambda obs, layer: jnp.log(obs)])
    with pytest.raises(ValueError, match="Member 1 of the class gave -inf at layer 2"):
        finite.check(np.asarray(finite.features(0.0, 2))[None], 2)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: values.Finite([]), "empty"),
        (lambda: policies.FinitePolicies(Stacked(jnp.add, np.zeros((0, 3)))), "empty"),
        (lambda: values.Decoder([], 3), "empty"),
        (lambda: values.Decoder(abs, 3), "sequence of functions"),
        (lambda: values.Decoder([abs, 2], 3), r"decoders\[1\]"),
        (lambda: values.Decoder([abs], 0), "num_latents"),
        (lambda: values.Decoder([abs], 2, ridge=0), "ridge"),
        (lambda: Stacked(jnp.add, [np.zeros(2), np.zeros(3)]), "leading axis"),
        (lambda: values.Decoder([abs], 2).features(jnp.ones(3)), "index 0 must return one number"),
        (lambda: jax.jit(values.Decoder([int], 2).features)(1.0), "index 0 failed when JAX traced it"),
    ],
)
def test_bad_classes_are_refused(build, message):
    with pytest.raises(ValueError, match=message):
        build()
