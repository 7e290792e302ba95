"""The Python frontend serves for the Rust one, while the rest of vLLM sees the choice that was made."""

import os
import sys
from types import ModuleType
from typing import Any
from unittest import mock

from vrepro_backends import events
from vrepro_backends.patching import Function

_BINARY = "VLLM_RUST_FRONTEND_PATH"


def without_binary(envs: ModuleType) -> None:
    """With no path to the binary, `vllm serve` starts its Python server."""
    if os.environ.get("VLLM_USE_RUST_FRONTEND", "0") != "0":
        events.unchecked("The Rust frontend did not run: the Python one served the same engine in its place.")
    if _BINARY in getattr(envs, "environment_variables", ()):
        envs.environment_variables[_BINARY] = lambda: None


def as_if_installed(choose: Function, *args: Any, **kwargs: Any) -> Any:
    """Under `auto`, vLLM asks the binary whether it can serve. This one says no."""
    with mock.patch.dict(sys.modules["vllm.envs"].environment_variables, {_BINARY: lambda: "false"}):
        return choose(*args, **kwargs)
