"""Timing, peak memory and tables, for the self-check, the tuner, `compare` and the benchmarks."""
