"""Quantized checkpoints in their published layouts: writing one, and reading one back to fp32."""

import json
import re
from pathlib import Path

import torch
from safetensors.torch import load_file

from vrepro_backends.ops import quantization

from .config import MODELOPT_FILE, Config, UnsupportedModelError, quantization_of
from .schemes import WHOLE, Scheme, scales_kv_cache, scheme_of
from .weights import Tensors, seeded

_FP8 = torch.float8_e4m3fn
STATIC_SCALE = 32 / torch.finfo(_FP8).max  # Activations are near 1, and this leaves them room.
_NIBBLES = torch.arange(0, 32, 4, dtype=torch.int32)
# AWQ packs eight columns in another order.
_AWQ_NIBBLES = 4 * torch.tensor([0, 4, 1, 5, 2, 6, 3, 7], dtype=torch.int32)
_FUSED_EXPERTS = re.compile(r"(.*\.experts)\.(gate_up_proj|down_proj)")


def settings_of(folder: Path, config: Config) -> Config:
    """The `quantization_config`. ModelOpt keeps its own in a file beside the config."""
    if (folder / MODELOPT_FILE).is_file():
        return json.loads((folder / MODELOPT_FILE).read_bytes())["quantization"] | {
            "quant_method": "modelopt"
        }
    return quantization_of(config)


def _packed(codes: torch.Tensor, shifts: torch.Tensor = _NIBBLES) -> torch.Tensor:
    return (codes.int().unflatten(1, (-1, 8)) << shifts.to(codes.device)).sum(dim=-1, dtype=torch.int32)


def _unpacked(words: torch.Tensor, shifts: torch.Tensor = _NIBBLES) -> torch.Tensor:
    return ((words[..., None] >> shifts) & 15).flatten(1)


def _with_zero_points(matrix: torch.Tensor, block: quantization.Block, is_awq: bool, seed: int) -> Tensors:
    """Both formats store the matrix transposed. GPTQ's zero points are stored less 1, and are symmetric."""
    scales = (quantization.block_maxima(matrix, block) / (7 - is_awq)).half()
    zeros = torch.randint(8 - is_awq, 9 + is_awq, scales.shape, generator=seeded(seed, "zero points"))
    steps = matrix / quantization.spread(scales, matrix.shape, block)
    codes = (steps.round() + quantization.spread(zeros, matrix.shape, block)).clamp(0, 15)
    if is_awq:
        parts = {".qweight": _packed(codes.T, _AWQ_NIBBLES), ".qzeros": _packed(zeros.T, _AWQ_NIBBLES)}
    else:
        parts = {".qweight": _packed(codes).T, ".qzeros": _packed(zeros.T - 1)}
        parts[".g_idx"] = torch.arange(matrix.shape[1], dtype=torch.int32) // block[1]
    return parts | {".scales": scales.T}


def _without_zero_points(module: str, tensors: Tensors, scheme: Scheme) -> torch.Tensor:
    words, zeros, scales = (tensors.pop(module + part) for part in (".qweight", ".qzeros", ".scales"))
    if scheme.format == "awq":
        codes, zeros = _unpacked(words, _AWQ_NIBBLES), _unpacked(zeros, _AWQ_NIBBLES)
    else:
        codes, zeros = _unpacked(words.T).T, _unpacked(zeros) + 1
    groups = tensors.pop(f"{module}.g_idx", torch.arange(len(codes)) // scheme.block[1]).long()
    return ((codes - zeros[groups]) * scales[groups].float()).T.contiguous()


def _encode(module: str, matrix: torch.Tensor, scheme: Scheme, seed: int) -> Tensors:
    block = (min(scheme.block[0], len(matrix)), min(scheme.block[1], matrix.shape[1]))
    # Random blocks would all have about the same scale, and a scale in the wrong place would not show.
    grid = quantization.block_maxima(matrix, block)
    sizes = (torch.rand(grid.shape, generator=seeded(seed, f"{module} scales")) * 2 - 1.2).exp2()
    matrix, more = quantization.dequantize(matrix, sizes, block), {}
    if scheme.format in ("awq", "gptq"):
        parts = _with_zero_points(matrix, block, scheme.format == "awq", seed)
        return {module + suffix: part for suffix, part in parts.items()}
    if scheme.format == "mxfp8":
        values, scales = quantization.quantize_fp8(matrix, block, _FP8, power_of_two=True)
        scales = (scales.log2() + quantization.E8M0_BIAS).round().to(torch.uint8)
    elif scheme.format == "mxfp4":
        values, scales = quantization.quantize_mxfp4(matrix)
    elif scheme.format == "int4":
        scales = (quantization.block_maxima(matrix, block) / 7).bfloat16()
        steps = (matrix / quantization.spread(scales, matrix.shape, block)).round().clamp(-8, 7)
        values = _packed(steps + 8)
        more[".weight_shape"] = torch.tensor(matrix.shape)
    else:
        # vLLM rounds a fused matrix's shards anew, to one scale. That is exact only for powers of two.
        is_exact = scheme.power_of_two or scheme.block[0] == WHOLE
        values, scales = quantization.quantize_fp8(matrix, block, _FP8, power_of_two=is_exact)
        scales = scales.squeeze() if scheme.is_flat or scheme.block[0] == WHOLE else scales
    if scheme.has_input_scale:
        more[".input_scale"] = torch.tensor(STATIC_SCALE)
    parts = {scheme.values: values, scheme.scales: scales, **more}
    return {module + suffix: part for suffix, part in parts.items()}


def _decode(values: torch.Tensor, scales: torch.Tensor, scheme: Scheme) -> torch.Tensor:
    if scheme.format == "mxfp4":
        return quantization.dequantize_mxfp4(values.reshape(*scales.shape[:-1], -1), scales)
    if scheme.format == "int4":
        values = _unpacked(values) - 8
    if scales.dtype == torch.uint8:
        scales = (scales.float() - quantization.E8M0_BIAS).exp2()
    return quantization.dequantize(values, scales, scheme.block)


def _encode_experts(name: str, experts: torch.Tensor, scheme: Scheme, seed: int) -> Tensors:
    """For experts that transformers holds as one tensor `[experts, inputs, outputs]`."""
    if scheme.values == "_blocks":
        parts = _encode(name, experts.mT.flatten(0, 1), scheme, seed)
        shape = (len(experts), experts.shape[2], experts.shape[1] // quantization.MX_GROUP)
        return {key: one.reshape(*shape, -1).squeeze(-1) for key, one in parts.items()}
    stem, _, kind = name.rpartition(".")
    kinds = ("gate_proj", "up_proj") if kind == "gate_up_proj" else (kind,)
    encoded: Tensors = {}
    for number, expert in enumerate(experts):
        for kind, matrix in zip(kinds, expert.T.chunk(len(kinds)), strict=True):
            encoded |= _encode(f"{stem}.{number}.{kind}", matrix, scheme, seed)
    return encoded


def quantized(tensors: Tensors, settings: Config, seed: int) -> Tensors:
    stored: Tensors = {}
    for name, tensor in tensors.items():
        module = name.removesuffix(".weight")
        if _FUSED_EXPERTS.fullmatch(name) and (scheme := scheme_of(settings, name)):
            stored |= _encode_experts(name, tensor, scheme, seed)
        elif tensor.dim() == 2 and module != name and (scheme := scheme_of(settings, module)):
            stored |= _encode(module, tensor, scheme, seed)
        else:
            stored[name] = tensor
        if scales_kv_cache(settings) and module.endswith((".k_proj", ".v_proj")):
            letter = module[-len("k_proj")]
            stored[f"{module}.{letter}_scale"] = torch.tensor(STATIC_SCALE * (1 if letter == "k" else 0.4))
    # safetensors stores no views, and no tensor twice.
    return {name: one.clone(memory_format=torch.contiguous_format) for name, one in stored.items()}


def _fused(tensors: Tensors, name: str) -> torch.Tensor:
    stem, _, kind = name.rpartition(".")
    kinds = ("gate_proj", "up_proj") if kind == "gate_up_proj" else (kind,)
    experts: list[torch.Tensor] = []
    while f"{stem}.{len(experts)}.{kinds[0]}.weight" in tensors:
        experts.append(torch.cat([tensors.pop(f"{stem}.{len(experts)}.{one}.weight") for one in kinds]).T)
    return torch.stack(experts)


def read_weights(folder: Path, settings: Config, wanted: list[str]) -> Tensors:
    """The checkpoint in fp32, as if it were not quantized. `wanted` has the names that it would then hold."""
    tensors: Tensors = {}
    for file in sorted(folder.glob("*.safetensors")):
        tensors |= load_file(file)
    for name in list(tensors):
        module = re.sub(r"(\.weight|\.weight_packed|\.qweight|_blocks)$", "", name)
        scheme = scheme_of(settings, module) if module != name else None
        if scheme and f"{module}.qzeros" in tensors:
            tensors[f"{module}.weight"] = _without_zero_points(module, tensors, scheme)
        elif scheme and module + scheme.scales in tensors:
            matrix = _decode(tensors.pop(name), tensors.pop(module + scheme.scales), scheme)
            tensors |= {module: matrix.mT} if matrix.dim() == 3 else {f"{module}.weight": matrix}
    for name in filter(_FUSED_EXPERTS.fullmatch, wanted):
        if name not in tensors and f"{name.rpartition('.')[0]}.0.down_proj.weight" in tensors:
            tensors[name] = _fused(tensors, name)
    for name in tensors.keys() & wanted:
        if tensors[name].element_size() == 1:
            raise UnsupportedModelError(f"vrepro cannot tell how {name} is quantized")
    return {name: one.float() if one.is_floating_point() else one for name, one in tensors.items()}
