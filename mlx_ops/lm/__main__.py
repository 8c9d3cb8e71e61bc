"""`python -m mlx_ops.lm COMMAND ...`: mlx-lm's own commands, on a patched model.

Those commands have no argument for a loss or a model, so we replace the functions that they call.
That is safe here, since the process is ours.
"""

import argparse
import importlib
import math
import sys
from collections.abc import Callable
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlx_ops.lm import logprobs, loss, packed_batches, patch
from mlx_ops.lm._batches import counted_batches

_COMMANDS = ("lora", "generate", "perplexity", "server")
_USAGE = f"usage: python -m mlx_ops.lm {{{','.join(_COMMANDS)}}} [the flags of mlx-lm's command]"


def _patching(load: Callable[..., Any]) -> Callable[..., Any]:
    def wrapped(*args: Any, **options: Any) -> Any:
        loaded = load(*args, **options)
        print(patch(loaded[0]), file=sys.stderr)  # The standard output may be generated text.
        return loaded

    return wrapped


def _perplexity(model: nn.Module, data: mx.array, batch_size: int = 8) -> tuple[float, float]:
    """The perplexity and its standard error."""
    found = []
    for start in range(0, len(data), batch_size):
        found.append(logprobs(model, data[start : start + batch_size]).flatten())
        mx.eval(found[-1])
    losses = -mx.concatenate(found)
    perplexity = math.exp(float(losses.mean()))
    return perplexity, perplexity * math.sqrt(float(mx.var(losses, ddof=1)) / losses.size)


def _adapt_lora(lora: Any) -> None:
    build_parser, run = lora.build_parser, lora.run

    def with_pack() -> argparse.ArgumentParser:
        parser: argparse.ArgumentParser = build_parser()
        what = "Fill each row of --max-seq-length tokens with several documents"
        parser.add_argument("--pack", action="store_true", default=None, help=what)
        return parser

    def with_ours(function: Callable[..., Any], pack: bool) -> Callable[..., Any]:
        def wrapped(*, model: nn.Module, **options: Any) -> Any:
            report = patch(model)  # By now it has its adapters, which may change its head.
            if mx.distributed.init().rank() == 0 and "already" not in str(report):
                print(report)
            batches = packed_batches if pack else counted_batches
            return function(model=model, loss=loss, iterate_batches=batches, **options)

        return wrapped

    def run_with_ours(args: Any) -> None:
        lora.train, lora.evaluate = (with_ours(f, args.pack) for f in (lora.train, lora.evaluate))
        run(args)

    lora.build_parser, lora.run = with_pack, run_with_ours


def main() -> None:
    name, *flags = sys.argv[1:] or [""]
    if name in ("-h", "--help"):
        print(_USAGE)
        return
    if name not in _COMMANDS:
        sys.exit(_USAGE)
    command: Any = importlib.import_module(f"mlx_lm.{name}")
    if name == "lora":
        _adapt_lora(command)
    else:
        command.load = _patching(command.load)
    if name == "server":
        command.sharded_load = _patching(command.sharded_load)
    if name == "perplexity":
        command.eval_ppl = _perplexity
    sys.argv = [f"python -m mlx_ops.lm {name}", *flags]
    command.main()


if __name__ == "__main__":
    main()
