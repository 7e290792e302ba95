"""A stand-in image processor: transformers' default for the model's type, with the config's sizes."""

import json
from argparse import Namespace
from pathlib import Path

from vrepro_backends import events
from vrepro_backends.emulation import inventions
from vrepro_backends.miniature.processor import processor_settings

from .folder import read_config

_REAL_ONES = ("preprocessor_config.json", "processor_config.json")
# A processor's setting, by its name in a vision config.
_SIZES = {
    "patch_size": "patch_size",
    "temporal_patch_size": "temporal_patch_size",
    "spatial_merge_size": "merge_size",
}


def _why_unusable(args: Namespace) -> str | None:
    from vllm.engine.arg_utils import EngineArgs
    from vllm.multimodal import MULTIMODAL_REGISTRY

    model_config = EngineArgs.from_cli_args(args).create_model_config()
    if not model_config.is_multimodal_model:
        return None
    try:
        MULTIMODAL_REGISTRY.create_processor(model_config).info.get_hf_processor()
    except Exception as error:
        return repr(error)[:200]
    return None


def _classes(model_type: str) -> dict[str, str]:
    """Models that share a processor share its parts too, but transformers lists those for only one."""
    from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES
    from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES
    from transformers.models.auto.video_processing_auto import VIDEO_PROCESSOR_MAPPING_NAMES

    if not (processor := PROCESSOR_MAPPING_NAMES.get(model_type)):
        return {}
    classes = {"processor_class": processor}
    kin = [model_type, *(kind for kind, name in PROCESSOR_MAPPING_NAMES.items() if name == processor)]
    for part, names in (("image", IMAGE_PROCESSOR_MAPPING_NAMES), ("video", VIDEO_PROCESSOR_MAPPING_NAMES)):
        if name := next(filter(None, map(names.get, kin)), None):
            classes[f"{part}_processor_type"] = next(iter(name.values())) if isinstance(name, dict) else name
    return classes


def provide(model: Path, args: Namespace) -> None:
    """Unless the folder has one, or the model takes only text."""
    config = read_config(model)
    towers = [
        value
        for key, value in config.items()
        if key.startswith(("vision", "audio")) and isinstance(value, dict)
    ]
    if (
        not towers
        or getattr(args, "language_model_only", False)
        or any((model / name).exists() for name in _REAL_ONES)
    ):
        return
    settings = {ours: towers[0][theirs] for theirs, ours in _SIZES.items() if theirs in towers[0]}
    settings |= processor_settings(config.get("model_type", ""))
    settings |= _classes(config.get("model_type", ""))
    for file in ("preprocessor_config.json", "video_preprocessor_config.json"):
        (model / file).write_text(json.dumps(settings))
    inventions.note_file("image processor")
    if reason := _why_unusable(args):
        args.language_model_only = True
        inventions.note_file(inventions.TEXT_ONLY)
        events.deviation(
            f"The model's image processor is not at hand, so it ran without its vision tower ({reason})."
        )
    else:
        events.deviation("The model's image processor is not at hand; one with default settings stood in.")
