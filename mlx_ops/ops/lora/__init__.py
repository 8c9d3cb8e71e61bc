"""The low-rank update of a LoRA layer."""
