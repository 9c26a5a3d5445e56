"""The coefficients against their definitions, the counts against plain arithmetic, and `rvfs theory`."""

import functools
import itertools
import json
import math

import numpy as np
import pytest
from scipy import optimize

import rvfs_envs
from rvfs_jax import theory
from rvfs_jax.cli import main


def model(seed):
    base = rvfs_envs.make(
        "random-mdp", 3, num_states=3, num_actions=2, branching=2, stationary=seed % 2 == 1, seed=seed
    )
    legal = np.array([[True, True], [True, True], [seed < 3, True]])
    return rvfs_envs.Tabular(base.transitions, base.rewards, start=base.start, legal=legal)


def all_policies(env):
    rules = list(itertools.product(*(np.flatnonzero(row) for row in env.legal)))
    return [np.array(policy) for policy in itertools.product(rules, repeat=env.horizon)]


def occupancies(env):
    """`[policy, H, S, A]`."""
    found = []
    for policy in all_policies(env):
        law, layers = env.start, []
        for moves, rule in zip(env.transitions, policy, strict=True):
            layers.append(law[:, None] * np.eye(env.num_actions)[rule])
            law = np.einsum("sa,sat->t", layers[-1], moves)
        found.append(layers)
    return np.array(found)


def least_ratio(laws):
    """`inf_mu max laws / mu` over distributions `mu`, as a linear program in `mu` and the inverse ratio."""
    rows, size = laws.shape
    below = np.c_[-np.tile(np.eye(size), (rows, 1)), laws.ravel()]
    found = optimize.linprog([0] * size + [-1], below, np.zeros(laws.size), [[1] * size + [0]], [1])
    return -1 / found.fun


@pytest.mark.parametrize("seed", range(6))
def test_coefficients_match_their_definitions(seed):
    env = model(seed)
    visits, tables = occupancies(env), (env.transitions, env.start, env.legal)
    reached = visits.any(0)
    cover = max(least_ratio(visits[:, h].reshape(len(visits), -1)) for h in range(3))
    push = max(least_ratio(env.transitions[h][reached[h]]) for h in range(2))
    assert theory.c_cov(*tables) == pytest.approx(cover)
    assert theory.c_push(*tables) == pytest.approx(push)
    assert cover <= 2 * push + 1e-9

    q = np.sort(np.max([env.policy_value(policy).q for policy in all_policies(env)], 0))
    least = (q[..., 1] - q[..., 0])[reached.any(2)].min()
    assert theory.gap(env.transitions, env.rewards, env.start, env.legal) == pytest.approx(least)


def test_the_locks_coefficients():
    lock = rvfs_envs.make("lock", 5).model()
    assert theory.c_cov(lock.transitions, lock.start) == pytest.approx(20)
    assert theory.c_push(lock.transitions, lock.start) == pytest.approx(2)
    assert theory.gap(lock.transitions, lock.rewards, lock.start) == 0  # The dead state's actions all tie.
    assert theory.gap(lock.transitions, lock.rewards, lock.start, skip_ties=True) == pytest.approx(0.95)


@pytest.mark.parametrize("flip", [0, 0.1, 0.5, 0.8])
def test_c_exo_of_bits_matches_their_joint_chain(flip):
    chain = functools.reduce(np.kron, [[[1 - flip, flip], [flip, 1 - flip]]] * 3)
    assert theory.c_exo(chain, np.full(8, 1 / 8), 4) == pytest.approx(10 ** theory.log10_c_exo_bits(3, flip))


def test_c_exo_matches_the_joint_law_of_whole_paths():
    chain, start = np.random.default_rng(0).dirichlet(np.ones(3), 3), np.array([0.9, 0.1, 0])
    paths = np.einsum("a,ab,bc->abc", start, chain, chain)
    ratios = [
        joint[i, j] / (joint[i].sum() * joint[:, j].sum())
        for joint in (paths.sum(2), paths.sum(0))
        for i, j in np.argwhere(joint)
    ]
    assert theory.c_exo(chain, start, 3) == pytest.approx(max(ratios))


@pytest.mark.parametrize("exo", [False, True])
def test_the_logarithms_match_plain_arithmetic(exo):
    h, a, s, c, v, policies, eps, delta, ln = 5, 3, 2, 2.5, 100, 50, 0.1, 0.05, math.log
    sizes = {"log10_values": 2, "log10_policies": math.log10(policies)}
    if exo:
        found = theory.exo_counts(h, a, s, log10_c_exo=math.log10(c), **sizes)
        m, fine, pairs = 60_000, eps**2, v
    else:
        found = theory.rvfs_counts(h, a, log10_c_push=math.log10(c), **sizes)
        m, fine, pairs = 1000, eps, v**2
    test = 256 * m**2 * h / fine * ln(8 * m**6 * h**8 / (eps**2 * delta))
    reg = 256 * m**2 / fine * ln(8 * pairs * h * m**2 / delta)
    rare = delta / ((4 if exo else 8) * m**7 * test**2 * h**8 * v)
    radius = 9 * m * h**2 * ln(8 * m**2 * h * pairs / delta) / reg
    radius += 34 * m * h**3 * ln(8 * m**6 * test**2 * h**8 / delta) / test
    expected = {
        "M": m,
        "N_test": test,
        "N_reg": reg,
        "N_est": 2 * reg**2 * ln(8 * a * reg * h * m**3 / delta),
        "N_sim": 2 * ln(1 / rare) / fine**2,
        "delta_prime": rare,
        "eps_reg": radius**0.5,
        "N_bc": 16 * h**2 * ln(policies / delta) / eps,
    }
    boost = math.ceil(ln(1 / delta) / ln(1 / (24 * s * a * h * eps / (48 * h))))
    boosting = {"N_boost": boost, "N_eval": 256 * ln(2 * boost / delta) / eps**2}
    expected |= boosting if exo else {"rate": c**8 * h**23 * a / eps**13}
    assert found == pytest.approx({name: math.log10(count) for name, count in expected.items()})


def test_simgolfs_counts_solve_their_equations():
    found = {k: 10**x for k, x in theory.simgolf_counts(5, log10_c_cov=1, log10_members=3).items()}
    b = 16 * math.log(2 * 5 * found["N"] * 1000 / 0.05)
    assert [found["beta"], found["K"], found["N"]] == pytest.approx(
        [2 * b, 8 * found["N"] / b, 250 * 2 * b / 0.01]
    )


@pytest.mark.parametrize(
    "call",
    [
        lambda: theory.c_cov(np.ones((2, 2, 2, 2)), [1, 0]),
        lambda: theory.c_push(np.full((2, 2, 2), 0.5), [1, 0]),
        lambda: theory.c_exo(np.eye(3), [1, 0], 2),
        lambda: theory.simgolf_counts(5, log10_c_cov=1, log10_members=3, delta=0),
    ],
)
def test_bad_input_is_refused(call):
    with pytest.raises(ValueError, match="must"):
        call()


def test_the_command_prints_counts_past_the_range_of_a_float(capsys):
    assert main(["theory", "exo-lock", "--env-arg", "bits=2000", "--algorithm", "exo", "--no-run"]) == 0
    text = " ".join(capsys.readouterr().out.split())
    assert "C_exo 3.5e510" in text  # 1.8 ** 2000
    assert theory.CAVEAT in text


def test_the_command_shows_a_stored_run_and_a_fresh_one(tmp_path, capsys):
    def report(*words):
        assert main([*words, "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    task = ["block-mdp", "--horizon", "2", "--env-arg", "num_decoders=2", "--algorithm", "simgolf"]
    trained = report("train", *task, "--out", str(tmp_path / "run"))
    stored, fresh = report("theory", "--run", str(tmp_path / "run")), report("theory", *task)
    assert stored["run"]["counts"]["steps"] == trained["simulator_steps"]
    assert stored["log10_counts"] == fresh["log10_counts"]
    assert 0 < fresh["run"]["simulator_steps"] < 10 ** fresh["log10_counts"]["steps"]
    assert main(["theory", "--run", str(tmp_path / "run")]) == 0
    assert f"{trained['simulator_steps']:,}" in capsys.readouterr().out
    for words in (["lock"], ["--horizon", "3"], ["--algorithm", "exo"], ["--epsilon", "0"]):
        assert main(["theory", "--run", str(tmp_path / "run"), *words]) == 2
