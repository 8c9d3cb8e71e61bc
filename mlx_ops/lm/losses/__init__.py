"""Losses and log-probabilities of a model, without its logits."""
