"""Shares bytecode between trees by content. Neighbouring commits, and a patched tree, differ in few files."""

import _imp
import contextlib
import hashlib
import marshal
import os
import sys
from importlib.machinery import SourceFileLoader
from types import CodeType
from typing import Any


def share_through(folder: str) -> None:
    """Python still keeps a tree's own bytecode beside its sources, and asks here only when there is none."""
    compile_source = SourceFileLoader.source_to_code

    def source_to_code(loader: SourceFileLoader, source: Any, path: Any, *args: Any, **options: Any) -> Any:
        if args or options or not isinstance(source, bytes) or "/site-packages/" in str(path):
            return compile_source(loader, source, path, *args, **options)
        name = (
            f"{hashlib.sha256(source).hexdigest()[:32]}.{sys.implementation.cache_tag}.{sys.flags.optimize}"
        )
        shared = f"{folder}/{name}"
        with contextlib.suppress(OSError, EOFError, ValueError, TypeError), open(shared, "rb") as file:  # noqa: PTH123
            if isinstance(code := marshal.loads(file.read()), CodeType):
                _imp._fix_co_filename(code, os.fsdecode(path))  # type: ignore[attr-defined]
                return code
        code = compile_source(loader, source, path)
        # The loader writes whole files or none, and ignores a full disk.
        loader.set_data(shared, marshal.dumps(code))
        return code

    SourceFileLoader.source_to_code = source_to_code  # type: ignore[method-assign, assignment]
