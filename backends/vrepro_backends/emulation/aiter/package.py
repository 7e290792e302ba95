"""Lays the table out as AITER's modules.

A dry run has the rows, and every other name that the build cannot do without. A run that computes has the
rows with values. Any other name fails to import, as with an older AITER.
"""

import contextlib
import functools
import os
import sys
from collections.abc import Iterator
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

import torch

from vrepro_backends import events

from ..config import config
from ..inventions import caller, module_of, note_guess
from ..modes.dry.custom_ops import leave_to_fake
from ..rows import Row, Support, note_skipped
from . import (  # noqa: F401
    attention,
    communication,
    gemm,
    hyper_connections,
    indexer,
    moe,
    mxfp4_indexer,
    names,
    quant,
    recurrent,
    triton_moe,
    tuning,
)
from .table import AITER

_IS_DRY = config().mode == "dry"
_BY_PATH = {
    f"{module}.{row.name}": row
    for row in AITER
    for module in row.modules
    if _IS_DRY or row.support is not Support.SHAPES or row.must_exist
}
# AITER keeps a function's name when it moves it to another module.
_BY_NAME = {row.name: row for row in reversed(AITER)} if _IS_DRY else {}


def _with_parents(paths: list[str]) -> set[str]:
    return {path.rsplit(".", up)[0] for path in paths for up in range(path.count(".") + 1)}


@functools.cache
def _of_the_build() -> set[str]:
    spec, cache = find_spec("vllm"), os.environ.get("VREPRO_BYTECODE")  # All builds share that folder.
    used = (
        names.used_by(Path(spec.origin).parent, Path(cache) if cache else None)
        if spec and spec.origin
        else {}
    )
    return _with_parents([name for name, is_needed in used.items() if is_needed or row_for(name)])


_OF_THE_TABLE = _with_parents([path.rpartition(".")[0] for path in _BY_PATH])


def is_module(path: str) -> bool:
    return path in _OF_THE_TABLE


def _exists(path: str) -> bool:
    return is_module(path) or (_IS_DRY and path in _of_the_build())


def row_for(path: str) -> Row | None:
    return _BY_PATH.get(path) or _BY_NAME.get(path.rpartition(".")[2])


def _note_absent(path: str) -> None:
    if module_of(caller()).startswith("vllm."):
        note_guess(f"whether {path} exists (no, since it has no stand-in)")


class Name(ModuleType):
    """A module of AITER, or a name that has no row: the build's imports do not say which of the two it is."""

    def __getattr__(self, name: str) -> Any:
        path = f"{self.__name__}.{name}"
        if path in _BY_PATH:  # Only a name that the table lacks costs a scan of the build.
            return _BY_PATH[path].member
        if not name.startswith("__"):
            # A module may bear the name of its function, and then both are in use.
            has_members = is_module(path) or _exists(f"{path}.{name}")
            if not has_members and (row := row_for(path)):
                return row.member
            if _exists(path):
                return import_module(path)
            _note_absent(path)
        elif name == "__signature__":
            self._give_up()
        raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}", name=name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """In a dry run, an op that has a fake implementation in vLLM may call a function that has no row."""
        if row := row_for(self.__name__):  # Importing the module of that name has hidden the function.
            return row.member(*args, **kwargs)
        if _IS_DRY:
            note_skipped("aiter", self.__name__.rpartition(".")[2])
            leave_to_fake(sys._getframe(1))
        return self._give_up()

    def _give_up(self, *args: Any) -> NoReturn:
        further = "; --aiter pinned runs AITER's own Python, and goes further" if _IS_DRY else ""
        raise events.untestable(f"The described GPU has no stand-in for {self.__name__}{further}.")

    __getitem__ = __iter__ = __int__ = __index__ = __float__ = __lt__ = __le__ = __gt__ = __ge__ = _give_up
    __add__ = __radd__ = __mul__ = __rmul__ = __floordiv__ = __rfloordiv__ = __rmod__ = _give_up


class _Finder(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name.startswith("aiter.") and _exists(name):
            return ModuleSpec(name, self, is_package=True)
        if name.startswith("aiter."):
            _note_absent(name)
        return None

    def exec_module(self, module: ModuleType) -> None:
        module.__class__ = Name
        places = ((*path.rpartition("."), row) for path, row in _BY_PATH.items())
        vars(module).update({name: row.member for owner, _, name, row in places if owner == module.__name__})


def fill(package: ModuleType) -> None:
    sys.meta_path.append(finder := _Finder())
    finder.exec_module(package)
    for row in _BY_PATH.values():
        if "torch.ops.aiter" in row.modules:
            setattr(torch.ops.aiter, row.name, row.member)


@contextlib.contextmanager
def with_flash_attn() -> Iterator[None]:
    """The `flash_attn` of ROCm's images, for a moment only: others would want more of it than there is."""

    def flash_attn_varlen_func(*args: Any, return_attn_probs: bool = False, **kwargs: Any) -> Any:
        return attention.flash_attn_varlen_func(*args, return_lse=return_attn_probs, **kwargs)

    package = sys.modules["flash_attn"] = ModuleType("flash_attn")
    vars(package).update(flash_attn_varlen_func=flash_attn_varlen_func)
    try:
        yield
    finally:
        del sys.modules["flash_attn"]
