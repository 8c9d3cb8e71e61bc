import pytest

from mlx_ops.ops.attention import builtin


@pytest.fixture
def own_kernels(monkeypatch):
    """Hands no call to MLX's fused attention."""
    monkeypatch.setattr(builtin, "forward", lambda *_: [])
