"""Settings for the image processors that have no defaults, which vLLM builds even to serve only text."""

from typing import Any


def processor_settings(model_type: str) -> dict[str, Any]:
    """Kimi's are made up to fit its vision tower's patches."""
    patches = {"patch_size": 14, "merge_kernel_size": 2, "temporal_merge_kernel_size": 4}
    limits = {"in_patch_limit": 16384, "in_patch_limit_each_frame": 4096, "patch_limit_on_one_side": 512}
    unset = {"in_patch_limit_video": None, "fixed_output_tokens": None}
    colours = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    return {"media_proc_cfg": patches | limits | unset | colours} if model_type.startswith("kimi") else {}
