"""`python -m mlx_ops.lm compare`: what the patch does for one model on this machine."""

import argparse
import json
import math
import multiprocessing
import sys
from importlib.metadata import version
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import mlx_lm
from tqdm import tqdm

from mlx_ops.lm.cli.comparison import (
    DECODED_TOKENS,
    DECODING,
    LOSS,
    MAX_LOOPED_TOKENS,
    PHASES,
    TRAINING,
    Comparison,
)
from mlx_ops.measure import timing
from mlx_ops.measure.tables import markdown
from mlx_ops.patching import saved as saved_parts
from mlx_ops.patching.copies import arrays_in
from mlx_ops.patching.table import Parts
from mlx_ops.runtime import tuning_file
from mlx_ops.runtime.backends import backend


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m mlx_ops.lm compare",
        description="Time a LoRA step, a prefill and some decoding, stock and patched.",
    )
    parser.add_argument("--model", required=True, help="a folder or a Hugging Face repository")
    parser.add_argument("--adapter-path", metavar="DIR", help="adapters to load into it")
    parser.add_argument(
        "--tokens",
        type=int,
        metavar="N",
        default=2048 if mx.default_device().type == mx.gpu else 32,
        help="the length of the step and of the prompt (default: %(default)s)",
    )
    parser.add_argument(
        "--save", action="store_true", help="record the parts that lose, so that patch leaves them"
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of tables")
    return parser


def _record(comparison: Comparison, phase: str, tokens: int) -> dict[str, Any]:
    results = comparison.results[phase]
    stock, patched = results[Parts()], results[comparison.variant(phase)]
    parts = [part for part in (*comparison.parts, LOSS) if part in comparison.variant(phase)]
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
            for part in parts
        },
    }


def _phase_row(phase: str, r: dict[str, Any]) -> list[str]:
    sides = r["stock"], r["patched"]
    difference = "not finite" if r["difference"] is None else f"{r['difference']:.1e}"
    return [
        f"{phase}, {r['tokens']:,} tokens",
        *(f"{side['seconds'] * 1e3:,.1f}" for side in sides),
        f"{sides[0]['seconds'] / sides[1]['seconds']:.2f}x",
        *(f"{side['peak_bytes'] / 2**20:,.0f}" for side in sides),
        difference + ("" if r["agrees"] else ", WRONG"),
    ]


def _part_row(part: str, phases: dict[str, Any]) -> list[str]:
    found = (phase["parts"].get(part) for phase in phases.values())
    return [
        part,
        *(
            f"{r['speedup']:.2f}x, {round(r['saved_bytes'] / 2**20):,} MiB" if r else ""
            for r in found
        ),
    ]


def _text(record: dict[str, Any]) -> str:
    phases, losing = record["phases"], ", ".join(record["losing"])
    titles = ["Phase", "Stock, ms", "Patched, ms", "Speed-up", "Stock, MiB", "Patched, MiB"]
    parts = dict.fromkeys(part for phase in phases.values() for part in phase["parts"])
    verdict = "No part loses on this device."
    if losing and record["saved"]:
        verdict = f"From now on, patch leaves as stock, for this model on this device: {losing}."
    elif losing:
        verdict = f"These parts lose here: {losing}. With --save, patch leaves them as stock."
    paragraphs = [
        "\n".join(f"- {key}: {value}" for key, value in record["environment"].items()),
        record["patch"],
        markdown([*titles, "Difference"], [_phase_row(*each) for each in phases.items()]),
        "Memory is the peak beyond the weights. A difference is relative to stock's result.\n"
        "What each part contributes, as the speed-up and the memory saved over going without it:",
        markdown(["Part", *phases], [_part_row(part, phases) for part in parts]),
        *(
            f"{phase} did not run, since stock fails: {why}"
            for phase, why in record["failed"].items()
        ),
        *(
            f"{phase}: the stock side has our recurrent layers too, as mlx-lm's loop over "
            f"tokens would take minutes. With --tokens {MAX_LOOPED_TOKENS} it has its own."
            for phase, r in phases.items()
            if r["stock_has_our_recurrence"]
        ),
        verdict if record["agrees"] else "The results disagree. Please report this output.",
    ]
    return "\n\n".join(paragraphs)


def _load(options: argparse.Namespace) -> tuple[nn.Module, mx.array]:
    """The model, and random tokens for it."""
    model, tokenizer = mlx_lm.load(options.model, adapter_path=options.adapter_path)
    mx.random.seed(0)
    return model, mx.random.randint(0, tokenizer.vocab_size, (1, options.tokens + 1))


def _compile_patched_step(options: argparse.Namespace, skip: list[str]) -> None:
    Comparison(*_load(options), skip, verify=False).run_once(TRAINING)


def _start_compiling(model: nn.Module, options: argparse.Namespace, skip: list[str]) -> Any:
    """On CUDA, MLX takes a minute to compile each kind of step, on one core, and keeps the result.

    So if the GPU has ample room for a second copy, another process compiles the patched one.
    """
    size = sum(array.nbytes for array in arrays_in(model.parameters()))
    if backend() != "cuda" or size > timing.gpu_memory() / 12:
        return None
    process = multiprocessing.get_context("spawn").Process(
        target=_compile_patched_step, args=(options, skip), daemon=True
    )
    process.start()
    return process


def _run_phases(comparison: Comparison, helper: Any) -> tuple[dict[str, str], list[str]]:
    """The phases that stock itself cannot run, with the cause, and the parts that lose."""
    failed, total = {}, sum(len(comparison.variants(phase)) + 1 for phase in PHASES)
    with tqdm(total=total, unit="run", file=sys.stderr) as bar:
        for phase in PHASES:
            why = comparison.why_stock_fails(phase, bar)
            if helper is not None:
                helper.join()
            if why is not None:
                failed[phase] = why
            else:
                comparison.results[phase] = comparison.run(phase, comparison.variants(phase), bar)
        return failed, comparison.losing_parts(bar) if comparison.results else []


def main(flags: list[str], skip: list[str]) -> int:
    """Run the command, and return its exit status."""
    parser = _parser()
    if (options := parser.parse_args(flags)).tokens < 2:
        parser.error(f"--tokens must be at least 2, got {options.tokens}")
    try:
        model, tokens = _load(options)
    except (OSError, ValueError) as error:
        parser.error(f"cannot load {options.model}: {error}")
    if mx.default_device().type == mx.cpu:
        mx.disable_compile()  # Compiling the step would take far longer than running it.
    helper = _start_compiling(model, options, skip)
    comparison = Comparison(model, tokens, skip)
    failed, losing = _run_phases(comparison, helper)

    phases = {phase: _record(comparison, phase, options.tokens) for phase in comparison.results}
    agrees = all(phase["agrees"] for phase in phases.values())
    if saved := options.save and agrees and bool(phases):
        try:
            saved_parts.save(model, {*losing, *(set(saved_parts.losing_parts(model)) & set(skip))})
        except (OSError, tuning_file.NewerFormatError) as error:
            print(f"mlx_ops: nothing was saved, as the tuning file fails: {error}", file=sys.stderr)
            saved = False
    record = {
        "environment": {
            "model": options.model,
            **timing.environment(),
            "mlx_lm": version("mlx-lm"),
        },
        "patch": str(comparison.report),
        "phases": phases,
        "failed": failed,
        "agrees": agrees,
        "losing": losing,
        "saved": saved,
    }
    print(json.dumps(record, indent=1) if options.json else _text(record))
    return int(not agrees or not phases or saved != options.save)
