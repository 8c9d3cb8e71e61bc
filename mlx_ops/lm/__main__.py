"""`python -m mlx_ops.lm lora ...`: mlx-lm's LoRA command, with our loss and patch."""

import sys
from collections.abc import Callable
from typing import Any

import mlx.nn as nn
from mlx_lm import lora

from mlx_ops.lm import loss, patch

_USAGE = "usage: python -m mlx_ops.lm lora [the flags of mlx_lm.lora; see lora --help]"


def _with_ours(run: Callable[..., Any]) -> Callable[..., Any]:
    def wrapped(*, model: nn.Module, **options: Any) -> Any:
        print(f"{patch(model)}\nmlx_ops: using mlx_ops.lm.loss")
        return run(model=model, loss=loss, **options)

    return wrapped


def main() -> None:
    command, *flags = sys.argv[1:] or [""]
    if command in ("-h", "--help"):
        print(_USAGE)
        return
    if command != "lora":
        sys.exit(_USAGE)
    # The command takes no loss, so in this process, which is ours, it gets other names to call.
    lora.train, lora.evaluate = _with_ours(lora.train), _with_ours(lora.evaluate)
    sys.argv = ["python -m mlx_ops.lm lora", *flags]
    lora.main()


if __name__ == "__main__":
    main()
