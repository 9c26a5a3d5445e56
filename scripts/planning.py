"""What `lookahead` adds to a rule and to a trained policy, and how seldom a baseline is given up wrongly."""

import warnings

import jax

import rvfs_jax as rvfs
import study
from rules import RULES
from tasks import TASKS

EPISODES = {"dispatch": 1024, "tsp": 64, "lost-sales": 256}
BUDGETS = [30, 100, 1000]


def planners(label: str, seeds: int, budgets: list[int], episodes: int, times: float) -> None:
    """The policies are those of `peers.py`. Each gain is paired."""
    task, scoring = TASKS[label], jax.random.key(1000)
    env, steps = task.make(), round(task.budget * times)
    keys = [jax.random.split(jax.random.key(seed))[0] for seed in range(seeds)]
    trained = [rvfs.train(key, env, max_steps=steps).policy for key in keys]
    for name, policies in (("rule", [RULES[task.name](keys[0], env, steps)[0]]), ("RVFS", trained)):
        gains = [
            [rvfs.compare(scoring, env, rvfs.lookahead(env, x, n), x, episodes) for x in policies]
            for n in budgets
        ]
        cells = [", ".join(f"{gain.mean:.3f} ± {gain.stderr:.3f}" for gain in same) for same in gains]
        study.print_row(label, name, episodes, *cells)


def never_worse(label: str, seeds: int, steps: int) -> None:
    """With a budget too small to help. A policy that is returned as better is played beside the rule."""
    task, scoring = TASKS[label], jax.random.key(1000)
    env = task.make()
    rule = RULES[task.name](scoring, env, task.budget)[0]
    results = [rvfs.train(jax.random.key(seed), env, max_steps=steps, baseline=rule) for seed in range(seeds)]
    gains = [rvfs.compare(scoring, env, x.policy, rule, task.episodes) for x in results if x.improved]
    study.print_row(label, f"{steps:,}", seeds, len(gains), sum(gain.interval[1] < 0 for gain in gains))


def main(argv: list[str] | None = None) -> None:
    parser = study.options(__doc__, key_kind=False)
    parser.add_argument("--only", choices=(*EPISODES, "baselines"))
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args(argv)
    warnings.simplefilter("ignore")
    if args.quick:
        return planners("dispatch", 1, [200], 8, 0.02)
    study.print_row("Task", "Policy", "Episodes", *(f"At {n:,} steps" for n in BUDGETS), head=True)
    for label, episodes in EPISODES.items():
        if args.only in (None, label):
            planners(label, args.seeds, BUDGETS, episodes, 1)
    if args.only in (None, "baselines"):
        study.print_row("Task", "Budget", "Seeds", "Returned as better", "Of those, worse", head=True)
        for label in ("lost-sales", "dispatch"):
            never_worse(label, 20, 50_000)


if __name__ == "__main__":
    main()
