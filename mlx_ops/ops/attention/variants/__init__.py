"""Attention with functions of the caller: `score_mod`, and block masks."""
