"""The README's picture: one search of a fresh layout, and the policy that such searches taught.

It needs the extra `xminigrid`, and takes a run folder of `rvfs train xminigrid:MiniGrid-DoorKey-16x16`.
"""

import argparse
import itertools
from pathlib import Path
from typing import Any

import jax
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from xminigrid.core.constants import Tiles

import rvfs_jax as rvfs
from tasks import TASKS

_THINGS = {Tiles.KEY: "key", Tiles.DOOR_LOCKED: "door", Tiles.GOAL: "goal"}


class Watched:
    """Keeps the place of every draw."""

    def __init__(self, env: Any) -> None:
        self.env, self.places = env, []

    def __getattr__(self, name: str) -> Any:
        return getattr(self.env, name)

    def step(self, key: jax.Array, state: Any, action: jax.Array) -> Any:
        after, reward = self.env.step(key, state, action)
        jax.debug.callback(
            lambda place: self.places.append(np.array(place)), after.inner.state.agent.position
        )
        return after, reward


def draw(panel: Axes, title: str, steps: Any, visits: np.ndarray | None = None) -> None:
    """`steps` is a path or a trajectory."""
    world = jax.device_get(steps.states.inner.state)
    tiles, places = world.grid[0, ..., 0], world.agent.position[np.asarray(steps.live)]
    if visits is not None:
        panel.imshow(np.log1p(visits), cmap="Blues", vmax=1.6 * np.log1p(visits.max()))
    panel.imshow(np.where(tiles == Tiles.WALL, 1, np.nan), cmap="Greys", vmin=0, vmax=1.5)
    panel.plot(*places.T[::-1], color="#c4402a", linewidth=2)
    marks = {name: np.argwhere(tiles == tile)[0] for tile, name in _THINGS.items()} | {"start": places[0]}
    for name, (row, column) in marks.items():
        panel.text(
            column,
            row,
            name,
            ha="center",
            va="center",
            size=8,
            bbox={"boxstyle": "round", "fc": "white", "pad": 0.15},
        )
    panel.set_title(title, size=10)
    panel.set_axis_off()


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("policy", type=Path, help="a run folder or a policy file")
    parser.add_argument("--out", type=Path, default=Path("results/search.png"))
    args = parser.parse_args(argv)
    env, policy = TASKS["doorkey-16x16"].make(), rvfs.load(args.policy)
    watched, visits = Watched(env), np.zeros((16, 16))
    find = jax.jit(lambda key: rvfs.kernels.search(key, watched, env.init(key), enough=0, surprise=np.inf))
    for seed in itertools.count():  # The first search that finds the goal.
        watched.places.clear()
        path = jax.block_until_ready(find(jax.random.key(seed)))
        jax.effects_barrier()
        if path.worth > 0:
            break
    np.add.at(visits, tuple(np.array(watched.places).T), 1)
    page = Figure((10, 4), layout="constrained", dpi=90)
    first, *others = page.subplots(1, 3)
    title = f"An unguided search that found the goal:\nits {int(path.simulator_steps):,} draws, and its path"
    draw(first, title, path, visits)
    play = jax.jit(lambda key: rvfs.rollout(key, env, policy))
    for seed, panel in enumerate(others, 1):
        episode = play(jax.random.key(seed))
        end = "solved" if episode.rewards.sum() > 0 else "not solved"
        draw(
            panel, f"The policy alone, on a fresh layout:\n{end} in {int(episode.live.sum())} steps", episode
        )
    args.out.parent.mkdir(parents=True, exist_ok=True)
    page.savefig(args.out, bbox_inches="tight")


if __name__ == "__main__":
    main()
