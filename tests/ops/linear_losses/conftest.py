import pytest

from mlx_ops.ops.linear_losses import launch_configs as tiles


@pytest.fixture(params=["one tile", "one row of tiles", "a grid of tiles"])
def tiling(request, monkeypatch):
    if request.param != "one tile":
        monkeypatch.setattr(tiles, "TILE_ROWS", 24 if request.param == "one row of tiles" else 8)
        monkeypatch.setattr(tiles, "TILE_ELEMENTS", tiles.TILE_ROWS * 128)
