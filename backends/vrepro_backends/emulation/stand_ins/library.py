"""Registers stand-ins as vLLM's compiled ops, each with the schema that its annotations give."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from . import stand_in

F = TypeVar("F", bound=Callable[..., Any])

# vLLM's compiler passes name these on import, which speculative decoding brings about. No call fits them.
_ONLY_NAMED = (
    "fused_add_rms_norm_static_fp8_quant",
    "fused_qk_norm_rope",
    "rms_norm_dynamic_per_token_quant",
    "rms_norm_per_block_quant",
    "rms_norm_static_fp8_quant",
)
_declared: list[tuple[str, Callable[..., Any], Sequence[str]]] = []


def compiled_op(namespace: str, *, writes: Sequence[str]) -> Callable[[F], F]:
    """The function will be `torch.ops.NAMESPACE.NAME`, and changes the arguments in `writes`."""

    def declare(function: F) -> F:
        _declared.append((namespace, function, writes))
        return function

    return declare


@functools.cache
def _library(namespace: str) -> torch.library.Library:
    return torch.library.Library(namespace, "FRAGMENT")


@functools.cache
def register() -> None:
    for namespace, function, writes in _declared:
        schema = torch.library.infer_schema(function, mutates_args=writes, op_name=function.__name__)
        _library(namespace).define(schema)
        _library(namespace).impl(function.__name__, stand_in()(function), "CompositeExplicitAutograd")
    for name in _ONLY_NAMED:
        _library("_C").define(f"{name}() -> ()")
