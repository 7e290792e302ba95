"""The only way in which we change vLLM, torch or Triton. Each change and each miss is recorded.

A patch waits for its module, so a tree without that module is left alone. A module that lacks the patch's
name makes the run untestable, unless the patch says that only some versions have it.
"""

import functools
import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from vrepro_backends import events
from vrepro_backends.imports import when_imported, while_importing

Function = Callable[..., Any]
_installed: set["Patch"] = set()


@dataclass(frozen=True)
class Patch:
    module: str
    name: str
    """`function` or `Class.method`. If it is empty, `make` is given the module, and adds to it."""
    make: Function
    """Takes the original, and returns what to use in its place."""
    reason: str
    versions: str = ""
    """The versions known to have the name, such as `vllm>=0.30`. Empty means that every one must have it."""
    during_import: bool = False
    """`make` takes nothing, and returns a context in which the module's own code runs."""
    adds: str = ""
    """For a patch with no name: what it changes in the module."""

    @property
    def target(self) -> str:
        return self.adds or f"{self.module}.{self.name}".rstrip(".")

    def install(self) -> None:
        if self in _installed:  # vLLM loads its plugins more than once.
            return
        _installed.add(self)
        if self.during_import:
            while_importing(self.module, self.make)
        if _is_absent(self.module):
            events.patch_missed(self.target, self.reason)
        when_imported(self.module, self._apply)

    def _apply(self, module: ModuleType) -> None:
        if not self.name:
            if not self.during_import:
                self.make(module)
            return events.patched(self.target, self.reason)
        *path, name = self.name.split(".")
        try:
            owner = functools.reduce(getattr, path, module)
            original = inspect.getattr_static(owner, name)
        except AttributeError:
            events.patch_missed(self.target, self.reason)
            if self.versions:
                return None
            raise events.untestable(
                f"vrepro's patch of {self.target} no longer applies: this build has no such name. "
                f"It is there because {self.reason}"
            ) from None
        setattr(owner, name, replacement := self.make(original))
        if callable(original) and not path:
            _reach_importers(name, original, replacement)
        return events.patched(self.target, self.reason)


def _is_absent(module: str) -> bool:
    """Whether the build lacks this module of vLLM. Nothing is imported to find out."""
    package, *path = module.split(".")
    if package != "vllm" or not (spec := find_spec(package)) or not spec.origin:
        return False
    place = Path(spec.origin).parent.joinpath(*path)
    return not (place.is_dir() or place.with_suffix(".py").exists())


def _reach_importers(name: str, original: object, replacement: object) -> None:
    """The modules of vLLM that have already taken the name with `from ... import`."""
    for module_name, module in list(sys.modules.items()):
        if module_name.startswith("vllm.") and getattr(module, "__dict__", {}).get(name) is original:
            setattr(module, name, replacement)


def calling(around: Function, original: Any) -> Any:
    """A function that calls `around` with the original, and then with its own arguments."""
    if isinstance(original, staticmethod | classmethod):
        return type(original)(calling(around, original.__func__))

    @functools.wraps(original)
    def patched(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    return patched


def change(owner: Any, name: str, value: object, reason: str) -> None:
    """Set an attribute of an object that exists only at run time, such as a config or a model runner."""
    target = f"{type(owner).__name__}.{name}"
    if not hasattr(owner, name):
        events.patch_missed(target, reason)
    elif getattr(owner, name) != value:
        setattr(owner, name, value)
        events.patched(target, reason)


def record_overrides(subclass: type) -> None:
    """For a class of ours that vLLM loads in place of its own. A method's docstring is its reason."""
    ours = [base for base in subclass.__mro__ if base.__module__.startswith("vrepro_backends.")]
    theirs = subclass.__mro__[len(ours)]
    for base in reversed(ours):
        for name, member in vars(base).items():
            function = getattr(member, "__func__", member)
            said = (
                function.__doc__ if isinstance(function, property) or inspect.isfunction(function) else None
            )
            reason = (said or base.__doc__ or "").partition("\n")[0]
            if name.startswith("__") or name == "_abc_impl":
                continue
            if hasattr(theirs, name) or isinstance(function, property):
                events.patched(f"{theirs.__name__}.{name}", reason)
            elif inspect.isfunction(function) and not name.startswith("_"):
                events.patch_missed(f"{theirs.__name__}.{name}", reason)
