"""Errors that say only that AITER's source does not fit this machine or this build."""

import os
import re
import traceback

_NAMES_AITER = re.compile(r"'aiter\b")


def explain(error: BaseException) -> str | None:
    if not (depth := os.environ.get("VREPRO_AITER")):
        return None
    modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]
    is_in_aiter = any(module.startswith(("aiter", "flydsl")) for module in modules)
    if isinstance(error, ImportError | OSError) and is_in_aiter and not _NAMES_AITER.search(str(error)):
        return f"AITER's Python needs what this machine lacks: {error!r}"
    is_missing = isinstance(error, ImportError | AttributeError) and _NAMES_AITER.search(str(error))
    is_other_call = isinstance(error, TypeError) and re.search(r"\(\) (got|takes|missing)", str(error))
    if depth != "pinned" and (is_missing or is_other_call):
        return f"This AITER is not the build's pin, and does not fit it: {error!r}; use --aiter pinned."
    return None
