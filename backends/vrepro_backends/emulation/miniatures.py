"""Tells an error of the build from one that follows from how we made a miniature.

What vLLM's configuration or constructor raises is the build's only if the real model's config gives it too.
"""

import contextlib
import copy
import json
import resource
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from vrepro_backends import events
from vrepro_backends.gpus import GPUS_IN_NODE
from vrepro_backends.miniature.config import DERIVED_FILE, MANIFEST, REAL_FOLDER
from vrepro_backends.patching import Function

from . import blame

_ROOM = 16 << 30  # Some tables of a real model lie in the host's memory, whatever the default device.
_FIX = "--profile dry takes the real model"
# Makes the `VllmConfig` of the real model. A worker has it from the process that it was forked from.
_real_config: Callable[[], Any] | None = None


def _manifest(model: str) -> dict[str, Any]:
    file = Path(model, MANIFEST)
    return json.loads(file.read_bytes()) if file.is_file() else {}


def _place(error: BaseException) -> object:
    last = blame.frames(error)[-1]
    return type(error), last.f_code, last.f_lineno


def _blame(error: Exception, with_real_config: Callable[[], object]) -> None:
    if blame.explain(error):
        return
    try:
        with_real_config()
    except Exception as other:
        if _place(other) == _place(error):
            return
    cause = " ".join(f"{type(error).__name__}: {error}".split())
    reason = f"vLLM refuses the miniature where it takes the model's own config ({cause:.300}); {_FIX}."
    raise events.untestable(reason) from error


def configuring(create: Function, arguments: Any, *args: Any, **kwargs: Any) -> Any:
    global _real_config
    if not (ranks := _manifest(arguments.model).get("real_ranks")):
        return create(arguments, *args, **kwargs)
    real = copy.deepcopy(arguments)  # vLLM writes into them.
    real.tokenizer, real.model = real.tokenizer or real.model, str(Path(real.model, REAL_FOLDER))
    if ranks * real.pipeline_parallel_size * real.data_parallel_size <= GPUS_IN_NODE:
        real.tensor_parallel_size = ranks
    _real_config = lambda: create(real, *args, **kwargs)  # noqa: E731
    try:
        return create(arguments, *args, **kwargs)
    except Exception as error:
        _blame(error, _real_config)
        raise


@contextlib.contextmanager
def _within_memory() -> Iterator[None]:
    import psutil

    soft, hard = resource.getrlimit(resource.RLIMIT_AS)
    if soft == resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + _ROOM, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, (soft, hard))


def constructing(initialize: Function, vllm_config: Any, **options: Any) -> Any:
    def with_real_config() -> None:
        from vllm.distributed import get_tp_group

        if _real_config:
            real, is_draft = (
                _real_config(),
                getattr(options.get("model_config"), "runner_type", "") == "draft",
            )
            model = real.speculative_config.draft_model_config if is_draft else real.model_config
            ranks = mock.patch.object(get_tp_group(), "world_size", real.parallel_config.tensor_parallel_size)
            with ranks, _within_memory(), torch.device("meta"):
                initialize(real, model_config=model)

    try:
        return initialize(vllm_config, **options)
    except Exception as error:
        if _manifest(vllm_config.model_config.model).get("real_ranks"):
            _blame(error, with_real_config)
        raise


def loading(load: Function, loader: Any, model: Any, model_config: Any) -> Any:
    """A derived tensor's name and shape are ours, so the loader's error about it is not the build's."""
    from safetensors import safe_open

    if not (file := Path(model_config.model, DERIVED_FILE)).is_file():
        return load(loader, model, model_config)
    is_draft, latest = model_config.runner_type == "draft", ""
    with safe_open(file, "pt") as stored:
        derived = set(stored.keys())
    reason = _manifest(model_config.model).get("underived")
    if reason and (is_draft or not (derived or len(list(file.parent.glob("*.safetensors"))) > 1)):
        raise events.untestable(f"vrepro could not derive the miniature's tensors ({reason:.300}); {_FIX}.")

    def watched(*args: Any, usual: Function = loader.get_all_weights, **kwargs: Any) -> Iterator[Any]:
        nonlocal latest
        for pair in usual(*args, **kwargs):
            latest = pair[0]
            yield pair

    try:
        with mock.patch.object(loader, "get_all_weights", watched):
            return load(loader, model, model_config)
    except Exception as error:
        if blame.explain(error) or not (is_draft or latest in derived):
            raise
        reason = f"vLLM's loader rejects a tensor that vrepro derived ({error!r:.300}); {_FIX}."
        raise events.untestable(reason) from error
