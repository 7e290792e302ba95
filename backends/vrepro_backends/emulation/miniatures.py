"""Tells an error of the build from one that follows from how we made a miniature.

What vLLM's configuration or constructor raises is the build's only if the real model's config gives it too.
The real model also says which of AITER's kernels a layer takes.
"""

import contextlib
import copy
import inspect
import json
import re
import resource
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from vrepro_backends import events
from vrepro_backends.gpus import GPUS_IN_NODE
from vrepro_backends.miniature.config import DERIVED_FILE, MANIFEST, REAL_FOLDER
from vrepro_backends.patching import Function, calling

from . import blame

_ROOM = 16 << 30  # Some tables of a real model lie in the host's memory, whatever the default device.
_FIX = "--profile dry takes the real model"
# Makes the `VllmConfig` of the real model. A worker has it from the process that it was forked from.
_real_config: Callable[[], Any] | None = None
_current: dict[str, Any] = {}  # the manifest of the miniature that this worker serves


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


def real_model(initialize: Function, real: Any, model_config: Any) -> torch.nn.Module:
    """One rank of it, with no memory behind its tensors."""
    from vllm.distributed import get_tp_group

    ranks = mock.patch.object(get_tp_group(), "world_size", real.parallel_config.tensor_parallel_size)
    with ranks, _within_memory(), torch.device("meta"):
        return initialize(real, model_config=model_config)


def matrix_size(layer: Any) -> list[int]:
    """N and K of one rank's product."""
    return [
        getattr(layer, f"{side}_size_per_partition", None) or getattr(layer, f"{side}_size")
        for side in ("output", "input")
    ]


def _for_the_real_layer(is_tuned: Function, *args: Any, **kwargs: Any) -> Any:
    arguments, sizes = (
        inspect.signature(is_tuned).bind(*args, **kwargs).arguments,
        _current.get("real_sizes", {}),
    )
    frames = (frame for frame, _ in traceback.walk_stack(None))
    owners = (frame.f_locals.get(name) for frame in frames for name in ("self", "layer"))
    if sizes and (
        layer := next((one for one in owners if hasattr(one, "output_size") and hasattr(one, "prefix")), None)
    ):
        kept = _current["layers"]  # A draft layer is like the last one.
        name = re.sub(
            r"(?<=layers\.)\d+", lambda found: str(kept[min(int(found[0]), len(kept) - 1)]), layer.prefix
        )
        ours = matrix_size(layer)
        for letter, real, own in zip(
            "nk", sizes.get(name.replace("mtp_block.", ""), ours), ours, strict=True
        ):
            arguments |= {
                key: size * real // own
                for key, size in arguments.items()
                if key.lower() in (letter, f"{letter}_bytes")
            }
    return is_tuned(**arguments)


def tuned_as_the_real_layer(module: Any) -> None:
    for name, member in list(vars(module.rocm_aiter_ops).items()):
        if re.fullmatch(r"is_\w+_tuned", name) and isinstance(member, staticmethod):
            setattr(module.rocm_aiter_ops, name, calling(_for_the_real_layer, member))


def constructing(initialize: Function, vllm_config: Any, **options: Any) -> Any:
    def with_real_config() -> None:
        if _real_config:
            real, is_draft = (
                _real_config(),
                getattr(options.get("model_config"), "runner_type", "") == "draft",
            )
            real_model(
                initialize,
                real,
                real.speculative_config.draft_model_config if is_draft else real.model_config,
            )

    _current.update(_manifest(vllm_config.model_config.model))
    if max(_current.get("real_ranks") or 1, vllm_config.parallel_config.world_size) > 1:
        from vllm.utils.torch_utils import current_stream

        current_stream()  # With several real ranks, RCCL's warm-up has moved vLLM off the default stream.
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
