"""Build specs: how a user names a vLLM."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from packaging.version import InvalidVersion, Version

from vrepro.errors import InputError

PINNED_RELEASE = "0.36.0"
UPSTREAM = "https://github.com/vllm-project/vllm.git"
_FORMS = f"a build is a release ({PINNED_RELEASE}), 'current', a checkout's path, REPO@REV or image:NAME"


@dataclass(frozen=True)
class Release:
    version: str

    def __str__(self) -> str:
        return self.version


@dataclass(frozen=True)
class Current:
    def __str__(self) -> str:
        return "current"


@dataclass(frozen=True)
class Checkout:
    path: Path

    def __str__(self) -> str:
        return str(self.path)


@dataclass(frozen=True)
class Commit:
    repo: str
    rev: str

    def __str__(self) -> str:
        return f"{self.repo}@{self.rev}"


@dataclass(frozen=True)
class Image:
    name: str

    def __str__(self) -> str:
        return f"image:{self.name}"


BuildSpec = Release | Current | Checkout | Commit | Image


def is_url(repo: str) -> bool:
    return bool(re.match(r"(https?|ssh|git|file)://|\w[\w.-]*@[\w.-]+:", repo))


def parse_release(text: str) -> Release | None:
    try:
        version = Version(text)
    except InvalidVersion:
        return None
    if len(version.release) == 2 and str(version) == version.base_version:
        return Release(f"{version}.0")
    return Release(str(version)) if len(version.release) > 2 else None


def _absolute(text: str, folder: Path) -> Path:
    return Path(os.path.realpath(folder / os.path.expanduser(text)))  # noqa: PTH111 - never raises


def parse_spec(text: str, folder: Path | None = None, *, must_exist: bool = False) -> BuildSpec:
    """Relative paths start at `folder`. They need not exist here if they are meant for another node."""
    folder = folder or Path.cwd()
    if text == "current":
        return Current()
    if text.startswith("image:") and text != "image:" and not text.startswith("image:-"):
        return Image(text.removeprefix("image:"))
    if release := parse_release(text):
        return release
    path = _absolute(text, folder)
    if text and os.path.isdir(path):  # noqa: PTH112 - never raises
        return Checkout(path)
    repo, _, rev = text.rpartition("@")
    if repo and rev and not rev.startswith("-") and ":" not in rev:
        if is_url(repo):
            return Commit(repo, rev)
        path = _absolute(repo, folder)
        if os.path.isdir(path) or not must_exist:  # noqa: PTH112
            return Commit(str(path), rev)
        raise InputError(f"there is no repository '{repo}'; give its path or URL, as in ../vllm@{rev}")
    if text.startswith("/") and not must_exist:
        return Checkout(path)
    if re.fullmatch(r"[0-9a-f]{7,40}", text):
        raise InputError(f"'{text}' looks like a commit; say of which repository, as in ../vllm@{text}")
    raise InputError(f"there is no build '{text}'; {_FORMS}")
