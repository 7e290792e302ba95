"""Patch files, applied to a copy of a tree."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from vrepro.builds.cache import Cache
from vrepro.builds.trees import ENVIRONMENT_INPUTS, changes_native_code, copy_files
from vrepro.digests import digest
from vrepro.errors import InputError, UntestableError
from vrepro.paths import files_under
from vrepro.process.tools import ToolError, git
from vrepro.text import read_text

MAX_MEGABYTES = 10
# Git quotes a name with unusual bytes, and puts a tab after one with spaces.
_NAME = r'(".*"|[^\t\n]+(?=\t)|\S+)'
_FILE_HEADER = re.compile(rf"^--- {_NAME}.*\n\+\+\+ {_NAME}.*\n(?=@@)", re.MULTILINE)
# Whatever stands before the package: `a/`, nothing, or the way to someone's site-packages.
_BEFORE_PACKAGE = re.compile(r"^(?:[ab]/|(?:\S*/)?(?:site|dist)-packages/|\./)")


def _in_repository(path: str) -> str:
    return _BEFORE_PACKAGE.sub("", path, count=1).removesuffix(".orig")


def _git_style_name(side: str, name: str) -> str:
    if name == "/dev/null":
        return name
    if name.startswith('"'):
        return f'"{side}{_in_repository(name[1:-1])}"'
    return side + _in_repository(name) + ("\t" if " " in name else "")


def _git_style_header(match: re.Match[str]) -> str:
    return f"--- {_git_style_name('a/', match[1])}\n+++ {_git_style_name('b/', match[2])}\n"


def _unquoted(name: str) -> str:
    if not name.startswith('"'):
        return name
    return os.fsdecode(name[1:-1].encode().decode("unicode_escape", "replace").encode("latin-1", "replace"))


@dataclass(frozen=True)
class Patch:
    name: str
    text: str
    paths: tuple[str, ...]

    @classmethod
    def read(cls, path: Path) -> Self:
        text = _FILE_HEADER.sub(_git_style_header, read_text(path, MAX_MEGABYTES).removesuffix("\n") + "\n")
        headers = _FILE_HEADER.findall(text)
        names = (side for header in headers for side in header if side != "/dev/null")
        paths = tuple(dict.fromkeys(_unquoted(name)[2:] for name in names))
        if not paths:
            raise InputError(f"{path}: not a unified diff; make one with `git diff > fix.patch`")
        if not any(
            changed.startswith("vllm/") or changes_native_code(changed) or changed in ENVIRONMENT_INPUTS
            for changed in paths
        ):
            raise InputError(
                f"{path}: it changes nothing under vllm/ (only {', '.join(paths[:3])}), so it would change "
                "nothing that runs; make it from the top of the repository"
            )
        return cls(path.name, text, paths)

    @property
    def native_paths(self) -> list[str]:
        return [path for path in self.paths if changes_native_code(path)]


def refuse_native(patches: list[Patch]) -> None:
    """For a build whose sources we do not have."""
    if patch := next((patch for patch in patches if patch.native_paths), None):
        raise UntestableError(
            f"{patch.name} changes native code ({patch.native_paths[0]}), which must be compiled; "
            "give the build as REPO@REV"
        )


def apply_patches(
    folder: Path, patches: list[Patch], build_name: str, cache: Cache, only: Sequence[str] = ("vllm/*",)
) -> None:
    for patch in patches:
        cache.announce(f"applying {patch.name}")
        # The folder holds only a part of the repository, and pasted patches lose white space.
        included = (f"--include={path}" for path in only)
        command = ("apply", *included, "--ignore-whitespace", "--whitespace=nowarn")
        try:
            git(folder, *command, "-", stdin=patch.text.encode())
        except ToolError as error:
            fix = "it may be for another version, or already be in this one"
            reason = f"{patch.name} does not apply to vLLM {build_name}; {fix}\n{error.output}"
            raise UntestableError(reason) from error


def patched_tree(tree: Path, patches: list[Patch], build_name: str, cache: Cache) -> Path:
    def apply(folder: Path) -> None:
        copy_files(tree, files_under(tree), folder)
        apply_patches(folder, patches, build_name, cache)

    return cache.entry("trees", f"{tree.name}+{digest(patch.text for patch in patches)}", apply)
