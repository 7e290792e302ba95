"""AITER's own Python, with its asserts and its choice of kernels, above a native layer that is skipped."""

import enum
import functools
import inspect
import os
import re
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from vrepro_backends import events

from ..config import described_gpu

_CORE = "aiter.jit.core"
_SHARED_FOLDER = "/tmp/aiter_configs/"
_ENUM = re.compile(r"enum\s+(?:class\s+)?(\w+)[^{;]*\{([^}]*)\}")


@functools.cache
def _enums() -> dict[str, type]:
    """Those of AITER's headers, which its native module would export."""
    headers = Path(sys.modules["aiter"].__path__[0]).with_name("csrc") / "include"
    text = re.sub(
        r"//.*", "", "\n".join(file.read_text(errors="replace") for file in sorted(headers.glob("*.h")))
    )
    found = {}
    for name, body in _ENUM.findall(text):
        members, number = {}, -1
        for member, given in re.findall(r"(\w+)\s*(?:=\s*(-?\w+))?\s*(?:,|$)", body.strip()):
            number = int(given) if given.lstrip("-").isdecimal() else number + 1
            members[member] = number
        # AITER's tuning tables hold the text that a pybind enum has.
        found[name] = _PybindEnum(name, members)  # type: ignore[call-arg]
    return found  # type: ignore[return-value]


class _PybindEnum(enum.IntEnum):
    def __str__(self) -> str:
        return f"{type(self).__name__}.{self.name}"

    def __format__(self, spec: str) -> str:
        return format(str(self), spec)


def get_module(name: str) -> ModuleType:
    module = ModuleType(name)
    vars(module).update(_enums())
    return module


def _note_call(name: str) -> None:
    from ..rows import note_skipped  # not sooner: it needs torch

    note_skipped("aiter_native", name)


def compile_ops(
    module: str, fc_name: str | None = None, *args: Any, gen_fake: Any = None, **options: Any
) -> Any:
    def decorate(declared: Callable[..., Any]) -> Callable[..., Any]:
        if fc_name in _enums():
            return _enums()[fc_name]
        name, signature = declared.__name__, inspect.signature(declared)

        def skip(*args: Any, **kwargs: Any) -> Any:
            from ..device.graphs import as_kernel

            return as_kernel(results, name)(*args, **kwargs)

        def results(*args: Any, **kwargs: Any) -> Any:
            from .native_results import result_of

            _note_call(name)
            arguments = signature.bind(*args, **kwargs)
            arguments.apply_defaults()
            return result_of(name, arguments, gen_fake)

        return sys.modules[_CORE].torch_compile_guard(
            device="cuda", gen_fake=gen_fake, calling_func_=declared
        )(skip)

    return decorate


def compile_template_op(template: Any, name: str, *args: Any, **kwargs: Any) -> Callable[..., None]:
    return lambda *args: _note_call(name)


def get_seed_and_offset(*args: Any, **kwargs: Any) -> tuple[int, int]:
    return 0, 0


def flydsl_kernel(kernel: Any, *args: Any, **kwargs: Any) -> None:
    _note_call("flydsl")


def compiled_flydsl_kernel(kernel: Any, *args: Any) -> Callable[..., None]:
    return functools.partial(flydsl_kernel, kernel)


def in_this_runs_folder(merge: Any) -> Any:
    own = f"{tempfile.gettempdir()}/aiter_configs/"
    constants = (own if one == _SHARED_FOLDER else one for one in merge.__code__.co_consts)
    merge.__code__ = merge.__code__.replace(co_consts=tuple(constants))
    return merge


def provide_rocm_tools() -> None:
    """AITER runs these to learn its GPU and its ROCm."""
    gpu, root = described_gpu(), Path(tempfile.gettempdir(), "rocm")
    agent = f"Agent 1\n Name: {gpu.architecture}\n Device Type: GPU\n Compute Unit: {gpu.compute_units}"
    if os.environ.get("ROCM_PATH") != str(root):
        (root / "bin").mkdir(parents=True, exist_ok=True)
        for name, output in (
            ("rocminfo", agent),
            ("rocm_agent_enumerator", gpu.architecture),
            ("hipconfig", "7.2.0"),
        ):
            (root / "bin" / name).write_text(f"#!/bin/sh\necho '{output}'\n")
            (root / "bin" / name).chmod(0o755)
        os.environ.update(ROCM_PATH=str(root), PATH=f"{root / 'bin'}{os.pathsep}{os.environ['PATH']}")
        events.deviation("AITER was told that ROCm is 7.2.0.")
