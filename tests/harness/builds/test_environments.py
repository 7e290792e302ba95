"""A build's environment, from its own requirements and a loopback index of made-up wheels."""

import subprocess

import pytest

from tests.support.index import serve_folder, write_wheel
from tests.support.repositories import commit
from vrepro.builds import environments, prepare_build
from vrepro.builds.cache import Cache
from vrepro.builds.installed import identify
from vrepro.builds.requirements import Requirements
from vrepro.errors import UntestableError
from vrepro.search.bisect.build_range import Revision
from vrepro.search.bisect.priors import changes_what_runs

pytestmark = pytest.mark.slow

PUBLISHED = {"torch": "123", "transformers": "123", "base": "12", "extra": "1", "quark": "1", "msgpack": "1"}
FIRST = {
    "vllm/__init__.py": "",
    "requirements/common.txt": "transformers >= 1  # a comment\nbase\nextra; python_version < '3'\n",
    "requirements/rocm.txt": "--extra-index-url https://a.invalid\n-r common.txt\nquark\nonly-on-gpus\n",
    "requirements/cuda.txt": "-r common.txt\ntorch==1\nflashinfer\n",
    "requirements/test/rocm.txt": "transformers==2 \\\n    --hash=sha256:00\nbase==1\nmsgpack==1\n",
    "docker/Dockerfile.rocm": "RUN uv pip install --python extra -r rocm.txt \\\n  msgpack && echo extra\n",
}


@pytest.fixture
def repo(tmp_path):
    commit(tmp_path / "repo", FIRST)
    return tmp_path / "repo"


@pytest.fixture
def build(tmp_path, monkeypatch, repo):
    for name, versions in PUBLISHED.items():
        for version in versions:
            write_wheel(tmp_path / "index", name, version, {f"{name}.py": f"version = {version}"})
    write_wheel(
        tmp_path / "index", "plugin", "1", {"plugin.py": ""}, "Requires-Dist: extra\nRequires-Dist: torch>2\n"
    )
    pinned = Requirements(tmp_path, (), (), {}, {"torch": "2"})
    monkeypatch.setattr(environments, "pinned_requirements", lambda _: pinned)
    monkeypatch.setenv("VREPRO_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / "uv"))
    with serve_folder(tmp_path / "index") as url, Cache() as cache:
        monkeypatch.setenv("UV_DEFAULT_INDEX", url)

        def build(files=None, patches=(), spec=None, **options):
            return prepare_build(spec or f"{repo}@{commit(repo, files or {})}", patches, cache, **options)

        yield build


def packages(build):
    return identify(build.python).packages


def test_a_build_gets_what_it_asks_for_at_the_versions_that_it_was_tested_with(build):
    expected = {"transformers": "2", "base": "1", "quark": "1", "msgpack": "1", "torch": "2"}
    assert packages(build()) == expected
    assert packages(build({"requirements/cuda.txt": "torch==3\n"})) == expected | {"torch": "3"}


def test_builds_share_an_environment_while_it_meets_their_requirements(build):
    first = build()
    assert build({"requirements/common.txt": "transformers>=2,<9\nbase>=1\n"}).python == first.python
    raised = build({"requirements/common.txt": "transformers\nbase>=2\n"})
    assert (packages(raised)["base"], packages(first)["base"]) == ("2", "1")
    assert packages(build({"requirements/test/rocm.txt": "transformers==3\n"}))["transformers"] == "3"


def test_environments_share_files_but_no_package_that_a_build_does_not_declare(build):
    added = build({"requirements/common.txt": "transformers\nbase\nextra\n"})
    dropped = build({"requirements/common.txt": "transformers\nbase\n"})
    imports = [subprocess.run([one.python, "-c", "import extra"], check=False) for one in (added, dropped)]
    assert [done.returncode for done in imports] == [0, 1]
    torches = [next(one.python.parents[1].rglob("torch.py")) for one in (added, dropped)]
    assert torches[0] != torches[1] and torches[0].samefile(torches[1])
    assert changes_what_runs(Revision("drop", files=("requirements/common.txt",)), compiled=False)


def test_an_edit_or_a_patch_of_the_requirements_counts(build, repo, tmp_path):
    diff = "--- a/requirements/rocm.txt\n+++ b/requirements/rocm.txt\n"
    diff += "@@ -3,2 +3,3 @@\n quark\n+extra\n only-on-gpus\n"
    (tmp_path / "fix.patch").write_text(diff)
    assert "extra" in packages(build(patches=[tmp_path / "fix.patch"]))
    clean = build(spec=str(repo))
    (repo / "requirements/common.txt").write_text("transformers\nextra\n")
    edited = build(spec=str(repo))
    assert "extra" in packages(edited).keys() - packages(clean).keys()
    assert edited.modified and edited.id != clean.id


def test_a_scenarios_packages_go_beside_the_build_and_never_replace_its_torch(build):
    made = build(packages=["plugin", "transformers==3"])
    assert sorted(file.stem for file in made.added[0].glob("*.py")) == ["extra", "plugin", "transformers"]
    assert packages(made)["transformers"] == "2"
    with pytest.raises(UntestableError, match="cannot install nothing-such; check each name"):
        build(packages=["nothing-such"])


def test_a_common_requirement_that_cannot_be_had_is_untestable_and_leaves_nothing(build, tmp_path):
    with pytest.raises(UntestableError, match=r"(?s)requirements/common\.txt.*nothing-such"):
        build({"requirements/common.txt": "nothing-such\n"})
    assert not list(tmp_path.glob("cache/environments/[!.]*"))
