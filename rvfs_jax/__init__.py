"""Reinforcement learning with resets: give `train` a JAX simulator, get a policy that runs without it."""

import importlib
import importlib.util
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rvfs_jax._public import *  # noqa: F403
else:
    # The public names load at their first use, so that the command can catch Ctrl-C before JAX is imported.

    def __getattr__(name: str) -> Any:
        if name.isidentifier() and name[0] != "_" and importlib.util.find_spec(f"{__name__}.{name}"):
            return importlib.import_module(f"{__name__}.{name}")
        public = importlib.import_module(f"{__name__}._public")
        if name not in (*public.__all__, "__all__"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(public, name)

    def __dir__() -> list[str]:
        return __getattr__("__all__")
