"""Optimizers whose arithmetic is float32, and which keep the small updates of half types."""
