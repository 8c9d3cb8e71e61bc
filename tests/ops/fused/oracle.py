"""Compares a fused function with the plain one in float64."""

import mlx.core as mx
import numpy as np

from mlx_ops import fuse
from mlx_ops.measure.accuracy import exact
from mlx_ops.runtime.dtypes import is_float
from tests.helpers import TOLERANCE, assert_close, normal


def _listed(results):
    return [*results] if isinstance(results, tuple | list) else [results]


def _both_passes(function, arrays, cotangents):
    """The results, and the gradients of the float inputs."""
    floats, results = [k for k, x in enumerate(arrays) if is_float(x.dtype)], []

    def of_floats(*some):
        given = dict(enumerate(arrays)) | dict(zip(floats, some, strict=True))
        results.extend(_listed(function(*given.values())))
        return [y for y in results if is_float(y.dtype)]

    cotangents = [g for g in cotangents if is_float(g.dtype)]
    gradients = mx.vjp(of_floats, [arrays[k] for k in floats], cotangents)[1]
    return results + gradients


def assert_fuses(function, *arrays, tolerance=2e-5):
    """Checks the results and the gradients, and returns them."""
    plain = _listed(function(*arrays))
    cotangents = [normal(y.shape, y.dtype, 1, seed=9 + k) for k, y in enumerate(plain)]
    mx.eval(found := _both_passes(fuse(function), arrays, cotangents))
    dtypes = [x.dtype for x in plain] + [x.dtype for x in arrays if is_float(x.dtype)]
    assert [x.dtype for x in found] == dtypes
    with mx.stream(mx.cpu):
        wide = (
            [x.astype(mx.float64) if is_float(x.dtype) else x for x in each]
            for each in (arrays, cotangents)
        )
        for got, want in zip(found, _both_passes(function, *wide), strict=True):
            if is_float(got.dtype):
                typical = np.sqrt(np.mean(exact(want) ** 2))
                assert_close(got, want, TOLERANCE[got.dtype], tolerance * typical)
            else:
                assert got.tolist() == want.tolist()
    return found
