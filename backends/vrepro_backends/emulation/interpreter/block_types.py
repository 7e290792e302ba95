"""Triton's front end builds a type and a shape for every value, which is most of its time. Remember them."""

from typing import Any

import triton.language as tl

_build_block_type = tl.block_type.__init__
_build_tensor = tl.tensor.__init__
_block_fields: dict[tuple[Any, ...], dict[str, Any]] = {}
_tensor_fields: dict[str, dict[str, Any]] = {}


def initialize_block_type(block: tl.block_type, element: tl.dtype, shape: Any) -> None:
    key = (element.name, *map(int, shape))
    if key not in _block_fields:
        _build_block_type(block, element, shape)
        _block_fields[key] = dict(vars(block))
    block.__dict__.update(_block_fields[key])


def initialize_tensor(tensor: tl.tensor, handle: Any, type: tl.dtype) -> None:
    if type.name not in _tensor_fields:
        _build_tensor(tensor, None, type)
        _tensor_fields[type.name] = dict(vars(tensor))
    tensor.__dict__.update(_tensor_fields[type.name])
    tensor.handle = handle
