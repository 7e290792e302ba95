"""`python -m vrepro_backends.miniature.derive FOLDER`: adds the tensors that transformers does not define.

It builds the model and its draft from vLLM's own modules on one rank, and fills what their loaders take.
"""

import argparse
import contextlib
import json
import math
import os
import re
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from safetensors.torch import load_file, save_file

from vrepro_backends.emulation import config as emulation
from vrepro_backends.ops.quantization import E8M0_BIAS, quantize_mxfp4

from .checkpoint import STATIC_SCALE
from .config import (
    DERIVED_FILE,
    EXPERT_KEYS,
    MANIFEST,
    REAL_FOLDER,
    WEIGHTS_FILE,
    Config,
    UnsupportedModelError,
    first_of,
    quantization_of,
    towers,
)
from .definition import is_in_tower
from .weights import Tensors, noise_for, refuse_large, seeded

if TYPE_CHECKING:
    from .names import Loader, Slot

# A checkpoint may leave these out.
_OPTIONAL = re.compile(r"\.(_?[qkv]|prob)_(scale|zero_point)$|g_idx_sort_indices$")
_SCALE = re.compile(r"\.(weight_scale(_inv)?|scales?)$")
# The typical size of the codes that are drawn for each kind of quantized matrix.
_FP8_CODES, _FP4_CODES, _INT8_CODES, _INT4_CODES = 64.0, 2.4, 32.0, 4.6


def _shape(slot: "Slot", parameter: Any, module: Any, is_gated: bool) -> tuple[int, ...]:
    """Of the checkpoint's tensor. For a shard it is the smallest that the parameter's own loader takes."""
    shape = list(parameter.shape)
    if slot.is_expert:
        shape, sizes = shape[1:], module.moe_config
        # A kernel may want padded sizes, and a checkpoint has none.
        inner, width = (
            (getattr(sizes, f"{name}_unpadded", None) or getattr(sizes, name)) / getattr(sizes, name)
            for name in ("intermediate_size_per_partition", "hidden_dim")
        )
        shares = (width, inner) if slot.shard == "w2" else (inner / (1 + is_gated), width)
        shares = shares[::-1] if getattr(parameter, "is_transposed", False) and len(shape) > 1 else shares
        return tuple(math.ceil(size * share - 1e-6) for size, share in zip(shape, shares, strict=False))
    if not (slot.load and shape):
        return tuple(shape)
    whole, axis = torch.zeros_like(parameter.data), getattr(parameter, "output_dim", None) or 0
    # One row would be spread over any number, unless the loader checks.
    sizes = [*range(1 if _SCALE.search(slot.parameter) else 2, shape[axis] + 1), 1]
    for size in [shape[axis], *sizes] if slot.shard is None else sizes:
        with contextlib.suppress(AssertionError, RuntimeError, IndexError, ValueError):
            slot.load(part := whole.narrow(axis, 0, size))
            return tuple(part.shape)
    raise UnsupportedModelError(f"vLLM takes no tensor that vrepro can think of for {slot.parameter}")


def _codes(
    shape: tuple[int, ...], dtype: torch.dtype, generator: torch.Generator
) -> tuple[torch.Tensor, float]:
    """A quantized matrix without its scales, and the typical size of what it stands for."""
    if dtype == torch.int32:
        return torch.randint(-(2**31), 2**31, shape, generator=generator).int(), _INT4_CODES
    if dtype == torch.uint8 or "float4" in str(dtype):
        noise = torch.randn(*shape[:-1], -(-shape[-1] // 16) * 32, generator=generator)
        return quantize_mxfp4(noise)[0][..., : shape[-1]], _FP4_CODES
    size = _FP8_CODES if dtype.is_floating_point else _INT8_CODES
    noise = torch.randn(shape, generator=generator).clamp(-3.5, 3.5) * size
    return noise.to(torch.float8_e4m3fn if dtype.is_floating_point else dtype), size


class _Filler:
    def __init__(self, config: Config, seed: int) -> None:
        self._config, self._seed = config, seed
        self._sizes: dict[str, float] = {}

    def values(
        self, name: str, shape: tuple[int, ...], slot: "Slot", parameter: Any, module: Any
    ) -> torch.Tensor:
        """A matrix must come before its scales."""
        generator, dtype = seeded(self._seed, name), parameter.dtype
        stem, _, kind = name.rpartition(".")
        is_scale = bool(_SCALE.search(name)) and stem in self._sizes
        if is_scale:
            return self._scales(self._sizes[stem], shape, dtype, generator)
        if kind.startswith("input_scale"):
            return torch.full(shape, STATIC_SCALE)
        if kind in ("qzeros", "weight_zero_point"):
            return torch.full(shape, 0x77777777, dtype=torch.int32).to(dtype)
        if kind.endswith("g_idx"):
            return torch.arange(shape[0]).int() // max(quantization_of(self._config).get("group_size", 0), 1)
        if kind in ("weight_shape", "weight_scale_2", "weight_global_scale", "input_global_scale"):
            return torch.ones(shape, dtype=dtype)
        if kind in ("weight", "weight_packed", "qweight") and (dtype.itemsize == 1 or dtype == torch.int32):
            codes, size = _codes(shape, dtype, generator)
            inputs = getattr(module, "input_size", 1)  # A table of embeddings has none.
            if slot.is_expert:
                inputs = (
                    shape[-1] * (2 if size == _FP4_CODES else 1) if dtype != torch.int32 else 8 * min(shape)
                )
            self._sizes[stem] = inputs**-0.5 / size
            return codes
        if not dtype.is_floating_point:  # A table of each token's experts.
            experts = first_of(self._config, *EXPERT_KEYS)
            return torch.rand(*shape[:-1], experts, generator=generator).topk(shape[-1]).indices.to(dtype)
        is_norm = "norm" in type(module).__name__.lower() or "norm" in stem.rpartition(".")[2]
        # A norm that adds 1 to its weight starts with zeros.
        is_offset = "Norm" in type(module).__name__ and not parameter.data.any()
        neutral = float(is_norm and kind == "weight" and not is_offset)
        width = first_of(self._config, "hidden_size")
        return noise_for(name, torch.Size(shape), self._seed, neutral, width).to(dtype)

    def _scales(
        self, size: float, shape: tuple[int, ...], dtype: torch.dtype, generator: torch.Generator
    ) -> torch.Tensor:
        """They differ, so that one in the wrong place shows."""
        exponents = math.log2(size) + torch.rand(shape, generator=generator) * 2 - 1.2
        if dtype == torch.uint8 or "e8m0" in str(dtype):
            return (exponents.round() + E8M0_BIAS).to(torch.uint8).view(dtype)
        rounds = quantization_of(self._config).get("scale_fmt") == "ue8m0" or exponents.numel() == 1
        return (exponents.round() if rounds else exponents).exp2().to(dtype)


def _tensors(loader: "Loader", slots: dict[str, dict[str, "Slot"]], filler: _Filler) -> Tensors:
    """`slots` is by parameter."""
    tensors: Tensors = {}
    for own in sorted(slots, key=lambda name: "scale" in name):
        parameter, module = loader.parameters[own], loader.model.get_submodule(own.rpartition(".")[0])
        for name, slot in slots[own].items():
            shape = _shape(slot, parameter, module, is_gated=len(slots[own]) > 1)
            before, _, after = name.rpartition(".0.")
            experts = (
                [f"{before}.{number}.{after}" for number in range(len(parameter))] if slot.is_expert else []
            )
            tensors |= {one: filler.values(one, shape, slot, parameter, module) for one in experts or [name]}
    return tensors


def _needed(loader: "Loader") -> list[str]:
    refuse_large(sum(one.numel() for one in loader.parameters.values()))
    names = (name for name, one in loader.parameters.items() if one.numel())
    return [name for name in names if not (_OPTIONAL.search(name) or is_in_tower(name))]


def _target(loader: "Loader", filler: _Filler) -> Tensors:
    slots = {name: loader.slots(name, [name], lambda _: True) for name in _needed(loader)}
    if unnamed := [name for name in slots if not slots[name]]:
        raise UnsupportedModelError(f"vrepro finds no name under which vLLM loads {unnamed[0]}")
    return _tensors(loader, slots, filler)


def _draft_spellings(name: str, first: int) -> Iterator[str]:
    """Draft layers go on counting the model's, as in DeepSeek-V3, or lie apart under `mtp`."""
    name = name.replace(".mtp_block.", ".").removeprefix("model.")
    found = re.match(r"layers\.(\d+)\.", name)
    number, rest = (int(found[1]) % first, name[found.end() :]) if found else (0, name)
    for outer in ("", "model.", "language_model.", "language_model.model.", "model.language_model."):
        yield from (f"{outer}layers.{first + number}.{rest}", f"{outer}mtp.{name}")
        yield from (f"{outer}mtp.{number}.{rest}", f"{outer}mtp.layers.{number}.{rest}")


def _like_the_target(name: str, tensor: torch.Tensor, target: Tensors, layers: int) -> torch.Tensor:
    """A draft copies the target's last layer and its tables, and follows its token, so some are accepted."""
    width = tensor.shape[0] if tensor.dim() == 2 else 0
    if tensor.shape == (width, 2 * width) and re.search(r"\.(eh_proj|fc)\.weight$", name):
        return (tensor / 8 + torch.eye(width, 2 * width)).to(tensor.dtype)
    rest = re.sub(r"^.*?\.\d+\.", "", name)
    endings = [f"layers.{layers - 1}.{rest}"]
    endings += ["head.weight"] if name.endswith("head.weight") else []
    endings += ["embed_tokens.weight", "embed.weight"] if "emb" in rest and tensor.dim() == 2 else []
    twins = (one for other, one in target.items() if other.endswith(tuple(endings)))
    return next((one for one in twins if (one.shape, one.dtype) == (tensor.shape, tensor.dtype)), tensor)


def _draft(loader: "Loader", target: "Loader", stored: Tensors, filler: _Filler, layers: int) -> Tensors:
    slots = {}
    for own in _needed(loader):
        blank = loader.parameters[own].data
        found = loader.slots(own, list(_draft_spellings(own, layers)), lambda name: target.skips(name, blank))  # noqa: B023
        if not (found or own.endswith(("embed_tokens.weight", "head.weight"))):  # It may share the target's.
            raise UnsupportedModelError(f"vrepro finds no name under which vLLM loads the draft's {own}")
        slots[own] = found
    tensors = _tensors(loader, slots, filler)
    return {name: _like_the_target(name, one, stored, layers) for name, one in tensors.items()}


def _engine_config(model: Path, config: Config, **flags: Any) -> Any:
    os.environ.update(VLLM_ROCM_USE_AITER="1", VLLM_ROCM_USE_AITER_FUSION_SHARED_EXPERTS="0")
    from vllm.engine.arg_utils import EngineArgs

    flags |= {"language_model_only": True} if towers(config) else {}
    flags |= {"max_model_len": 512, "max_num_batched_tokens": 512, "max_num_seqs": 1, "enforce_eager": True}
    engine = EngineArgs(model=str(model), **flags).create_engine_config()
    if emulation.is_emulated():
        from vrepro_backends.emulation import patches

        patches.install(patches.Stage.WORKER)
    return engine


def _real_sizes(folder: Path, config: Config, ranks: int) -> dict[str, list[int]]:
    """Of each linear layer of the real model, on one of its ranks."""
    alone = _engine_config(folder, config)
    real = _engine_config(folder / REAL_FOLDER, config, tokenizer=str(folder), tensor_parallel_size=ranks)
    from vllm.model_executor.layers.linear import LinearBase
    from vllm.model_executor.model_loader.utils import initialize_model

    from vrepro_backends.emulation.miniatures import matrix_size, real_model
    from vrepro_backends.probe.rank import one_rank

    with one_rank(alone):
        layers = real_model(initialize_model, real, real.model_config).modules()
        return {layer.prefix: matrix_size(layer) for layer in layers if isinstance(layer, LinearBase)}


def _modules(folder: Path, config: Config, speculation: Config | None, cache: str) -> tuple[Any, Any, Any]:
    """The engine's config, and the loaders of the model and of its draft."""
    engine = _engine_config(folder, config, speculative_config=speculation, kv_cache_dtype=cache)
    from vllm.model_executor.model_loader.utils import initialize_model

    from vrepro_backends.probe.rank import one_rank

    from .names import Loader

    with one_rank(engine), torch.no_grad():
        target = Loader(initialize_model(engine))
        drafts = speculation and engine.speculative_config.draft_model_config
        return engine, target, drafts and Loader(initialize_model(engine, model_config=drafts))


def _from_vllm(folder: Path, config: Config, seed: int, speculation: Config | None, tensors: Tensors) -> None:
    """Adds to `tensors`, so that those of the model stay if its draft's cannot be found."""
    try:
        engine, target, draft = _modules(folder, config, speculation, "auto")
    except (AssertionError, ValueError):  # Some models insist on an FP8 cache, which changes no weight.
        engine, target, draft = _modules(folder, config, speculation, "fp8")
    from vrepro_backends.probe.rank import one_rank

    filler, is_defined = _Filler(config, seed), (folder / WEIGHTS_FILE).exists()
    with one_rank(engine), torch.no_grad():
        torch.set_default_dtype(torch.float32)
        tensors |= {} if is_defined else _target(target, filler)
        stored = load_file(folder / WEIGHTS_FILE) if is_defined else tensors
        tensors |= (
            _draft(draft, target, stored, filler, first_of(config, "num_hidden_layers")) if draft else {}
        )


def _add_tensors(folder: Path, config: Config, manifest: Config, speculation: Config | None) -> None:
    tensors: Tensors = {}
    try:
        _from_vllm(folder, config, manifest["seed"], speculation, tensors)
    except Exception as error:  # Whatever the build makes of the miniature.
        traceback.print_exc()
        manifest["underived"] = str(error) if isinstance(error, UnsupportedModelError) else repr(error)
    if speculation:
        manifest["leaves_out"].append("The draft's tensors were derived from vLLM's own module.")
    # safetensors stores no views, and no tensor twice.
    stored = {name: one.clone(memory_format=torch.contiguous_format) for name, one in tensors.items()}
    save_file(stored, folder / DERIVED_FILE, metadata={"format": "pt"})


def derive(folder: Path, speculation: Config | None, *, with_sizes: bool = False) -> str | None:
    """Why some tensors could not be derived, which is also put into the manifest."""
    config, manifest = (json.loads((folder / name).read_bytes()) for name in ("config.json", MANIFEST))
    if speculation or not (folder / WEIGHTS_FILE).exists():
        _add_tensors(folder, config, manifest, speculation)
    if with_sizes and manifest["real_ranks"]:
        try:
            manifest["real_sizes"] = _real_sizes(folder, config, manifest["real_ranks"])
        except Exception as error:  # As above, of the real model.
            manifest["leaves_out"].append(
                f"AITER's tuning was looked up for the miniature's sizes: the real model gave {error!r:.200}."
            )
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n")
    return manifest.get("underived")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m vrepro_backends.miniature.derive", description=__doc__)
    parser.add_argument("folder", type=Path, help="as `python -m vrepro_backends.miniature` wrote it")
    parser.add_argument("--speculation", type=json.loads, help="the server's --speculative-config")
    parser.add_argument("--sizes", action="store_true", help="also note the sizes of the real model's layers")
    arguments = parser.parse_args()
    if not (arguments.folder / MANIFEST).is_file():
        parser.exit(
            2, f"{arguments.folder} holds no miniature; run `python -m vrepro_backends.miniature` first\n"
        )
    if reason := derive(arguments.folder, arguments.speculation, with_sizes=arguments.sizes):
        print(f"Some tensors could not be derived: {reason}")


if __name__ == "__main__":
    main()
