"""`python -m mlx_ops` is the self-check. It also has the commands `bench` and `tune`."""

import sys
from importlib import import_module

_COMMANDS = {"bench": "mlx_ops.testing.bench", "tune": "mlx_ops.tuner.command"}

if __name__ == "__main__":
    if sys.argv[1:] and sys.argv[1] in _COMMANDS:
        sys.exit(import_module(_COMMANDS[sys.argv[1]]).main(sys.argv[2:]))
    sys.exit(import_module("mlx_ops.testing.self_check").main())
