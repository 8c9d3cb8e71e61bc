"""Launches the kernels of every family, for `make sanitize` to watch.

It only launches: the suite judges the values, and would take far too long under a sanitizer.
"""

import sys

import mlx.core as mx

import mlx_ops
from mlx_ops.families import FAMILIES
from mlx_ops.families.oracle import MAPS


def main(tool):
    for family in FAMILIES:
        for check in family.checks(mlx_ops.backend()):
            # All maps share one loop, so a few of them are enough.
            repeat = check.name in MAPS and check.name not in ("tanh", "sin", "abs")
            # These call MLX's matmul, and cuBLAS crashes under racecheck.
            matmuls = tool == "racecheck" and check.name.startswith(("linear", "quantized matmul"))
            if not repeat and not matmuls:
                mx.eval(check.ours(*check.inputs))
                print(check.name, check.inputs[-1].shape, flush=True)
        for function, inputs in family.awkward_calls():
            mx.eval(function(*inputs))
    print("launched everything")


if __name__ == "__main__":
    main(sys.argv[1])
