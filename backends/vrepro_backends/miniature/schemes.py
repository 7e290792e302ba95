"""How a checkpoint's config says that each matrix is quantized."""

import re
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Literal

from .config import Config, UnsupportedModelError

WHOLE = 1 << 30  # a block's size along an axis that has one scale
# No published checkpoint quantizes these, whether or not its config says so.
_NEVER = re.compile(
    r"(^|\.)(embed_tokens|lm_head|head|gate|router|shared_expert_gate|weights_proj|eh_proj|fc|\w*conv\w*)$"
)
_LISTS_OF_EXCEPTIONS = ("modules_to_not_convert", "ignored_layers", "ignore", "exclude", "exclude_modules")


@dataclass(frozen=True)
class Scheme:
    format: Literal["fp8", "mxfp8", "mxfp4", "int4", "awq", "gptq"]
    block: tuple[int, int]
    values: str = ".weight"
    """What follows the module's name in the checkpoint."""
    scales: str = ".weight_scale"
    has_input_scale: bool = False
    power_of_two: bool = False
    is_flat: bool = False
    """The scales of rows are a vector, not a column."""


def _names(pattern: str, module: str) -> bool:
    if pattern.startswith("re:"):
        return bool(re.match(pattern.removeprefix("re:"), module))
    return fnmatchcase(f".{module}.", f"*.{pattern}.*")


def _unknown(what: str) -> UnsupportedModelError:
    return UnsupportedModelError(f"vrepro does not know the quantization {what}; --profile dry takes it")


def _fp8(settings: Config, module: str) -> Scheme:
    is_static = settings.get("activation_scheme") == "static"
    if not (block := settings.get("weight_block_size")):
        return Scheme("fp8", (WHOLE, WHOLE), has_input_scale=is_static)
    rounds = settings.get("scale_fmt") == "ue8m0"
    return Scheme("fp8", tuple(block), scales=".weight_scale_inv", power_of_two=rounds)


def _mxfp4(settings: Config, module: str) -> Scheme | None:
    return Scheme("mxfp4", (1, 32), "_blocks", "_scales") if ".experts." in module else None


def _mxfp8(settings: Config, module: str) -> Scheme:
    return Scheme("mxfp8", (1, 32), scales=".weight_scale_inv")


def _four_bit_integers(settings: Config, module: str) -> Scheme | None:
    """AWQ and GPTQ."""
    method, bits = settings["quant_method"], settings.get("bits", settings.get("w_bit"))
    if bits != 4 or str(settings.get("version") or "gemm").lower() != "gemm":
        raise _unknown(f"{method} of {bits} bits, in the version {settings.get('version') or 'gemm'}")
    if any(rule.startswith("-:") and re.match(rule[2:], module) for rule in settings.get("dynamic") or ()):
        return None
    size = int(settings.get("group_size") or settings.get("q_group_size") or 128)
    return Scheme(method, (1, size if size > 0 else WHOLE), ".qweight", ".scales")


def _modelopt(settings: Config, module: str) -> Scheme:
    if settings.get("quant_algo") == "MXFP8":
        return Scheme("mxfp8", (1, 32))
    if settings.get("quant_algo") == "FP8_PER_CHANNEL_PER_TOKEN":
        return Scheme("fp8", (1, WHOLE), is_flat=True)
    if settings.get("quant_algo") != "FP8":
        raise _unknown(f"modelopt {settings.get('quant_algo')}")
    return Scheme("fp8", (WHOLE, WHOLE), has_input_scale=True)


def _compressed_tensors(settings: Config, module: str) -> Scheme | None:
    groups = settings["config_groups"].values()
    by_name = [group for group in groups if any(_names(target, module) for target in group["targets"])]
    group = next(iter(by_name or [group for group in groups if "Linear" in group["targets"]]), None)
    if not (group and (weights := group.get("weights"))):
        return None
    is_static = not (group.get("input_activations") or {"dynamic": True})["dynamic"]
    match weights:
        case {"type": "float", "num_bits": 8, "strategy": "tensor" | "channel" | "block" as strategy}:
            block = weights.get("block_structure") or (1 if strategy == "channel" else WHOLE, WHOLE)
            return Scheme("fp8", (block[0], block[1]), has_input_scale=is_static)
        case {"type": "float", "num_bits": 8, "group_size": 32}:
            return Scheme("mxfp8", (1, 32))
        case {"type": "float", "num_bits": 4, "group_size": 32}:
            return Scheme("mxfp4", (1, 32), ".weight_packed")
        case {"type": "int", "num_bits": 4, "strategy": "group", "symmetric": True, "group_size": size}:
            return Scheme("int4", (1, size), ".weight_packed")
    raise _unknown(f"compressed-tensors {weights['type']}{weights['num_bits']} by {weights['strategy']}")


def _quark(settings: Config, module: str) -> Scheme | None:
    by_name = settings.get("layer_quant_config") or {}
    chosen = next((by_name[one] for one in by_name if _names(one, module)), settings["global_quant_config"])
    is_static = not (chosen.get("input_tensors") or {"is_dynamic": True})["is_dynamic"]
    match chosen.get("weight"):
        case None:
            return None
        case {"dtype": "fp4", "group_size": 32}:
            return Scheme("mxfp4", (1, 32), has_input_scale=is_static)
        case {"dtype": "fp8_e4m3", "qscheme": "per_block", "block_size": [rows, columns]}:
            return Scheme("fp8", (rows, columns))
        case {"dtype": "fp8_e4m3", "qscheme": "per_group", "group_size": 32}:
            return Scheme("mxfp8", (1, 32))
        case {"dtype": "fp8_e4m3", "qscheme": "per_tensor" | "per_channel" as kind}:
            block = (1 if kind == "per_channel" else WHOLE, WHOLE)
            return Scheme("fp8", block, has_input_scale=is_static, is_flat=True)
    raise _unknown(f"quark {chosen['weight']}"[:80])


_METHODS = {
    "fp8": _fp8,
    "mxfp4": _mxfp4,
    "mxfp8": _mxfp8,
    "awq": _four_bit_integers,
    "gptq": _four_bit_integers,
    "modelopt": _modelopt,
    "compressed-tensors": _compressed_tensors,
    "quark": _quark,
}


def scheme_of(settings: Config, module: str) -> Scheme | None:
    """`settings` is the `quantization_config`, and `module` a matrix's name without `.weight`."""
    if not settings or _NEVER.search(module):
        return None
    if (method := settings.get("quant_method")) not in _METHODS:
        raise _unknown(repr(method))
    if any(_names(pattern, module) for key in _LISTS_OF_EXCEPTIONS for pattern in settings.get(key) or ()):
        return None
    return _METHODS[method](settings, module)


def scales_kv_cache(settings: Config) -> bool:
    return bool(settings.get("kv_cache_quant_algo") or settings.get("kv_cache_scheme"))
