"""When a weight is dequantized before its product, and how that kernel divides its work."""

import mlx.core as mx

from mlx_ops.runtime import matrix
from mlx_ops.runtime.backends import Context
from mlx_ops.runtime.tuned import BUILTIN, KERNEL, Route

FILE = "quantized/dequantize.h"
ROUTE = Route("quantized matmul", (FILE,), units=matrix.units_for)

# The least rows of each bucket. With fewer, a pass that writes the weight never pays.
BUCKETS = {"from 2048 rows": 2048, "from 256 rows": 256}
MIN_ROWS = min(BUCKETS.values())

TILE = 16, 256, 128  # rows, columns and threads, which each take one run of codes


def prefers_ours(context: Context, dtype: mx.Dtype, rows: int) -> bool:
    """MLX's product is slow on CUDA. On Metal it is well tuned, and stays until tuning says not."""
    bucket = next((name for name, least in BUCKETS.items() if rows >= least), None)
    default = KERNEL if context.backend == "cuda" else BUILTIN
    return bucket is not None and ROUTE.choices(context, dtype).get(bucket, default) == KERNEL
