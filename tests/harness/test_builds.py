import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.command import wait_until
from tests.support.repositories import commit
from vrepro.builds import parse_spec
from vrepro.builds.cache import Cache, prune
from vrepro.builds.patches import Patch, patched_tree
from vrepro.builds.repositories import checkout_source, commit_source
from vrepro.builds.spec import Checkout, Commit, Current, Image, Release
from vrepro.errors import InputError, UntestableError
from vrepro.process.tools import git

FIX = "--- a/vllm/a.py\n+++ b/vllm/a.py\n@@ -1,2 +1,2 @@\n keep = 0\n-value = 1\n+value = 2\n"


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("VREPRO_CACHE", str(tmp_path / "cache"))
    with Cache() as cache:
        yield cache


@pytest.fixture
def repo(tmp_path):
    commit(tmp_path / "repo", {"vllm/__init__.py": "", "vllm/a.py": "keep = 0\nvalue = 1\n"})
    return tmp_path / "repo"


def entries(tmp_path):
    return sorted(path.name for path in tmp_path.glob("cache/*/[!.]*"))


def test_specs(repo):
    assert parse_spec("0.30") == parse_spec("v0.30.0") == Release("0.30.0")
    assert parse_spec("current") == Current()
    assert parse_spec("image:a/b@sha256:c") == Image("a/b@sha256:c")
    assert parse_spec("repo", repo.parent) == Checkout(repo)
    assert parse_spec(f"{repo}@HEAD~1") == Commit(str(repo), "HEAD~1")
    assert parse_spec("git@example.invalid:a/b.git@main") == Commit("git@example.invalid:a/b.git", "main")
    for wrong in ("nightly", "87f1b8ca2", "1234567", f"{repo}@--output=x", ""):
        with pytest.raises(InputError):
            parse_spec(wrong, must_exist=True)


def test_a_commit_is_not_its_work_tree_and_a_checkout_is(repo, cache):
    clean = checkout_source(Checkout(repo), cache)
    (repo / "vllm/a.py").write_text("value = 3\n")
    edited = checkout_source(Checkout(repo), cache)
    committed = commit_source(Commit(str(repo), "HEAD"), cache)
    assert (clean.modified, edited.modified) == (False, True)
    assert "value = 3" in (edited.tree / "vllm/a.py").read_text()
    assert "value = 1" in (clean.tree / "vllm/a.py").read_text() == (committed.tree / "vllm/a.py").read_text()
    assert committed.commit[:9] in (committed.tree / "vllm/_version.py").read_text()


def test_a_branch_of_a_url_is_fetched_anew(repo, cache):
    spec = Commit(repo.as_uri(), "HEAD")
    first = commit_source(spec, cache).commit
    second = commit(repo, {"vllm/a.py": "value = 2\n"})
    assert commit_source(spec, cache).commit == second != first


@pytest.mark.parametrize(
    "saved",
    [
        FIX.encode(),
        FIX.replace("\n", "\r\n").encode("utf-16"),
        FIX.rstrip().encode(),
        FIX.replace("a/vllm", "vllm").replace("b/vllm", "vllm").encode(),
        FIX.replace("a/vllm", "/usr/lib/python3/dist-packages/vllm").encode(),
        f"Fix it\n\n{FIX}--- a/tests/t.py\n+++ b/tests/t.py\n@@ -1 +1 @@\n-a\n+b\n".encode(),
    ],
)
def test_a_patch_changes_only_a_copy(saved, repo, cache, tmp_path):
    (tmp_path / "fix.patch").write_bytes(saved)
    tree = checkout_source(Checkout(repo), cache).tree
    patched = patched_tree(tree, [Patch.read(tmp_path / "fix.patch")], "x", cache)
    assert "value = 2" in (patched / "vllm/a.py").read_text()
    assert "value = 1" in (tree / "vllm/a.py").read_text() == (repo / "vllm/a.py").read_text()


def test_refusals_leave_the_cache_sound(repo, cache, tmp_path):
    tree = commit_source(Commit(str(repo), "HEAD"), cache).tree
    before = entries(tmp_path)
    with pytest.raises(UntestableError, match="no revision 'nope'"):
        commit_source(Commit(str(repo), "nope"), cache)
    (tmp_path / "fix.patch").write_text(FIX.replace("value = 1", "value = 9"))
    with pytest.raises(UntestableError, match=r"fix\.patch does not apply"):
        patched_tree(tree, [Patch.read(tmp_path / "fix.patch")], "x", cache)
    assert entries(tmp_path) == before


@pytest.mark.parametrize("text", ["just words", FIX.replace("vllm/", "docs/")])
def test_a_patch_that_would_change_nothing_is_refused(text, tmp_path):
    (tmp_path / "fix.patch").write_text(text)
    with pytest.raises(InputError):
        Patch.read(tmp_path / "fix.patch")


def test_an_entry_is_made_once_under_concurrent_use(cache):
    made = []

    def use(_):
        with Cache() as own:
            return own.entry("trees", "key", lambda folder: (made.append(folder), time.sleep(0.05)))

    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(use, range(4)))) == len(made) == 1


def test_an_entry_whose_maker_was_killed_is_made_again(cache, tmp_path):
    code = "import time; from vrepro.builds.cache import Cache\n"
    code += "Cache().entry('trees', 'key', lambda folder: ((folder / 'half').touch(), time.sleep(60)))"
    with subprocess.Popen([sys.executable, "-c", code]) as maker:
        wait_until(lambda: list(tmp_path.glob("cache/trees/*/half")), 30)
        maker.kill()
    entry = cache.entry("trees", "key", lambda folder: (folder / "whole").touch())
    assert [file.name for file in entry.iterdir()] == ["whole"]


def test_pruning_spares_the_recent_and_those_in_use(cache, tmp_path):
    with Cache() as earlier:
        earlier.entry("trees", "recent")
        os.utime(earlier.entry("trees", "old"), (0, 0))
    os.utime(cache.entry("trees", "in-use"), (0, 0))
    list(prune(14))
    assert entries(tmp_path) == ["in-use", "recent"]
    list(prune(0))
    assert entries(tmp_path) == ["in-use"]


def test_a_shallow_clone_leaves_no_version_for_a_full_one(repo, cache, tmp_path):
    git(repo, "tag", "v0.3.0")
    head = commit(repo, {"vllm/a.py": "value = 2\n"})
    git(tmp_path, "clone", "--quiet", "--depth=1", repo.as_uri(), "shallow")
    for clone, version in ((tmp_path / "shallow", "0.0.0.dev0"), (repo, "0.3.1.dev1")):
        assert commit_source(Commit(str(clone), head), cache).version.startswith(version)
        assert checkout_source(Checkout(clone), cache).version.startswith(version)


def test_symbolic_links_lead_where_they_do_in_a_checkout(repo, cache, tmp_path):
    commit(repo, {"tools/shared.py": "shared = 1\n", "vllm/real/b.py": "b = 1\n"})
    links = {"near.py": "a.py", "far.py": "../tools/shared.py", "alias": "real", "real/up.py": "../near.py"}
    for name, target in (links | {"dangling.py": "nothing.py", "real/loop": "."}).items():
        (repo / "vllm" / name).symlink_to(target)
    commit(repo, {})
    (tmp_path / "fix.patch").write_text(FIX)
    for source in (commit_source(Commit(str(repo), "HEAD"), cache), checkout_source(Checkout(repo), cache)):
        for tree in (
            source.tree,
            patched_tree(source.tree, [Patch.read(tmp_path / "fix.patch")], "x", cache),
        ):
            assert not (tree / "vllm/dangling.py").exists()
            for name in ("far.py", "alias/b.py"):
                assert (tree / "vllm" / name).read_text() == (repo / "vllm" / name).read_text()
        assert "value = 1" in (source.tree / "vllm/alias/up.py").read_text()


def test_the_cache_keeps_to_its_limit_by_evicting_what_was_used_longest_ago(tmp_path, monkeypatch):
    monkeypatch.setenv("VREPRO_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("VREPRO_CACHE_LIMIT", "4.5MB")

    def make(cache, name):
        return cache.entry("trees", name, lambda folder: (folder / "data").write_bytes(b"x" * 1_000_000))

    with Cache() as running:
        os.utime(make(running, "in-use"), (0, 0))
        for age, name in enumerate(["a", "b", "c"], 1):
            with Cache() as cache:
                os.utime(last := make(cache, name), (age, age))
        with Cache() as cache:  # A file that two entries share counts once.
            cache.entry("trees", "linked", lambda folder: os.link(last / "data", folder / "data"))
        assert entries(tmp_path) == ["a", "b", "c", "in-use", "linked"]
        with Cache() as cache:
            make(cache, "d")
        assert entries(tmp_path) == ["c", "d", "in-use", "linked"]


@pytest.mark.parametrize("limit", ["60", "plenty", "-1GB"])
def test_a_limit_that_is_no_size_is_refused(limit, monkeypatch):
    monkeypatch.setenv("VREPRO_CACHE_LIMIT", limit)
    with pytest.raises(UntestableError, match="write it as 60GB"):
        Cache()
