"""The packages that AITER's own Python imports, for a dry run on a build that has no AITER installed."""

import re
from pathlib import Path

from vrepro.builds.build import Build
from vrepro.builds.cache import Cache
from vrepro.digests import digest
from vrepro.process.tools import uv

# vLLM's own dependencies cover the rest, and must not be shadowed.
_ALWAYS = ("pandas<3", "python-dateutil", "pytz", "tzdata", "pybind11")


def aiter_packages(build: Build, cache: Cache) -> Path:
    """A folder for the path."""
    assert build.aiter
    setup = build.aiter.path / "setup.py"
    pins = re.findall(r"flydsl[=>]=[\w.+]+", setup.read_text()) if setup.exists() else []
    wanted = [*_ALWAYS, *pins[:1]]

    def install(folder: Path) -> None:
        cache.announce("installing what AITER's Python needs")
        options = ("--no-deps", "--only-binary", ":all:", "--python", build.python, "--target", folder)
        uv("pip", "install", *options, *wanted, purpose="install what AITER's Python needs")

    return cache.entry("environments", f"aiter-{digest([str(build.python), *wanted])}", install)
