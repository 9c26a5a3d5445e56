"""The manual's scaling figures. Each is one `rvfs scale`, which a second call resumes.

counts  errors against the draws of a backup, and the return against the cloning episodes
sweep   steps to solve the lock against its horizon, actions and distractors
stream  the same for the stream, on smaller locks, within a budget
"""

import sys

import study
from rvfs_jax.cli import main as rvfs

LOCK = "lock --horizon 20 --env-arg distractors=30 --values linear --max-rounds 1"
STREAM = "lock --schedule stream --sees observation --max-steps 2e5"
STUDIES = {
    "counts": {
        "draws": "random-mdp --horizon 5 --max-rounds 1 --seeds 8 --over num_samples=16,64,256,1024",
        "cloning": f"{LOCK} --over clone_episodes=16,64,256,4096",
    },
    "sweep": {
        "horizon": "lock --schedule sweep --over horizon=25,50,100,200",
        "actions": "lock --schedule sweep --horizon 50 --over env.num_actions=5,10,20,40",
        "distractors": "lock --schedule sweep --horizon 50 --over env.distractors=10,100,1000",
    },
    "stream": {
        "horizon": f"{STREAM} --env-arg num_actions=4 --over horizon=3,6,12",
        "actions": f"{STREAM} --horizon 4 --over env.num_actions=4,8,16",
        "distractors": f"{STREAM} --horizon 4 --env-arg num_actions=4 --over env.distractors=4,16,64",
    },
}
QUICK = {"quick": {"budget": "deep-sea --horizon 3 --seeds 1 --over max_steps=2000,4000"}}


def main(argv: list[str] | None = None) -> int:
    args = study.options(__doc__, STUDIES, key_kind=False).parse_args(argv)
    for part, studies in (QUICK if args.quick else {part: STUDIES[part] for part in args.only}).items():
        for name, flags in studies.items():
            print(f"\nrvfs scale {flags}\n", flush=True)
            out = args.out / f"scaling-{part}-{name}"
            if code := rvfs(["scale", *flags.split(), "--quiet", "--out", str(out), "--resume"]):
                return code
    return 0


if __name__ == "__main__":
    sys.exit(main())
