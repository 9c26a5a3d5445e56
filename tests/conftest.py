"""The tests are nearly all compilation, so they ask the CPU compiler for quick code, not fast code."""

import os

os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0 " + os.environ.get("XLA_FLAGS", "")
