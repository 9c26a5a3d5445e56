"""The `rvfs` command."""

from __future__ import annotations

import difflib
import errno
import importlib
import importlib.metadata
import io
import os
import signal
import sys
import threading
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

__all__ = ["main"]

FAILED = 1
BAD_INPUT = 2
INTERRUPTED = 130

_COMMANDS = {
    "train": "Learn a policy for an environment.",
    "scale": "Train at each value of a setting, and fit how the results scale.",
    "evaluate": "Score a stored run on fresh episodes.",
    "export": "Write a stored run's policy as ONNX, or as a program for JAX.",
    "report": "Plot and diagnose stored runs, as one HTML page and as image files.",
    "check": "Hold an environment to the protocol.",
    "envs": "List the environments and their arguments.",
    "theory": "Print the theorems' sample counts for a problem.",
}
_USAGE = "\n".join(
    [
        "usage: rvfs COMMAND ...\n",
        *(f"  {name:<10}{summary}" for name, summary in _COMMANDS.items()),
        "\n`rvfs COMMAND --help` lists a command's options.",
    ]
)


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit code. Without `argv` it is the process's own command."""
    words = list(sys.argv[1:] if argv is None else argv)
    with warnings.catch_warnings():
        warnings.showwarning = _show_warning
        if argv is None:
            signal.signal(signal.SIGINT, _quit)
            _cache_compilations()
            if isinstance(sys.stdout, io.TextIOWrapper):  # A path need not be valid text.
                sys.stdout.reconfigure(errors="backslashreplace")
            # LAPACK loads at the first factorisation. Its idle threads spin on the cores that XLA needs.
            os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
        try:
            code = _dispatch(words)
            if (
                code == INTERRUPTED
                and argv is None
                and any(x.name.startswith("rvfs-helper") for x in threading.enumerate())
            ):
                sys.stdout.flush()
                os._exit(code)  # Python would wait for work that the run has given up on.
            return code
        except SystemExit as stop:  # tyro, after --help or a message of its own
            return int(stop.code or 0)
        except (ValueError, OSError) as error:
            print("rvfs: error:", error, *getattr(error, "__notes__", ()), file=sys.stderr)
            return FAILED if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT) else BAD_INPUT
        except KeyboardInterrupt:
            print("rvfs: interrupted", file=sys.stderr)
            return INTERRUPTED


def _quit(*_: Any) -> None:
    """Ctrl-C outside a run. An import or the garbage collector might swallow a `KeyboardInterrupt`."""
    os.write(2, b"rvfs: interrupted\n")
    os._exit(INTERRUPTED)


def _dispatch(words: list[str]) -> int:
    if not words:
        print(_USAGE, file=sys.stderr)
        return BAD_INPUT
    if words[0] in ("-h", "--help", "--version"):
        print(f"rvfs-jax {importlib.metadata.version('rvfs-jax')}" if words[0] == "--version" else _USAGE)
        return 0
    if words[0] not in _COMMANDS:
        nearest = "".join(
            f" Did you mean {name}?" for name in difflib.get_close_matches(words[0], _COMMANDS, 1)
        )
        raise ValueError(
            f"There is no command {words[0]!r}.{nearest} The commands are {', '.join(_COMMANDS)}."
        )
    return int(importlib.import_module(f"{__name__}.{words[0]}").main(words[1:]))


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print(f"rvfs: warning: {message}", file=sys.stderr)


def _cache_compilations() -> None:
    """Turn on JAX's persistent cache, for small programs too. JAX's own variables come first."""
    import jax

    home = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    defaults = {
        "jax_compilation_cache_dir": str(home / "rvfs-jax" / "compiled"),
        "jax_persistent_cache_min_compile_time_secs": 0,
        "jax_persistent_cache_min_entry_size_bytes": -1,
    }
    for name, value in defaults.items():
        if name.upper() not in os.environ:
            jax.config.update(name, value)
    # JAX compiles afresh when the cache is read-only, full or cut short by a kill, and says so each time.
    warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")
