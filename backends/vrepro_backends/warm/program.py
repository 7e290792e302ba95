"""Turns a fork of the parent into what `python SCRIPT` or `python -m MODULE` would have started."""

import builtins
import os
import re
import runpy
import sys
from dataclasses import dataclass, field
from importlib import import_module, invalidate_caches
from importlib.machinery import PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from .preloaded import Preloaded, Read, Write

SET_BY_VLLM = {"PYTORCH_NVML_BASED_CUDA_CHECK": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
"""Right after it imports torch. Without a GPU or generated code, it does not matter how soon."""
_READING_NATIVELY = ("torch", "numpy")


@dataclass
class Program:
    request: dict[str, Any]
    preloaded: Preloaded
    parents_variables: dict[str, str]
    """As they were before the first import."""
    added_to_path: list[str]
    _written: dict[str, list[str | None]] = field(default_factory=dict)

    def finds_other_modules(self) -> bool:
        """Whether the program's own folders hold a module that the parent found elsewhere, or missed."""
        folders = [folder for folder in self.request["path"] if folder not in sys.path]
        specs = (PathFinder.find_spec(name, folders) for name in self.preloaded.sought)
        return any(spec and spec.loader for spec in specs)

    def _refuse(self, module: str, variable: str) -> None:
        with Path(self.request["refusal"]).open("a") as file:
            print(f"{variable} was changed before {module} was imported", file=file)
        os._exit(1)

    def _is_programs_own(self, variable: str) -> bool:
        """Whether the variable has a value that neither the parent nor a library gave it."""
        usual = [self.parents_variables.get(variable), *self._written.get(variable, ())]
        return os.environ.get(variable) not in usual

    def _repeat(self, module: str, step: Read | Write) -> None:
        if step.variable in self.request["folders"]:  # They are looked up again whenever they are used.
            return
        if isinstance(step, Read):
            if os.environ.get(step.variable) != step.value and self._is_programs_own(step.variable):
                self._refuse(module, step.variable)
            return
        self._written.setdefault(step.variable, []).append(step.value)
        if step.value is None:
            os.environ.pop(step.variable, None)
        else:
            os.environ[step.variable] = step.value

    def _check_native_reads(self, module: str) -> None:
        """Compiled code reads variables unseen, so none may have changed."""
        if module in _READING_NATIVELY:
            for name in os.environ.keys() | self.parents_variables.keys():
                is_harmless = name in SET_BY_VLLM or re.match(self.request["own_variables"], name)
                if self._is_programs_own(name) and not is_harmless:
                    self._refuse(module, name)

    def _become(self) -> None:
        os.chdir(self.request["cwd"])
        # Not `clear`: setproctitle finds the process's title by way of the first variable's address.
        for name in os.environ.keys() - self.request["env"].keys():
            del os.environ[name]
        os.environ.update(self.request["env"].items() - os.environ.items())
        _forget_parents_state()
        for name in [name for name in sys.modules if name.startswith(("vrepro_backends", "sitecustomize"))]:
            del sys.modules[name]
        self.preloaded.hide(self._check_native_reads, self._repeat)
        sys.path[:] = self.request["path"] + self.added_to_path
        invalidate_caches()
        sys.orig_argv = self.request["command"]
        sys.modules["__main__"] = ModuleType("__main__")
        vars(sys.modules["__main__"]).update(__builtins__=builtins, __annotations__={})
        if PathFinder.find_spec("sitecustomize"):
            import_module("sitecustomize")

    def run(self) -> None:
        self._become()
        first, *others = self.request["arguments"]
        try:
            if first == "-m":
                sys.argv = ["-m", *others[1:]]
                runpy._run_module_as_main(others[0])  # type: ignore[attr-defined]
            else:
                sys.argv, main = [first, *others], vars(sys.modules["__main__"])
                main.update(__file__=first, __cached__=None, __loader__=SourceFileLoader("__main__", first))
                exec(compile(Path(first).read_bytes(), first, "exec", dont_inherit=True), main)
        except SystemExit:
            raise
        except BaseException as error:
            frames = error.__traceback__ and error.__traceback__.tb_next  # without this one
            sys.excepthook(type(error), error.with_traceback(frames), frames)
            sys.exit(1)


def _forget_parents_state() -> None:
    """Python's own `random` is seeded anew by a fork."""
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
    if random := sys.modules.get("numpy.random"):
        random.seed()
    if tempfile := sys.modules.get("tempfile"):
        vars(tempfile)["tempdir"] = None
