"""What it takes to find a job again: a file in the folder of each run on a cluster, until it has a result."""

import contextlib
import os
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path

from filelock import lock_descriptor

from vrepro.errors import InputError
from vrepro.records import Record
from vrepro.store.folders import HANDLE_FILE, RESULT_FILE, read_document

HANDLE_FORMAT = 1


class JobHandle(Record):
    format: int = HANDLE_FORMAT
    address: str
    job_id: str
    node: str
    other_nodes: list[str] = []
    """Of a run on several nodes."""
    profile: str
    content: str
    started: datetime
    grace: float | None
    """How long its lease lasts without a renewal; None for a detached job."""
    deviations: list[str] = []
    identity: str | None = None


def read_handle(folder: Path) -> JobHandle:
    return read_document(
        folder / HANDLE_FILE, JobHandle, "its job cannot be found, so run the scenario again"
    )


def uncollected(store: Path) -> list[Path]:
    folders = (handle.parent for handle in sorted(store.glob(f"*/{HANDLE_FILE}")))
    return [folder for folder in folders if not (folder / RESULT_FILE).exists()]


@contextlib.contextmanager
def only_client_of(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # NFS cannot lock a folder.
            if not lock_descriptor(descriptor, blocking=False):
                raise InputError(f"another vrepro is following {folder.name}; wait for it, or stop it")
        yield
    finally:
        os.close(descriptor)


def is_followed(folder: Path) -> bool:
    with contextlib.suppress(InputError), only_client_of(folder):
        return False
    return True
