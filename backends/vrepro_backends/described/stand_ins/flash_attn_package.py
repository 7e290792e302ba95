"""The `flash_attn` that ROCm's images carry, for the releases that do not load without it."""

import contextlib
import sys
from collections.abc import Iterator
from types import ModuleType

from .triton_ops import provide_flash_attention


@contextlib.contextmanager
def importable() -> Iterator[None]:
    """Only for a moment: transformers and vLLM's rotary embedding would want more of it than there is."""
    package = sys.modules["flash_attn"] = ModuleType("flash_attn")
    provide_flash_attention(package)
    try:
        yield
    finally:
        del sys.modules["flash_attn"]
