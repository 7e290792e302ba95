import pytest
import torch

from vrepro_backends.ops import tiling


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def tiny_tiles(monkeypatch):
    """Small inputs then cross as many tile borders as large ones do."""
    monkeypatch.setattr(tiling, "_CPU_TILE_BYTES", 16 << 10)
