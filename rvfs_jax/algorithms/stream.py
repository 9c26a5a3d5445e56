"""The stream's settings, and the learner that they give."""

from __future__ import annotations

import dataclasses
from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax import Array

from rvfs_jax.checks import check_choice, check_count, check_epsilon, check_share
from rvfs_jax.driver.base import Info, Ledger, Outcome
from rvfs_jax.driver.stream import Periods
from rvfs_jax.kernels.search import Sees
from rvfs_jax.learners import stream
from rvfs_jax.protocol import Simulator
from rvfs_jax.pytrees import Bundle


@dataclasses.dataclass(frozen=True, kw_only=True)
class Stream:
    """Search for paths, and train one actor for all layers on them and on its own returns.

    It suits simulators in which no state is met twice. `RVFS(schedule="stream")` is `Stream()`. A setting
    left at None is chosen. For `rvfs.learner`, `learning_rate` and `discount` may be traced.

    Args:
        network: a flax linen module from one observation to a vector of features. It gets your own pytree,
            each leaf scaled and in its own shape. The time step, one hidden layer and the heads are added.
        hidden: the width of the stream's hidden layers; by default 128.
        optimizer: an optax optimiser in place of Muon. An instance is used as it is. A function such as
            `optax.adam` is given `learning_rate`, which falls to 0 over the run.
        learning_rate: the stream's at the start of a run; by default 6e-3, and less for a budget over 2e6.
        discount: the stream's; by default 1, or 0.99 past a horizon of 100. A score is never discounted.
        num_envs: the stream's episodes under way at once, rounded up to an even number.
        search: False never searches. By default the run decides how much to.
        sees: "observation" forbids the search to read the simulator's state, which by default it does.
        shared_key: False gives every walker starts and keys of its own. With `search=False` too, the run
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

    takes_any_task: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if not isinstance(self.network, nn.Module | None):
            raise ValueError(
                f"network must be an instance of a flax.linen module, not {self.network!r:.80}. "
                "Write MyModule(), and wrap one of flax.nnx with flax.nnx.bridge.ToLinen."
            )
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
        for name, most, count in (("hidden", 1 << 14, 256), ("num_envs", 1 << 22, 256)):
            if isinstance(getattr(self, name), jax.core.Tracer):
                raise ValueError(
                    f"{name} sets the shapes of arrays, so it cannot be traced. Loop over its values."
                )
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name), most, usual=count)
        check_choice("search", self.search, (True, False, None))
        check_choice("sees", self.sees, ("state", "observation", None))
        check_choice("shared_key", self.shared_key, (True, False, None))
        check_epsilon(self.epsilon)
        if self.curve_points is not None:
            check_count("curve_points", self.curve_points, 10_000, usual=50)
        if self.core_size is not None:
            check_count("core_size", self.core_size, 1 << 30)

    def configure(self, key: Array, sim: Simulator, steps: int, memory: int) -> stream.Config:
        """The sizes for a run of `steps`, with these settings."""
        sizes = (
            x and int(x)
            for x in (self.core_size, self.num_envs and self.num_envs + self.num_envs % 2, self.hidden)
        )
        config = stream.configure(key, sim, steps, memory, *sizes, network=self.network)  # type: ignore[misc]
        config = dataclasses.replace(
            config, sees=self.sees or "state", shared_key=self.shared_key is not False
        )
        return (
            dataclasses.replace(config, beam=0, core_size=1)
            if self.search is False and not sim.endless
            else config
        )

    def learner(self, sim: Simulator, config: stream.Config, baseline: Any = None) -> stream.Learner:
        numbers = [
            None if x is None else jnp.asarray(x, jnp.float32) for x in (self.learning_rate, self.discount)
        ]
        code = [None if x is None else Bundle(x) for x in (self.network, self.optimizer, baseline)]
        return stream.Learner(sim, config, *numbers, *code)  # type: ignore[arg-type]

    def init(self, ledger: Ledger, sim: Simulator) -> dict[str, Any]:
        return Periods(self).init(ledger, sim)

    def step(
        self, state: dict[str, Any], ledger: Ledger, sim: Simulator, baseline: Any = None
    ) -> tuple[dict[str, Any], Info]:
        return Periods(self).step(state, ledger, sim, baseline)

    def outcome(self, state: dict[str, Any], ledger: Ledger, sim: Simulator) -> Outcome:
        return Periods(self).outcome(state, ledger, sim)
