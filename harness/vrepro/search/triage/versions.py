"""Which releases to try first: those around the report's version, or those that fit its traceback."""

import ast
import contextlib
import re
from collections.abc import Callable
from functools import cache
from itertools import chain, pairwise
from pathlib import Path

from packaging.version import Version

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
    """How many lines the frames lie from their calls of the next frame, or else outside their functions."""
    total, callees = 0, {frame: after[2] for frame, after in pairwise(frames)}
    for file in {frame[0] for frame in frames}:
        nodes: list[ast.AST] = []
        with contextlib.suppress(OSError, SyntaxError, ValueError):
            nodes = list(ast.walk(ast.parse((tree / file).read_bytes())))
        functions = [node for node in nodes if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)]
        for frame in (frame for frame in frames if frame[0] == file):
            _, line, name = frame
            own = [one for one in functions if one.name == name]
            calls = [
                node
                for node in chain.from_iterable(map(ast.walk, own))
                if isinstance(node, ast.Call)
                and getattr(node.func, "attr", getattr(node.func, "id", "")) == callees.get(frame)
            ]
            gaps = [max(one.lineno - line, line - (one.end_lineno or 0), 0) for one in calls or own]
            total += min([*gaps, _FARTHEST])
    return total


def by_traceback(frames: list[Frame], releases: list[str], tree_of: Callable[[str], Path]) -> list[str]:
    """The best fit first; with no frames, the newest. Patch releases that fit no better come last."""

    @cache
    def misfit(release: str) -> int:
        try:
            return distance(frames, tree_of(release)) if frames else 0
        except UntestableError:
            return _FARTHEST * _MOST_FRAMES

    def rank(release: str) -> tuple[bool, int]:
        version = Version(release)
        base = f"{version.major}.{version.minor}.0"
        return base != release and base in releases and misfit(base) <= misfit(release), misfit(release)

    newest_first = sorted(releases, key=Version, reverse=True)
    ranked = sorted(newest_first, key=rank)
    if ranked and misfit(ranked[0]):
        # The build lay between two releases, and a bug that is reported is often fixed before the next.
        ranked[1:1] = newest_first[newest_first.index(ranked[0]) + 1 :][:1]
    return list(dict.fromkeys(ranked))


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
    return [name for name in releases if Version(name) >= OLDEST_DESCRIBED]
