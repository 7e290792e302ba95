"""Which implementation computes an op, and the record of it. No step down the list is silent."""

import functools
import importlib
import importlib.util
import logging
import os
from collections.abc import Callable
from typing import Any

import torch
import vllm.envs

from vrepro_backends.events import called_by_bundled_op, op_ran

logger = logging.getLogger("vllm.vrepro")  # under vLLM's logger, so that it reaches the server's log

_ORDER = ("aiter", "triton", "torch")
_MODULES = {"aiter": "aiter_calls", "triton": "triton.{}", "torch": "{}"}
# Which implementations there are of each function of `ops`.
_FORMS = {
    "attention.paged_attention": ("triton", "torch"),
    "attention.paged_mla": ("triton", "torch"),
    "paging.write_kv": ("triton", "torch"),
    "sparse_mla.sparse_mla": _ORDER,
    "indexer.indexer_topk": _ORDER,
    "indexer.paged_indexer_topk": ("triton", "torch"),
    "routing.grouped_topk": _ORDER,
}


@functools.cache
def preferences(device: torch.device) -> tuple[str, ...]:
    """The implementations to try for tensors on `device`, best first."""
    on_gpu, has_aiter = device.type == "cuda", importlib.util.find_spec("aiter") is not None
    first = os.environ.get("VREPRO_OPS")
    if not first:
        # A described GPU has an `aiter` too, but only ROCm's torch can have the real one.
        use_aiter = torch.version.hip and has_aiter and vllm.envs.VLLM_ROCM_USE_AITER
        first = "torch" if not on_gpu else "aiter" if use_aiter else "triton"
    elif first not in _ORDER:
        raise ValueError(f"VREPRO_OPS is {first!r}. Set it to one of {', '.join(_ORDER)}, or unset it.")
    elif first == "aiter" and not has_aiter:
        raise ValueError(
            "VREPRO_OPS is 'aiter', but AITER is not installed. Install it, or unset VREPRO_OPS."
        )
    elif first == "triton" and not on_gpu and os.environ.get("TRITON_INTERPRET") != "1":
        raise ValueError("VREPRO_OPS is 'triton', which needs a GPU or TRITON_INTERPRET=1.")
    return tuple(
        name for name in _ORDER[_ORDER.index(first) :] if name != "triton" or on_gpu or name == first
    )


@functools.cache
def _function(path: str, form: str) -> Callable[..., Any]:
    module, name = path.split(".")
    return getattr(importlib.import_module(f"vrepro_backends.ops.{_MODULES[form].format(module)}"), name)


@functools.cache
def _warn_once(message: str) -> None:
    logger.warning(message)


def _run(op: str, path: str, first: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    for form in preferences(first.device):
        if form not in _FORMS[path]:
            _warn_once(f"The bundled backend has no {form} form of {path}.")
            continue
        outside = called_by_bundled_op.set(True)
        try:
            result = _function(path, form)(first, *args, **kwargs)
        except NotImplementedError as limit:  # how a kernel declines its inputs
            if form == "torch":
                raise
            _warn_once(f"The bundled backend cannot use the {form} form of {path} here: {limit}.")
            continue
        finally:
            called_by_bundled_op.reset(outside)
        op_ran(op, f"bundled/{form}")
        return result
    raise AssertionError(f"{path} has no torch form")


def kernel(op: str, path: str) -> Callable[..., Any]:
    """The function `module.name` of `ops`, in the best form that takes its inputs, recorded as `op`."""
    return functools.partial(_run, op, path)


@torch.compiler.assume_constant_result  # lets compiled layers call it: it runs once, while tracing
def hand_back(op: str, reason: str) -> None:
    """Leave `op` to vLLM, saying so in the log and in the result."""
    _warn_once(f"The bundled backend leaves {op} to vLLM: {reason}.")
    op_ran(op, "vllm")
