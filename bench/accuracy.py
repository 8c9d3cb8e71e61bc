"""Measure the worst error of each map, ours and MLX's, in ULP of the float64 result."""

import argparse
import json
from pathlib import Path

import mlx.core as mx
import numpy as np
from tqdm import tqdm

import mlx_ops
from bench.tables import Result
from mlx_ops.families import oracle, stock
from mlx_ops.measure import timing
from mlx_ops.measure.tables import markdown

_TYPES = (mx.float32, mx.float16, mx.bfloat16)


def _worst(name: str, dtype: mx.Dtype) -> list[float | None]:
    """Ours and stock, on finite inputs with results of 1e-30 or more. None for a wrong NaN."""
    x = oracle.float32_sweep() if dtype == mx.float32 else oracle.every_value(dtype)
    found: list[float | None] = []
    for op in (getattr(mlx_ops, name), stock.unary(name)):
        errors, want = oracle.map_errors(name, op, x)
        worst = float(errors[np.array(mx.isfinite(x)) & (np.abs(want) >= 1e-30)].max())
        found.append(round(worst, 2) if np.isfinite(worst) else None)
    return found


def table(results: Result) -> str:
    def cell(error: float | None) -> str:
        return (
            "NaN"
            if error is None
            else f"{error:.2f}"
            if error < 100
            else f"{error:.0e}".replace("e+0", "e")
        )

    header = ["Map", *(text for dtype in _TYPES for text in (timing.type_name(dtype), "stock"))]
    return markdown(header, [[f"`{name}`", *map(cell, errors)] for name, errors in results.items()])


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.accuracy", description=__doc__)
    parser.add_argument("--json", type=Path, help="also write the results here")
    options = parser.parse_args()
    results = {
        name: [e for dtype in _TYPES for e in _worst(name, dtype)] for name in tqdm(oracle.MAPS)
    }
    print(f"backend: {mlx_ops.backend()}\n{table(results)}")
    if options.json:
        options.json.write_text(
            json.dumps({"environment": timing.environment(), "results": results}) + "\n"
        )


if __name__ == "__main__":
    main()
