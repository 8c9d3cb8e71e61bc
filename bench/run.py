"""Time mlx_ops against stock MLX on this device, at sizes that fit it."""

import argparse
import json
import shlex
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import mlx.core as mx

import mlx_ops
from bench import harness, tables
from bench.attention import SHAPES
from bench.case import Case
from bench.cases import op_cases
from mlx_ops.testing import measure, parallel


def _stage(case: Case) -> str:
    """The case's group, if that takes too much memory for several processes to share."""
    return case.group if case.group in ("large", "linear", "models") else ""


def _cases(options: argparse.Namespace) -> list[Case]:
    cases = op_cases()
    if options.models:
        from bench.distillation import divergence_cases
        from bench.models import model_cases
        from bench.quantized import quantized_cases

        cases += [*divergence_cases(), *quantized_cases(), *model_cases()]
    return [
        case
        for case in cases
        if any(text in f"{case.group} {case.name}" for text in options.k or [""])
    ]


def _prepare(
    options: argparse.Namespace, stage: str, rank: int, jobs: int
) -> Iterator[harness.Timer]:
    if mx.default_device().type == mx.cpu:
        mx.disable_compile()  # each fused chain would start a C++ compiler
    for case in [c for c in _cases(options) if _stage(c) == stage][rank::jobs]:
        harness.check(case)
        measure.release()
        rounds = min(options.rounds, 3) if stage else options.rounds
        timer: harness.Timer = partial(harness.measured, case, rounds)
        if options.rivals and (theirs := _rivals(case, rounds)):
            timer = partial(lambda ours, theirs: ours() | {"rivals": theirs()}, timer, theirs)
        yield timer


def _rivals(case: Case, rounds: int) -> Callable[[], dict[str, float]] | None:
    """The function that times other frameworks on the case, if any has it."""
    from bench import attention_rivals, rivals

    if case.group == "forward":
        return rivals.prepare(case.shape, measure.type_name(case.dtype), case.batch, rounds)
    if case.flops:
        shape = SHAPES[case.name].fitted()
        return attention_rivals.prepare(shape, "backward" in case.group, case.batch, rounds)
    return None


def _first_call_seconds() -> float:
    x = mx.random.normal((64, 4096), mx.float16)
    mx.eval(x)
    start = time.perf_counter()
    mx.eval(mlx_ops.softmax(x, -1))
    return round(time.perf_counter() - start, 2)


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench", description=__doc__)
    parser.add_argument(
        "-k", metavar="TEXT", action="append", help="only cases whose group or name has TEXT"
    )
    parser.add_argument("--json", type=Path, help="also write the results here")
    parser.add_argument("--models", action="store_true", help="also the cases that need mlx-lm")
    parser.add_argument(
        "--rivals", action="store_true", help="also PyTorch on CUDA, and Liger if installed"
    )
    parser.add_argument(
        "--rounds", type=int, default=9 if mx.default_device().type == mx.gpu else 1
    )
    parser.add_argument(
        "--jobs", type=int, default=1, help="processes that compile; one times at a time"
    )
    options = parser.parse_args()
    if options.rivals and not (find_spec("torch") and mx.cuda.is_available()):
        parser.error("--rivals needs PyTorch and an NVIDIA GPU")
    if not (cases := _cases(options)):
        parser.error(f"no case matches {options.k}")

    environment = measure.environment()
    if options.rivals:
        environment |= {
            name: version(name) for name in ("torch", "liger_kernel") if find_spec(name)
        }
    print(", ".join(f"{key}: {value}" for key, value in environment.items()))
    results: list[tables.Result] = []
    record = {
        "command": shlex.join(["python", "-m", "bench", *sys.argv[1:]]),
        "environment": environment,
        "first_call_s": _first_call_seconds(),
        "results": results,
    }
    order = [(case.group, case.name, case.shape, measure.type_name(case.dtype)) for case in cases]
    for stage in dict.fromkeys(map(_stage, cases)):
        count, jobs = sum(_stage(case) == stage for case in cases), 1 if stage else options.jobs
        results += parallel.run(partial(_prepare, options, stage), count, jobs)
        results.sort(key=lambda r: order.index((r["group"], r["name"], r["shape"], r["dtype"])))
        if options.json:
            options.json.write_text(json.dumps(record, indent=1) + "\n")
    for group in dict.fromkeys(result["group"] for result in results):
        print(f"\n{group}\n{tables.table([r for r in results if r['group'] == group])}")
