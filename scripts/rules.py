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

    levels, caps = (x.ravel() for x in jnp.meshgrid(jnp.arange(24, 36), jnp.array([4, 5, 6, 7, 10])))
    keys = jax.random.split(key, budget // (len(levels) * env.horizon))

    def played(*rule: jax.Array) -> jax.Array:
        return jax.vmap(lambda k: rvfs.rollout(k, env, up_to(*rule)).rewards.sum())(keys)

    returns = jax.vmap(played)(levels, caps)
    best = returns.mean(1).argmax()
    return up_to(int(levels[best]), int(caps[best])), returns.size * env.horizon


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


RULES = {"lost-sales": base_stock, "knapsack": value_per_weight, "put": longstaff_schwartz}
