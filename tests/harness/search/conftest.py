import pytest

from tests.support.bench import Bench
from tests.support.nights import Nights


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path / "results")


@pytest.fixture
def night(bench, tmp_path):
    return Nights(bench, tmp_path)
