"""Drop-in optimizers whose arithmetic is float32, and which lose no update in half precision."""

from mlx_ops.ops.optimizers.adam import Adam, AdamW

__all__ = ["Adam", "AdamW"]
