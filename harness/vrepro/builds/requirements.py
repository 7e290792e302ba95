"""What a build's own files say that it needs on ROCm, and the versions that it was tested with."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from string import Template
from typing import Self

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from vrepro.builds.trees import IMAGE_DOCKERFILE, LOCK_FILES
from vrepro.text import read_text

_MAX_MEGABYTES = 10
_PIN = re.compile(r"^([\w.-]+)(?:\[.*?\])?==([\w.!]+)(?![\w.!+])", re.MULTILINE)
_PIP_INSTALL = re.compile(r"\bpip3? install ([^&;|\n]*)")


def name_of(requirement: Requirement) -> str:
    return canonicalize_name(requirement.name)


def text_of(path: Path) -> str:
    """Without comments or continued lines. Empty if there is no such file."""
    text = read_text(path, _MAX_MEGABYTES) if path.is_file() else ""
    return re.sub(r"(?:^|\s)#.*", "", text, flags=re.MULTILINE).replace("\\\n", " ")


def _parsed(lines: list[str]) -> Iterator[Requirement]:
    """Options are skipped, so that a build's files cannot name another package index."""
    for line in lines:
        with contextlib.suppress(InvalidRequirement):
            requirement = Requirement(line.partition(" --")[0].strip())
            if not requirement.marker or requirement.marker.evaluate():
                requirement.marker = None
                yield requirement


def listed_in(path: Path, seen: frozenset[Path] = frozenset()) -> list[Requirement]:
    """The requirements in a file, and in the files that it includes."""
    text, seen = text_of(path), seen | {path.resolve()}
    included = (path.parent / name for name in re.findall(r"^\s*(?:-r|--requirement)\s+(\S+)", text, re.M))
    inherited = [one for other in included if other.resolve() not in seen for one in listed_in(other, seen)]
    return [*inherited, *_parsed(text.splitlines())]


def installed_by(dockerfile: str) -> list[Requirement]:
    """The words of its `pip install` commands that could be packages. An option's value can be among them."""
    return list(_parsed([word.strip("'\"") for word in " ".join(_PIP_INSTALL.findall(dockerfile)).split()]))


def arguments_of(dockerfile: str) -> dict[str, str]:
    """The default of each `ARG`."""
    return dict(re.findall(r"""^ARG (\w+)=["']?([^\s"']+)""", dockerfile, re.MULTILINE))


def _from_git(dockerfile: str) -> list[Requirement]:
    lines = re.findall(r'"([\w.-]+ @ git\+[^"]+)"', " ".join(_PIP_INSTALL.findall(dockerfile)))
    return list(_parsed([Template(line).safe_substitute(arguments_of(dockerfile)) for line in lines]))


def pins_in(text: str) -> dict[str, str]:
    return {canonicalize_name(name): version for name, version in _PIN.findall(text)}


@dataclass(frozen=True)
class Requirements:
    folder: Path
    """The build's source files, which these were read from."""
    common: tuple[Requirement, ...]
    """What vLLM needs on every platform."""
    rocm: tuple[Requirement, ...]
    """What ROCm's requirements and image add."""
    tested: Mapping[str, str]
    """The version of each package in vLLM's own CI."""
    torch: Mapping[str, str]
    """The versions of torch and torchvision. ROCm's are not on the package index, so these are CUDA's."""
    from_git: tuple[Requirement, ...] = ()
    """What the image installs from a repository, and the ROCm wheel therefore lacks."""
    is_borrowed: bool = False
    """True if the build has no requirements files, and these come from another build."""

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        """None if the folder has no requirements."""
        if not (common := listed_in(folder / "requirements/common.txt")):
            return None
        locks = (folder / name for name in LOCK_FILES if (folder / name).is_file())
        pins = (pins_in(read_text(lock, _MAX_MEGABYTES)) for lock in locks)
        tested = next((one for one in pins if "transformers" in one), {})
        dockerfile = text_of(folder / IMAGE_DOCKERFILE)
        # Only the lock proves that a word in a Dockerfile is a package of the index.
        in_image = [one for one in installed_by(dockerfile) if name_of(one) in tested]
        listed = listed_in(folder / "requirements/rocm.txt")
        names = set(map(name_of, [*common, *listed]))
        rocm = [one for one in listed if one not in common]
        rocm += map(Requirement, sorted({name_of(one) for one in in_image} - names))
        for_cuda = pins_in(text_of(folder / "requirements/cuda.txt"))
        torch: dict[str, str] = {
            name: for_cuda[name] for name in ("torch", "torchvision") if name in for_cuda
        }
        return cls(folder, tuple(common), tuple(rocm), tested, torch, tuple(_from_git(dockerfile)))
