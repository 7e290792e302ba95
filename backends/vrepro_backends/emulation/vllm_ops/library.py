"""Declares vLLM's compiled ops in `torch.ops`."""

from pathlib import Path

import torch

from vrepro_backends import events

from ..config import config
from ..rows import Support
from . import attention, cache, fused, gemm, layers, moe, schemas, views  # noqa: F401 - they add the rows
from .table import OPS

ROWS = {row.name: row for row in OPS}
# vLLM's compiler passes name these on import, which speculative decoding brings about. No call fits them.
_ONLY_NAMED = (
    "fused_add_rms_norm_static_fp8_quant",
    "fused_qk_norm_rope",
    "rms_norm_dynamic_per_token_quant",
    "rms_norm_per_block_quant",
    "rms_norm_static_fp8_quant",
)
libraries: dict[str, torch.library.Library] = {}


def _define(namespace: str, schema: str) -> None:
    if namespace not in libraries:
        libraries[namespace] = torch.library.Library(namespace, "FRAGMENT")
    libraries[namespace].define(schema)


def _as_the_build_does(sources: Path) -> None:
    """All of its ops, with no kernels: a dry run catches their calls."""
    by_name = {(space, schema.partition("(")[0]): schema for space, schema in schemas.declarations(sources)}
    if not by_name:
        raise events.untestable(f"There is no torch_bindings.cpp under {sources}.")
    for (namespace, _), schema in by_name.items():
        _define(namespace, schema)


def _with_values() -> None:
    """The rows that compute, each with the schema that its annotations give."""
    for row in OPS:
        for namespace in row.modules if row.support is Support.VALUES else ():
            _define(
                namespace, torch.library.infer_schema(row.code, mutates_args=row.writes, op_name=row.name)
            )
            libraries[namespace].impl(row.name, row.member, "CompositeExplicitAutograd")
    for name in _ONLY_NAMED:
        _define("_C", f"{name}() -> ()")


def register(module: object) -> None:
    if libraries:
        return
    if config().mode == "dry":
        _as_the_build_does(Path(config().op_sources or ""))
    else:
        _with_values()
