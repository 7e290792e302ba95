"""Official releases from the package index, and their Python files."""

import json
import os
import shutil
import sys
from pathlib import Path

from packaging.version import Version

from vrepro.builds.cache import Cache
from vrepro.builds.spec import PINNED_RELEASE
from vrepro.builds.trees import is_python_side
from vrepro.errors import UntestableError
from vrepro.paths import files_under
from vrepro.process.tools import ToolError, uv

LATEST = "latest"
# No compiled file is kept, so any release's wheel will do on any machine and Python.
_ANY_WHEEL = ("--python-version", "3.12", "--python-platform", "x86_64-manylinux_2_39")


def list_releases() -> list[str]:
    """The releases with a wheel, newest first. uv cannot list versions, so this asks pip."""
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
