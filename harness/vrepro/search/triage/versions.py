"""Which releases to try first: those around the report's version, or those that fit its traceback."""

import ast
import contextlib
import re
from collections.abc import Callable
from pathlib import Path

from packaging.version import Version

from vrepro.builds.spec import PINNED_RELEASE
from vrepro.errors import UntestableError

OLDEST_DESCRIBED = Version("0.26.0")
"""Older releases do not serve on a described GPU."""

Frame = tuple[str, int, str]
_FRAME = re.compile(r'File "(?:[^"\n]{0,300}/)?(vllm/(?:\w+/)*\w+\.py)", line (\d{1,6}), in (\w+)')
_FARTHEST, _MOST_FRAMES = 200, 40


def frames_in(text: str) -> list[Frame]:
    found = ((file, int(line), function) for file, line, function in _FRAME.findall(text))
    return list(dict.fromkeys(found))[:_MOST_FRAMES]


def distance(frames: list[Frame], tree: Path) -> int:
    """How many lines the frames lie outside their functions, in all."""
    total = 0
    for file in {frame[0] for frame in frames}:
        nodes: list[ast.AST] = []
        with contextlib.suppress(OSError, SyntaxError, ValueError):
            nodes = list(ast.walk(ast.parse((tree / file).read_bytes())))
        functions = [node for node in nodes if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)]
        for _, line, name in (frame for frame in frames if frame[0] == file):
            gaps = [
                max(one.lineno - line, line - (one.end_lineno or 0), 0)
                for one in functions
                if one.name == name
            ]
            total += min([*gaps, _FARTHEST])
    return total


def by_traceback(frames: list[Frame], releases: list[str], tree_of: Callable[[str], Path]) -> list[str]:
    """The best fit first; with no frames, the newest."""

    def misfit(release: str) -> int:
        try:
            return distance(frames, tree_of(release)) if frames else 0
        except UntestableError:
            return _FARTHEST * _MOST_FRAMES

    return sorted(sorted(releases, key=Version, reverse=True), key=misfit)


def around(version: Version, releases: list[str]) -> list[str]:
    """The release itself. For a build between two, the next, which holds its commits, and the last."""
    if exact := [name for name in releases if Version(name) == version]:
        return exact
    older = sorted((name for name in releases if Version(name) < version), key=Version)
    newer = sorted((name for name in releases if Version(name) > version), key=Version)
    # A patch release is cut from its own branch, and lacks the commits of main.
    from_main = [name for name in newer if not Version(name).micro or not version.is_devrelease]
    return [*from_main[:1], *older[-1:]]


def describable(releases: list[str]) -> list[str]:
    return [name for name in releases if OLDEST_DESCRIBED <= Version(name) <= Version(PINNED_RELEASE)]
