"""A vLLM that is ready to run."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from vrepro.builds.aiter import AiterTree
from vrepro.builds.requirements import Requirements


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
    requirements: Requirements | None = None
    """None for a build that comes without its sources."""
    added: tuple[Path, ...] = ()
    """Folders of packages that go on the path, before those of its Python."""
    variables: Mapping[str, str] = field(default_factory=dict)
    """What its Python needs in the environment."""
    prebuilt_flydsl: Path | None = None
    """The cache of FlyDSL kernels that came with the installed AITER."""

    @property
    def tested(self) -> Mapping[str, str]:
        """The version of each package in the build's own CI, as far as that is known."""
        return self.requirements.tested if self.requirements else {}

    @property
    def aliases(self) -> dict[str, str]:
        """The copy that runs, and the checkout that a traceback should name. Patches move lines."""
        is_copy = Path(self.spec).is_absolute() and Path(self.spec, "vllm").is_dir() and not self.patches
        return {f"{self.package}/": f"{self.spec}/vllm/"} if is_copy else {}

    @property
    def compiled(self) -> bool:
        return self.native is not None
