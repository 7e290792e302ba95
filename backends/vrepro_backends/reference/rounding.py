"""Rounds the activations of a reference's quantized products, as the checkpoint's scheme has a server do."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from vrepro_backends.miniature.config import Config
from vrepro_backends.miniature.schemes import WHOLE, Scheme, scheme_of
from vrepro_backends.ops.quantization import MX_GROUP, rounded_to_fp8, rounded_to_mxfp4

_PRODUCTS = (
    torch.nn.functional.linear,
    torch.matmul,
    torch.Tensor.matmul,
    torch.Tensor.__matmul__,
    torch.bmm,
)


def _rounding(scheme: Scheme | None) -> Callable[[torch.Tensor], torch.Tensor] | None:
    if scheme and scheme.format == "mxfp4":
        return lambda values: values if values.shape[-1] % MX_GROUP else rounded_to_mxfp4(values)
    if scheme and scheme.format in ("fp8", "mxfp8") and not scheme.has_input_scale:
        group = None if scheme.block[1] == WHOLE else scheme.block[1]
        return lambda values: rounded_to_fp8(
            values, group or values.shape[-1], torch.float8_e4m3fn, power_of_two=scheme.format == "mxfp8"
        )
    return None


class Rounding(TorchFunctionMode):
    def __init__(self, model: torch.nn.Module, settings: Config) -> None:
        super().__init__()
        self._by_storage = {
            weight.untyped_storage().data_ptr(): rounding
            for name, weight in model.named_parameters()
            if weight.dim() > 1 and (rounding := _rounding(scheme_of(settings, name.removesuffix(".weight"))))
        }

    def applies_to(self, module: torch.nn.Module) -> bool:
        return any(weight.untyped_storage().data_ptr() in self._by_storage for weight in module.parameters())

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_product = function in _PRODUCTS and len(args) > 1 and args[0].numel()
        if is_product and (rounded := self._by_storage.get(args[1].untyped_storage().data_ptr())):
            args = (rounded(args[0].bfloat16()).to(args[0].dtype), *args[1:])
        return function(*args, **(kwargs or {}))
