"""Linear layers with LoRA or DoRA adapters."""
