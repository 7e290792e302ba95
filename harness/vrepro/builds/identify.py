"""Prints which vLLM this Python would import, and what it would run on.

Run by the build's Python, which may be old and has no vrepro. It imports neither vLLM nor torch, to be quick.
"""

from __future__ import annotations

import json
import platform
import re
import sys
from importlib import metadata, util
from pathlib import Path


def version_of(*names: str) -> str | None:
    return next((found.version for name in names for found in metadata.distributions(name=name)), None)


def folder_of(package: str) -> Path | None:
    spec = util.find_spec(package)
    return Path(spec.origin).resolve().parent if spec and spec.origin else None


def read(folder: Path | None, name: str) -> str:
    return (folder / name).read_text("utf-8") if folder and (folder / name).is_file() else ""


def search(folder: Path | None, name: str, pattern: str) -> str | None:
    match = re.search(pattern, read(folder, name))
    return match[1] if match else None


def installed() -> dict[str, str]:
    """From the folders' names, since reading all their metadata takes a fifth of a second."""
    found: dict[str, str] = {}
    for folder in (one for entry in sys.path if entry for one in Path(entry).glob("*-*.dist-info")):
        name, _, version = folder.stem.partition("-")
        found.setdefault(re.sub(r"[_.]+", "-", name).lower(), version)
    return found


def main() -> None:
    """Its arguments are modules to look for."""
    package, aiter = folder_of("vllm"), folder_of("aiter")
    identity = {
        "package": package,
        "metadata": package and next(package.parent.glob("vllm-*.dist-info"), None),
        "version": version_of("vllm"),
        "commit": search(package, "_version.py", r"""[+'"]g([0-9a-f]{7,40})\b"""),
        "python": platform.python_version(),
        "torch": version_of("torch"),
        "triton": version_of("triton", "triton-rocm", "pytorch-triton-rocm"),
        "transformers": version_of("transformers"),
        "rocm": search(folder_of("torch"), "version.py", r"""\bhip\b.*= ['"](.+)['"]"""),
        "aiter": version_of("amd-aiter"),
        "prebuilt_aiter": sorted(aiter.glob("jit/*.so")) if aiter else [],
        "prebuilt_flydsl": aiter and next(aiter.glob("jit/flydsl_cache"), None),
        "timeouts": re.findall(
            r"(?m)^    (\w*distributed_timeout_seconds):", read(package, "config/parallel.py")
        ),
        "packages": installed(),
        "absent": [name for name in sys.argv[1:] if name not in sys.modules and not util.find_spec(name)],
    }
    print(json.dumps(identity, default=str))


if __name__ == "__main__":
    main()
