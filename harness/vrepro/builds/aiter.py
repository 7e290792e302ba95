"""A revision of AITER in place of the build's own, and the pin by which a vLLM names its AITER."""

import re
from dataclasses import dataclass
from pathlib import Path

from vrepro.builds.cache import Cache
from vrepro.builds.repositories import Source, file_at, find_commit, open_repository, resolve_commit, unpack
from vrepro.builds.requirements import arguments_of
from vrepro.builds.spec import Commit, is_url, parse_spec
from vrepro.builds.trees import BASE_DOCKERFILE
from vrepro.errors import InputError, UntestableError
from vrepro.process.tools import git
from vrepro.redaction import redact

UPSTREAM_AITER = "https://github.com/ROCm/aiter.git"
_PYTHON_SIDE = re.compile(r"aiter/|setup\.py$|csrc/.*\.(py|h|hpp|jinja|json)$|hsa/.*\.(csv|py)$")
PINNED = "pinned"
"""Stands for the revision that the vLLM under test pins."""


@dataclass(frozen=True)
class AiterTree:
    path: Path
    """Goes on the path, before the installed AITER or the described GPU's stand-in."""
    commit: str
    is_pin: bool = False


def parse_aiter(text: str, folder: Path | None = None, *, must_exist: bool = False) -> Commit:
    """`REV` or `REPO@REV`."""
    spec = parse_spec(text if "@" in text else f"{UPSTREAM_AITER}@{text}", folder, must_exist=must_exist)
    if not isinstance(spec, Commit):
        raise InputError(f"'{redact(text)}' names no revision of AITER; write it as REV or REPO@REV")
    return spec


def aiter_option(rev: str | None, repo: str | None) -> str | None:
    """Combines --aiter and --aiter-repo into one spec."""
    return f"{repo}@{rev or PINNED}" if repo else rev


def pin_in(dockerfile: str) -> str | None:
    return arguments_of(dockerfile).get("AITER_BRANCH")


def pin_at(repository: Path, commit: str) -> str | None:
    return pin_in(file_at(repository, commit, BASE_DOCKERFILE))


def pin_of(source: Source | None) -> str | None:
    return (
        pin_at(source.repository, source.commit) if source and source.repository and source.commit else None
    )


def _clone_whole(repository: Path, commit: str, folder: Path) -> None:
    """AITER compiles its kernels when they are first called, from its own sources and its submodules."""
    purpose = f"check out AITER {commit[:9]} with its submodules"
    git(folder, "init", "--quiet")
    git(folder, "fetch", "--quiet", "--depth=1", "--", repository, commit, purpose=purpose)
    git(folder, "checkout", "--quiet", "--detach", commit, purpose=purpose)
    git(folder, "submodule", "--quiet", "update", "--init", "--recursive", "--depth=1", purpose=purpose)


def aiter_tree(spec: Commit, pin: str | None, cache: Cache, *, on_amd: bool) -> AiterTree:
    """`pin` is the revision that the vLLM under test names."""
    rev = pin if spec.rev == PINNED else spec.rev
    if not rev:
        raise UntestableError(
            f"cannot tell which AITER this vLLM pins, since it has no {BASE_DOCKERFILE}; "
            "name a revision with --aiter"
        )
    if not is_url(spec.repo) and not Path(spec.repo).is_dir():
        raise UntestableError(f"this node has no repository {spec.repo}; give --aiter-repo as a URL")
    repository = open_repository(spec.repo, cache, rev)
    commit = resolve_commit(repository, rev, spec.repo)

    def fill(folder: Path) -> None:
        cache.announce(f"unpacking AITER {commit[:9]}")
        if not git(repository, "ls-tree", commit, "aiter/__init__.py"):
            raise UntestableError(
                f"commit {commit[:9]} has no 'aiter' package; is {redact(spec.repo)} AITER?"
            )
        if on_amd:
            _clone_whole(repository, commit, folder)
        else:
            # A dry run also reads its headers and its tables of assembled kernels, but no binary.
            unpack(repository, commit, folder, keep=lambda path: bool(_PYTHON_SIDE.match(path)))

    folder = cache.entry("trees", f"aiter-{'whole' if on_amd else 'python'}-{commit}", fill)
    return AiterTree(folder, commit, is_pin=bool(pin) and find_commit(repository, pin or "") == commit)


def python_needs(aiter: AiterTree) -> list[str]:
    """What AITER's own Python imports besides vLLM's dependencies, for a dry run."""
    setup = aiter.path / "setup.py"
    pins = re.findall(r"flydsl[=>]=[\w.+]+", setup.read_text()) if setup.exists() else []
    return ["pandas<3", "python-dateutil", "pytz", "tzdata", "pybind11", *pins[:1]]
