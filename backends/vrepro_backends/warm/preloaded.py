"""Modules that are imported ahead of time, and then hidden until a program imports them.

Each module's imports and its uses of variables are noted, and repeated when it is asked for. So a forgotten
import still fails, import hooks fire in their usual order, and a variable that has changed is noticed.
"""

import builtins
import contextlib
import copy
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from importlib import _bootstrap, import_module
from importlib.machinery import ModuleSpec
from importlib.util import resolve_name
from types import FunctionType, ModuleType
from typing import Any

_ABSENT = object()


@dataclass(frozen=True)
class Read:
    variable: str
    value: str | None


@dataclass(frozen=True)
class Write:
    variable: str
    value: str | None


@dataclass
class Import:
    """What importing one module did."""

    steps: dict[str | Read | Write, None] = field(default_factory=dict)
    """In order. A string is another module."""
    module: Any = None
    inserted: dict[str, Any] = field(default_factory=dict)
    """What it put into `sys.modules` by hand."""
    shadowed: dict[str, Any] = field(default_factory=dict)
    """The names of its submodules that it deleted, or bound to something else."""


@contextlib.contextmanager
def _wrapped(owner: Any, name: str, around: Callable[..., Any]) -> Iterator[None]:
    original, is_active = getattr(owner, name), True

    def wrapper(*args: Any, **options: Any) -> Any:  # A module may keep a reference to it.
        return around(original, *args, **options) if is_active else original(*args, **options)

    setattr(owner, name, wrapper)
    try:
        yield
    finally:
        is_active = False
        setattr(owner, name, original)


class Preloaded:
    def __init__(self) -> None:
        self.sought: set[str] = set()
        """Every top-level name that was looked for, found or not."""
        self.imports: dict[str, Import] = {}
        self._under_way: list[Import] = []
        self._known = set(sys.modules)

    @contextlib.contextmanager
    def noting(self) -> Iterator[None]:
        environ = type(os.environ)
        with (
            _wrapped(_bootstrap, "_find_spec", self._find),
            _wrapped(_bootstrap, "_load_unlocked", self._load),
            _wrapped(_bootstrap, "_gcd_import", self._import_by_name),
            _wrapped(builtins, "__import__", self._import_statement),
            _wrapped(environ, "__getitem__", self._read),
            _wrapped(environ, "__setitem__", self._write),
            _wrapped(environ, "__delitem__", self._write),
        ):
            yield

    def _note(self, step: str | Read | Write) -> None:
        if self._under_way:
            self._under_way[-1].steps[step] = None

    def _note_inserted(self) -> None:
        if len(sys.modules) != len(self._known):
            for name in sys.modules.keys() - self._known:
                if self._under_way and name not in self.imports:
                    self._under_way[-1].inserted[name] = sys.modules[name]
            self._known = set(sys.modules)

    def _find(self, find: Callable[..., Any], name: str, *args: Any) -> Any:
        self.sought.add(name.partition(".")[0])
        return find(name, *args)

    def _load(self, load: Callable[..., Any], spec: ModuleSpec) -> Any:
        self._note_inserted()
        self._note(spec.name)
        self._known.add(spec.name)
        self._under_way.append(self.imports.setdefault(spec.name, Import()))
        try:
            return load(spec)
        except BaseException:
            for step in self.imports.pop(spec.name).steps:  # Its importer may go on without it.
                self._under_way[max(len(self._under_way) - 2, 0)].steps.setdefault(step)
            raise
        finally:
            self._note_inserted()
            self._under_way.pop()

    def _import_by_name(self, run: Callable[..., Any], name: str, package: Any = None, level: int = 0) -> Any:
        module = run(name, package, level)
        self._note(resolve_name("." * level + name, package))
        return module

    def _import_statement(
        self,
        run: Callable[..., Any],
        name: str,
        globals: Any = None,
        locals: Any = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> Any:
        module = run(name, globals, locals, fromlist, level)
        if level:
            name = resolve_name("." * level + name, globals["__package__"] or globals["__spec__"].parent)
        for one in (name, *(f"{name}.{item}" for item in fromlist or ())):
            if one in sys.modules:
                self._note(one)
        return module

    def _read(self, get: Callable[..., str], environ: Any, variable: str) -> str:
        value = None
        try:
            return (value := get(environ, variable))
        finally:
            if environ is os.environ:
                self._note(Read(variable, value))

    def _write(self, change: Callable[..., None], environ: Any, variable: str, *value: str) -> None:
        change(environ, variable, *value)
        if environ is os.environ:
            self._note(Write(variable, value[0] if value else None))

    def settle(self) -> None:
        """After the last import."""
        self.imports = {name: one for name, one in self.imports.items() if name in sys.modules}
        owners = {other: name for name, one in self.imports.items() for other in one.inserted}
        for name, one in self.imports.items():
            one.module = sys.modules[name]
            steps = [owners.get(step, step) if isinstance(step, str) else step for step in one.steps]
            steps += _lazily_imported_by(one.module)
            one.steps = dict.fromkeys(s for s in steps if not isinstance(s, str) or s in self.imports)
            package, _, child = name.rpartition(".")
            if package in self.imports:
                bound = vars(sys.modules[package]).get(child, _ABSENT)
                if bound is not one.module:
                    self.imports[package].shadowed[child] = bound

    def hide(self, check: Callable[[str], None], repeat: Callable[[str, Read | Write], None]) -> None:
        """`check` is told of each module that is asked for, and `repeat` of its uses of variables."""
        for name, one in self.imports.items():
            package, _, child = name.rpartition(".")
            if (owner := sys.modules.get(package)) and vars(owner).get(child) is one.module:
                del vars(owner)[child]
        for name, one in self.imports.items():
            for hidden in (name, *one.inserted):
                sys.modules.pop(hidden, None)
        sys.meta_path.insert(0, _Finder(self.imports, check, repeat))


def _lazily_imported_by(module: Any) -> list[str]:
    """A lazy package hands out what it has fetched before, with no import to note."""
    if not ("__getattr__" in vars(module) or hasattr(type(module), "__getattr__")):
        return []
    values = vars(module).values()
    homes = (value.__module__ for value in values if issubclass(type(value), type | FunctionType))
    return [home for home in dict.fromkeys(homes) if isinstance(home, str)]


@dataclass
class _Finder:
    hidden: dict[str, Import]
    check: Callable[[str], None]
    repeat: Callable[[str, Read | Write], None]

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if not (one := self.hidden.get(name)):
            return None
        original = vars(one.module).get("__spec__")
        spec = copy.copy(original) if getattr(original, "name", None) == name else ModuleSpec(name, None)
        assert spec
        spec.loader = _Revealer(self, name, original)
        return spec


@dataclass
class _Revealer:
    finder: _Finder
    name: str
    spec: ModuleSpec | None

    def __getattr__(self, name: str) -> Any:
        return getattr(self.spec and self.spec.loader, name)

    def create_module(self, spec: ModuleSpec) -> Any:
        return self.finder.hidden[self.name].module

    def exec_module(self, module: ModuleType) -> None:
        one = self.finder.hidden.pop(self.name)
        module = sys.modules[self.name] = one.module  # A loader around this one may have made its own.
        vars(module)["__spec__"] = self.spec
        self.finder.check(self.name)
        sys.modules.update(one.inserted)
        for step in one.steps:
            if isinstance(step, str):
                if step in self.finder.hidden:
                    import_module(step)
            else:
                self.finder.repeat(self.name, step)
        for child, bound in one.shadowed.items():
            import_module(f"{self.name}.{child}")
            if bound is _ABSENT:
                vars(module).pop(child, None)
            else:
                vars(module)[child] = bound
