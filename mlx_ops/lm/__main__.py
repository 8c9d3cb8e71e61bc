"""`python -m mlx_ops.lm COMMAND ...`: `compare`, and mlx-lm's own commands on a patched model."""

import argparse
import sys

from mlx_ops.lm.cli import commands, compare
from mlx_ops.lm.model_patch import SKIPPABLE

_NAMES = ("compare", *commands.MODULES)
_USAGE = f"""usage: python -m mlx_ops.lm COMMAND [--skip PART ...] [the command's flags]
COMMAND is one of {", ".join(_NAMES)}.
All but compare and plan are mlx-lm's own, and take its flags. plan takes those of lora.
--skip leaves parts of the model as stock, from {", ".join(SKIPPABLE)}."""


def main() -> None:
    name, *flags = sys.argv[1:] or [""]
    if name in ("-h", "--help"):
        print(_USAGE)
        return
    if name not in _NAMES:
        sys.exit(_USAGE)
    ours = argparse.ArgumentParser(
        f"python -m mlx_ops.lm {name}", add_help=False, allow_abbrev=False
    )
    ours.add_argument("--skip", nargs="+", action="extend", choices=SKIPPABLE, default=[])
    options, flags = ours.parse_known_args(flags)
    if name == "compare":
        sys.exit(compare.main(flags, options.skip))
    commands.run(name, flags, options.skip)


if __name__ == "__main__":
    main()
