"""How near each commit comes to the code that a failing run executed."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import Self

from vrepro.node.job.executed import EXECUTED_FILE
from vrepro.process.tools import git
from vrepro.search.bisect.build_range import Revision

_MOST_DIFFS = 1000
_ANY_FUNCTION = "*"
_DEFINITION = re.compile(r"(?:async\s+)?(def|class)\s+(\w+)")


class Reach(float, Enum):
    """Each value is a commit's weight. None is zero, since a record can miss things."""

    EXECUTED = 1.0
    IMPORTED = 0.2
    """Code that runs at import, or that no record can show: a Triton kernel, or a data file."""
    NOT_CALLED = 0.02
    NOT_IMPORTED = 0.01


@dataclass(frozen=True)
class Executed:
    functions: dict[str, set[str]]
    """By file. A nested function counts as the one around it."""

    @classmethod
    def read(cls, run_folder: Path) -> Self | None:
        try:
            lines = (run_folder / EXECUTED_FILE).read_text(errors="replace").splitlines()
        except OSError:
            return None
        functions: dict[str, set[str]] = {}
        for line in lines:
            file, _, function = line.rpartition(" ")
            functions.setdefault(file, set()).add(function.partition(".<locals>")[0])
        return cls(functions) if functions else None

    def _has_calls_of(self, file: str) -> bool:
        return file in self.functions and _ANY_FUNCTION not in self.functions[file]

    def _of_file(self, file: str) -> Reach:
        if file in self.functions:
            return Reach.EXECUTED
        return Reach.NOT_IMPORTED if file.endswith((".py", ".md")) else Reach.IMPORTED

    def _of_diff(self, file: str, lines: Sequence[str]) -> Reach:
        before, after = (_changed_functions(lines, sign) for sign in "-+")
        changed = {name for side in (before, after) for name, is_changed in side.items() if is_changed}
        if changed & self.functions[file]:
            return Reach.EXECUTED
        # Taking a method away changes which one a call finds.
        return Reach.IMPORTED if "" in changed or before.keys() - after.keys() else Reach.NOT_CALLED

    def reach(
        self, clone: Path, commit: str, changes: Sequence[Revision], runs_unseen: Callable[[Revision], bool]
    ) -> list[Reach]:
        """`commit` is the one that ran. `runs_unseen` says if a change holds code that no record shows."""
        present = set(git(clone, "ls-tree", "-r", "-z", "--name-only", commit, "--", "vllm").split("\0"))
        near = [change.name for change in changes if any(map(self._has_calls_of, change.files))]
        diffs = _diffs(clone, near) if 0 < len(near) <= _MOST_DIFFS else {}

        def of(change: Revision, file: str) -> Reach:
            if file not in present:  # Its code may have run under another name.
                return Reach.IMPORTED
            diff = self._has_calls_of(file) and diffs.get((change.name, file))
            return self._of_diff(file, diff.split("\n")) if diff else self._of_file(file)

        def of_all(change: Revision) -> Reach:
            inside = (of(change, file) for file in change.files if file.startswith("vllm/"))
            return Reach.EXECUTED if runs_unseen(change) else max(inside, default=Reach.IMPORTED)

        return list(map(of_all, changes))


def _diffs(clone: Path, commits: Sequence[str]) -> dict[tuple[str, str], str]:
    """By commit and file: every line of the file, each after its `+`, `-` or space."""
    whole = ("--patch", "--unified=1000000", "--diff-merges=first-parent", "--no-renames", "--format=%x00%H")
    # These overrule a user's settings.
    plain = ("--no-color", "--no-ext-diff", "--no-textconv", "--no-show-signature", "--no-prefix")
    command = ("log", "--no-walk", "--stdin", *whole, *plain, "--", "vllm/*.py")
    diffs = {}
    for commit in git(clone, *command, stdin="\n".join(commits).encode()).split("\0")[1:]:
        name, *files = commit.split("\ndiff --git ")
        for file in files:
            diffs[name.strip(), file.partition(" ")[0]] = file.partition("\n@@")[2].partition("\n")[2]
    return diffs


def _changed_functions(lines: Iterable[str], sign: str) -> dict[str, bool]:
    """One side's outermost functions, and whether each changes; "" stands for all other code.

    By indentation, since parsing both sides of every commit would take longer than a run.
    """
    changed = {"": False}
    scopes: list[tuple[int, str]] = []
    function, decorator = None, ""
    for line in lines:
        text = line[1:].lstrip()
        if line[:1] not in (" ", sign) or not text or text[0] == "#":
            continue
        indent = len(line) - len(text)
        while scopes and indent <= scopes[-1][0] and text[0] not in ")]":
            scopes.pop()
            function = None
        if function is None and (definition := _DEFINITION.match(text)):
            scopes.append((indent, definition[2]))
            if definition[1] == "def":  # Python never calls a Triton kernel's own function.
                function = "" if decorator.endswith("jit") else ".".join(name for _, name in scopes)
            decorator = ""
        elif text[0] == "@":
            decorator = text.partition("(")[0].rstrip()
        changed[function or ""] = changed.get(function or "", False) or line[0] == sign
    return changed
