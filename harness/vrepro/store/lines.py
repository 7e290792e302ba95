"""Lines of builds. The nights of one line form one history, and those of two lines never mix."""

import re
from typing import NamedTuple

from vrepro.builds.spec import Checkout, Commit, Image, Release, parse_spec
from vrepro.errors import InputError
from vrepro.records import BuildRecord

_RELEASES = "releases"
_MOVING_RELEASES = ("latest", "default")
_PINNED = "*"
# A hash, a date or a version says which build of a line it is. Any other number may be a pull request's.
_SERIAL = re.compile(
    r"(?<![a-zA-Z0-9])([0-9a-f]{7,64}|\d{4}-\d\d-\d\d|v?\d+(\.\d+)+(\.?(rc|dev|post)\d+)*)(?![a-zA-Z0-9])"
)


class Line(NamedTuple):
    name: str
    additions: str
    """Patches, and another AITER."""

    @property
    def is_release(self) -> bool:
        return self.name in (_RELEASES, *_MOVING_RELEASES)

    @property
    def follows_a_name(self) -> bool:
        return self.name in _MOVING_RELEASES

    @property
    def may_fork(self) -> bool:
        """Its name does not say which branch a build is on: only git can."""
        return self.name.endswith(f"@{_PINNED}")

    def is_kin_of(self, other: "Line") -> bool:
        """`latest` and the releases that are named by number."""
        return self.is_release and other.is_release and self.additions == other.additions


def without_serials(name: str) -> str:
    return _SERIAL.sub(_PINNED, name)


def _name(asked: str, resolved: str) -> str:
    try:
        spec = parse_spec(resolved) if asked not in _MOVING_RELEASES else None
    except InputError:
        spec = None
    match spec:
        case Release():
            return _RELEASES
        case Image():
            return without_serials(str(spec))
        case Checkout():
            return f"{without_serials(str(spec.path))}@{_PINNED}"
        case Commit():
            rev = asked.rpartition("@")[2]
            is_relative = re.search("[~^]", rev) or rev.endswith("HEAD")
            return f"{spec.repo}@{_PINNED if is_relative else without_serials(rev)}"
    return asked


def line_of(asked: str, build: BuildRecord) -> Line:
    additions = [*build.patches, *(["AITER"] if build.aiter_tree else [])]
    return Line(_name(asked, build.spec), " + ".join(additions))
