"""How much of a run is compilation."""

from __future__ import annotations

import threading
from typing import Any

import jax

from rvfs_jax.driver.background import helper_name


class CompileClock:
    """While entered, adds up the time that this thread and its helpers spend tracing and compiling."""

    def __init__(self) -> None:
        self.seconds, self._lock = 0.0, threading.Lock()
        self._spans: list[tuple[float, float]] = []

    def __enter__(self) -> CompileClock:
        self._thread, self._helper = threading.get_ident(), helper_name()
        jax.monitoring.register_event_time_span_listener(self._record)
        return self

    def __exit__(self, *_: object) -> None:
        jax.monitoring.unregister_event_time_span_listener(self._record)

    def _record(self, event: str, start_time: float, end_time: float, **kwargs: Any) -> None:
        ours = threading.get_ident() == self._thread or threading.current_thread().name.startswith(
            self._helper
        )
        if not (ours and event.startswith("/jax/core/compile/")):
            return
        with self._lock:  # Traces nest and compilations overlap, so spans that meet are joined.
            while self._spans and self._spans[-1][1] >= start_time:
                start, end = self._spans.pop()
                self.seconds -= end - start
                start_time, end_time = min(start, start_time), max(end, end_time)
            self._spans.append((start_time, end_time))
            self.seconds += end_time - start_time
