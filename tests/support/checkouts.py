"""A git repository of the pinned release, to edit as a user would."""

import shutil

from tests.support.repositories import commit
from vrepro.builds.cache import Cache
from vrepro.builds.releases import release_tree
from vrepro.builds.sources import release_sources
from vrepro.builds.spec import PINNED_RELEASE
from vrepro.process.tools import git


def pinned_checkout(folder):
    with Cache() as cache:
        left_out = shutil.ignore_patterns("__pycache__", "_version.py")
        shutil.copytree(release_tree(PINNED_RELEASE, cache) / "vllm", folder / "vllm", ignore=left_out)
        for name in ("csrc", "docker", "recipes", "requirements"):
            shutil.copytree(release_sources(PINNED_RELEASE, cache) / name, folder / name)
    commit(folder, {})
    git(folder, "branch", "-M", "main")
    git(folder, "tag", f"v{PINNED_RELEASE}")
    return folder


def edit(root, file, old, new):
    """The first `old` in the file becomes `new`. Returns the number of its line."""
    before, found, after = (root / file).read_text().partition(old)
    assert found, f"{file} has no {old!r}"
    (root / file).write_text(before + new + after)
    return before.count("\n") + 1
