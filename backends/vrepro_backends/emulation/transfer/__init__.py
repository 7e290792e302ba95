"""What lies under vLLM's KV connectors: a stand-in for MoRI-IO, and NIXL's own wheel under its ROCm names."""

import importlib
import os
import sys
from typing import Any

from vrepro_backends import events
from vrepro_backends.patching import Function
from vrepro_backends.reference.protocol import SERVER_VARIABLE

from ..config import config as emulation

_WHEEL = "nixl_cu13"


def nixl_as(name: str) -> None:
    """ROCm's build of NIXL has the same Python and the same UCX, under a name of its own."""
    if emulation().mode == "cpu":
        os.environ.setdefault("UCX_TLS", "tcp")
        events.unchecked("NIXL moved host memory over TCP: RDMA and registering GPU memory are untested.")
    try:
        for module in ("._api", "._bindings", "._utils", ".logging", ""):
            sys.modules[name + module] = importlib.import_module(_WHEEL + module)
    except ImportError as error:
        raise events.untestable(f"NIXL's wheel does not load on this machine: {error}") from error


def on_own_address(make_socket: Function, *args: Any, **kwargs: Any) -> Any:
    def narrowed(value: Any) -> Any:
        is_wildcard = isinstance(value, str) and value.startswith("tcp://*:")
        return value.replace("*", os.environ.get("VLLM_HOST_IP", "127.0.0.1")) if is_wildcard else value

    return make_socket(*map(narrowed, args), **{name: narrowed(value) for name, value in kwargs.items()})


def _answering(value: Any) -> Function:
    return lambda *args, **kwargs: value


def unless_alone(create: Function, factory: type, config: Any, role: Any, *args: Any, **kwargs: Any) -> Any:
    """The connector's class has by now had its say on the flags and the cache's layout."""
    if SERVER_VARIABLE not in os.environ:
        return create(factory, config, role, *args, **kwargs)
    if role.name == "WORKER":
        return None
    base = importlib.import_module("vllm.distributed.kv_transfer.kv_connector.v1.base")
    bases = (base.KVConnectorBase_V1, *([base.SupportsHMA] if hasattr(base, "SupportsHMA") else []))
    answers: dict[str, Any] = {name: None for one in bases for name in one.__abstractmethods__}
    answers |= {"get_num_new_matched_tokens": (0, False), "request_finished_all_groups": (False, None)}
    idle = type("IdleConnector", bases, {name: _answering(value) for name, value in answers.items()})
    return idle(config, role, *args, **kwargs)
