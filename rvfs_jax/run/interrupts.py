"""Ctrl-C and SIGTERM as a flag that the host loop reads between steps."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Iterator


@contextlib.contextmanager
def stop_requests(sigterm: bool) -> Iterator[threading.Event]:
    """An event that Ctrl-C sets, and SIGTERM if asked. A second Ctrl-C raises `KeyboardInterrupt`.

    Python gives signals to the main thread alone, so in any other no handler is touched. The event is
    also set on the way out, which stops worker threads after an error.
    """
    stop = threading.Event()

    def handle(number: int, _frame: object) -> None:
        if not stop.is_set():
            stop.set()
        elif number == signal.SIGINT:  # Schedulers repeat SIGTERM, and mean nothing more by it.
            raise KeyboardInterrupt

    with contextlib.ExitStack() as undo:
        undo.callback(stop.set)
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM) if sigterm else (signal.SIGINT,):
                if signal.getsignal(number) is not None:  # None is a C handler, which we could not put back.
                    undo.callback(signal.signal, number, signal.signal(number, handle))
        yield stop
