"""Ways to trade time for the memory of a training step. Each gives the same gradients."""
