"""All that a dry run knows of single models."""

import functools
from collections.abc import Callable
from typing import Any

from vrepro_backends import events
from vrepro_backends.patching import PatchSet

PATCHES = PatchSet()
_ENGRAM = "vllm.models.deepseek_v41.common.engram"


def processor_settings(model_type: str) -> dict[str, Any]:
    """Kimi's image processors have no defaults. These are made up to fit its vision tower's patches."""
    patches = {"patch_size": 14, "merge_kernel_size": 2, "temporal_merge_kernel_size": 4}
    limits = {"in_patch_limit": 16384, "in_patch_limit_each_frame": 4096, "patch_limit_on_one_side": 512}
    unset = {"in_patch_limit_video": None, "fixed_output_tokens": None}
    colours = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    return {"media_proc_cfg": patches | limits | unset | colours} if model_type.startswith("kimi") else {}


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
