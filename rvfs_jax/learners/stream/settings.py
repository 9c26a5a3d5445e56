"""The stream's settings, and the learner that they give."""

from __future__ import annotations

import dataclasses
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from rvfs_jax.checks import check_choice, check_count, check_epsilon, check_share, check_within
from rvfs_jax.kernels.beam import MOST_ROWS, Sees
from rvfs_jax.learners import stream
from rvfs_jax.learners.stream.config import MOST_SEARCH_SHARE
from rvfs_jax.policies.base import MOST_TEMPERATURE
from rvfs_jax.protocol import Simulator
from rvfs_jax.pytrees import Bundle


@dataclasses.dataclass(frozen=True, kw_only=True)
class Stream:
    """Search for paths, and train one actor for all layers on them and on its own returns.

    It suits simulators in which no state is met twice. `RVFS(schedule="stream")` is `Stream()`. A setting
    left at None is chosen. For `rvfs.learner`, `learning_rate`, `discount` and `temperature` may be traced.

    Args:
        recurrent: True gives the policy a memory of its episode: a GRU, which also sees the last action. It
            is then called by `initial_carry` and `step`.
        network: a flax linen module from one observation to a vector of features. It gets your own pytree,
            each leaf scaled and in its own shape. The time step, one hidden layer and the heads are added.
        hidden: the width of the stream's hidden layers; by default 128.
        optimizer: an optax optimiser in place of Muon. An instance is used as it is. A function such as
            `optax.adam` is given `learning_rate`, which falls to 0 over the run.
        learning_rate: the stream's at the start of a run; by default 6e-3, and less in a run of over 8,000
            gradient steps.
        discount: the stream's; by default 1, or past a horizon of 100 at least 0.99, and more where the
            reward of paths is far. A run that stalls tries 1. A score is never discounted.
        num_envs: the stream's rows in one call of the simulator, rounded up to an even number on each
            device. Searches borrow some of them.
        search: False never searches. By default the run decides how much to.
        search_share: the share of the steps that searches get, from 0 to 0.75. By default it is up to a half
            while the policy has stalled, and falls to 0 over the run.
        beam: the rows of one search, which must fit in a device's `num_envs`; by default 32.
        hold: the steps for which a search repeats an action. By default it tries 1, 4 and 16, and favours
            those that find paths.
        temperature: the returned policy's noise. 0 is the likeliest action or the mean, and 1 is the noise of
            training. By default it is chosen on fresh episodes.
        sees: "observation" forbids the search to read the simulator's state, which by default it does.
        shared_key: False gives every environment starts and keys of its own. With `search=False` too, the run
            learns without resets.
        core_size: the most steps of paths to keep.
        epsilon: with no budget, a rise in the return of a quarter of this share counts as none.
        curve_points: how often the policy is scored on fresh episodes; by default 10 times in a budget.
    """

    network: nn.Module | None = None
    hidden: int | None = None
    optimizer: Any = None
    learning_rate: float | None = None
    discount: float | None = None
    num_envs: int | None = None
    search: bool | None = None
    sees: Sees | None = None
    shared_key: bool | None = None
    core_size: int | None = None
    epsilon: float = 0.02
    curve_points: int | None = None
    search_share: float | None = None
    beam: int | None = None
    hold: int | None = None
    temperature: float | None = None
    recurrent: bool | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.network, nn.Module | None):
            raise ValueError(
                f"network must be an instance of a flax.linen module, not {self.network!r:.80}. "
                "Write MyModule(), and wrap one of flax.nnx with flax.nnx.bridge.ToLinen."
            )
        if isinstance(self.optimizer, optax.MultiSteps):
            object.__setattr__(self, "optimizer", self.optimizer.gradient_transformation())
        built = isinstance(self.optimizer, optax.GradientTransformation)
        if not (self.optimizer is None or built or callable(self.optimizer)):
            raise ValueError(
                f"optimizer must be one of optax, such as optax.adam(3e-4), not {self.optimizer!r:.80}."
            )
        if built and self.learning_rate is not None:
            raise ValueError(
                "optimizer has a learning rate of its own. Leave learning_rate out, or pass the function "
                "itself, as in optimizer=optax.adam."
            )
        if callable(self.learning_rate):
            raise ValueError(
                "learning_rate is one number. For a schedule, pass optimizer=optax.adam(schedule)."
            )
        if self.optimizer is not None and not built:
            try:
                self.optimizer(1e-3).init  # noqa: B018
            except (TypeError, AttributeError):
                raise ValueError(
                    "As a function, optimizer must take a learning rate, as optax.adam does."
                ) from None
        for name, usual in (("learning_rate", 1e-3), ("discount", 0.99)):
            if getattr(self, name) is not None:
                check_share(name, getattr(self, name), usual)
        for name in ("hidden", "num_envs", "beam", "hold", "search_share"):
            if isinstance(getattr(self, name), jax.core.Tracer):
                raise ValueError(
                    f"{name} sets the shapes of arrays, so it cannot be traced. Loop over its values."
                )
        counts = {
            "hidden": (1 << 14, 256),
            "num_envs": (1 << 22, 256),
            "beam": (MOST_ROWS, 64),
            "hold": (1 << 20, 8),
        }
        for name, (most, count) in counts.items():
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name), most, usual=count)
        if self.search_share is not None:
            check_within("search_share", self.search_share, MOST_SEARCH_SHARE, usual=0.25)
        if self.temperature is not None:
            check_within("temperature", self.temperature, MOST_TEMPERATURE, usual=0.5)
        if self.search is False and (
            unused := [x for x in ("search_share", "beam", "hold") if getattr(self, x)]
        ):
            raise ValueError(
                f"{unused[0]} is a setting of the search, which is off. Leave one of the two out."
            )
        check_choice("search", self.search, (True, False, None))
        check_choice("recurrent", self.recurrent, (True, False, None))
        check_choice("sees", self.sees, ("state", "observation", None))
        check_choice("shared_key", self.shared_key, (True, False, None))
        check_epsilon(self.epsilon)
        if self.curve_points is not None:
            check_count("curve_points", self.curve_points, 10_000, usual=50)
        if self.core_size is not None:
            check_count("core_size", self.core_size, 1 << 30)

    def configure(self, key: Array, sim: Simulator, steps: int, memory: int, draws: int = 1) -> stream.Config:
        """The sizes for a run of `steps`, with these settings."""
        counts = {name: getattr(self, name) for name in ("num_envs", "hidden", "core_size", "beam", "hold")}
        share = 0 if self.search is False else self.search_share
        wishes = stream.Wishes(
            **{name: count and int(count) for name, count in counts.items()},
            search_share=None if share is None else float(share),
            sees=self.sees or "state",
            shared_key=self.shared_key is not False,
            restarts=share != 0 or self.shared_key is not False,
            draws=draws,
            recurrent=bool(self.recurrent),
            network=self.network,
        )
        return stream.configure(key, sim, steps, memory, wishes)

    def learner(self, sim: Simulator, config: stream.Config, baseline: Any = None) -> stream.Learner:
        def number(value: Any) -> Array | None:
            return None if value is None else jnp.asarray(value, jnp.float32)

        def code(value: Any) -> Bundle[Any] | None:
            return None if value is None else Bundle(value)

        return stream.Learner(
            sim=sim,
            config=config,
            tuning=jax.tree.map(np.float32, stream.Tuning()),
            learning_rate=number(self.learning_rate),
            discount=number(self.discount),
            temperature=number(self.temperature),
            network=code(self.network),
            optimizer=code(self.optimizer),
            baseline=code(baseline),
        )
