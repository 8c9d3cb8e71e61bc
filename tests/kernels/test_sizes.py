"""Apple's compiler has crashed on large kernels, so none may be far larger than attention's."""

import re
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import pytest

import mlx_ops
from mlx_ops.families import FAMILIES
from mlx_ops.families.recurrent.layers import Sizes, cotangents, scanned, with_gradients
from mlx_ops.runtime import launch
from tests.helpers import pull

pytestmark = pytest.mark.kernels


@pytest.fixture
def operations(backend, emulator, monkeypatch):
    """Gives the operations of each kernel that a function launches, once it is optimized."""
    if backend != "emulator":
        pytest.skip("it counts with the emulator's compiler")
    sources = {}

    def collect(name, source, buffers, outputs, *_):
        sources[name] = source
        return [mx.zeros(*output) for output in outputs]

    def count(source):
        functions = re.findall(r"(?ms)^define .*?^}", emulator._compiler.optimized(source))
        return len(re.findall(r"(?m)^  (?!.*llvm\.lifetime)[%a-z]", max(functions, key=len)))

    def of(function):
        sources.clear(), function()
        with ThreadPoolExecutor(2) as pool:
            return dict(zip(sources, pool.map(count, sources.values()), strict=True))

    monkeypatch.setattr(emulator, "_launch", collect)
    monkeypatch.setattr(launch, "_launchers", launch.Launcher)
    return of


def attention():
    q, ids = mx.zeros((1, 2, 256, 128), mx.bfloat16), mx.zeros(256, mx.int32)
    pull(lambda x: mlx_ops.attention(x, x, x, scale=1.0, softcap=50.0, segments=ids), [q], q)


def widest_recurrences():
    for by_channel in (False, True):
        inputs = Sizes(1, 128, (1, 2), (256, 256), by_channel).inputs(mx.bfloat16)
        both = with_gradients(scanned, segments=mx.zeros((1, 128), mx.int32))
        both(*cotangents(inputs, (2, 5)), *inputs)


def every_family():
    for family in FAMILIES:
        for check in family.checks("metal"):
            check.ours(*check.inputs)


@pytest.mark.parametrize(
    "calls", [widest_recurrences, pytest.param(every_family, marks=pytest.mark.exhaustive)]
)
def test_no_kernel_has_twice_the_operations_of_attention(operations, calls):
    limit, found = 2 * max(operations(attention).values()), operations(calls)
    assert min(limit, max(found.values())) > 5000  # The count is of whole kernels.
    assert {name: count for name, count in found.items() if count > limit} == {}
