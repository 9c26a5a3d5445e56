"""`python -m rvfs_jax` is `rvfs`."""

import sys

from rvfs_jax.cli import main

if __name__ == "__main__":
    sys.exit(main())
