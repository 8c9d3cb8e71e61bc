"""Runs mlx-lm's own commands on a patched model.

Those commands have no argument for a loss or a model, so we replace the functions that they call.
That is safe here, since the process is ours.
"""

import argparse
import importlib
import math
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.tuner import datasets

from mlx_ops.lm import logprobs, loss, packed_batches, patch
from mlx_ops.lm.cli import data as data_files
from mlx_ops.lm.cli import planning, training_data
from mlx_ops.lm.model_patch import PACKING_PARTS, patch_parts
from mlx_ops.lm.packing.batches import counted_batches
from mlx_ops.lm.packing.check import CannotPackError
from mlx_ops.patching import saved

# Each command's module in mlx-lm.
MODULES = {
    name: f"mlx_lm.{name}"
    for name in ("lora", "generate", "chat", "server", "perplexity", "evaluate", "cache_prompt")
} | {"benchmark": "mlx_lm.benchmark", "dwq": "mlx_lm.quant.dwq", "plan": "mlx_lm.lora"}

# What mlx-lm imports only for some commands, and its extra that installs it.
_EXTRAS = {"datasets": "train", "lm_eval": "evaluate"}

# The data sets that `lora` gives to `train` and `evaluate`, by their parameters.
_SETS = {"train_dataset": "training", "val_dataset": "validation", "dataset": "test"}


def _say(line: object) -> None:
    if str(line) and mx.distributed.init().rank() == 0:
        print(line)


def _patch(model: nn.Module, skip: list[str], verify: bool = True) -> None:
    report = patch(model, skip=skip, verify=verify)
    print(report, file=sys.stderr)  # The standard output may be generated text.


def _after_loading(
    load: Callable[..., Any], patch_it: Callable[[nn.Module], None], *args: Any, **options: Any
) -> Any:
    loaded = load(*args, **options)
    patch_it(loaded[0])
    return loaded


def _perplexity(model: nn.Module, data: mx.array, batch_size: int = 8) -> tuple[float, float]:
    """The perplexity and its standard error."""
    found = []
    for start in range(0, len(data), batch_size):
        found.append(logprobs(model, data[start : start + batch_size]).flatten())
        mx.eval(found[-1])
    losses = -mx.concatenate(found)
    perplexity = math.exp(float(losses.mean()))
    return perplexity, perplexity * math.sqrt(float(mx.var(losses, ddof=1)) / losses.size)


def _with_our_flags(build_parser: Callable[[], Any], name: str) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = build_parser()
    what = "Fill each row of --max-seq-length tokens with several documents"
    parser.add_argument("--pack", action="store_true", default=None, help=what)
    what = "The most that a step may take, such as 11GB. By default, what the device has room for"
    parser.add_argument("--memory", metavar="SIZE", help=what)
    if name == "plan":
        parser.description = "Say how lora would fit a model into some memory, from its config."
        parser.add_argument("--json", action="store_true", help="Print JSON instead of text")
    return parser


def _adapt_plan(lora: Any, skip: list[str]) -> None:
    lora.build_parser = partial(_with_our_flags, lora.build_parser, "plan")
    lora.run = partial(planning.command, skip=skip)
    lora.rprint = partial(print, file=sys.stderr)  # Its remarks must not spoil the JSON.


def _adapt_lora(lora: Any, skip: list[str]) -> None:
    run, patched = lora.run, set()

    def fitted(dataset: Any, name: str, args: Any) -> Any:
        line = ""
        if dataset and args.pack:
            steps = args.iters * (name == "training")
            dataset, line = training_data.for_packing(dataset, name, args, steps)
        elif dataset and args.mask_prompt:
            dataset, line = training_data.without_long_prompts(dataset, name, args)
        _say(line and f"mlx_ops: {line}")
        return dataset

    def with_ours(function: Callable[..., Any], flags: Any, /, **options: Any) -> Any:
        options |= {key: fitted(options[key], _SETS[key], flags) for key in _SETS if key in options}
        if id(model := options["model"]) not in patched:
            # By now the model has its adapters, which may change its head.
            losing = set(saved.losing_parts(model)) - (PACKING_PARTS if flags.pack else set())
            _say(patch_parts(model, frozenset(skip), sorted(losing), verify=True))
            _say(
                "mlx_ops: losses leave out padding, so they differ from mlx-lm's, which count some"
            )
            patched.add(id(model))
        if "optimizer" in options:
            length = training_data.longest_row([options[k] for k in _SETS if options.get(k)], flags)
            _say(planning.fit(model, options["optimizer"], flags, length, options["args"]))

        def batches(*args: Any, **more: Any) -> Any:
            if flags.pack:
                return packed_batches(*args, **more)
            return counted_batches(*args, steps=flags.iters if more.get("loop") else 0, **more)

        return function(loss=loss, iterate_batches=batches, **options)

    def run_with_ours(args: Any) -> None:
        if args.pack and "attention" in skip:
            sys.exit("mlx_ops: --pack needs our attention, which --skip names.")
        planning.budget("lora", args)
        lora.train, lora.evaluate = (
            partial(with_ours, each, args) for each in (lora.train, lora.evaluate)
        )
        run(args)

    lora.build_parser = partial(_with_our_flags, lora.build_parser, "lora")
    lora.run, lora.optim = run_with_ours, planning.OPTIMIZERS
    datasets.load_local_dataset = data_files.load_local_dataset


def _adapt_dwq(dwq: Any, skip: list[str]) -> None:
    """It loads its models lazily, so each is patched only when it is about to run."""

    def patched_first(function: Any, model: nn.Module, *args: Any, **options: Any) -> Any:
        _patch(model, skip, verify=mx.distributed.init().size() == 1)
        return function(model, *args, **options)

    for name in ("compute_dwq_targets", "dwq_quantize"):
        setattr(dwq, name, partial(patched_first, getattr(dwq, name)))


def _adapt(name: str, command: Any, skip: list[str]) -> None:
    if adapt := {"lora": _adapt_lora, "plan": _adapt_plan, "dwq": _adapt_dwq}.get(name):
        return adapt(command, skip)
    command.load = partial(_after_loading, command.load, partial(_patch, skip=skip))
    if hasattr(command, "sharded_load"):
        # The ranks of a pipeline hold different layers, and so would not run the same trials.
        unverified = partial(_patch, skip=skip, verify=False)
        command.sharded_load = partial(_after_loading, command.sharded_load, unverified)
    if name == "perplexity":
        command.eval_ppl = _perplexity


def run(name: str, flags: list[str], skip: list[str]) -> None:
    """Run one of `MODULES` with its own flags."""
    sys.argv = [f"python -m mlx_ops.lm {name}", *flags]
    try:
        _adapt(name, command := importlib.import_module(MODULES[name]), skip)
        command.main()
    except ModuleNotFoundError as error:
        if error.name not in _EXTRAS:
            raise
        install = f'pip install "mlx-lm[{_EXTRAS[error.name]}]"'
        sys.exit(f"mlx_ops: {name} needs the package {error.name}. Run {install}.")
    except CannotPackError as error:
        sys.exit(f"mlx_ops: --pack does not work with this model: {error.cause}.")
    except data_files.DataError as error:
        sys.exit(f"mlx_ops: {error}")
