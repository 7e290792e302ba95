"""Applies rows of the patch table when their module is imported, and never imports one itself."""

import contextlib
import importlib
import inspect
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from vrepro_backends.events import untestable


@dataclass(frozen=True)
class Patch:
    module: str
    name: str  # `function` or `Class.method`; empty to hand the whole module to `by`
    by: str  # `module:function` in this package; takes the original, returns its replacement
    reason: str
    # The name exists only in some trees, and the others do not need the patch.
    optional: bool = False
    # `by` names a context manager to run the module's own code in, and nothing is replaced.
    during_import: bool = False

    def __str__(self) -> str:
        return f"{self.module}.{self.name}".rstrip(".")


def resolve(reference: str) -> Any:
    """What `module:name` names, relative to this package."""
    module, name = reference.split(":")
    return getattr(importlib.import_module(f"{__package__}.{module}"), name)


def apply(patch: Patch, module: ModuleType) -> None:
    if patch.during_import:
        return
    if not patch.name:
        resolve(patch.by)(module)
        return
    *path, name = patch.name.split(".")
    owner: Any = module
    try:
        for step in path:
            owner = getattr(owner, step)
        original = inspect.getattr_static(owner, name)
    except AttributeError:
        if patch.optional:
            return
        raise untestable(
            f"The described GPU's patch of {patch} no longer applies: this build has no such name. "
            f"It is there because {patch.reason}"
        ) from None
    setattr(owner, name, resolve(patch.by)(original))


class _ImportWatcher:
    """A finder that lets the other finders do the work, and acts once the module has run."""

    def __init__(self) -> None:
        self.waiting: dict[str, list[Patch]] = {}

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self.waiting:
            return None
        for finder in sys.meta_path:
            spec = None if finder is self else finder.find_spec(name, path, target)
            if spec is not None and spec.loader is not None:
                spec.loader.exec_module = self._then_patch(spec.loader.exec_module)  # type: ignore[method-assign,assignment]
                return spec
        return None

    def _then_patch(self, execute: Callable[[ModuleType], None]) -> Callable[[ModuleType], None]:
        def exec_module(module: ModuleType) -> None:
            with contextlib.ExitStack() as stack:
                for patch in self.waiting.get(module.__name__, ()):
                    if patch.during_import:
                        stack.enter_context(resolve(patch.by)())
                execute(module)
            for patch in self.waiting.get(module.__name__, ()):
                apply(patch, module)

        return exec_module


_watcher = _ImportWatcher()


def install(patches: Iterable[Patch]) -> None:
    """Patch the modules that are loaded already, and the others as they arrive."""
    if _watcher not in sys.meta_path:
        sys.meta_path.insert(0, _watcher)
    for patch in patches:
        known = _watcher.waiting.setdefault(patch.module, [])
        if patch in known:
            continue
        known.append(patch)
        if patch.module in sys.modules:
            _apply_late(patch, sys.modules[patch.module])


def _apply_late(patch: Patch, module: ModuleType) -> None:
    """Also reach the modules of vLLM that have already taken the name with `from ... import`."""
    original = vars(module).get(patch.name)
    apply(patch, module)
    if original is None:
        return
    for name, other in list(sys.modules.items()):
        if name.startswith("vllm.") and getattr(other, "__dict__", {}).get(patch.name) is original:
            setattr(other, patch.name, getattr(module, patch.name))
