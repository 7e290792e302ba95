"""Official releases from the package index: their Python files, and the dependencies that all trees share."""

import json
import os
import shutil
import sys
from importlib.metadata import PathDistribution
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from vrepro.builds.cache import Cache
from vrepro.builds.spec import PINNED_RELEASE
from vrepro.builds.trees import is_python_side
from vrepro.digests import digest
from vrepro.errors import UntestableError
from vrepro.paths import files_under
from vrepro.process.tools import ToolError, uv

LATEST = "latest"
# A ROCm install has none of NVIDIA's kernel libraries, and vLLM takes other paths when it finds them.
_LEFT_OUT = (
    "fastsafetensors",
    "flashinfer",
    "humming-kernels",
    "instanttensor",
    "nvidia-",
    "nvtx",
    "pynvvideocodec",
    "quack-kernels",
    "tilelang",
    "tokenspeed-mla",
    "torchaudio",
    "torchcodec",
)
_FOR_OLDER_RELEASES = ("gguf",)
# No compiled file is kept, so any release's wheel will do on any machine and Python.
_ANY_WHEEL = ("--python-version", "3.12", "--python-platform", "x86_64-manylinux_2_39")


def list_releases() -> list[str]:
    """Those with a wheel, newest first. uv cannot list versions, so pip does, on uv's index if one is set."""
    index = os.environ.get("UV_DEFAULT_INDEX") or os.environ.get("UV_INDEX_URL")
    platforms = ["manylinux1", "manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, 40))]
    options = ["--json", "--python-version=3.12", "--only-binary=:all:"]
    options += [f"--platform={platform}_x86_64" for platform in platforms]
    options += [f"--index-url={index}"] if index else []
    command = ("tool", "run", "--python", sys.executable, "--from", "pip>=25.1", "pip", "index", "versions")
    output = uv(
        *command, "vllm", *options, purpose="list vLLM's releases; check the package index, or give --repo"
    )
    return json.loads(output)["versions"]


def newest_release() -> str:
    return max((name for name in list_releases() if not Version(name).is_prerelease), key=Version)


def release_tree(version: str, cache: Cache) -> Path:
    def download(folder: Path) -> None:
        cache.announce(f"downloading vLLM {version}")
        options = (
            "--no-deps",
            "--no-cache",
            "--only-binary",
            ":all:",
            "--python",
            sys.executable,
            *_ANY_WHEEL,
        )
        try:
            uv(
                "pip",
                "install",
                *options,
                "--target",
                folder,
                f"vllm=={version}",
                purpose=f"get vLLM {version}",
            )
        except ToolError as error:
            if "no version of" not in " ".join(error.output.split()):
                raise
            fix = f"`pip index versions vllm` lists them, and {PINNED_RELEASE} is the pinned one"
            raise UntestableError(f"vLLM has no release {version}; {fix}") from error
        shutil.rmtree(folder / "bin", ignore_errors=True)
        for file in files_under(folder / "vllm"):
            if not is_python_side(str(file.relative_to(folder))):
                file.unlink()

    return cache.entry("trees", version, download)


def shared_python(cache: Cache, release: str | None = None) -> Path:
    """The Python of an environment that holds the pinned release's dependencies, but no vLLM.

    A later release may need packages that the pinned one lacks, so it gets an environment of its own.
    """
    version = max(PINNED_RELEASE, release or PINNED_RELEASE, key=Version)

    def install(folder: Path) -> None:
        metadata = PathDistribution(next(release_tree(version, cache).glob("vllm-*.dist-info")))
        wanted = [
            str(requirement)
            for requirement in map(Requirement, metadata.requires or [])
            if (requirement.marker is None or requirement.marker.evaluate({"extra": ""}))
            and not canonicalize_name(requirement.name).startswith(_LEFT_OUT)
        ]
        cache.announce(f"installing the dependencies of vLLM {version} (6 GB, once)")
        purpose = "install vLLM's dependencies"
        uv("venv", "--relocatable", "--python", sys.executable, folder, purpose=purpose)
        uv("pip", "install", "--python", folder, *wanted, *_FOR_OLDER_RELEASES, purpose=purpose)

    key = digest([sys.version, sys.base_prefix, *_LEFT_OUT, *_FOR_OLDER_RELEASES])
    return cache.entry("environments", f"{version}-{key}", install) / "bin" / "python"
