"""vLLM's compiled ops, declared with the schemas in the build's own C++ sources, as a ROCm build has them."""

import functools
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from vrepro_backends import events
from vrepro_backends.emulation.memory_check import indices
from vrepro_backends.gpus import described_gpu

_DEFINED = {"USE_ROCM"}
_OTHER_DEVICES = re.compile(r"/cpu/|rdna")
_COMMENT = re.compile(r'("(?:\\.|[^"\\])*")|//[^\n]*|/\*.*?\*/', re.DOTALL)
_DECLARATION = re.compile(
    r'TORCH_LIBRARY(?:_FRAGMENT|_EXPAND)?\(\s*(?:CONCAT\((\w+),\s*(\w+)\)|(\w+))|\.def\(\s*((?:"[^"]*"\s*)+)'
)

namespaces: set[str] = set()


def _holds(condition: str) -> bool:
    """For conditions made of `defined`, `!`, `&&` and `||`. Any other is about CUDA's version."""

    def term(text: str) -> bool:
        match = re.fullmatch(r"[\s(]*(!?)\s*defined\s*\(?(\w+)[\s)]*", text)
        return bool(match) and (match[2] in _DEFINED) != bool(match[1])  # type: ignore[index]

    return any(all(map(term, either.split("&&"))) for either in condition.split("||"))


def for_rocm(source: str) -> str:
    """What the C preprocessor would keep."""
    kept, branches = [], []  # for each open `#if`: whether this branch is taken, and whether any was
    for line in _COMMENT.sub(lambda match: match[1] or "", source).replace("\\\n", "").splitlines():
        word, condition = re.match(r"\s*(#\s*\w+)?(.*)", line).groups("")  # type: ignore[union-attr]
        word = word.replace(" ", "")
        if word in ("#if", "#ifdef", "#ifndef"):
            holds = _holds({"#if": "", "#ifdef": "defined", "#ifndef": "!defined"}[word] + condition)
            branches.append((holds, holds))
        elif word in ("#else", "#elif"):
            was_taken = branches.pop()[1]
            holds = not was_taken and (word == "#else" or _holds(condition))
            branches.append((holds, holds or was_taken))
        elif word == "#endif":
            branches.pop()
        elif not word and all(is_taken for is_taken, _ in branches):
            kept.append(line)
    return "\n".join(kept)


def declarations(sources: Path) -> Iterator[tuple[str, str]]:
    """Each op's namespace and schema."""
    for file in sorted(sources.glob("csrc/**/*torch_bindings*.cpp")):
        path = f"/{file.relative_to(sources)}"
        if _OTHER_DEVICES.search(path):
            continue
        extension = {"rocm": "_rocm_C", "moe": "_moe_C"}.get(file.parent.name, "_C")
        namespace = extension
        for match in _DECLARATION.finditer(for_rocm(file.read_text())):
            if match[4] is None:
                namespace = "".join(match.groups("")[:3]).replace("TORCH_EXTENSION_NAME", extension)
            elif "(" in (schema := "".join(re.findall(r'"([^"]*)"', match[4]))):  # else C++ infers it
                yield namespace, schema


@functools.cache
def _library(namespace: str) -> torch.library.Library:
    namespaces.add(namespace)
    return torch.library.Library(namespace, "FRAGMENT")


@functools.cache
def register() -> None:
    by_name = {
        (namespace, schema.partition("(")[0]): schema
        for namespace, schema in declarations(Path(os.environ["VREPRO_OP_SOURCES"]))
    }
    if not by_name:
        raise events.untestable(f"There is no torch_bindings.cpp under {os.environ['VREPRO_OP_SOURCES']}.")
    for (namespace, _), schema in by_name.items():
        _library(namespace).define(schema)


def _skinny_gemm(weight: torch.Tensor, rows: torch.Tensor, *rest: Any) -> torch.Tensor:
    return rows.new_empty(len(rows), len(weight))


def _cache_write(name: str, cache: int, slots: int, axis: int) -> Callable[..., None]:
    def check(*args: Any) -> None:
        indices.slots_to_write(name, args[slots], args[0], args[cache], args[cache].shape[axis])

    return check


# For ops that return something and have no fake kernel in vLLM, and for those whose indices are checked.
RULES: dict[str, Callable[..., Any]] = {
    "LLMM1": _skinny_gemm,
    "wvSplitK": _skinny_gemm,
    "wvSplitKrc": lambda rows, weight, *rest: _skinny_gemm(weight, rows),
    "meta_size": lambda: 0,  # vLLM calls it to see whether it has the custom all-reduce
    "qr_max_size": lambda: 2**31,  # and this one for the quick all-reduce
    "fused_deepseek_v4_qnorm_rope_kv_rope_quant_insert": lambda q, *rest: q.new_empty(
        len(q), rest[5], q.shape[2]
    ),
    "weak_ref_tensor": lambda tensor: tensor.detach(),
    "get_cuda_view_from_cpu_tensor": lambda tensor: tensor.detach(),
    "get_max_shared_memory_per_block_device_attribute": lambda device: described_gpu().shared_memory_bytes,
    "concat_and_cache_mla": _cache_write("concat_and_cache_mla", cache=2, slots=3, axis=1),
    "reshape_and_cache_flash": _cache_write("reshape_and_cache_flash", cache=2, slots=4, axis=1),
    "reshape_and_cache": _cache_write("reshape_and_cache", cache=2, slots=4, axis=3),
}
