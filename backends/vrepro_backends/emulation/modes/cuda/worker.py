"""vLLM's own GPU worker on an NVIDIA GPU: real memory, streams and graphs, and torch.compile if asked."""

from typing import Any

from vllm.compilation.wrapper import TorchCompileWithNoGuardsWrapper
from vllm.config import CompilationMode

from vrepro_backends import events
from vrepro_backends.emulation import patches
from vrepro_backends.emulation.aiter import attention as aiter_attention
from vrepro_backends.emulation.config import config
from vrepro_backends.emulation.torch_compile import leave_out_fusions
from vrepro_backends.emulation.worker import DescribedWorker
from vrepro_backends.patching import change

patches.install(patches.Stage.WORKER)


def _most_keys_a_query(model: Any) -> int:
    text = model.hf_text_config
    if top_k := getattr(text, "index_topk", None):
        return top_k + (getattr(text, "index_kpool", None) or 1) - 1
    return model.max_model_len


class Worker(DescribedWorker):
    """It runs on an NVIDIA GPU, where torch.compile is left out unless `VREPRO_TORCH_COMPILE=1`."""

    def __init__(self, vllm_config: Any, *args: Any, **kwargs: Any) -> None:
        events.unchecked("No AMD kernel ran: torch stood in for AITER and HIP, and Triton built for NVIDIA.")
        events.unchecked("Graphs and memory sizes are those of an NVIDIA GPU under CUDA, not of HIP.")
        # vLLM has chosen its custom ops by now, and they stay.
        compilation = vllm_config.compilation_config
        self._mode_asked_for = compilation.mode
        if config().compile:
            leave_out_fusions(compilation.pass_config)
        else:
            for name, value in (("mode", CompilationMode.NONE), ("ir_enable_torch_wrap", False)):
                change(compilation, name, value, "vLLM's compiler passes match on native ops.")
        aiter_attention.bound_lists(_most_keys_a_query(vllm_config.model_config))
        super().__init__(vllm_config, *args, **kwargs)

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)
        modules = self.get_model().modules()
        can_compile = any(isinstance(module, TorchCompileWithNoGuardsWrapper) for module in modules)
        if can_compile and self._mode_asked_for != self.vllm_config.compilation_config.mode:
            events.unchecked("torch.compile was not exercised; custom ops were chosen as if it had been.")
            self._cut_graphs_without_compiler()

    def _cut_graphs_without_compiler(self) -> None:
        compilation = self.vllm_config.compilation_config
        if not compilation.cudagraph_mode.has_piecewise_cudagraphs():
            return
        if not hasattr(compilation, "use_breakable_cudagraph"):
            raise events.untestable(
                "This build's piecewise graphs need torch.compile, which a described GPU lacks; "
                "use --profile mini, or set flags.compilation-config.cudagraph_mode=FULL_DECODE_ONLY."
            )
        events.unchecked("Breakable graphs took the place of torch.compile's piecewise ones.")
        change(compilation, "use_breakable_cudagraph", True, "nothing else cuts the graphs.")

    def initialize_from_config(self, *args: Any, **kwargs: Any) -> None:
        """vLLM settles the graph mode here, and should do so as for a compiled model."""
        if getattr(self.cache_config, "enable_extensible_kv_cache", None) is False:
            events.unchecked("The extensible KV cache, ROCm's default, was off: the cache had a fixed size.")
        compilation = self.vllm_config.compilation_config
        mode, compilation.mode = compilation.mode, self._mode_asked_for
        super().initialize_from_config(*args, **kwargs)
        compilation.mode = mode
