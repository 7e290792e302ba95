import pytest

from tests.support.bench import Bench
from tests.support.nights import Nights
from tests.support.small_build import small_known
from vrepro.builds.cache import Cache
from vrepro.importer import Choices
from vrepro.search.triage import builds
from vrepro.search.triage.reading import read_report


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path / "results")


@pytest.fixture
def night(bench, tmp_path):
    return Nights(bench, tmp_path)


@pytest.fixture
def read(tmp_path_factory, tmp_path, monkeypatch):
    """Reads a report against a small build. The releases' trees are folders of `tmp_path`."""
    known = small_known(tmp_path_factory.mktemp("build"))
    monkeypatch.setattr(builds, "list_releases", lambda: [f"0.{minor}.0" for minor in range(35, 23, -1)])
    monkeypatch.setattr(builds, "release_tree", lambda name, cache: tmp_path / name)
    monkeypatch.setattr(builds, "known_of", lambda build, cache: known)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    def read(text, repo=None, model=None, **options):
        return read_report(
            text.encode(), Choices(guesses=True, model=model), builds.Builds(Cache(), repo), **options
        )

    return read
