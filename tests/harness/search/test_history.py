import json
import os

import pytest

from tests.support.repositories import commit
from vrepro.builds.cache import Cache
from vrepro.builds.patches import Patch, apply_patches
from vrepro.builds.spec import Release
from vrepro.errors import InputError
from vrepro.process.tools import git
from vrepro.search.bisect import history
from vrepro.search.bisect.history import range_between, release_range
from vrepro.search.bisect.patching import reverting_patch
from vrepro.search.bisect.priors import changes_what_runs
from vrepro.search.bisect.result import CommitRecord

RELEASES = ["0.10.0", "0.9.1", "0.9.0.1", "0.9.0", "0.8.5"]


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """root - one - docs - empty - merge - again, where merge brings in a branch from one."""
    repo = tmp_path_factory.mktemp("repo")
    made = {"repo": repo, "root": commit(repo, {"vllm/a.py": "a = 0\n"})}
    git(repo, "tag", "v0.1.0")
    made["one"] = commit(repo, {"vllm/a.py": "a = 1\n"}, "Set a (#12)")
    made["side"] = commit(repo, {"vllm/b c.py": "b = 1\n", "csrc/b.cu": ""})
    git(repo, "reset", "--quiet", "--hard", made["one"])
    made["docs"] = commit(repo, {"docs/a.md": "words"})
    made["empty"] = commit(repo, {})
    git(repo, "-c", "user.name=a", "-c", "user.email=a@example.invalid", "merge", "--no-commit", made["side"])
    made["merge"] = commit(repo, {}, "Merge pull request #34 from someone/side")
    made["again"] = commit(repo, {"vllm/a.py": "a = 2\n"})
    return made


def line_of(made, good, bad, find="culprit"):
    return range_between(made.get(good, good), made.get(bad, bad), str(made["repo"]), find, Cache())


def test_releases_are_ordered_as_versions():
    line = release_range(Release("0.9.0"), Release("0.10.0"), "culprit", RELEASES)
    assert line.builds == ("0.9.0", "0.9.0.1", "0.9.1", "0.10.0")
    with pytest.raises(InputError, match="--find fix"):
        release_range(Release("0.10.0"), Release("0.9.0"), "culprit", RELEASES)
    with pytest.raises(InputError, match=r"--bad: vLLM has no release 0\.9\.2"):
        release_range(Release("0.9.0"), Release("0.9.2"), "culprit", RELEASES)


def test_a_merge_is_one_change_and_the_inert_are_left_out(made):
    line = line_of(made, "0.1.0", "merge")
    assert [change.name for change in line.changes] == [
        made[name] for name in ("one", "docs", "empty", "merge")
    ]
    assert line.changes[-1].files == ("csrc/b.cu", "vllm/b c.py") and line.changes[-1].native
    assert [CommitRecord.of(change).pull_request for change in line.changes] == [12, None, None, 34]
    for whole, order in ((line, 1), (line.towards_fix(), -1)):
        kept = whole.keeping(lambda change: changes_what_runs(change, compiled=False))
        assert kept.builds[::order] == (made["root"], made["one"], made["merge"])


def test_an_end_on_another_branch_gives_way_to_the_fork(made):
    line = line_of(made, "side", "empty")
    assert line.builds[0] == made["one"] and "fork" in line.notes[0]


def test_commits_without_a_repository_are_upstreams(made, monkeypatch, tmp_path):
    monkeypatch.setenv("VREPRO_CACHE", str(tmp_path))
    monkeypatch.setattr(history, "UPSTREAM", made["repo"].as_uri())
    with Cache() as cache:
        line = range_between("0.1.0", made["one"][:9], None, "culprit", cache)
    assert line.clone.is_relative_to(tmp_path) and line.builds == (made["root"], made["one"])


@pytest.mark.parametrize(
    ("good", "bad", "find", "words"),
    [
        ("again", "one", "culprit", "swap them"),
        ("one", "again", "fix", "swap them"),
        ("HEAD", "again", "culprit", "the same commit"),
        ("one", "--all", "culprit", "no revision '--all'"),
    ],
)
def test_bad_ends_are_refused(made, good, bad, find, words):
    with pytest.raises(InputError, match=words):
        line_of(made, good, bad, find)


def test_a_revert_is_offered_only_where_it_applies(made):
    one = line_of(made, "root", "one").changes[0]
    assert b"-a = 1\n+a = 0\n" in reverting_patch(made["repo"], one, made["merge"])
    assert reverting_patch(made["repo"], one, made["again"]) is None


@pytest.mark.parametrize("name", [os.fsdecode(b"vllm/caf\xe9.py"), "vllm/café.py", "vllm/b c.py"])
def test_a_culprit_with_an_odd_file_name_is_recorded_and_reverted(name, tmp_path):
    good, bad = (commit(tmp_path / "repo", {name: text}) for text in ("a = 0\n", "a = 1\n"))
    [change] = range_between(good, bad, str(tmp_path / "repo"), "culprit", Cache()).changes
    assert json.loads(CommitRecord.of(change).model_dump_json())["files"][0].startswith(name[:7])
    (tmp_path / "revert.patch").write_bytes(reverting_patch(tmp_path / "repo", change, bad))
    patch = Patch.read(tmp_path / "revert.patch")
    apply_patches(tmp_path / "repo", [patch], "x", Cache())
    assert patch.paths == (name,) and (tmp_path / "repo" / name).read_text() == "a = 0\n"
