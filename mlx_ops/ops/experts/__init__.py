"""The expert layers of a mixture of experts."""
