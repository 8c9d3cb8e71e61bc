"""`python -m mlx_ops.lm compare`: what the patch does for one model on this machine."""

import argparse
import json
import math
import multiprocessing
import sys
from collections.abc import Callable
from importlib.metadata import version
from itertools import accumulate
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import mlx_lm
from tqdm import tqdm

from mlx_ops.lm.cli.comparison import (
    DECODED_TOKENS,
    DECODING,
    MAX_LOOPED_TOKENS,
    PACKED,
    PHASES,
    TRAINING,
    Comparison,
    Training,
)
from mlx_ops.lm.packing.check import CannotPackError
from mlx_ops.measure import timing
from mlx_ops.measure.tables import markdown
from mlx_ops.patching import saved as saved_parts
from mlx_ops.patching.table import Parts
from mlx_ops.runtime import tuning_file
from mlx_ops.runtime.backends import backend
from mlx_ops.runtime.device import gpu_memory
from mlx_ops.runtime.trees import size_of
from mlx_ops.runtime.verification import kernels

_ROW = "| {:<26} | {:>9} | {:>11} | {:>8} | {:>10} | {:>12} | {:>17} |"
_TITLES = (
    "Phase",
    "Stock, ms",
    "Patched, ms",
    "Speed-up",
    "Stock, MiB",
    "Patched, MiB",
    "Difference",
)
_RULE = _ROW.format(*[""] * len(_TITLES)).replace(" ", "-")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m mlx_ops.lm compare",
        description="Time LoRA steps, a prefill and some decoding, stock and patched.",
    )
    parser.add_argument("--model", required=True, help="a folder or a Hugging Face repository")
    parser.add_argument("--adapter-path", metavar="DIR", help="adapters to load into it")
    parser.add_argument(
        "--tokens",
        "--max-seq-length",
        type=int,
        metavar="N",
        default=2048 if mx.default_device().type == mx.gpu else 32,
        help="the length of the step and of the prompt (default: %(default)s)",
    )
    as_in_lora = "as in lora (default: %(default)s)"
    parser.add_argument("--batch-size", type=int, metavar="N", default=1, help=as_in_lora)
    parser.add_argument(
        "--num-layers", type=int, metavar="N", default=Training().layers, help=as_in_lora
    )
    parser.add_argument("--grad-checkpoint", action="store_true", help=as_in_lora)
    parser.add_argument("--pack", action="store_true", help="keep the parts that packing needs")
    parser.add_argument(
        "--save", action="store_true", help="record the parts that lose, so that patch leaves them"
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of tables")
    return parser


def _record(comparison: Comparison, phase: str, tokens: int) -> dict[str, Any]:
    results = comparison.results[phase]
    stock, patched = results[Parts()], results[comparison.variant(phase)]
    return {
        "tokens": min(DECODED_TOKENS, tokens + 1) if phase == DECODING else tokens,
        "stock": {"seconds": stock.seconds, "peak_bytes": stock.peak_bytes},
        "patched": {"seconds": patched.seconds, "peak_bytes": patched.peak_bytes},
        "stock_has_our_recurrence": phase in comparison.looped,
        "difference": patched.difference if math.isfinite(patched.difference) else None,
        "agrees": patched.difference <= comparison.tolerance,
        "parts": {
            part: {
                "speedup": comparison.gain(phase, part),
                "saved_bytes": results[comparison.variant(phase, [part])].peak_bytes
                - patched.peak_bytes,
            }
            for part in comparison.judged_parts(phase)
        },
    }


def _heading(record: dict[str, Any]) -> str:
    environment = "\n".join(f"- {key}: {value}" for key, value in record["environment"].items())
    return f"{environment}\n\n{record['patch']}\n\n{_ROW.format(*_TITLES)}\n{_RULE}"


def _phase_row(phase: str, record: dict[str, Any]) -> str:
    if (r := record["phases"].get(phase)) is None:
        return _ROW.format(phase, *[""] * 5, "FAILED" if phase in record["errors"] else "not run")
    sides = r["stock"], r["patched"]
    difference = "not finite" if r["difference"] is None else f"{r['difference']:.1e}"
    return _ROW.format(
        f"{phase}, {r['tokens']:,} tokens",
        *(f"{side['seconds'] * 1e3:,.1f}" for side in sides),
        f"{sides[0]['seconds'] / sides[1]['seconds']:.2f}x",
        *(f"{side['peak_bytes'] / 2**20:,.0f}" for side in sides),
        difference + ("" if r["agrees"] else ", WRONG"),
    )


def _part_row(part: str, phases: dict[str, Any]) -> list[str]:
    found = (phase["parts"].get(part) for phase in phases.values())
    return [
        part,
        *(
            f"{r['speedup']:.2f}x, {round(r['saved_bytes'] / 2**20):,} MiB" if r else ""
            for r in found
        ),
    ]


def _is_sound(record: dict[str, Any]) -> bool:
    return record["agrees"] and not record["errors"] and not record["faulty_kernels"]


def _summary(record: dict[str, Any]) -> str:
    """All that follows the table of phases."""
    phases, losing = record["phases"], ", ".join(record["losing"])
    judged = {name: phase for name, phase in phases.items() if name != PACKED}
    parts = dict.fromkeys(part for phase in phases.values() for part in phase["parts"])
    verdict = "No part loses on this device."
    if losing and record["saved"]:
        verdict = f"From now on, patch leaves as stock, for this model on this device: {losing}."
    elif losing:
        verdict = f"These parts lose here: {losing}. With --save, patch leaves them as stock."
    paragraphs = [
        "\nMemory is the peak beyond the weights. A difference is relative to stock's result.\n"
        "In the packed step, stock has the same documents as padded rows.\n"
        "What each part contributes, as the speed-up and the memory saved over going without it:",
        markdown(["Part", *judged], [_part_row(part, judged) for part in parts]),
        *(f"{phase} did not run, since {why}" for phase, why in record["failed"].items()),
        *(f"{phase} failed with the patch: {why}" for phase, why in record["errors"].items()),
        *(f"MLX's own ops stood in, as {each}." for each in record["faulty_kernels"]),
        *(
            f"{phase}: the stock side has our recurrent layers too, as mlx-lm's loop over "
            f"tokens would take minutes. With --tokens {MAX_LOOPED_TOKENS} it has its own."
            for phase, r in phases.items()
            if r["stock_has_our_recurrence"]
        ),
        verdict if _is_sound(record) else "The fault is ours. Please report this output.",
    ]
    return "\n\n".join(paragraphs)


def _load(options: argparse.Namespace) -> tuple[nn.Module, mx.array, Training]:
    """The model, random tokens for it, and how it trains."""
    model, tokenizer = mlx_lm.load(options.model, adapter_path=options.adapter_path)
    mx.random.seed(0)
    tokens = mx.random.randint(0, tokenizer.vocab_size, (options.batch_size, options.tokens + 1))
    return model, tokens, Training(options.num_layers, options.grad_checkpoint, options.pack)


def _compile_patched_step(options: argparse.Namespace, skip: list[str]) -> None:
    Comparison(*_load(options), skip, verify=False).run_once(TRAINING)


def _start_compiling(model: nn.Module, options: argparse.Namespace, skip: list[str]) -> Any:
    """On CUDA, MLX takes a minute to compile each kind of step, on one core, and keeps the result.

    So if the GPU has ample room for a second copy, another process compiles the patched one.
    """
    size = size_of(model.parameters())
    if backend() != "cuda" or size > gpu_memory() / 12:
        return None
    process = multiprocessing.get_context("spawn").Process(
        target=_compile_patched_step, args=(options, skip), daemon=True
    )
    process.start()
    return process


def _run_phase(
    comparison: Comparison, phase: str, record: dict[str, Any], helper: Any, bar: "tqdm[Any]"
) -> None:
    """Add a phase's results to the comparison, or to the record why there are none."""
    why = comparison.why_stock_fails(phase, bar)
    if helper is not None:
        helper.join()
    if why is not None:
        record["failed"][phase] = f"stock fails: {why}"
        return
    try:
        comparison.results[phase] = comparison.run(phase, comparison.variants(phase), bar)
    except CannotPackError as error:
        record["failed"][phase] = f"this model does not pack: {error.cause}."
    except Exception as error:  # The other phases may tell what is wrong.
        record["errors"][phase] = f"{type(error).__name__}: {error}"


def _compare(
    comparison: Comparison, options: argparse.Namespace, helper: Any, say: Callable[[str], None]
) -> dict[str, Any]:
    """Run all phases, and `say` each one's row as soon as it is known."""
    environment = {"model": options.model, **timing.environment(), "mlx_lm": version("mlx-lm")}
    record: dict[str, Any] = {"environment": environment, "patch": str(comparison.report)}
    for name in ("batch_size", "num_layers", "grad_checkpoint"):
        environment[name] = getattr(options, name)
    record |= {"phases": {}, "failed": {}, "errors": {}}
    say(_heading(record))
    runs = [len(comparison.variants(phase)) + 1 for phase in PHASES]
    with tqdm(total=sum(runs), unit="run", file=sys.stderr) as bar:
        for phase, done in zip(PHASES, accumulate(runs), strict=True):
            _run_phase(comparison, phase, record, helper, bar)
            if phase in comparison.results:
                record["phases"][phase] = _record(comparison, phase, options.tokens)
            bar.update(done - bar.n)
            say(_phase_row(phase, record))
        record["agrees"] = all(phase["agrees"] for phase in record["phases"].values())
        record["faulty_kernels"] = kernels.findings()
        can_judge = _is_sound(record) and comparison.results.keys() - {PACKED}
        record["losing"] = comparison.losing_parts(bar) if can_judge else []
    return record


def _say(text: str) -> None:
    with tqdm.external_write_mode():
        print(text, flush=True)


def main(flags: list[str], skip: list[str]) -> int:
    """Run the command, and return its exit status."""
    parser = _parser()
    if (options := parser.parse_args(flags)).tokens < 2:
        parser.error(f"--tokens must be at least 2, got {options.tokens}")
    if options.batch_size < 1:
        parser.error(f"--batch-size must be at least 1, got {options.batch_size}")
    try:
        model, tokens, training = _load(options)
    except (OSError, ValueError) as error:
        parser.error(f"cannot load {options.model}: {error}")
    if mx.default_device().type == mx.cpu:
        mx.disable_compile()  # Compiling the step would take far longer than running it.
    helper = _start_compiling(model, options, skip)
    say = (lambda _: None) if options.json else _say
    record = _compare(Comparison(model, tokens, training, skip), options, helper, say)
    record["saved"] = options.save and _is_sound(record) and bool(record["phases"])
    if record["saved"]:
        try:
            saved_parts.save(
                model, {*record["losing"], *set(saved_parts.losing_parts(model)) & {*skip}}
            )
        except (OSError, tuning_file.NewerFormatError) as error:
            print(f"mlx_ops: nothing was saved, as the tuning file fails: {error}", file=sys.stderr)
            record["saved"] = False
    print(json.dumps(record, indent=1) if options.json else _summary(record))
    return int(not _is_sound(record) or not record["phases"] or record["saved"] != options.save)
