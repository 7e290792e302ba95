"""Errors that come from the files that a dry run lacks, and so say nothing of the build."""

import functools
import os
import re
import traceback
from collections.abc import Callable
from typing import Any

from vrepro_backends import events
from vrepro_backends.emulation.emulation_errors import reported_as_untestable
from vrepro_backends.patching import PatchSet

TEXT_ONLY = "text only"
PATCHES = PatchSet()
_VARIABLE = "VREPRO_STAND_IN_FILES"  # a variable, so that the engine's process knows too
_FIX = "give a folder with all of the model's small files with --hf-config"
_USES_THEM = re.compile(
    r"tokenizers\b|transformers\.(?:\w*(?:tokeniz|processing)|models\.\w+\.\w*(?:tokeniz|processing))"
    r"|vllm\.(?:tokenizers|renderers|reasoning|tool_parsers|multimodal\.processing|transformers_utils\.process)"
)


def note_stand_in(what: str) -> None:
    os.environ[_VARIABLE] = ",".join([*stand_ins(), what])


def stand_ins() -> list[str]:
    return list(filter(None, os.environ.get(_VARIABLE, "").split(",")))


def explain(error: BaseException) -> str | None:
    modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]
    if stand_ins() and any(map(_USES_THEM.match, modules)):
        cause = error.__cause__ or error
        return f"The stand-in for the model's {stand_ins()[-1]} does not fit it ({cause!r:.200}); {_FIX}."
    return None


PATCHES.wrap(
    "vllm.multimodal.processing.processor",
    "BaseMultiModalProcessor.apply",
    "its stand-ins may not fit a request.",
)(reported_as_untestable(explain))


@PATCHES.replace(
    "vllm.renderers.base",
    "BaseRenderer._warmup_mm_processor",
    "it takes gigabytes, and vLLM ignores its errors.",
    optional=True,
)
def no_warm_up(*args: Any, **kwargs: Any) -> None:
    events.deviation("The image processor was not warmed up.")


@PATCHES.wrap(
    "vllm.multimodal.processing.context",
    "BaseProcessingInfo.validate_num_items",
    "a model that ran as text only takes no image.",
)
def unless_text_only(validate: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(validate)
    def validate_items(info: Any, modality: str, num_items: int) -> Any:
        if num_items and TEXT_ONLY in stand_ins():
            raise events.untestable(
                f"A request has an image, but the model's processor is not at hand; {_FIX}."
            )
        return validate(info, modality, num_items)

    return validate_items


@PATCHES.replace(
    "vllm.model_executor.models.registry",
    "_ModelRegistry._raise_for_unsupported",
    "a build cannot fail a model that it lacks.",
)
def lacks_architecture(registry: Any, architectures: list[str]) -> None:
    raise events.untestable(
        f"This build cannot load the architecture {', '.join(architectures)}; use a newer one, "
        "or give the right config with --hf-config."
    )
