"""vLLM's ROCm wheels: an index with a folder a commit or release, and in it one a ROCm version."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote, urljoin, urlsplit

import httpx
from packaging.utils import InvalidWheelFilename, parse_wheel_filename

from vrepro.builds.installed import identify
from vrepro.errors import UntestableError
from vrepro.process.tools import uv
from vrepro.redaction import redact

INDEX_VARIABLE = "VREPRO_ROCM_INDEX"
VARIANT_VARIABLE = "VREPRO_ROCM_VARIANT"
OFFICIAL_INDEX = "https://wheels.vllm.ai/rocm"


class UnreadableIndexError(UntestableError):
    pass


@dataclass(frozen=True)
class Wheel:
    url: str
    index: str
    """Holds the torch, Triton and AITER that it was built with."""
    python: str | None


def index_of(settings: Mapping[str, str]) -> str:
    """Empty if the user wants no wheel looked for."""
    return settings.get(INDEX_VARIABLE, OFFICIAL_INDEX)


def _links(url: str) -> list[str]:
    """Empty for a missing page. Any other error is raised, so that it is not taken for a missing wheel."""
    try:
        is_local = urlsplit(url).hostname in ("127.0.0.1", "localhost", "::1")
        response = httpx.get(url, follow_redirects=True, timeout=60, trust_env=not is_local)
        if response.status_code in (403, 404):  # an object store answers 403 for a missing key
            return []
        response.raise_for_status()
    except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
        raise UnreadableIndexError(redact(f"cannot read {url} ({error}); check {INDEX_VARIABLE}")) from error
    return [urljoin(url, link) for link in re.findall(r"""href=["']([^"']+)""", response.text)]


def _is_of(version: str, name: str) -> bool:
    """A commit that was released carries the release's number, and no hash."""
    public, _, local = version.partition("+")
    if len(name) < 40:
        return public == name
    stamp = re.match(r"g([0-9a-f]{7,})", local)
    return not stamp or name.startswith(stamp[1])


def find_wheel(name: str, settings: Mapping[str, str]) -> Wheel | None:
    """`name` is a full hash or a release. Takes the newest ROCm version, unless the settings name one."""
    if not (root := index_of(settings)):
        return None
    folder = f"{root.rstrip('/')}/{name}/"
    variants = {match[1] for link in _links(folder) if (match := re.search(r"/(rocm\d+)/?$", link))}
    if chosen := settings.get(VARIANT_VARIABLE):
        variants &= {chosen}
    for variant in sorted(variants, key=lambda variant: int(variant[4:]), reverse=True):
        for link in _links(f"{folder}{variant}/vllm/"):
            try:
                project, version, _, tags = parse_wheel_filename(unquote(urlsplit(link).path).split("/")[-1])
            except InvalidWheelFilename:
                continue
            tag = next(iter(tags))
            fits = tag.platform == "any" or tag.platform.endswith(os.uname().machine)
            if project == "vllm" and fits and _is_of(str(version), name):
                python = f"3.{tag.abi[3:]}" if re.fullmatch(r"cp3\d+", tag.abi) else None
                return Wheel(link, f"{folder}{variant}", python)
    return None


def install_wheel(wheel: Wheel, folder: Path, default_python: str) -> None:
    """By its URL and under its own Python: asked for by name, an installer falls back to the CUDA wheel."""
    purpose = f"install {redact(wheel.url)}"
    uv("venv", "--relocatable", "--python", wheel.python or default_python, folder, purpose=purpose)
    sources = ("--index", wheel.index, "--index-strategy", "unsafe-best-match")  # as vLLM's guide does
    uv("pip", "install", "--python", folder, *sources, f"vllm @ {wheel.url}", purpose=purpose)
    if not identify(folder / "bin" / "python").rocm:
        raise UntestableError(
            f"{redact(wheel.url)} came with a torch that is not built for ROCm; check the index"
        )
