"""The folders in which AITER keeps the kernels that it compiles when they are first called."""

import contextlib
import shutil
from pathlib import Path

from vrepro.builds.build import Build
from vrepro.builds.cache import Cache, writing
from vrepro.digests import digest
from vrepro.gpus import Gpus
from vrepro.process.tools import run_tool

_COPY = (
    "import shutil, sys; shutil.copytree(*sys.argv[1:], copy_function=shutil.copyfile, dirs_exist_ok=True)"
)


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


def flydsl_folder(build: Build, aiter_jit: Path, cache: Cache) -> Path:
    """A value for FLYDSL_RUNTIME_CACHE_DIR, which AITER would otherwise point into its own package too."""
    folder = aiter_jit.with_name("flydsl")
    if build.aiter or not (prebuilt := build.prebuilt_flydsl):
        return folder

    def copy_out(seed: Path) -> None:  # by the build's Python, since the files may be inside an image
        run_tool(
            [build.python, "-c", _COPY, prebuilt, seed], "copy AITER's prebuilt FlyDSL kernels", cwd=seed
        )

    with writing(folder):
        if not folder.exists():
            key = digest([str(build.python), str(build.aiter_version), str(prebuilt)])
            partial = folder.with_suffix(".partial")
            shutil.copytree(cache.entry("jit", f"flydsl-{key}", copy_out), partial, dirs_exist_ok=True)
            partial.rename(folder)
    return folder
