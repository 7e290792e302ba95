"""Which commits can lend one another their compiled code. Only one commit a night gets a ROCm wheel."""

import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path

from vrepro.builds.trees import BUILD_INPUTS, is_unused, uses_rust
from vrepro.digests import digest
from vrepro.process.tools import git

_MOST_ON_A_SIDE = 100


def content_at(repository: Path, commit: str, paths: Sequence[str], settings: Mapping[str, str]) -> str:
    """Digests the files under `paths`, leaving out any that these variables leave unused."""
    # With a slash, git lists a folder's entries, so that the unused ones can be left out.
    entries = git(repository, "ls-tree", commit, "--", *paths, *(f"{path}/" for path in paths)).splitlines()
    with_rust = uses_rust(settings)
    used = [entry for entry in entries if not is_unused(entry.partition("\t")[2], with_rust=with_rust)]
    return digest([str(with_rust), *used])


def lenders(repository: Path, commit: str, settings: Mapping[str, str]) -> list[str]:
    """The commit, and those before and after it with the same build inputs, nearest first."""
    own = content_at(repository, commit, BUILD_INPUTS, settings)

    def is_same(other: str) -> bool:
        return content_at(repository, other, BUILD_INPUTS, settings) == own

    before = git(repository, "rev-list", "--first-parent", f"--max-count={_MOST_ON_A_SIDE}", commit).split()
    found = list(itertools.takewhile(is_same, before))
    distance = {name: steps for steps, name in enumerate(found)}
    later = ("--all", "--ancestry-path", "--parents", "--topo-order", "--reverse", f"^{commit}")
    for name, parent, *_ in map(str.split, git(repository, "rev-list", *later).splitlines()):
        if distance.get(parent, _MOST_ON_A_SIDE) < _MOST_ON_A_SIDE and is_same(name):
            distance[name] = distance[parent] + 1
    return sorted(distance, key=distance.__getitem__)
