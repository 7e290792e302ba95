"""What a worker puts around a layer: process groups, the current config, a workspace and a step."""

import contextlib
import functools
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any

import torch

from vrepro_backends.emulation.config import is_emulated

from .devices import device, stray_tensors
from .outcome import setting_up


def _describe_runtime() -> None:
    """Streams, memory figures and Triton as in a server's worker. vLLM itself is left as it is."""
    from vrepro_backends.emulation import patches

    patches.install(patches.Stage.DEVICE)


@functools.cache
def _start_rank() -> None:
    from vllm import distributed
    from vllm.platforms import current_platform

    if is_emulated() and device().type == "cpu":  # An NVIDIA GPU has a real runtime.
        _describe_runtime()
    current_platform.set_device(device())
    # A store in memory: one rank needs no port and no file.
    torch.distributed.init_process_group(
        current_platform.dist_backend, store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    distributed.init_distributed_environment(1, 0, local_rank=0, backend=current_platform.dist_backend)
    distributed.initialize_model_parallel()
    if importlib.util.find_spec("vllm.v1.worker.workspace"):  # from 0.13 on
        from vllm.v1.worker.workspace import init_workspace_manager

        init_workspace_manager(device())


@contextlib.contextmanager
def one_rank(config: Any) -> Iterator[None]:
    """As while a worker builds its model: `config` is current, and its dtype and device are the default.

    The process groups and the workspace outlive the block.
    """
    with contextlib.ExitStack() as stack:
        with setting_up("start one rank"):
            from vllm.config import set_current_vllm_config
            from vllm.utils.torch_utils import set_default_torch_dtype

            stack.enter_context(set_current_vllm_config(config))
            _start_rank()
            stack.enter_context(set_default_torch_dtype(config.model_config.dtype))
            stack.enter_context(device())
        yield


def _load_random_weights(built: torch.nn.Module) -> None:
    generator = torch.Generator(device()).manual_seed(0)
    for weight in built.parameters():
        if weight.is_floating_point():
            weight.data.copy_(torch.randn(weight.shape, generator=generator) / 10)
    for module in built.modules():
        if method := getattr(module, "quant_method", None):
            method.process_weights_after_loading(module)


def layer(config: Any, build: Callable[..., torch.nn.Module], /, *args: Any, **kwargs: Any) -> Any:
    """`build(*args, **kwargs)` on one rank, with seeded random weights, ready to run."""
    with one_rank(config), setting_up("build its layer"), stray_tensors():
        built = build(*args, **kwargs)
        _load_random_weights(built)
    return built


@contextlib.contextmanager
def one_step(config: Any, attention_metadata: Any = None) -> Iterator[None]:
    """As while a worker runs its model. With no metadata, layers take it for the run that measures memory.

    No config is current in here, as in a server: some faults depend on that.
    """
    with contextlib.ExitStack() as stack:
        with setting_up("start a step"):
            from vllm.forward_context import set_forward_context

            stack.enter_context(set_forward_context(attention_metadata, config))
        with torch.inference_mode():
            yield
