"""The indexer's scoring must make its tensors on the device of its inputs."""

import importlib
import os
from collections.abc import Callable
from functools import partial

import torch

from vrepro_backends import probe

ROWS, HEADS, HEAD_DIM, BLOCK_SIZE = 2, 16, 128, 64


def inputs() -> tuple[tuple[torch.Tensor, ...], tuple[torch.Tensor, ...]]:
    """Queries, keys, key scales, weights, starts and ends; and queries, cache, weights, lengths and pages."""
    from vllm.platforms import current_platform

    queries = torch.ones(ROWS, HEADS, HEAD_DIM).to(current_platform.fp8_dtype())
    keys = torch.ones(BLOCK_SIZE, HEAD_DIM).to(queries.dtype)
    scales, weights = (
        torch.ones(BLOCK_SIZE, dtype=torch.float32),
        torch.ones(ROWS, HEADS, dtype=torch.float32),
    )
    starts = torch.zeros(ROWS, dtype=torch.int32)
    ends, pages = starts + BLOCK_SIZE, starts[:, None]
    cache = torch.zeros(1, BLOCK_SIZE, HEAD_DIM + 4, dtype=torch.uint8)
    return (queries, keys, scales, weights, starts, ends), (queries, cache, weights, ends, pages)


def upstream_calls() -> list[Callable]:
    try:
        ops = importlib.import_module("vllm.v1.attention.ops.rocm_aiter_mla_sparse")
    except ModuleNotFoundError:  # before 0.14
        ops = importlib.import_module("vllm.attention.ops.rocm_aiter_mla_sparse")
    (queries, keys, scales, *ranges), (_, cache, *pages) = inputs()
    paged = (queries[:, None], cache[:, :, None], *pages)
    return [
        partial(ops.fp8_mqa_logits_torch, queries, (keys, scales), *ranges),
        partial(ops.fp8_paged_mqa_logits_torch, *paged, BLOCK_SIZE),
        partial(ops.rocm_fp8_paged_mqa_logits, *paged, None, BLOCK_SIZE),
    ]


def bundled_calls() -> list[Callable]:
    from vrepro_backends.bundled.dispatch import kernel

    prefill, decode = inputs()
    logits, chosen = (
        torch.empty(ROWS, BLOCK_SIZE, dtype=torch.float32),
        torch.empty(ROWS, 16, dtype=torch.int32),
    )
    return [
        partial(kernel("indexer", "indexer.indexer_topk"), *prefill, chosen),
        partial(kernel("indexer", "indexer.paged_indexer_topk"), *decode, logits, chosen, True),
    ]


def main() -> None:
    os.environ.setdefault("VLLM_ROCM_USE_AITER", "1")
    with probe.one_rank(probe.config()):
        calls = bundled_calls() if os.environ.get("VREPRO_BACKEND") == "bundled" else upstream_calls()
    for call in calls:
        with probe.setting_up("score its keys"), probe.stray_tensors() as strays:
            call()
        # The function goes on a second line: all of them are one bug, with one signature.
        assert not strays, (
            f"the indexer makes a tensor on {strays[0].device} for inputs on {probe.device()}\n"
            f"in {strays[0].function}"
        )
    print(f"{len(calls)} functions kept to {probe.device()}.")


if __name__ == "__main__":
    main()
