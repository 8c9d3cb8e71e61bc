"""Products of many rows with a quantized weight."""
