"""An exception in a simulator's own Python code, in place of the trace of JAX's callback around it."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator


@contextlib.contextmanager
def own_errors() -> Iterator[None]:
    """XLA keeps only the text of a callback's exception. JAX first logs the object, so it is taken there."""
    caught: list[BaseException] = []

    def keep(record: logging.LogRecord) -> bool:
        if record.exc_info and record.exc_info[1] is not None:
            caught.append(record.exc_info[1])
        return not record.exc_info

    logger = logging.getLogger("jax._src.callback")
    logger.addFilter(keep)
    logger.disabled = False  # `dictConfig` disables every logger that it does not name.
    try:
        yield
    except Exception:
        if not caught:
            raise
        raise caught[0] from caught[0].__cause__
    finally:
        logger.removeFilter(keep)
