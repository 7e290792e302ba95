"""Prints which vLLM this Python would import, and what it would run on.

Run by the build's Python, which may be old and has no vrepro. It imports neither vLLM nor torch, to be quick.
"""

from __future__ import annotations

import json
import platform
import re
from importlib import metadata, util
from pathlib import Path


def version_of(*names: str) -> str | None:
    return next((found.version for name in names for found in metadata.distributions(name=name)), None)


def folder_of(package: str) -> Path | None:
    spec = util.find_spec(package)
    return Path(spec.origin).resolve().parent if spec and spec.origin else None


def search(folder: Path | None, name: str, pattern: str) -> str | None:
    match = folder and (folder / name).is_file() and re.search(pattern, (folder / name).read_text())
    return match[1] if match else None


def main() -> None:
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
    }
    print(json.dumps(identity, default=str))


if __name__ == "__main__":
    main()
