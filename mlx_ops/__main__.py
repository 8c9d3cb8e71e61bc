"""Check every kernel against float64 on this machine, beside stock MLX. Exits 1 on a mismatch."""

import argparse
import sys
from collections.abc import Sequence

import mlx.core as mx

import mlx_ops
from mlx_ops._selfcheck import measure
from mlx_ops._selfcheck.cases import Check, checks
from mlx_ops._selfcheck.oracle import Floats, exact, relative_error

_ROW = "{:<28}{:<18}{:<10}{:>9}{:>9}{:>11}{:>11}  {}"


def _error(results: Sequence[mx.array], wanted: Sequence[Floats]) -> float:
    return max(relative_error(got, want) for got, want in zip(results, wanted, strict=True))


def _run(check: Check) -> bool:
    """Print one line, and say whether our results are right."""
    wanted = check.true(*map(exact, check.inputs))
    calls = [(function, check.inputs) for function in (check.ours, check.stock)]
    errors = [_error(function(*inputs), wanted) for function, inputs in calls]
    on_gpu = mx.default_device().type == mx.gpu
    times = measure.seconds(calls, *((10, 3) if on_gpu else (1, 1)))
    last, right = check.inputs[-1], errors[0] <= check.limit
    cells = [check.name, "x".join(map(str, last.shape)), measure.type_name(last.dtype)]
    cells += [f"{error:.1e}" for error in errors] + [f"{time * 1e6:.0f}" for time in times]
    print(_ROW.format(*cells, "ok" if right else "MISMATCH"), flush=True)
    return right


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m mlx_ops", description=__doc__)
    parser.add_argument(
        "-k", metavar="TEXT", default="", help="run only checks whose name has TEXT"
    )
    wanted = parser.parse_args(arguments).k
    print(", ".join(f"{key}: {value}" for key, value in measure.environment().items()))
    if mlx_ops.backend() == "reference":
        print(
            "No kernel runs on this backend: it is plain MLX, built for accuracy and not for speed."
        )
    if mx.default_device().type == mx.cpu:
        mx.disable_compile()  # each of mlx.nn's activations would start a C++ compiler
    print("Errors are over the largest true value. Most lines include the backward pass.")
    print("These arrays are small, so times are mostly launch cost. Stock MLX is not compiled.\n")
    print(_ROW.format("op", "shape", "dtype", "error", "stock", "us", "stock us", ""))
    verdicts = [_run(check) for check in checks(mlx_ops.backend()) if wanted in check.name]
    if not verdicts:
        parser.error(f"no check has {wanted!r} in its name")
    print(f"\n{sum(verdicts)} of {len(verdicts)} checks passed.")
    return int(not all(verdicts))


if __name__ == "__main__":
    sys.exit(main())
