"""What replaces mlx-lm's layers and functions. `table.py` lists them."""
