"""Check every kernel against float64 on this machine, beside stock MLX. Exits 1 on a mismatch."""

import argparse
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import mlx.core as mx

import mlx_ops
from mlx_ops.families import FAMILIES
from mlx_ops.families.check import Check
from mlx_ops.families.oracle import Floats, exact, relative_error
from mlx_ops.measure import parallel, timing

_ROW = "{:<28}{:<18}{:<10}{:>9}{:>9}{:>11}{:>11}  {}"


class _Verdict(NamedTuple):
    number: int
    line: str
    right: bool


def _error(results: Sequence[mx.array], wanted: Sequence[Floats]) -> float:
    return max(relative_error(got, want) for got, want in zip(results, wanted, strict=True))


def _timed(number: int, check: Check, errors: list[float]) -> _Verdict:
    calls = [(function, check.inputs) for function in (check.ours, check.stock)]
    on_gpu = mx.default_device().type == mx.gpu
    times = timing.seconds(calls, *((10, 3) if on_gpu else (1, 1)))
    last, right = check.inputs[-1], errors[0] <= check.limit
    cells = [check.name, "x".join(map(str, last.shape)), timing.type_name(last.dtype)]
    cells += [f"{error:.1e}" for error in errors] + [f"{time * 1e6:.0f}" for time in times]
    return _Verdict(number, _ROW.format(*cells, "ok" if right else "MISMATCH"), right)


def _selected(text: str) -> Iterator[Check]:
    mx.random.seed(0)
    checks = (check for family in FAMILIES for check in family.checks(mlx_ops.backend()))
    return (check for check in checks if text in check.name)


def _prepare(text: str, rank: int, jobs: int) -> Iterator[parallel.Timer[_Verdict]]:
    for number, check in enumerate(_selected(text)):
        if number % jobs == rank:
            wanted = check.true(*map(exact, check.inputs))
            errors = [_error(f(*check.inputs), wanted) for f in (check.ours, check.stock)]
            timing.release()
            yield partial(_timed, number, check, errors)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        "python -m mlx_ops",
        description=__doc__,
        epilog="python -m mlx_ops tune finds the fastest kernels for this device.",
    )
    parser.add_argument(
        "-k", metavar="TEXT", default="", help="run only checks whose name has TEXT"
    )
    parser.add_argument(
        "--jobs", type=int, default=parallel.default_jobs(), help="processes that compile and check"
    )
    options = parser.parse_args(arguments)
    if options.jobs < 1:
        parser.error(f"--jobs must be at least 1, got {options.jobs}")
    if not (count := sum(1 for _ in _selected(options.k))):
        parser.error(f"no check has {options.k!r} in its name")
    print(", ".join(f"{key}: {value}" for key, value in timing.environment().items()))
    if mlx_ops.backend() == "reference":
        print(
            "No kernel runs on this backend: it is plain MLX, built for accuracy and not for speed."
        )
    if mx.default_device().type == mx.cpu:
        mx.disable_compile()  # each of mlx.nn's activations would start a C++ compiler
    print("Errors are over the largest true value. Most lines include the backward pass.")
    print(
        "These arrays are small, so times are mostly launch cost. Stock MLX is not compiled.\n",
        flush=True,
    )
    verdicts = sorted(parallel.run(partial(_prepare, options.k), count, min(options.jobs, count)))
    print(_ROW.format("op", "shape", "dtype", "error", "stock", "us", "stock us", ""))
    print(*(verdict.line for verdict in verdicts), sep="\n")
    passed = sum(verdict.right for verdict in verdicts)
    print(f"\n{passed} of {count} checks passed.")
    return int(passed < count)
