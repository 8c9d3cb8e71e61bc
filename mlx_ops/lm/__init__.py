"""mlx_ops in mlx-lm models. Needs the `lm` extra."""

try:
    import mlx_lm as _mlx_lm  # noqa: F401
except ModuleNotFoundError as error:
    raise ImportError(
        f"mlx_ops.lm needs mlx-lm ({error}). Install mlx_ops[lm], on Python 3.11 or later."
    ) from error

from mlx_ops.lm._batches import packed_batches
from mlx_ops.lm._loss import logprobs, loss
from mlx_ops.lm._patch import patch, unpatch

__all__ = ["logprobs", "loss", "packed_batches", "patch", "unpatch"]
