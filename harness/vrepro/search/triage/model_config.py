"""Whether a model's config can be had. Asking once spares each run from finding out by itself."""

import json
import os
from pathlib import Path

_TIMEOUT_SECONDS = 10


def architectures_in(path: Path) -> list[str]:
    try:
        config = json.loads((path / "config.json" if path.is_dir() else path).read_bytes())
        return [str(name) for name in config["architectures"]]
    except (OSError, ValueError, LookupError, TypeError):
        return []


def find_architectures(source: str) -> list[str] | None:
    """`source` is a folder, a file or a Hub name. None if it has no config within reach."""
    from huggingface_hub import errors, hf_hub_download

    if os.path.exists(source):  # noqa: PTH110 - never raises
        return architectures_in(Path(source))
    try:
        return architectures_in(Path(hf_hub_download(source, "config.json", etag_timeout=_TIMEOUT_SECONDS)))
    except (OSError, ValueError, errors.HfHubHTTPError):
        return None
