"""What `python -m mlx_ops` runs. The tests and benchmarks share its oracle and its timer."""
