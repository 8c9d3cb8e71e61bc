"""The float64 oracle, the Metal emulator and the self-check. Nothing here is public."""
