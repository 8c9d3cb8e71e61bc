"""Inputs and comparisons for all tests."""

import subprocess
import sys
import zlib
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest

from mlx_ops.measure.accuracy import exact

FLOATS = (mx.float32, mx.bfloat16, mx.float16)
HALVES = FLOATS[1:]
INTEGERS = (mx.int8, mx.int16, mx.int32, mx.int64, mx.uint8, mx.uint16, mx.uint32, mx.uint64)

# Relative to each element. The half types are allowed one rounding.
TOLERANCE = {
    mx.float32: 1e-5,
    mx.bfloat16: 2**-8 + 1e-5,
    mx.float16: 2**-11 + 1e-5,
    mx.float64: 1e-12,
}
# Denormals may be flushed, but for float16's, which are normal numbers in float32.
_UNDERFLOW = {mx.float16: 2.0**-24, mx.float32: 2.0**-125, mx.bfloat16: 2.0**-125, mx.float64: 0}


def normal(shape, dtype=mx.float32, std=3.0, seed=0):
    rng = np.random.default_rng([seed, zlib.crc32(repr(shape).encode())])
    return mx.array(rng.normal(0, std, shape).astype(np.float32)).astype(dtype)


def coins(shape, keep=0.7, seed=0):
    return mx.array(np.random.default_rng(seed).random(shape) < keep)


def assert_close(got, want, rtol=None, atol=0):
    """`got` has the shape and special values of `want`, and each other element is near its own.

    Where terms cancel, `atol` allows for their rounding. It may have a value for each element.
    """
    want = exact(want) if isinstance(want, mx.array) else np.asarray(want, np.float64)
    assert got.shape == want.shape
    have = exact(got)
    with np.errstate(invalid="ignore"):
        limit = (rtol or TOLERANCE[got.dtype]) * np.abs(want) + atol + _UNDERFLOW[got.dtype]
        same = (have == want) | (np.isnan(have) & np.isnan(want))
        wrong = ~np.where(np.isfinite(want), np.abs(have - want) <= limit, same)
    assert not wrong.any(), (
        f"{wrong.sum()} of {wrong.size} are wrong, first at {np.argwhere(wrong)[0]}:\n"
        f"got {have[wrong][:5]}, want {want[wrong][:5]} within {np.asarray(limit)[wrong][:5]}"
    )


def assert_sums_close(got, want, tolerance=1e-5):
    """For sums of many terms of either sign, whose size shows in the other sums of their row."""
    want = exact(want) if isinstance(want, mx.array) else np.asarray(want, np.float64)
    typical = np.sqrt(np.mean(want**2, -1, keepdims=True)) if want.ndim and want.size else 0
    assert_close(got, want, tolerance, tolerance * typical)


def assert_unbiased(got, want, tolerance):
    """Rounding errors have either sign, so they do not add up to a wrong factor on the whole array.

    This sees a fault that is far smaller than the allowance for one element. A small array has too
    few errors to cancel, and passes.
    """
    if want.size >= 100:
        assert abs(np.vdot(exact(got) - want, want)) <= tolerance * np.vdot(want, want), "biased"


def pull(function, primals, cotangent):
    """The result of a function of one output, and its gradients."""
    (result,), gradients = mx.vjp(function, list(primals), [cotangent])
    return result, *gradients


def on_two_ranks(command, port, environment=None):
    """Run a command twice over MLX's ring back end, on this machine."""
    launcher = [sys.executable, "-c", "from mlx._distributed_utils.launch import main; main()"]
    flags = ["--backend", "ring", "--hosts", "127.0.0.1", "-n", 2, "--starting-port", port]
    whole = [*launcher, *flags, "--cwd", Path(__file__).parents[1], "--", *command]
    return subprocess.run(
        list(map(str, whole)),
        env=environment,
        capture_output=True,
        text=True,
        timeout=300,
        check=True,
    )


def differences(function, arrays, step=1e-6):
    """The gradients of a scalar NumPy function by central differences, in float64."""
    arrays = [exact(a) if isinstance(a, mx.array) else np.array(a) for a in arrays]
    gradients = [np.zeros(a.shape) for a in arrays]
    for array, gradient in zip(arrays, gradients, strict=True):
        for index in np.ndindex(array.shape):
            kept = array[index]
            array[index] = kept + step
            above = function(*arrays)
            array[index] = kept - step
            gradient[index] = (above - function(*arrays)) / (2 * step)
            array[index] = kept
    return gradients


def slow(*values):
    """A test's parameters that the emulator runs only with --exhaustive."""
    return pytest.param(*values, marks=pytest.mark.slow)
