"""vLLM's own GPU worker, model runner and KV sizing: what all three ways of running add to them."""

import inspect
from collections.abc import Callable
from typing import Any

from vllm.config import CompilationMode, CUDAGraphMode
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_random_seed
from vllm.v1.worker import gpu_worker

from vrepro_backends import events
from vrepro_backends.patching import change, record_overrides

from . import steps
from .blame import reported_as_untestable
from .chosen_kernels import record_layers
from .config import config


class DescribedWorker(gpu_worker.Worker):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        for name, _ in inspect.getmembers_static(type(self), inspect.isfunction):
            if not name.startswith("_"):  # The engine may call any of these.
                setattr(self, name, self._guarded(getattr(self, name)))
        record_overrides(type(self))
        record_overrides(type(current_platform))

    def _guarded(self, method: Callable[..., Any]) -> Callable[..., Any]:
        return reported_as_untestable()(method)

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        """The result has the size of the weights, and the kernels that the layers chose."""
        with steps.loading():
            super().load_model(*args, **kwargs)
        events.weights_loaded(int(self.model_runner.model_memory_usage))
        record_layers(self.get_model())


class WorkerWithoutGpu(DescribedWorker):
    def __init__(self, vllm_config: Any, *args: Any, **kwargs: Any) -> None:
        # Only now that vLLM has settled its configuration. `--enforce-eager` would also turn every custom op
        # on, and so run other code.
        self._settle_graphs(vllm_config)
        change(vllm_config.kernel_config, "enable_jit_warmup", False, "no kernel is compiled ahead.")
        self._settle_compilation(vllm_config.compilation_config)
        super().__init__(vllm_config, *args, **kwargs)

    def _settle_graphs(self, vllm_config: Any) -> None:
        compilation, parallel = vllm_config.compilation_config, vllm_config.parallel_config
        mode = compilation.cudagraph_mode
        if mode == CUDAGraphMode.NONE:
            return None
        # Replicas and micro-batches meet in threads and on the host, where no graph of ours follows.
        if not config().graphs or parallel.data_parallel_size > 1:
            events.unchecked("Graph capture was not exercised: every step ran eagerly.")
            return change(compilation, "cudagraph_mode", CUDAGraphMode.NONE, "graphs were not asked for.")
        if (
            mode.has_piecewise_cudagraphs()
            and compilation.mode != CompilationMode.NONE
            and not config().compile
        ):
            events.unchecked("Piecewise graphs were not captured, since torch.compile makes their pieces.")
            full = CUDAGraphMode.FULL_DECODE_ONLY if mode.has_full_cudagraphs() else CUDAGraphMode.NONE
            change(compilation, "cudagraph_mode", full, "torch.compile is left out.")
        return events.unchecked("Graphs were emulated: their ops were recorded and replayed on a CPU.")

    def _settle_compilation(self, compilation: Any) -> None:
        if compilation.mode != CompilationMode.NONE:
            events.unchecked("torch.compile was not exercised; custom ops were chosen as if it had been.")
        for name, value in (("mode", CompilationMode.NONE), ("ir_enable_torch_wrap", False)):
            change(compilation, name, value, "torch.compile is left out.")

    def extensible_kv_cache_unsupported_reason(self) -> str:
        """Extending the KV cache takes a GPU's virtual memory."""
        events.unchecked("The KV cache was sized by profiling alone, and not extended after warm-up.")
        return "a described GPU has no virtual memory manager"

    def determine_available_memory(self) -> int:
        """Graphs take no memory."""
        change(
            self.model_runner, "profile_cudagraph_memory", lambda *args, **kwargs: 0, "a CPU has no graphs."
        )
        return super().determine_available_memory()

    def compile_or_warm_up_model(self) -> Any:
        """Without graphs, there is nothing to warm up or to capture."""
        if config().graphs:
            with steps.warming_up():
                return super().compile_or_warm_up_model()
        set_random_seed(self.model_config.seed)
        times = inspect.signature(super().compile_or_warm_up_model).return_annotation
        return times(0.0, 0.0)

    def execute_model(self, *args: Any, **kwargs: Any) -> Any:
        """The memory check watches the slots of real steps, but not those of the draft tokens after them."""
        with steps.serving():
            return super().execute_model(*args, **kwargs)
