"""The tasks on which RVFS meets its peers, and how a policy is scored on them."""

import dataclasses
from pathlib import Path
from typing import Any, NamedTuple

import jax

import rvfs_envs
import rvfs_jax as rvfs


class Task(NamedTuple):
    name: str
    horizon: int | None
    budget: int
    kind: str  # which published settings the peers get, if any: "vector", "grid", "control" and so on
    args: dict[str, Any] = {}  # noqa: RUF012
    episodes: int = 1000
    reward_scale: float = 1.0  # for the peers on grids, which need rewards of about 1
    steps: int | None = None  # of each run that is scored, where the task has no end
    from_rule: bool = False  # RVFS gets the field's rule as its baseline
    num_envs: int | None = None  # the stream's, where it is not left to choose
    recurrent: bool = False  # every learner gets a GRU

    def make(self) -> Any:
        return rvfs_envs.make(self.name, self.horizon, **self.args)

    def score(self, key: jax.Array, env: Any, policy: Any) -> rvfs.Score:
        env = Solved(env) if self.kind in ("window", "goal") else env
        score = rvfs.evaluate(key, env, policy, self.episodes, steps=self.steps)
        # A goal may pay at each step at which it is held.
        return rvfs.Score.of(score.returns > 0) if self.kind == "goal" else score


@dataclasses.dataclass(eq=False)
class Solved:
    """Any reward counts as 1, so that the return is the share of layouts solved."""

    env: Any

    def __getattr__(self, name: str) -> Any:
        return getattr(self.env, name)

    def step(self, key: jax.Array, state: Any, action: jax.Array) -> tuple[Any, jax.Array]:
        after, reward = self.env.step(key, state, action)
        return after, 1.0 * (reward > 0)


MEMORY = {"obs_type": "ram", "repeat_action_probability": 0.0}
TASKS = {
    "lock": Task("lock", 100, 100_000, "vector"),
    "noisy-lock": Task("lock", 100, 500_000, "vector", {"distractors": 100}),
    "deep-sea": Task("deep-sea", 30, 100_000, "vector"),
    "walkers": Task("walkers", None, 1_000_000, "vector"),
    "rooms": Task("rooms", None, 2_000_000, "vector"),
    "rooms-all-doors": Task("rooms", None, 2_000_000, "vector", {"all_doors": True}),
    "doorkey-8x8": Task("xminigrid:MiniGrid-DoorKey-8x8", 200, 1_000_000, "window"),
    "unlock-pickup": Task("xminigrid:MiniGrid-UnlockPickUp", 200, 1_000_000, "window"),
    "doorkey-16x16": Task("xminigrid:MiniGrid-DoorKey-16x16", 200, 5_000_000, "window"),
    "blocked-unlock-pickup": Task("xminigrid:MiniGrid-BlockedUnlockPickUp", 200, 5_000_000, "window"),
    "lost-sales": Task("lost-sales", None, 2_000_000, "vector", episodes=40_000),
    "put": Task("put", None, 2_000_000, "vector", episodes=1_000_000),
    "knapsack": Task("knapsack", None, 2_000_000, "vector", episodes=100_000),
    "breakout": Task("pgx:minatar-breakout", 1000, 1_000_000, "grid", episodes=256),
    "asterix": Task("pgx:minatar-asterix", 1000, 1_000_000, "grid", episodes=256),
    "space-invaders": Task("pgx:minatar-space_invaders", 1000, 1_000_000, "grid", episodes=256),
    "seaquest": Task("pgx:minatar-seaquest", 1000, 1_000_000, "grid", episodes=256),
    "2048": Task("pgx:2048", 1500, 2_000_000, "grid", episodes=256, reward_scale=0.01),
    "snake": Task("jumanji:Snake-v1", 500, 2_000_000, "grid", episodes=256),
    "craftax": Task("craftax:Craftax-Classic-Symbolic-v1", 1000, 1_000_000, "crafting", episodes=256),
}
HEAVY = {"load": 0.9}
TASKS |= {
    "pendulum": Task("gymnax:Pendulum-v1", None, 500_000, "control"),
    "replenish": Task("replenish", None, 1_000_000, "parts", episodes=10_000),
    "replenish-10": Task("replenish", None, 2_000_000, "parts", {"products": 10}, episodes=10_000),
    "tsp": Task("jumanji:TSP-v1", None, 2_000_000, "vector", episodes=4000),
    "dispatch": Task("dispatch", None, 1_000_000, "vector", episodes=20_000),
    "criss-cross": Task("criss-cross", None, 2_000_000, "endless", episodes=256, steps=40_000),
    "criss-cross-heavy": Task("criss-cross", None, 4_000_000, "endless", HEAVY, episodes=128, steps=100_000),
}
TASKS["criss-cross-from-rule"] = TASKS["criss-cross-heavy"]._replace(budget=20_000_000, from_rule=True)
TASKS["lost-sales-from-rule"] = TASKS["lost-sales"]._replace(from_rule=True)
CONTROL = Path(__file__).with_name("control.py")
TASKS |= {
    "car": Task(f"{CONTROL}:car", None, 300_000, "physics"),
    "s-maze": Task(f"{CONTROL}:maze", None, 300_000, "goal"),
    "s-maze-with-cost": Task(f"{CONTROL}:maze_with_cost", None, 300_000, "goal"),
    "raft": Task("raft", None, 3_000_000, "physics"),
    "doorkey-16x16-wide": TASKS["doorkey-16x16"]._replace(num_envs=512),
    "blocked-unlock-pickup-wide": TASKS["blocked-unlock-pickup"]._replace(num_envs=512),
    "rooms-wide": TASKS["rooms-all-doors"]._replace(budget=20_000_000, num_envs=4096),
}
HIDING = Path(__file__).with_name("memory_tasks.py")
MEMORY_TASKS = {
    "t-maze": Task("t-maze", None, 2_000_000, "memory"),
    "memory-s16": Task("xminigrid:MiniGrid-MemoryS16", None, 3_000_000, "window"),
    "memory-s64": Task("xminigrid:MiniGrid-MemoryS64", 400, 3_000_000, "window"),
    "memory-chain": Task("gymnax:MemoryChain-bsuite", None, 1_000_000, "memory", {"memory_length": 30}),
    "blind-cartpole": Task(f"{HIDING}:cartpole", None, 1_000_000, "memory"),
    "blind-pendulum": Task(f"{HIDING}:pendulum", None, 1_000_000, "memory"),
    "blind-pendulum-grid": Task(f"{HIDING}:pendulum", None, 1_000_000, "memory", {"bins": 5}),  # for PPO
    "repeat-first": Task(f"{HIDING}:Repeat", None, 1_000_000, "memory"),
    "repeat-previous": Task(f"{HIDING}:Repeat", None, 1_000_000, "memory", {"lag": 3}),
    "microgrid": Task("microgrid", None, 2_000_000, "memory", episodes=100_000),
    **{f"{name}-recurrent": TASKS[name] for name in ("blocked-unlock-pickup", "lost-sales", "dispatch")},
}
TASKS |= {label: task._replace(recurrent=True) for label, task in MEMORY_TASKS.items()}
ROBOTS, ONE_GOAL = "gymnasium:gymnasium_robotics:", {"continuing_task": False}
ON_THE_HOST = {
    **{
        name.lower(): Task(f"gymnasium:{name}-v5", None, 1_000_000, "control", episodes=30)
        for name in ("HalfCheetah", "Hopper", "Walker2d")
    },
    "key-corridor": Task("gymnasium:MiniGrid-KeyCorridorS3R3-v0", 270, 2_000_000, "window", episodes=400),
    "multi-room": Task("gymnasium:MiniGrid-MultiRoom-N4-S5-v1", 80, 1_000_000, "window", episodes=400),
    "point-maze": Task(f"{ROBOTS}PointMaze_Large-v3", None, 3_000_000, "goal", ONE_GOAL, episodes=100),
    "ant-maze": Task(f"{ROBOTS}AntMaze_UMaze-v5", None, 5_000_000, "goal", ONE_GOAL, episodes=50),
    "hammer": Task(f"{ROBOTS}AdroitHandHammerSparse-v1", None, 3_000_000, "goal", episodes=100),
    "door": Task(f"{ROBOTS}AdroitHandDoorSparse-v1", None, 3_000_000, "goal", episodes=100),
    "montezuma": Task("gymnasium:ALE/MontezumaRevenge-v5", 1000, 5_000_000, "vector", MEMORY, episodes=8),
}
TRAPS = {
    name: Task(f"{Path(__file__).with_name('traps.py')}:{name}", None, 1_000_000, "vector")
    for name in ("decoy", "bet", "bridge", "wet", "noisy")
}
CHECKS = {  # PQN is reported at about 45 here
    "gymnax-asterix": Task("gymnax:Asterix-MinAtar", 1000, 2_000_000, "grid", episodes=256),
}
QUICK = {"quick": Task("lock", 2, 5000, "vector", {"num_actions": 2})}
EVERY = TASKS | ON_THE_HOST | TRAPS | CHECKS | QUICK
