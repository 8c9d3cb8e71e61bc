"""The commands of `python -m mlx_ops.lm`, and their data files."""
