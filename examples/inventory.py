"""A shop's stock over two weeks of random demand. docs/tutorial.md walks through it."""

import jax
import jax.numpy as jnp


class Inventory:
    """Each morning, order up to a full shelf. The day's customers then buy what there is."""

    shelf, customers, chance = 20, 10, 0.4
    price, unit_cost, delivery, holding = 4.0, 2.0, 6.0, 0.2
    num_actions = shelf + 1  # An action is the number of units to order.
    stationary = True  # Every day has the same rules.

    def __init__(self, horizon=14):
        self.horizon = horizon

    def init(self, key):
        return jnp.int32(0)

    def step(self, key, stock, order):
        demand = jax.random.bernoulli(key, self.chance, (self.customers,)).sum(dtype=jnp.int32)
        return self.day(stock, order, demand)

    def observe(self, stock):
        return stock

    def legal_actions(self, stock):
        return stock + jnp.arange(self.num_actions) <= self.shelf

    def day(self, stock, order, demand):
        """The evening's stock and the day's profit."""
        sold = jnp.minimum(stock + order, demand)
        left = stock + order - sold
        costs = self.unit_cost * order + self.delivery * (order > 0) + self.holding * left
        return left, self.price * sold - costs
