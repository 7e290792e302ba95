"""The files that a script needs beside itself: the modules that it imports, and the data that it names."""

import ast
import contextlib
import os
import re
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path

from vrepro.errors import InputError
from vrepro.paths import files_under

_LARGEST_UNASKED = 20_000_000
_FILE_NAME = re.compile(r"(\./|\.\./)?(\w[\w .+=,-]*/)*\w[\w .+=,-]*/?")
_PATTERN = re.compile(r"(\w[\w .-]*/)*[\w*][\w .*-]*\.\w{1,10}")


def syntax_tree(source: bytes) -> ast.Module | None:
    """None for a file that our Python cannot parse; the build's may be newer."""
    with (
        contextlib.suppress(SyntaxError, ValueError, RecursionError),
        warnings.catch_warnings(action="ignore"),
    ):
        return ast.parse(source)
    return None


def _imported_names(module: Path) -> list[str]:
    lines = re.findall(rb"^[ \t]*(?:import|from)[ \t]+(.*)", module.read_bytes(), re.MULTILINE)
    return re.findall(r"\w{1,100}", b" ".join(lines).decode(errors="replace"))


def imported_siblings(script: Path) -> list[Path]:
    """The script comes first."""
    found = [script]
    for file in found:
        for name in _imported_names(file):
            modules = [script.with_name(f"{name}.py")]
            if (script.parent / name / "__init__.py").is_file():
                modules += (script.parent / name).rglob("*.py")
            found += [module for module in modules if module.is_file() and module not in found]
    return found


def _strings(module: Path) -> Iterator[str]:
    """An f-string becomes a pattern, with a star for each field."""
    tree = syntax_tree(module.read_bytes())
    for node in ast.walk(tree) if tree else ():
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node.value
        elif isinstance(node, ast.JoinedStr):
            parts = (str(part.value) if isinstance(part, ast.Constant) else "*" for part in node.values)
            yield re.sub(r"^\*/", "", "".join(parts))


def named_data(folder: Path, modules: Iterable[Path], arguments: Iterable[str]) -> list[Path]:
    """The files in `folder` that a string or an import of the modules, or an argument, names.

    These include modules in plain folders, whose own strings and imports count in turn.
    """
    words, read, unread = {argument.rpartition("=")[2] for argument in arguments}, set(), set(modules)
    files: list[Path] = []
    while unread:
        for module in unread:
            words |= set(_strings(module))
            words |= {word for name in _module_names(module) for word in (name, f"{name}.py")}
        read |= unread
        files = _files_named(folder, words)
        unread = {file for file in files if file.suffix == ".py"} - read
    return files


def _module_names(module: Path) -> set[str]:
    """All but the build's packages, since a checkout may lie beside the script."""
    names = set(_imported_names(module))
    for node in ast.walk(tree) if (tree := syntax_tree(module.read_bytes())) else ():
        if isinstance(node, ast.ImportFrom):  # Its names may stand on the lines below.
            names |= {alias.name for alias in node.names if alias.name != "*"}
        elif isinstance(node, ast.Call) and re.search("import_module|__import__", ast.unparse(node.func)):
            names |= set(re.findall(r"\w+", ast.unparse(node)))
    return names - {"vllm", "aiter"}


def _files_named(folder: Path, words: set[str]) -> list[Path]:
    """A folder that is named is only looked in, since `results` or `vllm` may be any string."""
    words = {re.sub(r"\*+", "*", word) for word in words if len(word) < 200}
    names = sorted(filter(_FILE_NAME.fullmatch, words))
    patterns = sorted(word for word in words if "*" in word and _PATTERN.fullmatch(word))
    folders, files = [folder], set()
    for parent in folders:
        paths = [parent / name for name in names if parent == folder or not name.startswith(".")]
        paths += [path for pattern in patterns for path in parent.glob(pattern)]
        files |= {path for path in paths if os.path.isfile(path)}  # noqa: PTH113 - never raises
        folders += [path for path in paths if os.path.isdir(path) and not path.is_symlink()]  # noqa: PTH112
    return sorted(file for file in files if file.stat().st_size <= _LARGEST_UNASKED)


def declared_data(folder: Path, patterns: Iterable[str]) -> list[Path]:
    files = []
    for pattern in patterns:
        is_inside = not os.path.isabs(pattern) and ".." not in Path(pattern).parts  # noqa: PTH117
        if not (is_inside and Path(pattern).parts and (found := sorted(folder.glob(pattern)))):
            raise InputError(
                f"'files': nothing fits '{pattern}' in {folder}; name files below the script's folder"
            )
        files += [file for path in found for file in files_under(path)]
    return files
