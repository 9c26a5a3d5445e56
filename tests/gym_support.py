"""Gymnasium environments that several files of tests use."""

import jax
import numpy as np
import pytest

gymnasium = pytest.importorskip("gymnasium")
spaces = gymnasium.spaces


class Echo(gymnasium.Env):
    """It refuses an action outside its space, and pays the sum of its entries."""

    observation_space = spaces.Discrete(1)

    def __init__(self, space, mask=None):
        self.action_space, self.info = space, {} if mask is None else {"action_mask": mask}

    def reset(self, *, seed=None, options=None):
        return 0, self.info

    def step(self, action):
        assert self.action_space.contains(action)
        return 0, float(sum(np.sum(x) for x in jax.tree.leaves(action))), False, False, self.info
