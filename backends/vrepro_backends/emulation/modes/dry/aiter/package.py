"""Lays the table out as AITER's modules. A name that it lacks fails to import, and the result says so."""

import functools
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import NoReturn

import torch

from vrepro_backends import events

from .. import guesses
from . import attention, communication, experts, hyper_connections, layers, recurrent, values  # noqa: F401 - they add the rows
from .rows import ROWS, WithoutRule

_CALLED_AS_TORCH_OPS = (
    "paged_attention_v1",
    "top_k_renorm_probs",
    "top_k_top_p_sampling_from_probs",
    "top_p_sampling_from_probs",
)


def _lacks(module: str, name: str) -> NoReturn:
    if not name.startswith("__") and guesses.caller().f_globals.get("__name__", "").startswith("vllm."):
        events.deviation(f"The table of AITER's names lacks {module}.{name}, so vLLM found no such thing.")
    raise AttributeError(f"module {module!r} has no attribute {name!r}")


def _module(name: str) -> ModuleType:
    if name not in sys.modules:
        module = sys.modules[name] = ModuleType(name)
        module.__spec__, module.__path__ = ModuleSpec(name, None, is_package=True), []
        parent, _, child = name.rpartition(".")
        setattr(_module(parent), child, module)
    vars(sys.modules[name]).setdefault("__getattr__", functools.partial(_lacks, name))
    return sys.modules[name]


def fill() -> None:
    listing = Path(__file__).with_name("names.txt").read_text().replace("\n ", " ")
    for line in listing.splitlines()[1:]:
        module, _, names = line.partition(":")
        members = {name: ROWS[name] if name in ROWS else WithoutRule(name) for name in names.split()}
        vars(_module(module)).update(members)
    for name in _CALLED_AS_TORCH_OPS:
        setattr(torch.ops.aiter, name, ROWS[name])
