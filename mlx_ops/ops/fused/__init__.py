"""Kernels that are written from a user's function. They run on `kernels/fused/`."""
