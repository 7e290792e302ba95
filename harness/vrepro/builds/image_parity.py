"""What vLLM's ROCm image has and its ROCm wheel lacks, added so that both run the same kernels."""

import contextlib
import os
from collections.abc import Mapping
from dataclasses import replace

from packaging.utils import canonicalize_version

from vrepro.builds.build import Build
from vrepro.builds.cache import Cache, writing
from vrepro.builds.compile import has_compiler
from vrepro.builds.installed import Identity
from vrepro.builds.requirements import arguments_of, name_of, text_of
from vrepro.builds.resolver import added_packages
from vrepro.builds.trees import BASE_DOCKERFILE
from vrepro.builds.wheels import index_of
from vrepro.errors import UntestableError
from vrepro.paths import cache_root
from vrepro.process.tools import ToolError, run_tool, uv

SDK_INDEX_VARIABLE = "VREPRO_ROCM_SDK_INDEX"


def with_packages_from_git(
    build: Build, install: Identity, settings: Mapping[str, str], cache: Cache
) -> Build:
    """Adds the image's git packages. They can hold default kernels, which vLLM would silently replace."""
    for wanted in build.requirements.from_git if build.requirements else ():
        tag, present = (wanted.url or "").rpartition("@")[2], install.packages.get(name_of(wanted))
        if present and canonicalize_version(present) == canonicalize_version(tag):
            continue
        if index_of(settings):  # Empty on a node that is to fetch nothing.
            with contextlib.suppress(ToolError):
                added = added_packages([str(wanted)], install, {}, cache, with_dependencies=False)
                build = replace(build, added=(*build.added, added))
                continue
        note = f"This build's image has {wanted.name} {tag}, but {present or 'none'} is here."
        build = replace(build, unchecked=(*build.unchecked, note))
    return build


def _install_headers(build: Build, version: str, settings: Mapping[str, str], cache: Cache) -> None:
    dockerfile = text_of(build.requirements.folder / BASE_DOCKERFILE) if build.requirements else ""
    named = arguments_of(dockerfile).get("ROCM_RELEASE_WHEELS_MULTIARCH_URL")
    purpose = f"install ROCm's headers, which AITER compiles with; name their index in {SDK_INDEX_VARIABLE}"
    if not (index := settings.get(SDK_INDEX_VARIABLE, named)):
        raise UntestableError(f"cannot {purpose}")
    cache.announce(f"installing the headers of ROCm {version}")
    options = ("--python", build.python, "--default-index", index, "--no-deps")
    uv("pip", "install", *options, f"rocm-sdk-devel=={version}", purpose=purpose)
    run_tool([build.python, "-m", "rocm_sdk", "init"], "unpack ROCm's headers")


def with_rocm_headers(build: Build, install: Identity, settings: Mapping[str, str], cache: Cache) -> Build:
    """From ROCm 10 on, the wheel brings ROCm as packages, but not the one with the headers and `hipcc`."""
    environment, version = build.python.parents[1], install.packages.get("rocm-sdk-core")
    if not (version and install.package and environment.is_relative_to(cache_root())):
        return build
    try:
        with writing(environment):
            if not (done := environment / "has-headers").exists():
                _install_headers(build, version, settings, cache)
                done.touch()
    except UntestableError:
        if not has_compiler(settings):
            raise
        note = f"AITER compiled with this node's own ROCm, since the headers of {version} were out of reach."
        return replace(build, unchecked=(*build.unchecked, note))
    # As the image sets them.
    devel, core = (install.package.parent / f"_rocm_sdk_{part}" for part in ("devel", "core"))
    variables = dict.fromkeys(("ROCM_PATH", "ROCM_HOME", "HIP_PATH"), str(devel)) | {
        "HIP_CLANG_PATH": str(devel / "lib/llvm/bin"),
        "HIP_DEVICE_LIB_PATH": str(core / "lib/llvm/amdgcn/bitcode"),
        "PATH": os.pathsep.join([str(devel / "bin"), settings.get("PATH", os.defpath)]),
    }
    return replace(build, variables=variables)
