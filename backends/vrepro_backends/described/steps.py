"""Whether the worker is in a step that serves requests. Dummy batches have made-up tokens and positions."""

import contextlib
from collections.abc import Iterator

is_serving = False


@contextlib.contextmanager
def serving() -> Iterator[None]:
    global is_serving
    is_serving = True
    try:
        yield
    finally:
        is_serving = False
