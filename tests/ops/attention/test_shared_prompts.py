"""Attention over a row in which completions share their prompt."""

import mlx.core as mx
import numpy as np
import pytest

from mlx_ops.ops.attention import shared_prompts
from mlx_ops.ops.attention.attention import in_a_model
from tests.helpers import normal
from tests.ops.attention.checking import check, qkv


def row(*groups):
    """The ids of groups that are each a prompt's length and its completions', and who sees whom."""
    tokens, histories = [], []
    for number, (prompt, *completions) in enumerate(groups):
        shared = [*range(len(tokens), len(tokens) + prompt)]
        for member, length in enumerate([prompt, *completions]):
            history = list(shared) if member else []
            for _ in range(length):
                history.append(len(tokens))
                tokens.append((number, member, len(history) - 1))
                histories.append(list(history))
    return shared_prompts.ids_of(*zip(*tokens, strict=True)), histories


def check_row(backend, window, size=16, **options):
    n = 4 if backend == "gpu" else 1
    ids, histories = row((70 * n, 3, 66 * n, 0, 33 * n), (1, 2), (9, 40 * n, 1))
    mask = np.zeros((length := len(histories), length), bool)
    for query, history in enumerate(histories):
        mask[query, history[-window * n :] if window > 0 else history] = True

    def ours(q, k, v, *, scale, sinks=None, softcap=None, **_):
        size = window * n if window > 0 else -1
        options = {"scale": scale, "sinks": sinks, "softcap": softcap, "window_size": size}
        return in_a_model(q, k, v, mask="causal", segments=ids, shared_prompts=True, **options)

    arrays = qkv(length, length, 2, 1, size, mx.float16, 1)
    check(arrays, attention=ours, mask=mx.array(mask), **options)


@pytest.mark.parametrize("window", [-1, 1, 50, 100])
def test_a_completion_sees_itself_and_its_prompt(backend, window):
    check_row(backend, window, 128 if backend == "gpu" else 16)


@pytest.mark.kernels
@pytest.mark.parametrize("way", ["sliced", "in_regions"])
def test_with_sinks_and_a_cap(backend, request, way):
    request.getfixturevalue(way)
    check_row(backend, 100, sinks=normal((2,)), softcap=2.0)
