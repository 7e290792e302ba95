"""The only way in which we change vLLM, torch or Triton. Each change is recorded with its reason.

A patch waits for its module, so a tree without that module is left alone. A module that lacks the patch's
name makes the run untestable, unless the patch is optional.
"""

import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any, TypeVar

from vrepro_backends import events
from vrepro_backends.imports import Context, when_imported, while_importing

T = TypeVar("T")
Replace = Callable[[Any], Any]


@dataclass(frozen=True)
class Replacement:
    module: str
    name: str  # `function` or `Class.method`
    replace: Replace  # takes the original, and returns what to use in its place
    reason: str
    optional: bool = False  # the name exists only in some trees, and the others do without the patch

    def __str__(self) -> str:
        return f"{self.module}.{self.name}"

    def apply(self, module: ModuleType) -> None:
        *path, name = self.name.split(".")
        owner: Any = module
        try:
            for step in path:
                owner = getattr(owner, step)
            original = inspect.getattr_static(owner, name)
        except AttributeError:
            if self.optional:
                return
            raise events.untestable(
                f"vrepro's patch of {self} no longer applies: this build has no such name. "
                f"It is there because {self.reason}"
            ) from None
        setattr(owner, name, replacement := self.replace(original))
        events.patched(str(self), self.reason)
        if callable(original) and not path:
            _reach_importers(name, original, replacement)


def _reach_importers(name: str, original: object, replacement: object) -> None:
    """The modules of vLLM that have already taken the name with `from ... import`."""
    for module_name, module in list(sys.modules.items()):
        if module_name.startswith("vllm.") and getattr(module, "__dict__", {}).get(name) is original:
            setattr(module, name, replacement)


class PatchSet:
    """Patches that are installed together. Its methods decorate the function that does the change."""

    def __init__(self) -> None:
        self._waiting: list[Callable[[], None]] = []

    def wrap(self, module: str, name: str, reason: str, *, optional: bool = False) -> Callable[[T], T]:
        """The function takes the original, and returns what to use in its place."""

        def add(replace: Any) -> Any:
            patch = Replacement(module, name, replace, reason, optional)
            self._waiting.append(lambda: when_imported(module, patch.apply))
            return replace

        return add

    def replace(self, module: str, name: str, reason: str, *, optional: bool = False) -> Callable[[T], T]:
        """The function, or any other value, takes the original's place."""

        def add(replacement: T) -> T:
            self.wrap(module, name, reason, optional=optional)(lambda _: replacement)
            return replacement

        return add

    def after_import(self, module: str, what: str, reason: str) -> Callable[[T], T]:
        """The function takes the module, and adds or changes `what`."""

        def add(action: Any) -> Any:
            def act(imported: ModuleType) -> None:
                action(imported)
                events.patched(what, reason)

            self._waiting.append(lambda: when_imported(module, act))
            return action

        return add

    def during_import(self, module: str, context: Context, reason: str) -> None:
        self._waiting.append(lambda: while_importing(module, context))
        self.after_import(module, f"the import of {module}", reason)(lambda _: None)

    def install(self) -> None:
        while self._waiting:
            self._waiting.pop(0)()


def change_setting(config: Any, name: str, value: object, reason: str) -> None:
    """Set a field of one of vLLM's configs, if this build has it."""
    if getattr(config, name, value) != value:
        setattr(config, name, value)
        events.patched(f"{type(config).__name__}.{name}", reason)


def record_overrides(subclass: type) -> None:
    """For a class of ours that vLLM uses in place of its own. A method's docstring is its reason."""
    ours = [base for base in subclass.__mro__ if base.__module__.startswith(__package__)]
    theirs = subclass.__mro__[len(ours)]
    for base in reversed(ours):
        for name, member in vars(base).items():
            if not name.startswith("__") and name != "_abc_impl" and hasattr(theirs, name):
                function = getattr(member, "__func__", member)
                reason = isinstance(function, property) or inspect.isfunction(function)
                said = function.__doc__ if reason and not hasattr(function, "__wrapped__") else None
                events.patched(f"{theirs.__name__}.{name}", (said or base.__doc__ or "").partition("\n")[0])
