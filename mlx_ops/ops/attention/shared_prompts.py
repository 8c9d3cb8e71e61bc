"""Causal attention over a row that holds each prompt once, followed by all its completions.

A token's id has its prompt's number in bits 48 and up, and its position in the low 32 bits. Between
them is its completion's number, which counts from 1 and is 0 in the prompt. A query sees its own
completion and its prompt. `kernels/attention/segments.h` reads the same ids.
"""

from typing import Any

import mlx.core as mx
import numpy as np

# Each prompt may take a second number for its padding.
MAX_PROMPTS, MAX_COMPLETIONS = (1 << 14) - 1, (1 << 16) - 1


def ids_of(prompts: Any, completions: Any, positions: Any) -> mx.array:
    """The ids of a row, `(1, T)`, from those three numbers for each token."""
    wide = [np.asarray(each, np.int64) for each in (prompts, completions, positions)]
    return mx.array(wide[0] << 48 | wide[1] << 32 | wide[2])[None]


def with_padding(ids: mx.array, padding: mx.array) -> tuple[mx.array, mx.array, mx.array]:
    """The ids, the positions and which places hold tokens, if prompts start with some padding.

    The `padding[n]` places of prompt n become a prompt of their own.
    """
    numbers, positions = ids >> 48, ids - (ids >> 32 << 32)
    is_token = positions >= padding[numbers]
    shift = padding[numbers] * is_token
    return ids + ((numbers + is_token) << 48) - shift, positions - shift, is_token


def sees(queries: mx.array, keys: mx.array, lookback: int) -> mx.array:
    """Whether queries with these ids see earlier keys with those, so many positions back."""
    own, other = queries >> 32, keys >> 32
    near = queries - (own << 32) - lookback <= keys - (other << 32)
    return ((other == own) | (other == own >> 16 << 16)) & near
