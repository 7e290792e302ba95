"""The parts of vLLM's repository that a wheel leaves out: native sources, Dockerfiles and tests."""

import hashlib
import os
import re
import shutil
import tarfile
from pathlib import Path
from urllib.parse import urldefrag, urljoin

import httpx
from packaging.version import Version

from vrepro.builds.build import Build
from vrepro.builds.cache import Cache
from vrepro.builds.repositories import open_repository, resolve_commit, unpack
from vrepro.builds.spec import PINNED_RELEASE, Checkout, Commit, Release, parse_release, parse_spec
from vrepro.builds.trees import BASE_DOCKERFILE, copy_files
from vrepro.errors import UntestableError
from vrepro.paths import files_under
from vrepro.process.tools import git
from vrepro.redaction import redact

_INDEX_VARIABLES = ("UV_DEFAULT_INDEX", "UV_INDEX_URL", "PIP_INDEX_URL")
_BINDINGS = "*torch_bindings*.cpp"


class NoSourceArchiveError(UntestableError):
    """Some releases have only wheels."""


def _get(url: str, purpose: str) -> httpx.Response:
    try:
        return httpx.get(url, follow_redirects=True, timeout=120).raise_for_status()
    except httpx.HTTPError as error:
        raise UntestableError(redact(f"cannot {purpose} from {url}: {error}")) from error


def _archives() -> dict[str, str]:
    """The URL of each release's source archive."""
    index = next(filter(None, map(os.environ.get, _INDEX_VARIABLES)), "https://pypi.org/simple")
    listing = _get(f"{index.rstrip('/')}/vllm/", "list vLLM's source archives")
    links = re.findall(r'href="([^"]*vllm-([\w.]+)\.tar\.gz[^"]*)"', listing.text)
    return {version: urljoin(str(listing.url), link) for link, version in links}


def archived_before(version: str) -> str:
    """The nearest earlier release that has a source archive."""
    earlier = (one for one in _archives() if Version(one) < Version(version))
    return max(earlier, key=Version, default=PINNED_RELEASE)


def _download(version: str, archive: Path) -> None:
    if not (link := _archives().get(version)):
        raise NoSourceArchiveError(f"vLLM {version} has no source archive; use a commit")
    url, checksum = urldefrag(link)
    archive.write_bytes(content := _get(url, f"get the sources of vLLM {version}").content)
    if checksum.startswith("sha256=") and checksum != f"sha256={hashlib.sha256(content).hexdigest()}":
        raise UntestableError(f"the sources of vLLM {version} arrived damaged; run again")


def release_sources(version: str, cache: Cache) -> Path:
    """A release's source archive, unpacked, without the `vllm` package itself."""

    def fill(folder: Path) -> None:
        cache.announce(f"downloading the sources of vLLM {version}")
        _download(version, archive := folder / "source.tar.gz")
        with tarfile.open(archive) as files:
            for member in files:
                member.name = member.name.partition("/")[2]
                if member.isfile() and not member.name.startswith("vllm"):
                    files.extract(member, folder, filter="data")
        archive.unlink()

    return cache.entry("trees", f"sources-{version}", fill)


def op_declarations(build: Build, cache: Cache) -> tuple[Path, str | None]:
    """A folder whose `csrc` declares the build's compiled ops, and a caveat if they are another build's."""
    spec = parse_spec(build.spec) if build.spec.startswith(os.sep) else None
    if isinstance(spec, Checkout) and any(spec.path.glob(f"csrc/**/{_BINDINGS}")):
        return spec.path, None
    if (repository := build.repository) and (commit := build.commit):
        listed = git(repository, "ls-tree", "-r", "--name-only", commit, "--", "csrc", "docker").splitlines()
        if paths := [path for path in listed if Path(path).match(_BINDINGS)]:
            paths += {BASE_DOCKERFILE}.intersection(listed)  # It names the AITER whose checks apply.
            return cache.entry(
                "trees", f"ops-{commit}", lambda to: unpack(repository, commit, to, *paths)
            ), None
    version = (build.version or "").partition("+")[0]
    try:
        return release_sources(version, cache), None
    except NoSourceArchiveError:
        caveat = f"This build has no native sources, so its compiled ops were taken to be {PINNED_RELEASE}'s."
        return release_sources(PINNED_RELEASE, cache), caveat


def _is_outside_package(path: str) -> bool:
    return not path.startswith(("vllm/", "vllm.egg-info/", "docs/", ".git/"))


def copy_sources(other: str | None, build: Build, cache: Cache, folder: Path) -> str:
    """Copies the sources of `build`, or of the spec `other`, without the package. Returns their name."""
    folder.mkdir()
    spec = parse_spec(other or build.spec)
    if isinstance(spec, Checkout):
        if (spec.path / ".git").exists():
            names = git(spec.path, "ls-files", "-z", "--cached", "--others", "--exclude-standard").split("\0")
        else:
            names = [str(file.relative_to(spec.path)) for file in files_under(spec.path)]
        files = (spec.path / name for name in filter(_is_outside_package, names))
        copy_files(spec.path, filter(Path.is_file, files), folder)
        return str(spec)
    if isinstance(spec, Commit):
        repository = open_repository(spec.repo, cache, spec.rev) if other else build.repository
        assert repository
        commit = resolve_commit(repository, spec.rev if other else build.commit or "", spec.repo)
        unpack(repository, commit, folder, keep=_is_outside_package)
        return f"commit {commit}"
    version = str(spec) if isinstance(spec, Release) else (build.version or "").partition("+")[0]
    if not parse_release(version) or Version(version).is_devrelease:
        fix = f"name them with --set tests_from=REPO@{build.commit or 'REV'}"
        raise NoSourceArchiveError(f"{build.spec} is no release, so its tests are unknown; {fix}")
    shutil.copytree(release_sources(version, cache), folder, dirs_exist_ok=True)
    return f"vLLM {version}"
