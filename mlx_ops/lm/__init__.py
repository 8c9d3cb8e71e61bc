"""mlx_ops in mlx-lm models. Needs the `lm` extra."""

try:
    import mlx_lm as _mlx_lm  # noqa: F401
except ModuleNotFoundError as error:
    raise ImportError(
        f"mlx_ops.lm needs mlx-lm ({error}). Install mlx_ops[lm], on Python 3.11 or later."
    ) from error

from mlx_ops.lm._batches import packed_batches
from mlx_ops.lm._completions import completion_logprobs
from mlx_ops.lm._divergence import divergence
from mlx_ops.lm._loss import logprobs, loss
from mlx_ops.lm._patch import patch, unpatch
from mlx_ops.lm._without_adapters import without_adapters

__all__ = [
    "completion_logprobs",
    "divergence",
    "logprobs",
    "loss",
    "packed_batches",
    "patch",
    "unpatch",
    "without_adapters",
]
