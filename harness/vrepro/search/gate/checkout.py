"""The user's checkout: its base, what differs from that, and where a name is used."""

import ast
import contextlib
import os
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from vrepro.builds.repositories import file_at, find_commit
from vrepro.errors import InputError
from vrepro.process.tools import ToolError, git
from vrepro.search.lines.source import Source, name_of

_TRUNKS = ("main", "master")


def _base_of(root: Path, against: str | None) -> str:
    if against:
        if commit := find_commit(root, against):
            return commit
        raise InputError(f"--against: {root} has no revision '{against}'; check the spelling, or fetch it")
    # A remote's trunk comes first, or commits made on the local one would count as the base.
    for patterns in (
        [f"refs/remotes/*/{name}" for name in _TRUNKS],
        [f"refs/heads/{name}" for name in _TRUNKS],
    ):
        if trunks := git(root, "for-each-ref", "--format=%(objectname)", *patterns).split():
            with contextlib.suppress(ToolError):
                return git(root, "merge-base", "HEAD", *trunks)
    raise InputError(f"{root} has no merge base with a branch 'main'; name its base with --against REV")


class Checkout:
    def __init__(self, folder: Path, against: str | None = None) -> None:
        self.root = root = Path(os.path.realpath(folder))
        if not os.path.isfile(root / "vllm" / "__init__.py"):  # noqa: PTH113 - never raises
            raise InputError(f"{folder} has no vllm/__init__.py; give the top folder of a checkout of vLLM")
        if not (root / ".git").exists():
            raise InputError(f"{folder} is no git repository, so it has no base; give a clone of vLLM")
        self.base = _base_of(root, against)
        self.source, self.mentioning = cache(self._source), cache(self._mentioning)
        self.changed = self._changed()
        """Each file that differs, with its name in the base."""
        self.texts = {
            file: (file_at(root, self.base, old), self.text(file))
            for file, old in self.changed.items()
            if file.startswith("vllm/") and file.endswith(".py") and (root / file).is_file()
        }
        """The Python files among them, before and after."""

    def _changed(self) -> dict[str, str]:
        fields = iter(git(self.root, "diff", "--name-status", "-M", "-z", self.base, "--").split("\0")[:-1])
        changed = {}
        for status in fields:
            old = next(fields)
            changed[old] = old
            if status[0] in "RC":
                changed[next(fields)] = old
        untracked = git(self.root, "ls-files", "--others", "--exclude-standard", "-z").split("\0")[:-1]
        return {file: file for file in untracked} | changed

    def text(self, file: str) -> str:
        """Empty if there is no such file."""
        try:
            return (self.root / file).read_text(encoding="utf-8-sig", errors="replace")
        except OSError:
            return ""

    def text_in_base(self, file: str) -> str:
        return self.texts[file][0] if file in self.texts else self.text(file)

    def was_edited(self) -> bool:
        """Since we read it."""
        now = {file for file in self._changed() if file.startswith("vllm/") and file.endswith(".py")}
        return bool(now - self.changed.keys()) or any(
            self.text(file) != after for file, (_, after) in self.texts.items()
        )

    def _source(self, file: str) -> Source:
        try:
            return Source(file, self.text(file))
        except SyntaxError:
            return Source(file, "")

    def _mentioning(self, word: str) -> list[str]:
        """The Python files that hold this word."""
        try:
            found = git(self.root, "grep", "--untracked", "-lzwF", "-e", word, "--", "vllm/*.py")
        except ToolError:  # That is how git says that there is none.
            return []
        return found.split("\0")[:-1]

    def uses(self, name: str, file: str, most_files: int) -> Iterator[tuple[Source, ast.expr]]:
        """Where a name of `file` is read. A name that is in many files is looked for in that one alone."""
        others = self.mentioning(name)
        for source in map(self.source, dict.fromkeys([file, *(others if len(others) <= most_files else ())])):
            for node in source.parents:
                is_read = isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Load)
                if is_read and isinstance(node, ast.expr) and name_of(node) == name:
                    yield source, node
