import mlx.core as mx
import pytest

from mlx_ops.ops.attention import builtin, kernels, slicing
from mlx_ops.ops.attention import launch_configs as configs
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
    monkeypatch.setattr("mlx_ops.ops.attention.builtin.mlx_attention", recording)
    return lengths


@pytest.fixture
def sliced(monkeypatch):
    """Takes even narrow heads in slices, and the backward pass in the smallest regions."""
    monkeypatch.setattr(configs, "takes_whole_heads", lambda *_: False)
    monkeypatch.setattr(slicing, "MIN_WORKSPACE_BYTES", 0)
    monkeypatch.setattr(slicing, "WORKSPACE_RATIO", 1)


@pytest.fixture
def in_regions(monkeypatch):
    monkeypatch.setattr(configs, "MAX_PRODUCTS", {"metal": 1, "cuda": 1})
    monkeypatch.setattr(configs, "REGION_STEP", 48)


@pytest.fixture
def interior_loop(monkeypatch):
    """Gives the blocks with no hidden score their own loop on every GPU, as they have on Hopper."""
    monkeypatch.setattr(configs, "has_interior_loop", lambda *_: True)
    kernels.tiled.cache_clear()
    yield
    kernels.tiled.cache_clear()
