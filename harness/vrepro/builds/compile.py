"""Compiles vLLM's native code from source for this node's GPUs, through a compiler cache."""

import os
import shutil
import tempfile
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from vrepro.builds.cache import Cache
from vrepro.builds.repositories import unpack, version_at
from vrepro.errors import UntestableError
from vrepro.gpus import amd_gpu_properties
from vrepro.process.tools import git, run_tool

# Each makes vLLM's setup.py take a binary of some other commit in place of compiling.
_SHORTCUTS = ("VLLM_USE_PRECOMPILED", "VLLM_PRECOMPILED_")


def has_compiler(settings: Mapping[str, str]) -> bool:
    folders = [settings.get("PATH", os.defpath), f"{settings.get('ROCM_PATH', '/opt/rocm')}/bin"]
    return bool(shutil.which("hipcc", path=os.pathsep.join(folders)))


def architectures(settings: Mapping[str, str]) -> str:
    """Only this node's architectures. The nine that vLLM's image lists take many times longer."""
    versions = {card["gfx_target_version"] for card in amd_gpu_properties() if "gfx_target_version" in card}
    names = sorted(f"gfx{number // 10000}{number // 100 % 100:x}{number % 100:x}" for number in versions)
    listed = settings.get("PYTORCH_ROCM_ARCH", "").replace(";", " ").split()
    own = [name for name in listed if name.partition(":")[0] in names]  # with their features, such as xnack
    if not (chosen := ";".join(own or listed or names)):
        raise UntestableError("cannot tell this node's GPU architecture; set PYTORCH_ROCM_ARCH, as in gfx950")
    return chosen


def compile_commit(
    repository: Path,
    commit: str,
    diffs: Sequence[str],
    python: Path,
    settings: Mapping[str, str],
    cache: Cache,
    folder: Path,
) -> None:
    """Fills `folder` with the wheel of the commit and diffs. `python` has ROCm's torch."""
    is_cached = any(shutil.which(name, path=settings.get("PATH")) for name in ("sccache", "ccache"))
    cache.announce(
        f"compiling {commit[:9]}" + ("" if is_cached else "; install ccache to make the next quicker")
    )
    compiler_cache = cache.entry("jit", "compiler")
    with tempfile.TemporaryDirectory(dir=folder) as name:
        source = Path(name)
        unpack(repository, commit, source)
        for diff in diffs:
            command = ("apply", "--exclude=tests/*", "--exclude=docs/*", "--ignore-whitespace", "-")
            git(source, *command, stdin=diff.encode(), purpose=f"apply a patch to commit {commit[:9]}")
        env = {"CCACHE_DIR": str(compiler_cache / "ccache"), "SCCACHE_DIR": str(compiler_cache / "sccache")}
        env |= {name: value for name, value in settings.items() if not name.startswith(_SHORTCUTS)}
        env |= {
            "PATH": os.pathsep.join([str(python.parent), settings.get("PATH", os.defpath)]),
            "VLLM_TARGET_DEVICE": "rocm",
            "PYTORCH_ROCM_ARCH": architectures(settings),
            "SETUPTOOLS_SCM_PRETEND_VERSION": version_at(repository, commit),  # the copy has no history
            "CCACHE_BASEDIR": str(source),  # so that builds in other folders hit
            "CCACHE_NOHASHDIR": "1",
        }
        purpose = f"compile commit {commit[:9]}; if it needs a fix to build, carry one along with --patch"
        run_tool([python, "setup.py", "bdist_wheel", "--dist-dir=dist"], purpose, cwd=source, env=env)
        if not (built := next(source.glob("dist/vllm-*.whl"), None)):
            raise UntestableError(f"compiling commit {commit[:9]} made no wheel")
        with zipfile.ZipFile(built) as wheel:
            for member in wheel.infolist():
                Path(wheel.extract(member, folder)).chmod(member.external_attr >> 16 & 0o777 | 0o600)
