"""Predicts the peak memory of a function from its graph, without computing or compiling it."""
