"""What the check and the server's processes agree on. They trace while the folder exists."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Block = tuple[int, str]
"""A layer's number, and `attention` or `MLP`."""

CHUNK_TOKENS = 96
"""While it traces, the scheduler takes no more in a step, so that a short prompt comes in chunks."""

TRACE_VARIABLE = "VREPRO_TRACE"
"""Names the folder where a run has several servers."""
SERVER_VARIABLE = "VREPRO_SERVER"
"""Tells their files apart."""
ROUTER_VARIABLE = "VREPRO_ROUTER_URLS"
"""Set where the server is a prefill server: the addresses of its router and of a decode server."""

_BLOCK = re.compile(r"(?:^|\.)layers\.(\d+)\.(\w+)$")
_PARTS = {
    **dict.fromkeys(("self_attn", "attn", "attention", "linear_attn", "self_attention"), "attention"),
    **dict.fromkeys(("mlp", "feed_forward", "block_sparse_moe", "ffn"), "MLP"),
}


@dataclass
class PlainJob:
    """What the process of the second reference is given."""

    folder: Path
    flags: dict[str, Any]
    sequences: list[Any]
    trace: Path | None
    sparse_from: int
    bits: int
    has_fp4_experts: bool = False


def trace_folder() -> Path | None:
    if TRACE_VARIABLE in os.environ:
        return Path(os.environ[TRACE_VARIABLE])
    run_folder = os.environ.get("VLLM_RPC_BASE_PATH")
    return Path(run_folder, "trace") if run_folder else None


def is_tracing() -> bool:
    return bool((folder := trace_folder()) and folder.is_dir())


def block_of(module: str) -> Block | None:
    """The layer and the part of it, if a module of vLLM or transformers is an attention or an MLP."""
    found = _BLOCK.search(module)
    is_in_tower = any(word in module for word in ("vision", "visual", "audio"))
    return (int(found[1]), _PARTS[found[2]]) if found and found[2] in _PARTS and not is_in_tower else None
