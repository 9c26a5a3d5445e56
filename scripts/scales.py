"""One easy task at awkward scales: how many of its ten answers does the policy get right?

Each step shows where a wheel stands, beside three others that mean nothing. The right action is the wheel's
quarter. Chance gets 2.5 right.
"""

import dataclasses
import warnings
from typing import Any

import jax
import jax.numpy as jnp

import rvfs_jax as rvfs
import study

READINGS = ("plain", "log-normal", "cauchy", "sentinel")
STRIKES = ("every step", "one action", "one action at first")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Wheel:
    """Every field is an array, so all cases share a compilation."""

    reading: Any = 0  # its place in READINGS
    sentinel: Any = 999  # what one reading in a hundred then is
    scale: Any = 1
    offset: Any = 0
    strikes: Any = 0  # its place in STRIKES: where `bonus` is paid, and `prize` with this `chance`
    bonus: Any = 0
    prize: Any = 0
    chance: Any = 1

    horizon, num_actions = 10, 4

    def _read(self, key: jax.Array, wheel: jax.Array) -> jax.Array:
        missing = jnp.where(jax.random.bernoulli(key, 0.01), self.sentinel, wheel)
        tails = jnp.exp(2 * jax.scipy.special.ndtri(wheel)), jnp.tan(jnp.pi * (wheel - 0.5))
        return jnp.stack([wheel, *tails, missing])[self.reading.astype(jnp.int32)]

    def init(self, key: jax.Array) -> Any:
        spinning, reading = jax.random.split(key)
        wheels = jax.random.uniform(spinning, (4,), jnp.float32, 1e-6, 1 - 1e-6)
        return wheels, self._read(reading, wheels[0]), jnp.array(True)

    def step(self, key: jax.Array, state: Any, action: jax.Array) -> tuple[Any, jax.Array]:
        (wheels, _, first), (spinning, reading, paying) = state, jax.random.split(key, 3)
        struck = jnp.stack([True, action == 3, first & (action == 3)])[self.strikes.astype(jnp.int32)]
        reward = self.scale * (action == jnp.floor(4 * wheels[0])) + self.offset
        reward += struck * (self.bonus + self.prize * jax.random.bernoulli(paying, self.chance))
        wheels = ((wheels + 0.37 + 0.05 * jax.random.normal(spinning, (4,))) % 1).clip(1e-6, 1 - 1e-6)
        return (wheels, self._read(reading, wheels[0]), jnp.array(False)), reward

    def observe(self, state: Any) -> jax.Array:
        return state[0].at[0].set(state[1])


class Tags:
    """One of eight ids, far apart, beside two numbers that drift. The right action follows from the id."""

    horizon, num_actions = 10, 4

    def init(self, key: jax.Array) -> Any:
        return jax.random.randint(key, (), 0, 8), jax.random.uniform(key, (2,))

    def step(self, key: jax.Array, state: Any, action: jax.Array) -> tuple[Any, jax.Array]:
        return (jax.random.randint(key, (), 0, 8), (state[1] + 0.37) % 1), 1.0 * (action == state[0] % 4)

    def observe(self, state: Any) -> Any:
        return {"id": state[0] % 4 + state[0] // 4 * 1000, "drift": state[1]}


def wheel(**fields: float) -> Wheel:
    return jax.tree.map(jnp.float32, Wheel(**fields))


CASES: dict[str, dict[str, float]] = {
    "offset": {"offset": 1e4},
    "fine": {"strikes": 2, "prize": -1e4},
    "windfall": {"prize": 1e6, "chance": 1e-4},
    "huge": {"scale": 1e20},
    "log-normal": {"reading": 1},
    "cauchy": {"reading": 2},
    "sentinel": {"reading": 3},
    "sentinel-3e38": {"reading": 3, "sentinel": 3.4e38},
    "rare-loss": {"strikes": 1, "bonus": 2, "prize": -1e3, "chance": 1e-2},
    "rarer-loss": {"strikes": 1, "bonus": 2, "prize": -1e4, "chance": 1e-3},
    "rarest-loss": {"strikes": 1, "bonus": 2, "prize": -1e5, "chance": 1e-4},
}


def case(name: str) -> tuple[Any, Any]:
    """What to train on, and what to score on: right answers, or for a rare loss the return with no noise."""
    if name == "ids":
        return (env := Tags()), env
    fields = CASES[name]
    kept = {x: fields[x] for x in ("reading", "sentinel") if x in fields}
    if "bonus" in fields:
        kept = {"strikes": 1, "bonus": fields["bonus"] + fields["prize"] * fields["chance"]}
    return wheel(**fields), wheel(**kept)


def main(argv: list[str] | None = None) -> None:
    parser = study.options(__doc__, key_kind=False)
    parser.add_argument("--cases", nargs="+", choices=[*CASES, "ids"], default=[*CASES, "ids"])
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args(argv)
    algorithms = {"Default": rvfs.RVFS(), "Stream": rvfs.Stream()}
    names, seeds, steps = (["offset"], 1, 30_000) if args.quick else (args.cases, args.seeds, 300_000)
    study.print_row("Case", *algorithms, head=True)
    for name in names:
        (env, judge), cells = case(name), []
        for algorithm in algorithms.values():
            with warnings.catch_warnings(action="ignore"):
                runs = [rvfs.train(jax.random.key(x), env, algorithm, max_steps=steps) for x in range(seeds)]
            cells.append(
                study.spread((rvfs.evaluate(jax.random.key(99), judge, x.policy).mean for x in runs), ".2f")
            )
        study.print_row(f"`{name}`", *cells)


if __name__ == "__main__":
    main()
