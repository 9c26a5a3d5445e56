"""How much of a run is compilation."""

from __future__ import annotations

import threading
from typing import Any

import jax


class CompileClock:
    """While entered, adds up the time that this thread spends tracing, lowering and compiling."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._spans: list[tuple[float, float]] = []

    def __enter__(self) -> CompileClock:
        self._thread = threading.get_ident()
        jax.monitoring.register_event_time_span_listener(self._record)
        return self

    def __exit__(self, *_: object) -> None:
        jax.monitoring.unregister_event_time_span_listener(self._record)

    def _record(self, event: str, start_time: float, end_time: float, **kwargs: Any) -> None:
        if not event.startswith("/jax/core/compile/") or threading.get_ident() != self._thread:
            return
        # Traces nest, and an outer one reports after those inside it: it takes their place.
        while self._spans and self._spans[-1][0] >= start_time:
            start, end = self._spans.pop()
            self.seconds -= end - start
        self._spans.append((start_time, end_time))
        self.seconds += end_time - start_time
