import pytest

from mlx_ops.ops.losses import tiled


@pytest.fixture(params=["one tile", "one row of tiles", "a grid of tiles"])
def tiling(request, monkeypatch):
    if request.param != "one tile":
        monkeypatch.setattr(tiled, "TILE_ROWS", 24 if request.param == "one row of tiles" else 8)
        monkeypatch.setattr(tiled, "TILE_ELEMENTS", tiled.TILE_ROWS * 128)
