"""All that a dry run knows of single models."""

import functools
from collections.abc import Callable
from typing import Any

from vrepro_backends import events
from vrepro_backends.patching import PatchSet

PATCHES = PatchSet()
_ENGRAM = "vllm.models.deepseek_v41.common.engram"


@PATCHES.replace(
    _ENGRAM, "_allocate_huge_page_storage", "it touches every page of a table of 100 GB.", optional=True
)
def no_huge_pages(size: int) -> None:
    events.deviation("Engram's tables lay in ordinary pinned memory, not in huge pages.")


@PATCHES.wrap(
    _ENGRAM, "build_compressed_token_map", "a stand-in tokenizer has another number of distinct tokens."
)
def of_the_expected_size(build: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(build)
    def build_map(tokenizer: Any) -> tuple[list[int], int]:
        from vllm.config import get_current_vllm_config

        from .model.stand_in_errors import stand_ins

        if "tokenizer" not in stand_ins():
            return build(tokenizer)
        size = get_current_vllm_config().model_config.hf_text_config.engram_compressed_vocab_size
        return [token % size for token in range(len(tokenizer))], size

    return build_map
