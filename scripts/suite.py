"""Small simulators unlike the built-in ones, with exact optima: the regression suite for the defaults.

Each is a plain class, as a user would write it. Beside its JAX code each states its model again in
plain Python (`outcomes`), from which `optimal_return` and `worst_return` follow by backward induction.
Run this file to list them.
"""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rvfs_envs import Tabular

Array = jax.Array
Outcomes = list[tuple[float, int, float]]  # (probability, next state, mean reward)
MOVES = ((-1, 0), (0, 1), (1, 0), (0, -1))  # up, right, down, left


def i32(value: Any) -> Array:
    return jnp.asarray(value, jnp.int32)


def f32(value: Any) -> Array:
    return jnp.asarray(value, jnp.float32)


class Exact:
    """The exact side of a simulator. A learner has no use for any of it."""

    horizon: int
    num_actions: int
    num_states: int
    first: tuple[int, ...] = (0,)  # the start is even over these states
    final: tuple[int, ...] = ()  # the terminal states

    def index(self, state: Any) -> Array:
        """The model's number for a state of the simulator."""
        raise NotImplementedError

    def outcomes(self, layer: int, s: int, a: int) -> Outcomes:
        """What an action can lead to; nothing if it is illegal."""
        raise NotImplementedError

    def model(self) -> Tabular:
        shape = (self.horizon, self.num_states, self.num_actions)
        transitions, rewards = np.zeros((*shape, self.num_states)), np.zeros(shape)
        for layer, s, a in np.ndindex(shape):
            for probability, after, reward in self.outcomes(layer, s, a):
                transitions[layer, s, a, after] += probability
                rewards[layer, s, a] += probability * reward
        states = np.arange(self.num_states)
        start, terminal = np.isin(states, self.first) / len(self.first), np.isin(states, self.final)
        return Tabular(transitions, rewards, start=start, terminal=terminal, legal=transitions[0].any(-1))

    @cached_property
    def optimal_return(self) -> float:
        return self.model().optimal_return

    @cached_property
    def worst_return(self) -> float:
        return self.model().worst_return


class KeyDoor(Exact):
    """A slippery grid: fetch the key, pass the door, reach the goal. Moves into walls are masked."""

    GRID = (
        "S..#..",
        ".#.#..",
        "...D..",
        ".#.#.#",
        "K..#.G",
    )
    KEY, DOOR, GOAL = (4, 0), (2, 3), (4, 5)
    SLIP, COST, PRIZE = 0.2, 0.1, 10.0
    horizon, num_actions, num_states = 30, 4, 60
    final = (29, 59)
    stationary = True

    def __init__(self) -> None:
        # A border of walls spares the bounds checks; row r and column c are at [r + 1, c + 1].
        self.walls = np.pad([[cell == "#" for cell in row] for row in self.GRID], 1, constant_values=True)

    def init(self, key: Array) -> dict[str, Array]:
        return {"position": i32([0, 0]), "has_key": i32(0)}

    def legal_actions(self, state: dict[str, Array]) -> Array:
        targets = state["position"] + i32(MOVES)
        shut = (targets == i32(self.DOOR)).all(-1) & (state["has_key"] == 0)
        return ~jnp.asarray(self.walls)[targets[:, 0] + 1, targets[:, 1] + 1] & ~shut

    def step(self, key: Array, state: dict[str, Array], action: Array) -> tuple[dict[str, Array], Array]:
        turn = jax.random.choice(key, i32([0, 1, 3]), p=f32([1 - self.SLIP, self.SLIP / 2, self.SLIP / 2]))
        move = (action + turn) % 4
        position = state["position"] + i32(MOVES)[move] * self.legal_actions(state)[move]
        after = {"position": position, "has_key": state["has_key"] | (position == i32(self.KEY)).all()}
        return after, f32(self.PRIZE * self.is_terminal(after) - self.COST)

    def observe(self, state: dict[str, Array]) -> dict[str, Array]:
        return {"row": state["position"][0], "column": state["position"][1], "has_key": state["has_key"]}

    def is_terminal(self, state: dict[str, Array]) -> Array:
        return (state["position"] == i32(self.GOAL)).all()

    def index(self, state: dict[str, Array]) -> Array:
        return 30 * state["has_key"] + 6 * state["position"][0] + state["position"][1]

    def outcomes(self, layer: int, s: int, a: int) -> Outcomes:
        has_key, here = s // 30, divmod(s % 30, 6)

        def target(move: int) -> tuple[int, int]:
            cell = (here[0] + MOVES[move % 4][0], here[1] + MOVES[move % 4][1])
            return (
                here if self.walls[cell[0] + 1, cell[1] + 1] or (cell == self.DOOR and not has_key) else cell
            )

        if target(a) == here:
            return []
        cells = ((1 - self.SLIP, target(a)), (self.SLIP / 2, target(a + 1)), (self.SLIP / 2, target(a - 1)))
        return [
            (p, 30 * (has_key or c == self.KEY) + 6 * c[0] + c[1], self.PRIZE * (c == self.GOAL) - self.COST)
            for p, c in cells
        ]


class Dial(NamedTuple):
    mode: Array  # 0 and 1 are alive, 2 is dead
    time: Array
    view: Array


class Safe(Exact):
    """The frame of three locks, which differ in what they show and what they pay."""

    num_states, first = 3, (0, 1)

    def __init__(self) -> None:
        self.rng = np.random.default_rng(self.num_actions)
        self.code = self.rng.integers(self.num_actions, size=(self.horizon, 2))

    def show(self, key: Array, mode: Array, time: Array) -> Array:
        raise NotImplementedError

    def pay(self, time: Any, right: Any, wrong: Any) -> Any:
        """The reward, in arithmetic that suits arrays and Python numbers alike."""
        return 1.0 * right * (time == self.horizon - 1) + 0.1 * wrong

    def init(self, key: Array) -> Dial:
        mode_key, view_key = jax.random.split(key)
        mode = i32(jax.random.bernoulli(mode_key))
        return Dial(mode, i32(0), self.show(view_key, mode, i32(0)))

    def step(self, key: Array, state: Dial, action: Array) -> tuple[Dial, Array]:
        mode_key, view_key = jax.random.split(key)
        alive = state.mode < 2
        right = alive & (action == i32(self.code)[state.time, state.mode % 2])
        mode = jnp.where(right, i32(jax.random.bernoulli(mode_key)), 2)
        after = Dial(mode, state.time + 1, self.show(view_key, mode, state.time + 1))
        return after, f32(self.pay(state.time, right, alive & ~right))

    def observe(self, state: Dial) -> Array:
        return state.view

    def index(self, state: Dial) -> Array:
        return state.mode

    def outcomes(self, layer: int, s: int, a: int) -> Outcomes:
        if s < 2 and a == self.code[layer, s]:
            return [(0.5, after, self.pay(layer, True, False)) for after in (0, 1)]
        return [(1.0, 2, self.pay(layer, False, s < 2))]


class PixelLock(Safe):
    """Three actions. The view is a noisy uint8 picture `[12, 12, 3]`, with a bright patch for the mode."""

    horizon, num_actions = 15, 3

    def show(self, key: Array, mode: Array, time: Array) -> Array:
        band = jnp.arange(12) // 4
        patch = (band[:, None, None] == mode) & (band[:, None] == time % 3) & (jnp.arange(3) == time % 2)
        picture = 70 + 110 * patch + 25 * jax.random.normal(key, (12, 12, 3))
        return jnp.clip(picture, 0, 255).astype(jnp.uint8)


class CostLock(Safe):
    """Five actions and costs only, seen at a scale of 1e3 around 1e5. A mistake ends the episode.

    Each step costs 1 and a mistake 20, so until the far end is found it looks best to give up at once.
    """

    horizon, num_actions, final = 12, 5, (2,)

    def show(self, key: Array, mode: Array, time: Array) -> Array:
        clean = jnp.concatenate([jax.nn.one_hot(mode, 3), jax.nn.one_hot(time, self.horizon + 1)])
        return f32(1e5 + 1e3 * (clean + 0.1 * jax.random.normal(key, clean.shape)))

    def pay(self, time: Any, right: Any, wrong: Any) -> Any:
        return -1.0 * right - 20.0 * wrong

    def is_terminal(self, state: Dial) -> Array:
        return state.mode == 2


class RotatingLock(Safe):
    """Four actions. The mode hides among 29 distractors, under another rotation at each layer."""

    horizon, num_actions = 12, 4

    def __init__(self) -> None:
        super().__init__()
        self.rotations = np.linalg.qr(self.rng.standard_normal((self.horizon + 1, 32, 32)))[0]

    def show(self, key: Array, mode: Array, time: Array) -> Array:
        noise = jax.random.normal(key, (32,)) * jnp.where(jnp.arange(32) < 3, 0.1, 1.0)
        return f32(self.rotations)[time] @ f32(jax.nn.one_hot(mode, 32) + noise)


class Jackpot(Exact):
    """A chain seen as one-hot booleans. Cashing in pays 1; the far end pays 100 one time in fifty."""

    CASH, FORWARD, BACK = range(3)
    END, OUT, CHANCE, PRIZE = 5, 6, 0.02, 100.0
    horizon, num_actions, num_states, final = 8, 3, 7, (6,)
    stationary = True

    def init(self, key: Array) -> Array:
        return i32(0)

    def step(self, key: Array, state: Array, action: Array) -> tuple[Array, Array]:
        won = (state == self.END) & (action == self.FORWARD) & jax.random.bernoulli(key, self.CHANCE)
        after = i32([self.OUT, state + 1, jnp.maximum(state - 1, 0)])[action]
        return after, f32((action == self.CASH) + self.PRIZE * won)

    def observe(self, state: Array) -> Array:
        return jnp.arange(self.num_states) == state

    def is_terminal(self, state: Array) -> Array:
        return state == self.OUT

    def index(self, state: Array) -> Array:
        return state

    def outcomes(self, layer: int, s: int, a: int) -> Outcomes:
        if a == self.CASH:
            return [(1.0, self.OUT, 1.0)]
        if a == self.BACK:
            return [(1.0, max(s - 1, 0), 0.0)]
        return [(1.0, min(s + 1, self.OUT), self.CHANCE * self.PRIZE * (s == self.END))]


class LateGamble(Exact):
    """Deterministic until layer 18, where a gamble (4 with probability 0.4) beats a sure 1.

    A lesser gamble (6 with probability 0.1) is worse than both. The prize is collected a step later.
    """

    TRACK, LOST, SURE, WON, FLUKE = range(5)
    PRIZES, CHANCES = (0.0, 0.0, 1.0, 4.0, 6.0), (1.0, 0.4, 0.1)
    horizon, num_actions, num_states, fork = 20, 3, 5, 18

    def init(self, key: Array) -> tuple[Array, Array]:
        return i32(self.TRACK), i32(0)

    def step(
        self, key: Array, state: tuple[Array, Array], action: Array
    ) -> tuple[tuple[Array, Array], Array]:
        place, time = state
        lucky = jax.random.bernoulli(key, f32(self.CHANCES)[action])
        gamble = jnp.where(lucky, self.SURE + action, self.LOST)
        walk = jnp.where(action == time * (time + 1) // 2 % 3, self.TRACK, self.LOST)
        after = jnp.where(place == self.TRACK, jnp.where(time == self.fork, gamble, walk), self.LOST)
        return (i32(after), time + 1), f32(self.PRIZES)[place]

    def observe(self, state: tuple[Array, Array]) -> Array:
        return jnp.stack(state)

    def index(self, state: tuple[Array, Array]) -> Array:
        return state[0]

    def outcomes(self, layer: int, s: int, a: int) -> Outcomes:
        if s != self.TRACK:
            return [(1.0, self.LOST, self.PRIZES[s])]
        if layer == self.fork:
            return [(self.CHANCES[a], self.SURE + a, 0.0), (1 - self.CHANCES[a], self.LOST, 0.0)]
        return [(1.0, self.TRACK if a == sum(range(layer + 1)) % 3 else self.LOST, 0.0)]


class NoisyGrid(Exact):
    """A 6 x 6 grid seen as its position and 8 coordinates of pure noise.

    Each step that ends in the far corner pays 1, and each that ends at the start pays 0.05.
    """

    horizon, num_actions, num_states = 14, 4, 36
    stationary = True

    def init(self, key: Array) -> Array:
        return jnp.concatenate([f32([0, 0]), jax.random.normal(key, (8,), jnp.float32)])

    def step(self, key: Array, state: Array, action: Array) -> tuple[Array, Array]:
        position = jnp.clip(state[:2] + f32(MOVES)[action], 0, 5)
        return self.init(key).at[:2].set(position), f32((position == 5).all() + 0.05 * (position == 0).all())

    def observe(self, state: Array) -> Array:
        return state

    def index(self, state: Array) -> Array:
        return i32(6 * state[0] + state[1])

    def outcomes(self, layer: int, s: int, a: int) -> Outcomes:
        row, column = (min(max(x + dx, 0), 5) for x, dx in zip(divmod(s, 6), MOVES[a], strict=True))
        return [(1.0, 6 * row + column, {(5, 5): 1.0, (0, 0): 0.05}.get((row, column), 0.0))]


class VectorAndScalar(Exact):
    """A dict of a fresh float32 vector and an int32 scalar. The action that pays depends on both."""

    horizon, num_actions, num_states, first = 5, 3, 6, tuple(range(6))
    stationary = True

    def init(self, key: Array) -> dict[str, Array]:
        vector_key, mode_key = jax.random.split(key)
        vector = jax.random.uniform(vector_key, (4,), jnp.float32, -1, 1)
        # A margin around zero puts the optimum within reach of finitely many samples.
        vector = vector.at[0].add(jnp.where(vector[0] > 0, f32(0.5), f32(-0.5)))
        return {"vector": vector, "mode": jax.random.randint(mode_key, (), 0, 3, jnp.int32)}

    def step(self, key: Array, state: dict[str, Array], action: Array) -> tuple[dict[str, Array], Array]:
        return self.init(key), f32(action == (state["mode"] + (state["vector"][0] > 0)) % 3)

    def observe(self, state: dict[str, Array]) -> dict[str, Array]:
        return state

    def index(self, state: dict[str, Array]) -> Array:
        return 2 * state["mode"] + (state["vector"][0] > 0)

    def outcomes(self, layer: int, s: int, a: int) -> Outcomes:
        return [(1 / 6, after, float(a == sum(divmod(s, 2)) % 3)) for after in range(6)]


class Queue(Exact):
    """Staff a queue with 0 to 19 servers. Wages, waiting and turned-away jobs cost thousands.

    Each server clears one job a step, Binomial(16, 1/2) jobs arrive, and 24 can wait. A random price
    level between 0.5 and 1.5 scales each step's bill.
    """

    ROOM, SOURCES = 24, 16
    horizon, num_actions, num_states, first = 10, 20, 25, (12,)
    stationary = True

    def bill(self, servers: Any, waiting: Any, turned_away: Any) -> Any:
        return 100.0 * servers + 25.0 * servers**2 + 300.0 * waiting + 2000.0 * turned_away

    def init(self, key: Array) -> Array:
        return i32(12)

    def step(self, key: Array, state: Array, action: Array) -> tuple[Array, Array]:
        draws = jax.random.uniform(key, (self.SOURCES + 1,))
        waiting = jnp.maximum(state - action, 0)
        offered = waiting + (draws[1:] < 0.5).sum()
        after = jnp.minimum(offered, self.ROOM)
        return i32(after), f32(-(0.5 + draws[0]) * self.bill(action, waiting, offered - after))

    def observe(self, state: Array) -> Array:
        return state

    def index(self, state: Array) -> Array:
        return state

    def outcomes(self, layer: int, s: int, a: int) -> Outcomes:
        waiting = max(s - a, 0)
        return [
            (
                math.comb(self.SOURCES, n) / 2**self.SOURCES,
                min(waiting + n, self.ROOM),
                -self.bill(a, waiting, max(waiting + n - self.ROOM, 0)),
            )
            for n in range(self.SOURCES + 1)
        ]


class HashedChain(Exact):
    """A deterministic chain whose states are seen as large int32 ids. A wrong action falls back 3 places.

    The ids come in pairs that differ by 1, so a cast to float32 confuses them.
    """

    horizon, num_actions, num_states = 24, 4, 21
    stationary = True

    def __init__(self) -> None:
        rng = np.random.default_rng(7)
        bases = 256 * rng.integers(2**22, 2**23, size=11) * rng.choice([-1, 1], size=11)
        self.ids = rng.permutation(np.concatenate([bases, bases + 1]))[: self.num_states]
        self.onward = rng.integers(self.num_actions, size=self.num_states)

    def init(self, key: Array) -> Array:
        return i32(0)

    def step(self, key: Array, state: Array, action: Array) -> tuple[Array, Array]:
        after = jnp.clip(state + jnp.where(action == i32(self.onward)[state], i32(1), i32(-3)), 0, 20)
        return after, f32((after == 20) + 0.01 * (after == 0))

    def observe(self, state: Array) -> Array:
        return i32(self.ids)[state]

    def index(self, state: Array) -> Array:
        return state

    def outcomes(self, layer: int, s: int, a: int) -> Outcomes:
        after = min(s + 1, 20) if a == self.onward[s] else max(s - 3, 0)
        return [(1.0, after, {20: 1.0, 0: 0.01}.get(after, 0.0))]


class WindyCliff(Exact):
    """A 4 x 8 cliff walk. Gusts in the middle columns push toward the edge, so the short way is bad.

    A step costs 1. A fall costs 50 and ends the episode, as does the goal, at no cost.
    """

    GUST = 0.15
    horizon, num_actions, num_states, first, final = 25, 4, 32, (24,), tuple(range(25, 32))
    stationary = True

    def init(self, key: Array) -> Array:
        return i32([3, 0])

    def step(self, key: Array, state: Array, action: Array) -> tuple[Array, Array]:
        row, column = jnp.clip(state + i32(MOVES)[action], 0, i32([3, 7]))
        gust = jax.random.bernoulli(key, self.GUST) & (column > 0) & (column < 7)
        after = jnp.stack([jnp.minimum(row + gust, 3), column])
        return after, f32(jnp.where(self.is_terminal(after), -50.0 * (column < 7), -1.0))

    def observe(self, state: Array) -> Array:
        return f32(state) / f32([3, 7])

    def is_terminal(self, state: Array) -> Array:
        return (state[0] == 3) & (state[1] > 0)

    def index(self, state: Array) -> Array:
        return 8 * state[0] + state[1]

    def outcomes(self, layer: int, s: int, a: int) -> Outcomes:
        row, column = min(max(s // 8 + MOVES[a][0], 0), 3), min(max(s % 8 + MOVES[a][1], 0), 7)
        gust = self.GUST * (0 < column < 7)
        cells = ((1 - gust, 8 * row + column), (gust, 8 * min(row + 1, 3) + column))
        return [(p, cell, -1.0 if cell < 25 else -50.0 * (cell < 31)) for p, cell in cells]


SUITE: dict[str, Callable[[], Any]] = {
    "key-door": KeyDoor,
    "pixel-lock": PixelLock,
    "cost-lock": CostLock,
    "rotating-lock": RotatingLock,
    "jackpot": Jackpot,
    "late-gamble": LateGamble,
    "noisy-grid": NoisyGrid,
    "vector-and-scalar": VectorAndScalar,
    "queue": Queue,
    "hashed-chain": HashedChain,
    "windy-cliff": WindyCliff,
}

if __name__ == "__main__":
    print(f"{'simulator':<18} {'horizon':>7} {'actions':>7} {'optimum':>12} {'worst':>12}")
    for name, build in SUITE.items():
        env = build()
        print(
            f"{name:<18} {env.horizon:>7} {env.num_actions:>7} "
            f"{env.optimal_return:>12.4f} {env.worst_return:>12.4f}"
        )
