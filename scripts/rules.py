"""What someone in each field does today. Each takes a key and gives a policy and the steps that it used."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import rvfs_envs.put as put
import rvfs_jax as rvfs


def base_stock(key: jax.Array, env: Any, budget: int) -> tuple[Any, int]:
    """Order up to a level, but no more than a cap: the best of both on the same simulated demands."""

    def up_to(level: Any, cap: Any) -> Any:
        return lambda obs, layer, legal=None: jnp.clip(level - obs.sum(), 0, cap)

    return _best_of(key, env, budget, up_to, [jnp.arange(24, 36), jnp.array([4, 5, 6, 7, 10])])


def value_per_weight(key: jax.Array, env: Any, budget: int) -> tuple[Any, int]:
    return lambda obs, layer, legal=None: jnp.where(legal, obs["values"] / obs["weights"], -1).argmax(), 0


def longstaff_schwartz(key: jax.Array, env: Any, budget: int) -> tuple[Any, int]:
    """Regress what holding will pay on a cubic in the price, over the paths that are in the money."""
    keys = jax.random.split(key, budget // env.horizon)
    prices = jax.vmap(lambda k: rvfs.rollout(k, env, lambda *_: 0).observations)(keys)
    prices = np.asarray(prices, float).T / put.STRIKE
    discounts = np.exp(-put.RATE * np.arange(1, env.horizon + 1) / env.horizon)
    payoffs = discounts[:, None] * np.maximum(1 - prices, 0)
    cash, holding = payoffs[-1], np.zeros((env.horizon, 4))
    for date in reversed(range(env.horizon - 1)):
        inside = payoffs[date] > 0
        holding[date] = np.polyfit(prices[date, inside], cash[inside], 3)
        cash = np.where(
            inside & (payoffs[date] > np.polyval(holding[date], prices[date])), payoffs[date], cash
        )

    def policy(obs: Any, layer: jax.Array, legal: Any = None) -> jax.Array:
        price = obs / put.STRIKE
        payoff = jnp.asarray(discounts)[layer] * (1 - price)
        return (payoff > jnp.maximum(jnp.polyval(jnp.asarray(holding)[layer], price), 0)).astype(jnp.int32)

    return policy, prices.size


def _best_of(key: jax.Array, env: Any, budget: int, make: Any, grid: list[jax.Array]) -> tuple[Any, int]:
    """The rule that does best on the same simulated episodes, of `make(*numbers)` over a grid."""
    grid = [x.ravel() for x in jnp.meshgrid(*grid)]
    keys = jax.random.split(key, budget // (len(grid[0]) * env.horizon))

    def played(*numbers: jax.Array) -> jax.Array:
        return jax.vmap(lambda k: rvfs.rollout(k, env, make(*numbers)).rewards.sum())(keys)

    returns = jax.vmap(played)(*grid)
    return make(*(x[returns.mean(1).argmax()].item() for x in grid)), returns.size * env.horizon


def joint_reorder(key: jax.Array, env: Any, budget: int) -> tuple[Any, int]:
    """The joint (s, S) rule: once any stock, or their mean, is at most s, order each up to S."""

    def make(low: Any, level: Any, by_mean: Any) -> Any:
        def rule(obs: Any, layer: jax.Array, legal: Any = None) -> jax.Array:
            return (jnp.where(by_mean, obs.mean(), obs.min()) <= low) * jnp.clip(level - obs, 0, 5)

        return rule

    return _best_of(key, env, budget, make, [jnp.arange(0, 4, 0.5), jnp.arange(2, 9), jnp.arange(2)])


def soft_load(key: jax.Array, env: Any, budget: int) -> tuple[Any, int]:
    """Send a job where it adds least to the sum of the loads' exponentials."""

    def make(rate: Any) -> Any:
        def rule(obs: Any, layer: jax.Array, legal: Any = None) -> jax.Array:
            return jnp.where(legal, jnp.exp(rate * obs[:, 0]) * jnp.expm1(rate * obs[:, 1]), jnp.inf).argmin()

        return rule

    return _best_of(key, env, budget, make, [jnp.geomspace(0.05, 1, 12)])


def nearest_neighbour(key: jax.Array, env: Any, budget: int) -> tuple[Any, int]:
    def rule(obs: Any, layer: jax.Array, legal: Any = None) -> jax.Array:
        gaps = obs["coordinates"] - obs["coordinates"][obs["position"]]
        return jnp.where(legal, (gaps**2).sum(1), jnp.inf).argmin()

    return rule, 0


def priority(key: jax.Array, env: Any, budget: int) -> tuple[Any, int]:
    """Class 1 before class 3, and never idle while either waits."""
    return lambda obs, legal: legal.argmax(), 0


RULES = {
    "lost-sales": base_stock,
    "knapsack": value_per_weight,
    "put": longstaff_schwartz,
    "replenish": joint_reorder,
    "dispatch": soft_load,
    "jumanji:TSP-v1": nearest_neighbour,
    "criss-cross": priority,
}
