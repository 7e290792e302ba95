"""The worker that vLLM loads on a CPU."""

import os
from types import SimpleNamespace
from typing import Any

import torch

from vrepro_backends import events
from vrepro_backends.emulation import patches, steps, torch_compile
from vrepro_backends.emulation.config import config
from vrepro_backends.emulation.device import placement
from vrepro_backends.emulation.environment import set_environment
from vrepro_backends.emulation.worker import WorkerWithoutGpu
from vrepro_backends.patching import change
from vrepro_backends.reference.tracer import Tracer

from . import memory

placement.use_gpu()
patches.install(patches.Stage.WORKER)


class Worker(WorkerWithoutGpu):
    """Its device is the CPU."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        memory.keep_freed_memory()
        if "VLLM_SPARSE_INDEXER_MAX_LOGITS_MB" not in os.environ:
            # vLLM keeps two chunks of indexer logits alive, which by default fill 1 GiB.
            set_environment({"VLLM_SPARSE_INDEXER_MAX_LOGITS_MB": "96"})
        super().__init__(*args, **kwargs)
        events.unchecked("No AMD kernel ran: torch stood in for AITER and HIP, and Triton was interpreted.")

    def _settle_compilation(self, compilation: Any) -> None:
        if config().compile:
            torch_compile.leave_out_fusions(compilation.pass_config)
        else:
            super()._settle_compilation(compilation)

    @property
    def device(self) -> torch.device:
        """The GPU's memory is the host's."""
        return torch.device("cpu")

    @device.setter
    def device(self, ignored: torch.device) -> None:
        """vLLM picks `cuda:N` here."""

    def init_device(self) -> None:
        # The inherited method accepts no other type. Nothing else reads the worker's own copy.
        self.device_config = SimpleNamespace(device_type="cuda", device=self.device)
        super().init_device()
        self.device_config = self.vllm_config.device_config

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        """vLLM leaves one thread to a worker that only launches kernels, and this one is the GPU."""
        super().load_model(*args, **kwargs)
        cores = len(os.sched_getaffinity(0)) // self.parallel_config.world_size
        torch.set_num_threads(int(os.environ.get("OMP_NUM_THREADS", max(1, min(cores, 8)))))
        # torch.compile would trace the tracer's hooks, too.
        self._tracer = Tracer(torch.nn.Identity() if config().compile else self.get_model())

    def execute_model(self, scheduler_output: Any, *args: Any, **kwargs: Any) -> Any:
        """The memory check watches real steps, and a comparison with a reference may ask for a trace."""
        tokens = scheduler_output.total_num_scheduled_tokens
        with self._tracer.step(self.parallel_config.data_parallel_rank, self.rank, tokens):
            return super().execute_model(scheduler_output, *args, **kwargs)

    def determine_available_memory(self) -> int:
        """Profiling leaves out the sampler, graphs and matrix products, whose numbers nobody reads."""
        events.unchecked("Memory profiling counted weights, buffers and workspaces, but few activations.")
        change(
            self.model_runner, "_dummy_sampler_run", lambda *args, **kwargs: None, "nobody reads its tokens."
        )
        with steps.profiling():
            return super().determine_available_memory()
