"""The folder in which AITER keeps the kernels that it compiles when they are first called."""

import contextlib
from pathlib import Path

from vrepro.builds.build import Build
from vrepro.builds.cache import Cache
from vrepro.digests import digest
from vrepro.gpus import Gpus


def aiter_jit_folder(build: Build, gpus: Gpus, cache: Cache, cold_folder: Path | None = None) -> Path:
    """A value for AITER_JIT_DIR. Builds with the same AITER and Python share it, as a bisect's do.

    Left alone, AITER builds inside its own package, which an image forgets and most users cannot write.
    """
    prebuilt = () if build.aiter else build.prebuilt_aiter
    revision = build.aiter.commit if build.aiter else str(build.aiter_version)
    key = digest([str(build.python), revision, str(gpus.name), *map(str, prebuilt)])
    folder = (cold_folder or cache.entry("jit", f"aiter-{key}")) / "aiter"
    folder.mkdir(parents=True, exist_ok=True)
    for module in prebuilt:  # With the variable set, AITER no longer looks in its package.
        with contextlib.suppress(FileExistsError):
            (folder / module.name).symlink_to(module)
    return folder
