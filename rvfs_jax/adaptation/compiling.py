"""Long compilations, made on another thread so that a signal need not wait for them."""

from __future__ import annotations

import concurrent.futures
import contextvars
import threading
from typing import Any

STOP: contextvars.ContextVar[threading.Event | None] = contextvars.ContextVar("stop", default=None)
"""The flag that a signal sets, if the run may stop in the middle of a step."""


class InterruptedStepError(Exception):
    """A step was given up before it had done anything that making it again would do twice."""


def helper_name() -> str:
    """How the name begins of a thread that compiles for this one."""
    return f"rvfs-compiling-for-{threading.get_ident()}_"


def prepare(function: Any, *args: Any) -> None:
    """Compile a jitted function for these arguments. JAX keeps the result for the call that follows."""
    if (stop := STOP.get()) is None:
        return
    pool = concurrent.futures.ThreadPoolExecutor(1, helper_name())
    future = pool.submit(function.lower(*args).compile)
    pool.shutdown(wait=False)
    while not concurrent.futures.wait([future], 0.5).done:
        if stop.is_set():
            raise InterruptedStepError
    future.result()
