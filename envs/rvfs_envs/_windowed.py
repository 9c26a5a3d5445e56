"""What `with_history` gives."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax

from rvfs_envs._pytree import pytree, static
from rvfs_jax import windows
from rvfs_jax.protocol import actions_of, as_arrays, bounds_of

_AS_THEY_ARE = (
    "horizon",
    "num_actions",
    "action_bounds",
    "action_form",
    "action_points",
    "always_legal",
    "host",
    "optimal_return",
    "stationary",
)
_OF_A_STATE = ("is_terminal", "legal_actions", "observe_privileged")


class State(NamedTuple):
    inner: Any
    past: windows.Past


@pytree
class WithHistory:
    """It has each optional member that `env` has."""

    env: Any
    history_window: int = static()

    def __getattr__(self, name: str) -> Any:
        if name in _AS_THEY_ARE:
            return getattr(self.env, name)
        if name in _OF_A_STATE:
            read = getattr(self.env, name)
            return None if read is None else lambda state: read(state.inner)
        if name == "costs" and callable(costs := self.env.costs):
            return lambda state, action, next_state: costs(state.inner, action, next_state.inner)
        if name == "for_evaluation":
            return functools.partial(self._held_out, self.env.for_evaluation)
        raise AttributeError(name)

    def _held_out(self, make: Any) -> "WithHistory":
        return dataclasses.replace(self, env=make())

    def init(self, key: jax.Array) -> State:
        inner = as_arrays(self.env.init(key))
        leaves = jax.tree.leaves(as_arrays(self.env.observe(inner)))
        return State(inner, windows.blank(leaves, actions_of(self.env), self.history_window))

    def step(self, key: jax.Array, state: State, action: Any) -> tuple[State, Any]:
        kind = actions_of(self.env)
        sample = kind.sample_of(kind.packed(action), bounds_of(self.env))
        inner, reward = self.env.step(key, state.inner, action)
        return State(inner, windows.after(self.observe(state), kind, sample)), reward

    def observe(self, state: State) -> windows.Window:
        return windows.view(state.past, as_arrays(self.env.observe(state.inner)))

    def describe_state(self, state: State) -> Any:
        """A search does not count a state as new for its past."""
        describe = getattr(self.env, "describe_state", None)
        return state.inner if describe is None else describe(state.inner)
