"""Unpacks the commits that a search is likely to ask for next, while this run is under way."""

import contextlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from vrepro.builds.cache import Cache
from vrepro.builds.repositories import commit_source
from vrepro.builds.spec import Commit, parse_spec


def _unpack(text: str) -> None:
    # A release's download or a compile could outlast the run, and half of them would be wasted.
    if isinstance(spec := parse_spec(text), Commit):
        with Cache() as cache:
            commit_source(spec, cache)


@contextlib.contextmanager
def preparing(specs: Sequence[str]) -> Iterator[None]:
    """An error stays in its future: the run that asks for that build will meet it, and report it."""
    pool = ThreadPoolExecutor(1)
    for spec in specs:
        pool.submit(_unpack, spec)
    try:
        yield
    finally:
        pool.shutdown(cancel_futures=True)
