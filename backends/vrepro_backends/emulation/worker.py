"""vLLM's own GPU worker, model runner and KV sizing: what all three ways of running add to them."""

import contextlib
import gc
import inspect
from collections.abc import Callable
from typing import Any

from vllm.config import CompilationMode, CUDAGraphMode
from vllm.platforms import current_platform
from vllm.v1.worker import gpu_worker

from vrepro_backends import events
from vrepro_backends.emulation.config import config
from vrepro_backends.patching import change, record_overrides

from . import steps
from .blame import reported_as_untestable
from .chosen_kernels import record_layers
from .patches import graphs

_freeze = gc.freeze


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
        graphs.compile_nothing_ahead(vllm_config.kernel_config)
        # Each of the dozen collections around a capture would walk all that was imported.
        _freeze()
        for name in ("freeze", "unfreeze"):
            change(gc, name, lambda: None, "only the imports and the model are frozen, and they stay so.")
        self._settle_compilation(vllm_config.compilation_config)
        super().__init__(vllm_config, *args, **kwargs)

    def _settle_graphs(self, vllm_config: Any) -> None:
        compilation = vllm_config.compilation_config
        if compilation.cudagraph_mode == CUDAGraphMode.NONE:
            return
        # A graph of ours records neither the threads of micro-batches nor Inductor's C++.
        if vllm_config.parallel_config.use_ubatching or (config().compile and config().mode == "cpu"):
            events.unchecked("Graph capture was not exercised: every step ran eagerly.")
            change(compilation, "cudagraph_mode", CUDAGraphMode.NONE, "a graph would miss some of the work.")
            return
        events.unchecked("Graphs were emulated: their ops were recorded and replayed on a CPU.")

    def _settle_compilation(self, compilation: Any) -> None:
        if compilation.mode != CompilationMode.NONE:
            events.unchecked("torch.compile was not exercised; custom ops were chosen as if it had been.")
        change(compilation, "ir_enable_torch_wrap", False, "torch.compile is left out.")
        graphs.leave_out_compiler()

    def extensible_kv_cache_unsupported_reason(self) -> str:
        """Extending the KV cache takes a GPU's virtual memory."""
        events.unchecked("The KV cache was sized by profiling alone, and not extended after warm-up.")
        return "a described GPU has no virtual memory manager"

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        """Fewer graphs are captured. Making a draft model would have settled their sizes anew."""
        super().load_model(*args, **kwargs)
        gc.collect()
        _freeze()
        self._until_captured = contextlib.ExitStack()
        if self.vllm_config.compilation_config.cudagraph_mode != CUDAGraphMode.NONE:
            self._until_captured.enter_context(graphs.fewer_sizes(self.vllm_config))

    def compile_or_warm_up_model(self) -> Any:
        """The memory check does not watch the slots of a warm-up's requests."""
        with steps.warming_up(), self._until_captured:
            return super().compile_or_warm_up_model()

    def execute_model(self, *args: Any, **kwargs: Any) -> Any:
        """The memory check watches the slots of real steps, but not those of the draft tokens after them."""
        with steps.serving():
            return super().execute_model(*args, **kwargs)
