"""Check every kernel against float64 on this machine, beside stock MLX. Exits 1 if any fails."""

import argparse
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import NamedTuple

import mlx.core as mx
from tqdm import tqdm

import mlx_ops
from mlx_ops.families import FAMILIES
from mlx_ops.families.check import Check
from mlx_ops.measure import parallel, timing
from mlx_ops.measure.accuracy import exact

_ROW = "{:<28}{:<18}{:<10}{:>9}{:>9}{:>11}{:>11}  {}"
_MAX_CAUSE_LINES = 12


class _Verdict(NamedTuple):
    """A row of the table, and the text of any error that the check raised."""

    line: str
    right: bool
    cause: str = ""


def _title(check: Check) -> list[str]:
    last = check.inputs[-1]
    return [check.name, "x".join(map(str, last.shape)), timing.type_name(last.dtype)]


def _failed(check: Check, error: Exception) -> _Verdict:
    lines = f"{' '.join(_title(check))}: {type(error).__name__}: {error}".splitlines()
    row = _ROW.format(*_title(check), *[""] * 4, "FAILED")
    return _Verdict(row, False, "\n".join(lines[:_MAX_CAUSE_LINES]))


def _timed(check: Check, errors: list[float]) -> _Verdict:
    """`errors` has ours, and then stock's if that runs."""
    calls = [(function, check.inputs) for function in (check.ours, check.stock)[: len(errors)]]
    try:
        times = timing.seconds(calls, *((10, 3) if mx.default_device().type == mx.gpu else (1, 1)))
    except Exception as error:
        return _failed(check, error)
    right, blank = errors[0] <= check.limit, [""] * (2 - len(errors))
    cells = [f"{error:.1e}" for error in errors] + blank + [f"{t * 1e6:.0f}" for t in times] + blank
    return _Verdict(_ROW.format(*_title(check), *cells, "ok" if right else "MISMATCH"), right)


def _checked(check: Check) -> parallel.Timer[_Verdict]:
    """Run a check. What it raises, as when a device refuses a kernel, fails that check alone."""
    wanted = check.true(*map(exact, check.inputs))
    try:
        errors = [check.error(check.ours(*check.inputs), wanted)]
    except Exception as error:
        return partial(_failed, check, error)
    with suppress(RuntimeError, ValueError):  # If stock fails, its cells are left empty.
        errors.append(check.error(check.stock(*check.inputs), wanted))
    return partial(_timed, check, errors)


def _selected(text: str) -> Iterator[Check]:
    mx.random.seed(0)
    checks = (check for family in FAMILIES for check in family.checks(mlx_ops.backend()))
    return (check for check in checks if text in check.name)


def _prepare(text: str, rank: int, jobs: int) -> Iterator[parallel.Timer[_Verdict]]:
    for check in islice(_selected(text), rank, None, jobs):
        timer = _checked(check)
        timing.release()
        yield timer


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        "python -m mlx_ops",
        description=__doc__,
        epilog="python -m mlx_ops tune finds the fastest kernels for this device, and "
        "python -m mlx_ops bench OP times one op at your shapes.",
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
    print("Each element's error is over its own size. Most lines include the backward pass.")
    print(
        "These arrays are small, so times are mostly launch cost. Stock MLX is not compiled.\n",
        flush=True,
    )
    print(_ROW.format("op", "shape", "dtype", "error", "stock", "us", "stock us", ""), flush=True)
    verdicts = []
    for verdict in parallel.run(partial(_prepare, options.k), count, min(options.jobs, count)):
        verdicts.append(verdict)
        with tqdm.external_write_mode():
            print(verdict.line, flush=True)
    for cause in (verdict.cause for verdict in verdicts if verdict.cause):
        print(f"\n{cause}")
    passed = sum(verdict.right for verdict in verdicts)
    print(f"\n{passed} of {count} checks passed.")
    return int(passed < count)
