"""What a training step takes, and what to recompute so that it fits."""
