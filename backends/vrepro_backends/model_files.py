"""Which of a model's files a dry run reads: its configs, tokenizer and code, and never its weights."""

import json
import re
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")
CODE = "*.py"
SMALL_FILES = ("*.json", "*.jinja", "*.txt", "*.tiktoken", "tokenizer.model*", "tiktoken.model", CODE)
WEIGHT_INDEXES = "*.index.json"
HEADERS = "safetensors-headers.json"  # each tensor's dtype and shape, by name
_EXPERT = re.compile(r"\.experts\.(\d+)\.")
_LONGEST_HEADER = 100_000_000  # by the format


def is_small_file(name: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in SMALL_FILES) and not fnmatchcase(
        name, WEIGHT_INDEXES
    )


def with_few_experts(tensors: dict[str, T]) -> dict[str, T]:
    """The first two and the last. Loading hundreds a layer would take minutes, and show no more."""
    experts = {name: int(match[1]) for name in tensors if (match := _EXPERT.search(name))}
    kept = (0, 1, max(experts.values(), default=0))
    return {name: one for name, one in tensors.items() if experts.get(name, 0) in kept}


def headers_in(folder: Path) -> dict[str, Any]:
    """Of its safetensors files, which may end after the header. Empty unless all can be read."""
    files = sorted(folder.glob("*.safetensors"))
    headers: dict[str, Any] = {}
    try:
        if (index := folder / "model.safetensors.index.json").exists():
            files = [
                folder / name for name in sorted({*json.loads(index.read_bytes())["weight_map"].values()})
            ]
        for file in files:
            with file.open("rb") as stream:
                size = int.from_bytes(stream.read(8), "little")
                headers |= json.loads(stream.read(size if size <= _LONGEST_HEADER else 0))
        headers.pop("__metadata__", None)
        return with_few_experts({name: (one["dtype"], one["shape"]) for name, one in headers.items()})
    except (OSError, ValueError, LookupError, TypeError):  # A clone without Git LFS has pointers instead.
        return {}


def stored_headers(folder: Path) -> dict[str, Any] | None:
    """Empty if the model's are not at hand, and None if no weights are to be loaded."""
    return json.loads((folder / HEADERS).read_bytes()) if (folder / HEADERS).exists() else None
