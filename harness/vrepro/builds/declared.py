"""The modules outside its own Python files that a build imports, and whether it declares them."""

import re
from collections.abc import Iterable
from pathlib import Path

from vrepro.builds.build import Build
from vrepro.builds.cache import Cache
from vrepro.builds.requirements import installed_by, listed_in, name_of, text_of
from vrepro.builds.trees import BASE_DOCKERFILE, IMAGE_DOCKERFILE
from vrepro.digests import digest
from vrepro.process.tools import ToolError, run_tool

# An import, or a look for a module by its name.
_IMPORT = (
    r"^\s*import \K\w+(?=[\w.]*(?: as \w+)?\s*(?:#|$))|^\s*from \K\w+(?=[\w.]* import )"
    r"|(?:module\w*|find_spec|PlaceholderModule)\(\s*\"\K\w+"
)
_LIST = "modules.txt"
_REPOSITORY = re.compile(r"https://[\w.-]+/[\w.-]+/([\w.-]+?)\.git\b")
_EXTENSION = re.compile(r"Extension\(\s*name=\"(vllm\.[\w.]+)\"")
_GENERATED = re.compile(r"[\"'](?:vllm/)?((?:third_party/|vllm_flash_attn)\w*)")


def words_of(text: str) -> list[str]:
    return re.findall(r"[a-z0-9]+", text.lower())


def imported_by(build: Build, cache: Cache) -> set[str]:
    """The top-level modules that the build's Python files import."""

    def search(folder: Path) -> None:
        # Ten times quicker than reading the tree in Python.
        found = run_tool(["grep", "-rhoP", "--include=*.py", _IMPORT, build.package], "search vLLM")
        (folder / _LIST).write_text("\n".join(set(found.split()) - {"vllm"}))

    try:
        entry = cache.entry("trees", f"imports-{digest([build.id, _IMPORT])}", search)
    except ToolError:  # It imports nothing.
        return set()
    return set((entry / _LIST).read_text().split())


def image_packages(sources: Path) -> set[str]:
    """What ROCm's requirements name, and what its image installs or builds from a repository."""
    docker = "\n".join(text_of(sources / name) for name in (BASE_DOCKERFILE, IMAGE_DOCKERFILE))
    files = ("common.txt", "rocm.txt", "kv_connectors_rocm.txt")
    listed = [one for name in files for one in listed_in(sources / "requirements" / name)]
    names = {*map(name_of, [*listed, *installed_by(docker)]), *_REPOSITORY.findall(docker)}
    return names - {"pip", "pytorch"}  # The Dockerfiles name these, but vLLM imports neither.


def optional_packages(sources: Path) -> set[str]:
    """What users install for one feature: the extras of `setup.py`, and the KV connectors."""
    extras = text_of(sources / "setup.py").partition("extras_require")[2]
    connectors = listed_in(sources / "requirements/kv_connectors.txt")
    return {*re.findall(r"\"([\w.-]+)[^\"]*\"(?!:)", extras), *map(name_of, connectors)}


def modules_of(packages: Iterable[str], modules: Iterable[str]) -> set[str]:
    """Which of `modules` belongs to each package.

    A package that is not installed cannot be asked. Its module is its whole name, or else the start or the
    end of it, as `mooncake` is of mooncake-transfer-engine and `quark` of amd-quark.
    """
    imported = {"".join(words_of(module)): module for module in sorted(modules)}
    found = set()
    for words in map(words_of, packages):
        parts = [*(words[:end] for end in range(len(words), 0, -1)), words[1:]]
        found.update([imported[name] for name in map("".join, parts) if name in imported][:1])
    return found


def compiled_modules(sources: Path) -> set[str]:
    """vLLM's extensions, and the folders that its compile fills."""
    setup = text_of(sources / "setup.py")
    generated = (f"vllm.{path.replace('/', '.')}".rstrip(".") for path in _GENERATED.findall(setup))
    return {*_EXTENSION.findall(setup), *generated} - {"vllm.third_party"}
