"""Measure RVFS-exo, randomized rounding and SimGolf, with default settings and on fresh episodes.

python scripts/paper_table.py [--quick] [--seeds N] [--rows exo rounding simgolf decoders]
"""

import argparse
import dataclasses
import time
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np

import rvfs_envs
from rvfs_jax import Planner, RVFSExo, SimGolf, Stacked, evaluate, train
from rvfs_jax.protocol import Simulator
from rvfs_jax.pytrees import Bundle
from rvfs_jax.values import Finite, Regression

KEY_KIND = "philox4x32"  # What `rvfs train` uses on a CPU, where it is the fastest.


def table_q(table, obs, layer):
    return table[layer, obs]


def gamble(horizon):
    """State 0 may cash in 0.3 (action 0, to the idle state 3) or gamble (action 1).

    A gamble leads evenly to state 1 or to state 2, which wait until the last layer and then pay 1 and 0
    for action 1. The optimum is 0.5, and the targets of the first gamble have variance 1/4 under Q*.
    """
    transitions = np.zeros((4, 2, 4))
    transitions[0, 0, 3] = transitions[3, :, 3] = transitions[1:3, 0, 3] = 1
    transitions[0, 1, 1:3] = 0.5
    transitions[1, 1, 1] = transitions[2, 1, 2] = 1
    rewards = np.zeros((horizon, 4, 2))
    rewards[:, 0, 0], rewards[-1, 1, 1] = 0.3, 1
    return rvfs_envs.Tabular(transitions, rewards)


def gamble_class(env, size, seed=0):
    """Tables `[size, H, S, A]`: Q* last, a timid member before it, and noisy copies of Q*.

    The timid member values a gamble at 0.25, and tells its two outcomes apart only little by little. So
    it has a Bellman error at every layer, but a smaller squared error on single draws than Q* has.
    """
    rng, best = np.random.default_rng(seed), env.solve().q
    tables = best + rng.uniform(0.2, 0.6, (size, 1, 1, 1)) * rng.normal(size=(size, *best.shape))
    tables[-1] = tables[-2] = best
    learnt = (np.arange(env.horizon) - 1) / (env.horizon - 1)
    tables[-2, :, :3, 1] = 0.25 + learnt[:, None] * [0, 0.75, -0.25]
    return tables.astype(np.float32)


def completeness_error(env, tables):
    """The farthest that a member's Bellman backup lies from every member, at the first layer."""
    backups = env.rewards[0] + np.einsum("sat,mt->msa", env.transitions[0], tables[:, 1].max(-1))
    return np.abs(backups[:, None] - tables[None, :, 0]).max((2, 3)).min(1).max()


@dataclasses.dataclass(frozen=True)
class NearTie:
    """Two actions lead to two states of equal value. The state also holds a bit that nothing changes."""

    horizon = 2
    num_actions = 2

    def init(self, key):
        return jnp.array([0, jax.random.bernoulli(key)], jnp.int32)

    def step(self, key, state, action):
        return state.at[0].set(1 + action), jnp.where(state[0] > 0, 0.5, 0.0)

    def observe(self, state):
        return state


def share_that_reacts(key, error, bin_size, trials):
    """How often the plain and the rounded planner let the exogenous bit decide, over draws of zeta.

    Both plan with a value estimate that is off by `error`, up or down according to the bit.
    """
    sim = Simulator.of(NearTie())
    values = Finite([lambda obs, layer: 0.5 + error * jnp.where((obs[0] + obs[1]) % 2, 1, -1)])
    fitted = values.fit(key, Regression.of(jnp.zeros((1, 1, 1)), jnp.zeros((1, 1))))
    params = jax.tree.map(lambda x: jnp.stack([x, x]), fitted)
    states = jnp.array([[0, 0], [0, 1]], jnp.int32)

    def reacts(key, rounds):
        rounding = (jnp.float32(bin_size), jax.random.uniform(key, (2,), maxval=0.5)) if rounds else None
        planner = Planner(sim, Bundle(values), params, 1, rounding)
        actions = jax.vmap(lambda state: planner(key, state, 0))(states)
        return actions[0] != actions[1]

    keys = jax.random.split(key, trials)
    return [float(jax.vmap(reacts, (0, None))(keys, rounds).mean()) for rounds in (False, True)]


def spread(numbers, form=".3f"):
    return f"{np.mean(numbers):{form}} ({min(numbers):{form}} to {max(numbers):{form}})"


def row(name, env, algorithm, seeds, episodes):
    began, results, returns, best = time.perf_counter(), [], [], []
    for seed in range(seeds):
        training, scoring = jax.random.split(jax.random.key(seed, impl=KEY_KIND))
        results.append(result := train(training, env, algorithm))
        returns.append(evaluate(scoring, env, result.policy, episodes))
        if result.best_policy is not result.policy:
            best.append(evaluate(scoring, env, result.best_policy, episodes))
    statuses = ", ".join(f"{n} {status}" for status, n in Counter(r.status for r in results).items())
    cells = [
        name,
        f"{env.optimal_return:.3f}",
        spread([score.mean for score in returns]),
        spread([score.mean for score in best]) if best else "",
        f"{max(score.stderr for score in returns + best):.3f}",
        spread([result.simulator_steps for result in results], ",.0f"),
        statuses,
        f"{time.perf_counter() - began:.0f}",
    ]
    print("| " + " | ".join(cells) + " |", flush=True)
    return results


def main(argv=None):
    names = ["exo", "simgolf", "decoders", "rounding"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="small problems and one seed")
    parser.add_argument("--seeds", type=int)
    parser.add_argument("--rows", nargs="+", choices=names, default=names)
    args = parser.parse_args(argv)
    quick = args.quick
    seeds, episodes = args.seeds or (1 if quick else 5), 1000 if quick else 4000
    few = {"num_decoders": 8} if quick else {}
    notes = []

    print("| Run | Optimum | Return | Best member | Largest s.e. | Simulator steps | Status | Seconds |")
    print("|---|---|---|---|---|---|---|---|")
    if "exo" in args.rows:
        for bits in (10,) if quick else (10, 100, 1000):
            env = rvfs_envs.make("exo-lock", 3 if quick else 10, bits=bits, stochastic=True, **few)
            name = f"RVFS-exo.bc, `exo-lock` H = {env.horizon}, {bits:,} bits"
            row(name, env, RVFSExo(env.decoders, env.num_latents), seeds, episodes)
    if "simgolf" in args.rows:
        env = gamble(4)
        tables = gamble_class(env, 100 if quick else 1000)
        algorithm = SimGolf(Stacked(table_q, tables))
        name = f"SimGolf, {len(tables):,} members"
        row(name, env, algorithm, seeds, episodes)
        for settings in ({"num_samples": 1}, {"beta": 8}, {"beta": 8, "num_samples": 1}):
            changes = ", ".join(f"{setting}={value}" for setting, value in settings.items())
            changed = dataclasses.replace(algorithm, **settings)
            results = row(f"{name}, `{changes}`", env, changed, seeds, episodes)
            if "beta" in settings:
                promises = spread([result.rounds[-1].get("promised_return", np.nan) for result in results])
                notes.append(f"SimGolf, {changes}: the last member left promises {promises}.")
        error = completeness_error(env, tables)
        notes.append(f"SimGolf's class: one member's Bellman backup is {error:.2f} from every member.")
    if "decoders" in args.rows:
        for task, extra in (("exo-lock", {"stochastic": True}), ("block-mdp", {}))[: 1 if quick else 2]:
            env = rvfs_envs.make(task, 3 if quick else 8, **extra, **few)
            name = f"`from_decoders`, `{task}` H = {env.horizon}, {len(env.decoders)} decoders"
            row(name, env, SimGolf.from_decoders(env.decoders, env.num_latents), seeds, episodes)
    if "rounding" in args.rows:
        shares = np.array([share_that_reacts(jax.random.key(s), 0.0009, 0.03, 1000) for s in range(seeds)])
        notes.append(
            f"Rounding: the exogenous bit decides the action in a share {spread(shares[:, 0])} of 1,000 "
            f"plain planners and {spread(shares[:, 1])} of 1,000 rounded ones."
        )
    print("", *notes, sep="\n")


if __name__ == "__main__":
    main()
