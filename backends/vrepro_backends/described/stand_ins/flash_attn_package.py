"""The `flash_attn` that ROCm's images carry."""

import contextlib
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from . import aiter_attention


def flash_attn_varlen_func(*args: Any, return_attn_probs: bool = False, **kwargs: Any) -> Any:
    return aiter_attention.flash_attn_varlen_func(*args, return_lse=return_attn_probs, **kwargs)


@contextlib.contextmanager
def importable() -> Iterator[None]:
    """Only for a moment: transformers and vLLM's rotary embedding would want more of it than there is."""
    package = sys.modules["flash_attn"] = ModuleType("flash_attn")
    vars(package).update(flash_attn_varlen_func=flash_attn_varlen_func)
    try:
        yield
    finally:
        del sys.modules["flash_attn"]
