"""The parts of vLLM's repository that a wheel leaves out: native sources, Dockerfiles and tests."""

import hashlib
import os
import re
import tarfile
from pathlib import Path
from urllib.parse import urldefrag, urljoin

import httpx

from vrepro.builds.build import Build
from vrepro.builds.cache import Cache
from vrepro.builds.repositories import unpack
from vrepro.builds.spec import PINNED_RELEASE, Checkout, parse_spec
from vrepro.errors import UntestableError
from vrepro.process.tools import git
from vrepro.redaction import redact

_INDEX_VARIABLES = ("UV_DEFAULT_INDEX", "UV_INDEX_URL", "PIP_INDEX_URL")
_BINDINGS = "torch_bindings.cpp"


class NoSourceArchiveError(UntestableError):
    """Some releases have only wheels."""


def _download(version: str, archive: Path) -> None:
    index = next(filter(None, map(os.environ.get, _INDEX_VARIABLES)), "https://pypi.org/simple")
    page = f"{index.rstrip('/')}/vllm/"
    try:
        with httpx.Client(follow_redirects=True, timeout=120) as client:
            listing = client.get(page).raise_for_status()
            link = re.search(rf'href="([^"]*vllm-{re.escape(version)}\.tar\.gz[^"]*)"', listing.text)
            if not link:
                raise NoSourceArchiveError(f"vLLM {version} has no source archive; use a commit")
            url, checksum = urldefrag(urljoin(str(listing.url), link[1]))
            archive.write_bytes(content := client.get(url).raise_for_status().content)
    except httpx.HTTPError as error:
        raise UntestableError(
            redact(f"cannot get the sources of vLLM {version} from {page}: {error}")
        ) from error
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
        listed = git(repository, "ls-tree", "-r", "--name-only", commit, "--", "csrc").splitlines()
        if paths := [path for path in listed if path.endswith(_BINDINGS)]:
            return cache.entry(
                "trees", f"ops-{commit}", lambda to: unpack(repository, commit, to, *paths)
            ), None
    version = (build.version or "").partition("+")[0]
    try:
        return release_sources(version, cache), None
    except NoSourceArchiveError:
        caveat = f"This build has no native sources, so its compiled ops were taken to be {PINNED_RELEASE}'s."
        return release_sources(PINNED_RELEASE, cache), caveat
