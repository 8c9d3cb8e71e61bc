"""Batches of packed documents, and the check that a model keeps those apart."""
