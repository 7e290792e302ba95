"""What the worker is doing: `loading` weights, `profiling` with made-up tokens, or `serving` requests."""

import contextlib
from collections.abc import Iterator

is_loading = is_profiling = is_serving = False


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


def serving() -> contextlib.AbstractContextManager[None]:
    return _set("is_serving")
