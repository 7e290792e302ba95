"""The `manifest` of all that the emulation changes, and the code of the patches of vLLM itself."""

import functools
from importlib import import_module

from ..config import config
from .manifest import MANIFEST, Stage


@functools.cache
def install(stage: Stage) -> None:
    """Install this stage's patches, and those of the stages before it."""
    if stage > Stage.TORCH:
        install(Stage(stage - 1))
    if stage is Stage.VLLM and config().mode != "cuda":
        import_module("torch._dynamo")  # It keeps torch's own streams and events, and must find no GPU.
    for section in MANIFEST:
        if section.stage is stage and section.applies_to(config()):
            for patch in section.patches:
                patch.install()
