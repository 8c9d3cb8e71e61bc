import mlx.core as mx
import pytest

from mlx_ops.ops.attention import builtin
from tests.metal import Mac


@pytest.fixture
def own_kernels(monkeypatch):
    """Hands no call to MLX's fused attention."""
    monkeypatch.setattr(builtin, "forward", lambda *_: [])


@pytest.fixture
def handed_over(backend, monkeypatch):
    """The lengths of the calls that MLX's attention accepts. In the emulator, it is a Mac's."""
    if backend == "emulator":
        Mac(monkeypatch)
    lengths, attention = [], mx.fast.scaled_dot_product_attention

    def recording(q, k, v, **options):
        output = attention(q, k, v, **options)
        lengths.append(q.shape[2])
        return output

    monkeypatch.setattr(mx.fast, "scaled_dot_product_attention", recording)
    return lengths
