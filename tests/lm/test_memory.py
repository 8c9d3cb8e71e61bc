"""The loops of a trainer and of a server leave nothing behind."""

import gc

import pytest

pytest.importorskip("mlx_lm")

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.generate import BatchGenerator

from mlx_ops import lm
from tests.lm.architectures import tiny, tokens

SEGMENTS = mx.arange(24) // 7


def serve(model):
    generator = BatchGenerator(model, max_tokens=2)
    generator.insert([list(range(3, 20)), list(range(5, 15))])
    while generator.next_generated():
        pass
    generator.close()


LOOPS = {
    "training": lambda m: nn.value_and_grad(m, lm.loss)(m, tokens(1, 24), [[0, 24]]),
    "packed": lambda m: nn.value_and_grad(m, lm.loss)(m, tokens(1, 24), [[0, 24]], SEGMENTS),
    "logprobs": lambda m: lm.logprobs(m, tokens(1, 24), segments=SEGMENTS),
    "serving": serve,
}


@pytest.mark.lazy
@pytest.mark.parametrize("loop", LOOPS)
def test_memory_is_flat(backend, request, loop):
    def held_after(steps):
        for _ in range(steps):
            mx.eval(LOOPS[loop](model))
        mx.synchronize(), gc.collect()
        return mx.get_active_memory(), len(gc.get_objects())

    lm.patch(model := tiny("qwen2"))  # Its embeddings are tied.
    steps = request.config.getoption("steps")
    (memory, objects), later = held_after(10), held_after(steps)
    assert later[0] <= memory + 1024
    assert later[1] < objects + steps
