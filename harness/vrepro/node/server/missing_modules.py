"""Whose fault a failure is when a module is missing: the build's, or that of the environment we gave it."""

import ast
import contextlib
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from vrepro.builds import Build
from vrepro.builds.cache import Cache
from vrepro.builds.declared import (
    compiled_modules,
    image_packages,
    imported_by,
    modules_of,
    optional_packages,
    words_of,
)
from vrepro.builds.installed import Identity, identify
from vrepro.diagnose import Cause, make_cause

# As Python prints a frame, and as pytest does for a test file that it cannot import.
_FRAME = re.compile(r'File "([^"<]+)", line (\d+)|^(\S+\.py):(\d+): in ', re.MULTILINE)
_NOT_FOUND = re.compile(r"Error: (?:No module named '([\w.]+)'|cannot import name '(\w+)' from '([\w.]+)')")
_CAMEL_CASE = re.compile(r"(?<=[a-z]{2})(?=[A-Z][a-z])")
_SHORTEST_NAME = 4  # Shorter ones, such as `av` and `_C`, turn up by chance.
_FIX = "if it is on the package index, add it to the scenario's 'packages'"


def _frames(traceback: str) -> list[tuple[Path, int]]:
    """Outermost first, without Python's own import machinery."""
    found = ((one[1] or one[3], int(one[2] or one[4])) for one in _FRAME.finditer(traceback))
    return [(Path(file), line) for file, line in found if "/importlib/" not in file]


def _is_named_in(module: str, text: str) -> bool:
    name = words_of(module.rpartition(".")[2])
    spellings = (" ".join(words_of(one)) for one in (text, _CAMEL_CASE.sub(" ", text)))
    is_named = any(re.search(rf"\b{' ?'.join(name)}\b", spelling) for spelling in spellings)
    return is_named and len("".join(name)) >= _SHORTEST_NAME


def _imports_in(node: ast.AST) -> Iterator[str]:
    for one in ast.walk(node):
        if isinstance(one, ast.Import):
            yield from (alias.name for alias in one.names)
        elif isinstance(one, ast.ImportFrom) and one.module:
            yield from (one.module, *(f"{one.module}.{alias.name}" for alias in one.names))


def _names_in(node: ast.AST, context: type[ast.expr_context]) -> set[str]:
    return {one.id for one in ast.walk(node) if isinstance(one, ast.Name) and isinstance(one.ctx, context)}


def _bound_by(node: ast.Try) -> set[str]:
    aliases = (
        one.asname or one.name.partition(".")[0] for one in ast.walk(node) if isinstance(one, ast.alias)
    )
    return {*aliases, *_names_in(node, ast.Store)}


def _led_to(source: str, line: int, message: str, lacking: Collection[str]) -> str | None:
    """The lacking module that the statement on this line fails for, in a file that caught its ImportError.

    vLLM looks for dozens of optional packages in every run, so the failing statement must point at one: by a
    name that its guarded import would have bound, or as a refusal whose condition or message names it.
    """
    tree = ast.parse(source)
    around = [
        one
        for one in ast.walk(tree)
        if isinstance(one, ast.stmt) and one.lineno <= line <= (one.end_lineno or 0)
    ]
    if not around:
        return None
    *outer, statement = around
    is_refusal = isinstance(statement, ast.Raise | ast.Assert)
    # Of a compound statement, only the first line ran.
    deciding: list[ast.AST] = [
        one for one in ast.iter_child_nodes(statement) if not isinstance(one, ast.stmt)
    ]
    if is_refusal and outer and isinstance(outer[-1], ast.If):
        deciding.append(outer[-1].test)
    used = {name for node in deciding for name in _names_in(node, ast.Load)}
    for guarded in (one for one in ast.walk(tree) if isinstance(one, ast.Try) and used & _bound_by(one)):
        for name in (name for node in guarded.body for name in _imports_in(node)):
            if module := next((one for one in lacking if f"{name}.".startswith(f"{one}.")), None):
                return module
    text = " ".join([message, *map(ast.unparse, deciding)])
    return next((module for module in sorted(lacking) if is_refusal and _is_named_in(module, text)), None)


@dataclass
class MissingModules:
    build: Build
    env: dict[str, str]
    cache: Cache

    def _modules_of(self, packages: Collection[str]) -> set[str]:
        return modules_of(packages, imported_by(self.build, self.cache)) if packages else set()

    @cached_property
    def identity(self) -> Identity:
        """What the run's Python has. Its `absent` holds the modules of the ROCm image that it lacks."""
        build = self.build
        in_image = image_packages(build.requirements.folder) if build.requirements else ()
        return identify(build.python, self.env, self._modules_of(in_image))

    @cached_property
    def _lacking(self) -> set[str]:
        """What the build declares, and the run does not have."""
        if not (requirements := self.build.requirements):
            return set()
        optional = self._modules_of(optional_packages(requirements.folder))
        compiled = () if self.build.compiled else compiled_modules(requirements.folder)
        absent = (name for name in compiled if not self._has_own(name))
        return {*self.identity.absent, *identify(self.build.python, self.env, optional).absent, *absent}

    def _has_own(self, module: str) -> bool:
        path = self.build.package.parent.joinpath(*module.split("."))
        return path.is_dir() or path.with_suffix(".py").is_file()

    def _is_own(self, file: Path) -> bool:
        return file.is_relative_to(self.build.package) or file.is_relative_to(self.build.package.resolve())

    def _why_not_found(self, module: str, importer: Path | None, *, is_whole: bool) -> str | None:
        """`is_whole` says that the module is missing, and not just a name in it."""
        package, requirements = module.partition(".")[0], self.build.requirements
        if module in self._lacking:
            return self._lacks(module)
        if package in ("torch", "triton") and self._has_other_torch:
            return f"This build needs {module}, which torch {self.identity.torch} and its Triton lack."
        if package in ("vllm", "aiter") or not is_whole or package != module:
            return None
        if importer and not self._is_own(importer):
            return f"{importer.name} imports {module}, which is not installed; {_FIX}."
        if not self.build.container and (not requirements or requirements.is_borrowed):
            return f"This build imports {module}, and has no requirements that say if it should; {_FIX}."
        return None

    @property
    def _has_other_torch(self) -> bool:
        asked = self.build.requirements and self.build.requirements.torch.get("torch")
        return not self.build.compiled and asked != (self.identity.torch or "").partition("+")[0]

    def _lacks(self, module: str) -> str:
        if module.startswith("vllm."):
            return f"This needs {module}, which is compiled code, and so a real AMD GPU."
        return f"This needs {module}, which the build declares but this run lacks; {_FIX}."

    def _why(self, traceback: str) -> str | None:
        for found in _NOT_FOUND.finditer(traceback):
            frames = _frames(traceback[: found.start()])
            module, importer = found[1] or f"{found[3]}.{found[2]}", frames[-1][0] if frames else None
            if reason := self._why_not_found(module, importer, is_whole=bool(found[1])):
                return reason
        own = [(file, line) for file, line in _frames(traceback) if self._is_own(file)]
        if own:
            file, line = own[-1]
            message = traceback[list(_FRAME.finditer(traceback))[-1].end() :].partition("\n")[2]
            with contextlib.suppress(OSError, SyntaxError):
                if module := _led_to(file.read_text(), line, message, self._lacking):
                    return self._lacks(module)
        return None

    def judge(self, cause: Cause) -> Cause:
        """The cause as it is, or one of the kind `environment` if it follows from a module that we lack."""
        if cause.kind not in ("python_exception", "invalid_config") or not (
            reason := self._why(cause.excerpt)
        ):
            return cause
        return make_cause("environment", reason, excerpt=cause.excerpt)

    def unchecked(self) -> Iterator[str]:
        if names := ", ".join(sorted(self.identity.absent)):
            yield f"The build's ROCm image also has {names}; without them, vLLM may choose other code."
        if self._has_other_torch and self.build.requirements and (asked := self.build.requirements.torch):
            yield f"This build was made for torch {asked.get('torch')}, and ran on {self.identity.torch}."
