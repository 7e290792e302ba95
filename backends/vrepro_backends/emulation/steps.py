"""Whether the worker is `loading` weights, `profiling`, `making_cache`, `warming_up` or `serving`."""

import contextlib
from collections.abc import Iterator

is_loading = is_making_cache = is_warming_up = is_profiling = is_serving = False
has_skipped_layer = False
"""In this pass of a dry run."""


@contextlib.contextmanager
def _set(flag: str) -> Iterator[None]:
    globals()[flag] = True
    try:
        yield
    finally:
        globals()[flag] = False


def loading() -> contextlib.AbstractContextManager[None]:
    return _set("is_loading")


def profiling() -> contextlib.AbstractContextManager[None]:
    """Matrix products then give zeros, since nobody reads their numbers."""
    return _set("is_profiling")


def making_cache() -> contextlib.AbstractContextManager[None]:
    return _set("is_making_cache")


def warming_up() -> contextlib.AbstractContextManager[None]:
    return _set("is_warming_up")


def serving() -> contextlib.AbstractContextManager[None]:
    """A warm-up takes the same way with requests of its own, whose cache nobody reads."""
    return contextlib.nullcontext() if is_warming_up else _set("is_serving")
