"""Container images as builds. The build's Python is a small program that enters the image."""

import json
import os
import re
import shlex
import shutil
import sys
from dataclasses import replace
from pathlib import Path

from vrepro.builds.build import Build, Container
from vrepro.builds.cache import Cache
from vrepro.builds.installed import identify
from vrepro.builds.patches import Patch, apply_patches, refuse_native
from vrepro.digests import digest
from vrepro.errors import UntestableError
from vrepro.paths import BACKENDS_PACKAGE, cache_root
from vrepro.process import enter_container
from vrepro.process.tools import ToolError, run_tool

ENGINE_VARIABLE = "VREPRO_CONTAINER_ENGINE"
# Compiled files stay in the image, behind links that lead nowhere outside it.
_COPY_PACKAGE = """\
import os, shutil, sys
def take(source, target):
    shutil.copyfile(source, target) if source.endswith((".py", ".json")) else os.symlink(source, target)
shutil.copytree(sys.argv[1], sys.argv[2], copy_function=take, ignore=shutil.ignore_patterns("__pycache__"))
"""


class NoEngineError(UntestableError):
    fix = (
        "for image: builds, start Docker or Podman and let this user use it, "
        "or run Ray inside the image and use --build current"
    )

    def __str__(self) -> str:
        return f"{self.args[0]}; {self.fix}"


def find_engine() -> str:
    """The first engine that answers. A machine often has Docker's client and no daemon."""
    names = [os.environ[ENGINE_VARIABLE]] if os.environ.get(ENGINE_VARIABLE) else ["docker", "podman"]
    trouble = f"{' or '.join(names)} is not installed"
    for engine in filter(None, map(shutil.which, names)):
        try:
            run_tool([engine, "info"], "ask it")
            return engine
        except ToolError:
            trouble = f"`{Path(engine).name} info` fails"
    raise NoEngineError(f"no container engine answers ({trouble})")


def mount(path: Path, *, writable: bool = False) -> str:
    """Each folder is mounted at its own path, so that paths hold inside the container too."""
    if ":" in str(path):
        raise UntestableError(f"cannot mount {path}, whose name has a colon; move it")
    return f"--volume={path}:{path}:{'rw' if writable else 'ro'}"


def _options(*, is_rootless_podman: bool) -> list[str]:
    """For every use of the image. As this user, or the caches would fill with root's files."""
    user = ["--userns=keep-id", "--group-add=keep-groups"] if is_rootless_podman else []
    return [
        *(user or [f"--user={os.geteuid()}:{os.getegid()}"]),
        "--network=host",  # the server listens on the node's loopback
        "--pids-limit=-1",  # Podman allows 2,048 threads, which eight ranks exceed
        "--security-opt=label=disable",
        "--label=vrepro=1",
        "--env=USER=vrepro",  # torch asks for a name, and the image does not know this user
        mount(cache_root(), writable=True),
        *([] if BACKENDS_PACKAGE.is_relative_to(cache_root()) else [mount(BACKENDS_PACKAGE)]),
    ]


def with_registry(name: str) -> str:
    """As Docker reads a name. Podman would ask at a terminal which registry is meant, or refuse."""
    first, _, rest = name.partition("/")
    return name if rest and (first == "localhost" or re.search("[.:]", first)) else f"docker.io/{name}"


def _inspect(engine: str, name: str, cache: Cache) -> tuple[str, str]:
    """The image's id and digest. One that the node has is not pulled again."""
    inspect = [engine, "image", "inspect", "--", name]
    try:
        found = run_tool(inspect, f"find {name}")
    except ToolError:
        cache.announce(f"pulling {name}")
        purpose = f"pull {name}; check the tag, since nightly ones expire"
        run_tool([engine, "pull", "--quiet", "--", with_registry(name)], purpose)
        found = run_tool(inspect, f"find {name}")
    image = json.loads(found)[0]
    return image["Id"], (image.get("RepoDigests") or [image["Id"]])[0].rpartition("@")[2]


def _python_inside(container: Container, image_id: str, cache: Cache) -> Path:
    options = _options(is_rootless_podman=container.is_rootless_podman)
    settings = json.dumps({"engine": container.engine, "image": image_id, "options": options})
    program = Path(enter_container.__file__).read_text()

    def write(folder: Path) -> None:
        (folder / "settings.json").write_text(settings)
        (folder / "enter.py").write_text(program)
        here = '"${0%/*}"'
        start = f'exec {shlex.quote(sys.executable)} -I -S {here}/enter.py {here}/settings.json "$@"'
        (folder / "python-in-image").write_text(f"#!/bin/sh\n{start}\n")
        (folder / "python-in-image").chmod(0o755)

    return (
        cache.entry("environments", f"image-{digest([settings, program, sys.executable])}", write)
        / "python-in-image"
    )


def image_build(name: str, patches: list[Patch], cache: Cache) -> Build:
    engine = find_engine()
    image_id, image_digest = _inspect(engine, name, cache)
    is_rootless_podman = bool(os.geteuid()) and "podman" in run_tool([engine, "--version"], "run it").lower()
    container = Container(engine, image_digest, is_rootless_podman)
    python = _python_inside(container, image_id, cache)
    identity = identify(python, {key: value for key, value in os.environ.items() if key != "PYTHONPATH"})
    if not (package := identity.package):
        raise UntestableError(f"the python3 of {name} has no vLLM; name an image that holds one")
    build = Build(
        spec=f"image:{name}",
        id=f"image-{image_id.rpartition(':')[2][:16]}",
        python=python,
        package=package,
        native=f"the image {name}",
        version=identity.version,
        commit=identity.commit,
        aiter_version=identity.aiter,
        prebuilt_aiter=identity.prebuilt_aiter,
        prebuilt_flydsl=identity.prebuilt_flydsl,
        container=container,
    )
    if not patches:
        return build
    refuse_native(patches)

    def patched_copy(folder: Path) -> None:
        run_tool(
            [python, "-c", _COPY_PACKAGE, package, folder / "vllm"], "copy vLLM out of the image", cwd=folder
        )
        apply_patches(folder, patches, build.spec, cache)

    tree = cache.entry("trees", f"{build.id}+{digest(patch.text for patch in patches)}", patched_copy)
    return replace(
        build, id=tree.name, tree=tree, package=tree / "vllm", patches=tuple(patch.name for patch in patches)
    )
