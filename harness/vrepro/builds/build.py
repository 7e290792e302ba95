"""A vLLM that is ready to run."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Build:
    spec: str
    id: str
    python: Path
    package: Path
    """The `vllm` folder that must be the one imported."""
    tree: Path | None = None
    """Goes first on the path. None for a vLLM that is used as installed."""
    compiled: bool = False
    """Whether vLLM's native code is there."""
    commit: str | None = None
    modified: bool = False
    patches: tuple[str, ...] = ()
    unchecked: tuple[str, ...] = ()
