"""Stand-ins for what MLX 0.32.5 does on a Mac with 16 GB. Its own routes are those before the M5.

The rules are those of `ScaledDotProductAttention::use_fallback` in its Metal library.
"""

import io
import math
import re
from functools import partial, wraps

import mlx.core as mx

from mlx_ops.runtime import backends, device, launch
from tests.helpers import FLOATS, HALVES

FUSED, UNFUSED, FAILS = "MLX's fused kernel", "MLX's unfused path", "an error in mx.eval"


def _has_kernel(q, k, v, mask, window, logsumexp):
    (_, heads, queries, size), keys, sizes = q.shape, k.shape[2], (q.shape[3], v.shape[3])
    group, mask_array = heads // k.shape[1], isinstance(mask, mx.array)
    if logsumexp and (window > 0 or mask_array):
        return False
    if queries > 8:
        equal = sizes[1] == size and size in (64, 72, 80, 96, 128, 192, 256)
        aligned = window > 0 or isinstance(mask, str)
        return (equal or sizes == (96, 64)) and not (aligned and queries > keys)
    equal = sizes[1] == size and size in (64, 96, 128, 192, 256, 512)
    if size == 512 and (queries, group, mask_array, keys >= 1024) != (1, 8, False, True):
        return False
    fits = queries <= keys and queries * group <= 32
    return fits and (equal or sizes in ((96, 64), (192, 128)))


def _prefers_unfused(q, k, v, mask):
    queries, size = q.shape[2:]
    if queries <= 8:
        return (size, v.shape[3]) == (192, 192)
    long_causal = isinstance(mask, str) and q.itemsize == 2 and queries == k.shape[2] >= 2048
    return size == 192 or (size == 256 and not long_causal)


def summing_in_float32(product):
    """One of MLX's products as on Metal. On a CPU it refuses half types, or sums in them."""

    def widened(x):
        return x.astype(mx.float32) if isinstance(x, mx.array) and x.dtype in HALVES else x

    def call(x, w, *args, **options):
        result = product(
            *map(widened, (x, w, *args)), **{k: widened(v) for k, v in options.items()}
        )
        floats = [a for a in (x, w, *args, *options.values()) if isinstance(a, mx.array)]
        return result.astype(mx.result_type(*(a for a in floats if a.dtype in FLOATS)))

    return call


class Mac:
    """Takes the place of MLX's attention, and says which kernels an evaluation would launch."""

    def __init__(self, monkeypatch):
        self._monkeypatch, self._on_cpu = monkeypatch, mx.fast.scaled_dot_product_attention
        self._gradients, self._markers = 0, []
        monkeypatch.setattr(mx.fast, "scaled_dot_product_attention", self._attention)
        monkeypatch.setattr("mlx_ops.ops.attention.builtin.mlx_attention", self._attention)
        self.is_m5 = False
        monkeypatch.setattr(device, "has_neural_accelerators", lambda: self.is_m5)
        monkeypatch.setattr(device, "gpu_memory", lambda: 11 << 30)
        monkeypatch.setattr(mx, "vjp", self._differentiating(mx.vjp))
        for name in ("grad", "value_and_grad"):
            monkeypatch.setattr(mx, name, partial(self._transform, getattr(mx, name)))

    def _differentiating(self, function):
        @wraps(function)
        def counted(*args, **options):
            self._gradients += 1
            try:
                return function(*args, **options)
            finally:
                self._gradients -= 1

        return counted

    def _transform(self, transform, *args, **options):
        return self._differentiating(transform(*args, **options))

    def _marked(self, name, arrays, inputs=None):
        """`arrays`, by which `launches` can tell that the kernel `name` is needed."""
        inputs, marker = inputs or {}, mx.array(0)
        self._markers.append((marker, name, {key: each.size for key, each in inputs.items()}))
        return mx.depends(list(arrays), [marker, *inputs.values()])

    def _attention(self, q, k, v, *, window_size=-1, force_fused=False, **options):
        mask, sinks = options.get("mask"), options.get("sinks")
        logsumexp = self._gradients > 0 and sinks is None
        route = FUSED if _has_kernel(q, k, v, mask, window_size, logsumexp) else UNFUSED
        if force_fused and route == UNFUSED:
            raise ValueError("[scaled_dot_product_attention] no fused kernel is available")
        if route == FUSED and logsumexp and q.shape[2] <= 8:
            route = FAILS
        elif not force_fused and not logsumexp and _prefers_unfused(q, k, v, mask):
            route = UNFUSED

        def values(*arrays):
            wide = [array.astype(mx.float32) for array in arrays]
            output = self._on_cpu(*wide, window_size=window_size, **options)
            if route == FUSED and q.shape[2] <= 8 and isinstance(mask, mx.array):
                output = self._skipping_hidden_keys(*wide, **options)
            return (output * (math.nan if route == FAILS else 1)).astype(q.dtype)

        def backward(arrays, cotangent, _):
            name = route if logsumexp else UNFUSED
            gradients = mx.vjp(values, list(arrays), [cotangent])[1]
            return tuple(self._marked(f"{name}, backward", gradients))

        call = mx.custom_function(lambda *arrays: self._marked(route, [values(*arrays)])[0])
        call.vjp(backward)
        return call(q, k, v)

    def _skipping_hidden_keys(self, q, k, v, *, mask, **options):
        """The kernel for few queries reads no hidden key, and gives zeros if all are hidden."""
        mask = mx.broadcast_to(mask, (*q.shape[:3], k.shape[2]))
        shown, rows = mask if mask.dtype == mx.bool_ else mask > -math.inf, []
        k, v = (mx.repeat(x, q.shape[1] // k.shape[1], 1) for x in (k, v))
        for i in range(q.shape[2]):
            own = [mx.where(shown[:, :, i, :, None], x, 0) for x in (k, v)]
            rows.append(
                self._on_cpu(q[:, :, i : i + 1], *own, mask=mask[:, :, i : i + 1], **options)
            )
        return mx.where(shown.any(-1, keepdims=True), mx.concatenate(rows, 2), 0)

    def without_running_kernels(self):
        """Makes the backend Metal. Our kernels then give zeros, so any size will do."""

        def call(launcher, shapes, grid, settings, *arrays):
            zeros = [*map(mx.zeros, shapes, launcher.dtypes)]
            return self._marked(
                launcher.kernel.name, zeros, dict(zip(launcher.inputs, arrays, strict=True))
            )

        self._monkeypatch.setattr(launch, "_build", lambda *_: None)
        self._monkeypatch.setattr(launch, "_launchers", launch.Launcher)
        self._monkeypatch.setattr(launch.Launcher, "bound", lambda *bound: partial(call, *bound))
        self._monkeypatch.setattr(backends, "_device_backend", lambda device: "metal")
        self._monkeypatch.setattr(backends, "state", backends.ThreadState())

    def launches_and_sizes(self, arrays):
        """The kernels that evaluating these arrays would launch, and the sizes of their inputs."""
        text, named = io.StringIO(), {f"m{i}": each[0] for i, each in enumerate(self._markers)}
        mx.export_to_dot(text, *arrays, **named)
        needed = {int(i) for i in re.findall(r'"m(\d+)" ->', text.getvalue())}
        return [self._markers[i][1:] for i in sorted(needed)]

    def launches(self, arrays):
        return [name for name, _ in self.launches_and_sizes(arrays)]
