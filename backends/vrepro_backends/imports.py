"""The one import hook: it acts when a module is imported, and never imports one itself."""

import contextlib
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Action = Callable[[ModuleType], object]
Context = Callable[[], contextlib.AbstractContextManager[Any]]

_actions: dict[str, list[Action]] = defaultdict(list)
_contexts: dict[str, list[Context]] = defaultdict(list)


class _ActingLoader(Loader):
    def __init__(self, loader: Loader) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        return self._loader.create_module(spec)

    def exec_module(self, module: ModuleType) -> None:
        with contextlib.ExitStack() as stack:
            for context in _contexts[module.__name__]:
                stack.enter_context(context())
            self._loader.exec_module(module)
        for action in list(_actions[module.__name__]):
            action(module)


class _Watcher(MetaPathFinder):
    """Lets the other finders do the finding."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if not (_actions.get(name) or _contexts.get(name)):
            return None
        for finder in sys.meta_path:
            spec = None if finder is self else finder.find_spec(name, path, target)
            if spec and spec.loader:
                spec.loader = _ActingLoader(spec.loader)
                return spec
        return None


sys.meta_path.insert(0, _Watcher())


def when_imported(name: str, action: Action) -> None:
    """Call `action` with the module `name`: now if it is loaded, and right after each time that it loads."""
    _actions[name].append(action)
    if name in sys.modules:
        action(sys.modules[name])


def while_importing(name: str, context: Context) -> None:
    """Run the module's own code inside `context`."""
    _contexts[name].append(context)
