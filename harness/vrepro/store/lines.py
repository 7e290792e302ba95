"""Lines of builds, told from names alone. Each line has its own nights and its own baselines."""

import re
from typing import NamedTuple

from vrepro.builds.spec import Checkout, Commit, Image, Release, parse_spec
from vrepro.errors import InputError
from vrepro.records import BuildRecord, Night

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
    def family(self) -> "Line":
        """A new line goes on from its family, as when each night clones into a new folder."""
        if self.name in _MOVING_RELEASES:
            return self._replace(name=_RELEASES)
        if self.name.startswith("image:"):
            return self._replace(name=self.name.rpartition(":")[0])
        return self._replace(name=_PINNED) if self.name.endswith(f"@{_PINNED}") else self


def without_serials(name: str) -> str:
    return _SERIAL.sub(_PINNED, name)


def _name(night: Night, resolved: str) -> str:
    try:
        spec = parse_spec(resolved) if night.build not in _MOVING_RELEASES else None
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
            rev = night.build.rpartition("@")[2] if night.is_branch else _PINNED
            return without_serials(f"{spec.repo}@{rev}")
    return night.build


def line_of(night: Night, build: BuildRecord) -> Line:
    aiter = [f"AITER {without_serials(night.aiter)}"] if night.aiter else []
    return Line(_name(night, build.spec), " + ".join([*build.patches, *aiter]))
