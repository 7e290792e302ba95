"""The `flash_attn` that ROCm's images carry."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

IMPORTERS = ("vllm.attention.utils.fa_utils", "vllm.v1.attention.backends.fa_utils")
REASON = "without AITER, MLA prefills with flash-attn, and up to 0.14 nothing loads without it."


@contextlib.contextmanager
def importable(aiters_form: Callable[..., Any]) -> Iterator[None]:
    """Only for a moment: transformers and vLLM's rotary embedding would want more of it than there is."""

    def flash_attn_varlen_func(*args: Any, return_attn_probs: bool = False, **kwargs: Any) -> Any:
        return aiters_form(*args, return_lse=return_attn_probs, **kwargs)

    package = sys.modules["flash_attn"] = ModuleType("flash_attn")
    vars(package).update(flash_attn_varlen_func=flash_attn_varlen_func)
    try:
        yield
    finally:
        del sys.modules["flash_attn"]
