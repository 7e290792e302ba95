"""A vLLM that is ready to run."""

from dataclasses import dataclass
from pathlib import Path

from vrepro.builds.aiter import AiterTree


@dataclass(frozen=True)
class Container:
    engine: str
    digest: str
    is_rootless_podman: bool = False


@dataclass(frozen=True)
class Build:
    spec: str
    id: str
    python: Path
    package: Path
    """The `vllm` folder that must be the one imported."""
    tree: Path | None = None
    """Goes first on the path. None for a vLLM that is used as installed."""
    native: str | None = None
    """Where its compiled code is from. None if it has none."""
    version: str | None = None
    repository: Path | None = None
    commit: str | None = None
    modified: bool = False
    patches: tuple[str, ...] = ()
    aiter: AiterTree | None = None
    aiter_version: str | None = None
    prebuilt_aiter: tuple[Path, ...] = ()
    """The compiled modules that came with the installed AITER."""
    unchecked: tuple[str, ...] = ()
    container: Container | None = None

    @property
    def compiled(self) -> bool:
        return self.native is not None
