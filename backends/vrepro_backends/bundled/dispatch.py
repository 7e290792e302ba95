"""Which implementation computes an op, and the record of it."""

import importlib
import logging
from collections.abc import Callable
from typing import Any

import torch

from vrepro_backends.events import op_ran

logger = logging.getLogger("vllm.vrepro")  # under vLLM's logger, so that it reaches the server's log


def kernel(op: str, path: str, device: torch.device) -> Callable[..., Any]:
    """The function `module.name` of `ops` for tensors on `device`, recorded as having computed `op`."""
    module, name = path.split(".")
    op_ran(op, "bundled/torch")
    return getattr(importlib.import_module(f"vrepro_backends.ops.{module}"), name)


_announced: set[tuple[str, str]] = set()


@torch.compiler.assume_constant_result  # lets compiled layers call it: it runs once, while tracing
def hand_back(op: str, reason: str) -> None:
    """Leave `op` to vLLM, saying so in the log and in the result."""
    if (op, reason) not in _announced:
        _announced.add((op, reason))
        logger.warning("The bundled backend leaves %s to vLLM: %s.", op, reason)
    op_ran(op, "vllm")
