"""mlx_ops in the models of mlx-lm and mlx-vlm. Needs the `lm` extra."""

try:
    import mlx_lm as _mlx_lm  # noqa: F401
except ModuleNotFoundError as error:
    raise ImportError(
        f"mlx_ops.lm needs mlx-lm ({error}). Install mlx_ops[lm], on Python 3.11 or later."
    ) from error

from mlx_ops.lm.losses.completions import completion_logprobs
from mlx_ops.lm.losses.divergence import divergence
from mlx_ops.lm.losses.loss import logprobs, loss
from mlx_ops.lm.losses.vlm import vlm_loss
from mlx_ops.lm.losses.without_adapters import without_adapters
from mlx_ops.lm.memory.plan import fit
from mlx_ops.lm.model_patch import patch
from mlx_ops.lm.packing.batches import packed_batches
from mlx_ops.patching.model_patch import unpatch

__all__ = [
    "completion_logprobs",
    "divergence",
    "fit",
    "logprobs",
    "loss",
    "packed_batches",
    "patch",
    "unpatch",
    "vlm_loss",
    "without_adapters",
]
