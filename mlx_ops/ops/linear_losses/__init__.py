"""The linear losses, which project and score a tile of logits at a time."""
