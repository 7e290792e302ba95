"""vLLM's own GPU worker, model runner and KV sizing, less the compilation and capture that need a GPU."""

import inspect
import os
from types import SimpleNamespace
from typing import Any

import torch
from vllm.config import CompilationMode, CUDAGraphMode
from vllm.utils.torch_utils import set_random_seed
from vllm.v1.worker import gpu_worker

from vrepro_backends import events

from . import matmul, memory, patches, patching
from .memory_check import overwrites
from .shortfalls import reported_as_untestable
from .startup import set_environment

patching.install(patches.IN_WORKER)


def _run_eagerly(config: Any) -> None:
    """Drop compilation and capture after vLLM has settled its configuration.

    `--enforce-eager` would do that too, but also turn every custom op on, and so run other code.
    """
    compilation = config.compilation_config
    if compilation.cudagraph_mode != CUDAGraphMode.NONE:
        events.unchecked("Graph capture was not exercised: a CPU has no graphs, so every step ran eagerly.")
    if compilation.mode != CompilationMode.NONE:
        events.unchecked("torch.compile was not exercised; custom ops were chosen as if it had been.")
    compilation.mode = CompilationMode.NONE
    compilation.cudagraph_mode = CUDAGraphMode.NONE
    compilation.ir_enable_torch_wrap = False
    config.kernel_config.enable_jit_warmup = False


class DescribedWorker(gpu_worker.Worker):
    def __init__(self, vllm_config: Any, *args: Any, **kwargs: Any) -> None:
        _run_eagerly(vllm_config)
        events.unchecked("No AMD kernel ran: torch stood in for AITER and HIP, and Triton was interpreted.")
        memory.keep_freed_memory()
        if "VLLM_SPARSE_INDEXER_MAX_LOGITS_MB" not in os.environ:
            # vLLM keeps two chunks of indexer logits alive, which by default fill 1 GiB.
            set_environment({"VLLM_SPARSE_INDEXER_MAX_LOGITS_MB": "96"})
        super().__init__(vllm_config, *args, **kwargs)

    @property
    def device(self) -> torch.device:
        return torch.device("cpu")

    @device.setter
    def device(self, ignored: torch.device) -> None:
        """vLLM picks `cuda:N` here."""

    @reported_as_untestable()
    def init_device(self) -> None:
        # The inherited method accepts no other type. Nothing else reads the worker's own copy.
        self.device_config = SimpleNamespace(device_type="cuda", device=self.device)
        super().init_device()
        self.device_config = self.vllm_config.device_config

    def extensible_kv_cache_unsupported_reason(self) -> str:
        events.unchecked("The KV cache was sized by profiling alone, and not extended after warm-up.")
        return "a described GPU has no virtual memory manager"

    @reported_as_untestable()
    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)
        # vLLM leaves one thread to a worker that only launches kernels. This one is the GPU.
        cores = len(os.sched_getaffinity(0)) // self.parallel_config.world_size
        torch.set_num_threads(int(os.environ.get("OMP_NUM_THREADS", max(1, min(cores, 8)))))

    @reported_as_untestable()
    def determine_available_memory(self) -> int:
        events.unchecked("Memory profiling counted weights, buffers and workspaces, but few activations.")
        self.model_runner._dummy_sampler_run = lambda *args, **kwargs: None
        self.model_runner.profile_cudagraph_memory = lambda *args, **kwargs: 0
        with matmul.skipped():
            return super().determine_available_memory()

    @reported_as_untestable()
    def initialize_from_config(self, *args: Any, **kwargs: Any) -> None:
        super().initialize_from_config(*args, **kwargs)

    def compile_or_warm_up_model(self) -> Any:
        set_random_seed(self.model_config.seed)
        times = inspect.signature(super().compile_or_warm_up_model).return_annotation
        return times(0.0, 0.0)

    @reported_as_untestable()
    def execute_model(self, *args: Any, **kwargs: Any) -> Any:
        with overwrites.serving():
            return super().execute_model(*args, **kwargs)

    @reported_as_untestable()
    def sample_tokens(self, *args: Any, **kwargs: Any) -> Any:
        return super().sample_tokens(*args, **kwargs)
