"""`python -m mlx_ops tune`. Its choices take effect through `runtime/tuned.py`."""
