"""SimGolf, its two version spaces and its mixture."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import paper_table
import rvfs_envs
import rvfs_jax as rvfs
from exbmdp_support import (
    BIT,
    DECODERS,
    MERGED,
    STATES,
    STEPS,
    TRUE,
    compilations,
    drive,
    problem,
    share_of_range,
)
from rvfs_jax.learners.simgolf.finite import FiniteSpace, best_chain
from rvfs_jax.learners.simgolf.space import Allowance

KEY = jax.random.key(0, impl=paper_table.KEY_KIND)
DECODED = rvfs.SimGolf.from_decoders(DECODERS, STATES)
GAMBLE = paper_table.gamble(4)
TABLES = paper_table.gamble_class(GAMBLE, 1000)
LISTED = rvfs.SimGolf(rvfs.Stacked(paper_table.table_q, TABLES))


def test_finds_q_star_in_a_class_that_is_not_bellman_complete():
    assert paper_table.completeness_error(GAMBLE, TABLES) > 0.5
    result = rvfs.train(KEY, GAMBLE, LISTED)
    assert result.status == "converged"
    assert result.rounds[-1]["promised_return"] == pytest.approx(GAMBLE.optimal_return)
    score = rvfs.evaluate(jax.random.fold_in(KEY, 1), GAMBLE, result.policy, 4000)
    assert score.mean > 0.45 - 3 * score.stderr


def test_one_draw_rules_out_q_star_for_its_variance():
    many = rvfs.train(KEY, GAMBLE, dataclasses.replace(LISTED, beta=8))
    with pytest.warns(UserWarning, match="variance"):
        one = rvfs.train(KEY, GAMBLE, dataclasses.replace(LISTED, beta=8, num_samples=1))
    assert many.rounds[-1]["promised_return"] == pytest.approx(0.5)
    assert one.rounds[-1]["promised_return"] == pytest.approx(0.3)
    assert one.rounds[-1]["return_mean"] < 0.41 < many.rounds[-1]["return_mean"]


def test_a_class_without_q_star_does_not_converge():
    """The member that always cashes in is right about its own actions, so only the audit shows it up."""
    cashing = np.zeros((4, 4, 2), np.float32)
    cashing[:, 0, 0], cashing[:, 1:3] = 0.3, 0.2
    members = [lambda obs, layer: jnp.full(2, 5.0), lambda obs, layer: jnp.asarray(cashing)[layer, obs]]
    result = rvfs.train(KEY, GAMBLE, rvfs.SimGolf(members))
    assert result.status == "no_member_fits"
    assert result.steps_by_phase["audit"] > 0


def test_a_product_class_assembles_q_star_from_its_members_layers():
    env = problem(2, scale=1e-6, shift=-1, masks=True)
    best = np.nan_to_num(env.model.solve().q, neginf=1)  # Illegal actions look best.
    tables = best + 1e-6 * np.random.default_rng(0).normal(size=(12, *best.shape))
    tables[[7, 2, 9, 4], range(4)] = best
    members = rvfs.Stacked(lambda table, obs, layer: table[layer, obs[2]], tables)
    STEPS.clear()
    result = rvfs.train(KEY, env, rvfs.SimGolf(members, product=True))
    assert result.simulator_steps == sum(STEPS)
    assert result.status == "converged"
    assert [7, 2, 9, 4] in result.policy.members.params["member"].tolist()
    assert share_of_range(env, result.best_policy) >= 0.95


def test_the_chain_program_matches_listing_the_product():
    rng, outcomes = np.random.default_rng(0), set()
    for _ in range(100):
        values, allowed = rng.normal(size=4), rng.random((3, 4, 4)) < 0.2
        chains = [c for c in itertools.product(range(4), repeat=4) if allowed[range(3), c[:-1], c[1:]].all()]
        found = best_chain(values, allowed)
        outcomes.add(found is None)
        if found is None:
            assert not chains
        else:
            assert tuple(found) in [c[:-1] for c in chains]
            assert values[found[0]] == max(values[c[0]] for c in chains)
    assert outcomes == {True, False}


@pytest.mark.parametrize("product", [False, True])
def test_a_fixed_beta_keeps_exactly_the_papers_version_space(product):
    rng, space = np.random.default_rng(1), FiniteSpace((abs,) * 5, product, 3, 2)
    start, q, targets = rng.normal(size=5), rng.normal(size=(4, 3, 5)), rng.normal(size=(4, 3, 5))
    targets[:, -1] = targets[:, -1, :1]  # No member follows the last layer.
    evidence = space.begin(start)
    for one, target in zip(q, targets, strict=True):
        summaries = {"q": one, "target": target, "error": 0 * one, "prefers": one > 0}
        space.update(evidence, summaries, np.ones(3, bool), 1)
    chains = list(itertools.product(range(5), repeat=3)) if product else [(m,) * 3 for m in range(5)]
    losses = [((q[:, range(3), c] - targets[:, range(3), (*c[1:], 0)]) ** 2).sum(0).max() for c in chains]
    for beta in np.array(losses)[:, None] + [-1e-6, 1e-6]:
        for bound in beta:
            kept = [start[c[0]] for c, loss in zip(chains, losses, strict=True) if loss <= bound]
            found = space.optimist(evidence, Allowance(bound, 0, 0, 1))
            assert (found and found.value) == max(kept, default=None)


def test_from_decoders_opens_the_stochastic_exo_lock():
    env = rvfs_envs.make("exo-lock", 3, stochastic=True, num_actions=4, num_decoders=6)
    result = rvfs.train(KEY, env, rvfs.SimGolf.from_decoders(env.decoders, env.num_latents))
    assert result.status == "converged"
    assert rvfs.evaluate(jax.random.fold_in(KEY, 1), env, result.policy).mean >= 0.8
    assert rvfs.evaluate(jax.random.fold_in(KEY, 1), env, result.best_policy).mean >= 0.95


@pytest.mark.parametrize(
    "settings", [{}, {"scale": 1e-12}, {"scale": 1e12, "shift": -2}, {"masks": True, "shift": -1}]
)
def test_from_decoders_is_near_optimal_at_any_scale_and_counts_every_step(settings):
    env = problem(1, **settings)
    STEPS.clear()
    result = rvfs.train(KEY, env, DECODED)
    assert result.simulator_steps == sum(STEPS)
    assert result.status == "converged"
    assert share_of_range(env, result.best_policy) >= 0.95


def test_from_decoders_reports_what_went_wrong():
    assert rvfs.train(KEY, problem(labels=(BIT, MERGED, BIT * 0)), DECODED).status == "no_member_fits"
    assert rvfs.train(KEY, problem(scale=0), DECODED).status == "stalled"
    short = rvfs.train(KEY, problem(), dataclasses.replace(DECODED, max_iterations=3))
    assert short.status == "stalled"
    assert "max_iterations" in short.message
    with pytest.raises(ValueError, match=r"Decoder 1 returned 6 at layer \d"):
        rvfs.train(KEY, problem(labels=(TRUE, TRUE + 1, BIT)), DECODED)
    with pytest.raises(ValueError, match="non-finite reward at layer 0"):
        rvfs.train(KEY, problem(spoilt=np.nan), DECODED)


@pytest.mark.parametrize(
    ("member", "message"),
    [
        (lambda obs, layer: jnp.zeros(3), r"index 0 must return an array of shape \(2,\)"),
        (lambda obs, layer: jnp.full(2, jnp.nan), "Member 0 of the class gave nan at layer 0"),
    ],
)
def test_bad_members_raise(member, message):
    with pytest.raises(ValueError, match=message):
        rvfs.train(KEY, GAMBLE, rvfs.SimGolf([member]))


@pytest.mark.parametrize("budget", [1, 5_000, 20_000])
@pytest.mark.filterwarnings("ignore:The run ended before")
def test_stops_within_the_budget_with_a_mixture(budget):
    STEPS.clear()
    result = rvfs.train(KEY, problem(), DECODED, max_steps=budget)
    assert result.status == "step_budget"
    assert sum(STEPS) == result.simulator_steps <= budget
    assert isinstance(result.policy, rvfs.Mixture)
    assert isinstance(result.best_policy, rvfs.Policy)


def test_a_second_run_compiles_nothing_and_checkpoints_change_nothing():
    plain = drive(KEY, problem(), DECODED, store=False)
    env, other = problem(3), jax.random.fold_in(KEY, 5)
    with compilations() as found:
        drive(other, env, rvfs.SimGolf.from_decoders(DECODERS, STATES), store=False)
    assert not found
    np.testing.assert_equal(*jax.device_get((plain, drive(KEY, problem(), DECODED, store=True))))


def test_refuses_a_product_that_cannot_fit_in_memory():
    members = rvfs.Stacked(lambda value, obs, layer: jnp.full(2, value), np.zeros(100_000))
    with pytest.raises(ValueError, match="memory limit"):
        rvfs.train(KEY, GAMBLE, rvfs.SimGolf(members, product=True))


@pytest.mark.parametrize("bad", [{"q_class": []}, {"epsilon": 1}, {"beta": -1}, {"num_samples": 0}])
def test_bad_settings_are_refused(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        rvfs.SimGolf(**{"q_class": [abs], **bad})


@pytest.mark.filterwarnings("ignore:The run ended before")
def test_a_mixture_draws_members_by_weight_and_has_no_action_of_its_own():
    members = rvfs.train(KEY, GAMBLE, LISTED, max_steps=1).policy.members
    rankings = jnp.broadcast_to(jnp.eye(2)[:, None], (2, 4, 2))
    mixture = rvfs.Mixture(dataclasses.replace(members, params=rankings), jnp.array([0.8, 0.2]))
    act = jax.jit(jax.vmap(lambda policy, key: policy.for_episode(key)(0, 0), (None, 0)))
    assert act(mixture, jax.random.split(KEY, 4000)).mean() == pytest.approx(0.2, abs=4 * 0.4 / 4000**0.5)
    with pytest.raises(ValueError, match="for_episode"):
        mixture(0, 0)
