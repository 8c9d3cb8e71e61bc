"""`python -m mlx_ops`: the self-check."""

import sys

from mlx_ops.testing.self_check import main

if __name__ == "__main__":
    sys.exit(main())
