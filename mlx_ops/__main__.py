"""`python -m mlx_ops` is the self-check, and `python -m mlx_ops tune` the tuner."""

import sys

from mlx_ops.testing import self_check
from mlx_ops.tuner import command

if __name__ == "__main__":
    sys.exit(command.main(sys.argv[2:]) if sys.argv[1:2] == ["tune"] else self_check.main())
