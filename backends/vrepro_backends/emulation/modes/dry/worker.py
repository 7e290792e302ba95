"""The worker that vLLM loads in a dry run."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from vllm.distributed.parallel_state import get_pp_group

from vrepro_backends import events
from vrepro_backends.emulation import patches, steps
from vrepro_backends.emulation.blame import reported_as_untestable
from vrepro_backends.emulation.config import config
from vrepro_backends.emulation.patches import graphs
from vrepro_backends.emulation.worker import WorkerWithoutGpu
from vrepro_backends.patching import change

from . import compilation, layers, operations, tensors, triton_kernels
from .counted_steps import CountedSteps
from .custom_ops import run_custom_op

if config().compile:
    compilation.configure()
patches.install(patches.Stage.WORKER)
tensors.allow_cuda()


class Worker(WorkerWithoutGpu):
    """Its GPU computes only indices."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._operations = operations.DryOperations(run_custom_op)
        self._counted = CountedSteps()
        with self._operations:
            super().__init__(*args, **kwargs)
        events.unchecked("This was a dry run: no value was loaded or checked, only shapes and indices.")
        events.unchecked(
            "Graph pools and memory outside torch were not counted, so the KV cache is a little large."
        )

    def _guarded(self, method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def on_the_dry_gpu(*args: Any, **kwargs: Any) -> Any:
            with reported_as_untestable(), self._operations.entered():
                return method(*args, **kwargs)

        return on_the_dry_gpu

    def _settle_compilation(self, settings: Any) -> None:
        if not config().compile:
            super()._settle_compilation(settings)

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        """To be compiled, the model is cut to the fewest layers that hold every kind."""
        super().load_model(*args, **kwargs)
        self._operations.most_indices = operations.MOST_INDICES
        if config().compile:
            layers.cut(self.get_model(), self.model_config.get_total_num_hidden_layers())
        else:
            layers.allow_abridging(self.get_model())

    def determine_available_memory(self) -> int:
        """The graphs that are captured only to be measured hold one layer of each kind."""
        if measure := getattr(self.model_runner, "profile_cudagraph_memory", None):
            self.model_runner.profile_cudagraph_memory = layers.abridged()(measure)
        return super().determine_available_memory()

    def compile_or_warm_up_model(self) -> Any:
        """Only the graph for one request holds every layer."""
        with layers.abridged(from_tokens=graphs.size_for_one_request(self.vllm_config) + 1):
            return super().compile_or_warm_up_model()

    def initialize_from_config(self, *args: Any, **kwargs: Any) -> None:
        """A step's work leaves the cache out, since a kernel touches little of it."""
        with steps.making_cache():
            super().initialize_from_config(*args, **kwargs)

    def execute_model(self, scheduler_output: Any, *args: Any, **kwargs: Any) -> Any:
        """The pipeline's earlier stage sends zeros, and what goes to a later one is dropped."""
        self._stand_for_other_stages(scheduler_output.total_num_scheduled_tokens)
        self._counted.begin(scheduler_output)
        with triton_kernels.serving_step(), self._counted.counting():
            return super().execute_model(scheduler_output, *args, **kwargs)

    def sample_tokens(self, *args: Any, **kwargs: Any) -> Any:
        with triton_kernels.serving_step(), self._counted.counting():
            return super().sample_tokens(*args, **kwargs)

    def _stand_for_other_stages(self, tokens: int) -> None:
        def receive(*args: Any, **kwargs: Any) -> tuple[dict[str, torch.Tensor], list[Any], list[Any]]:
            expected = self.model_runner.intermediate_tensors.tensors
            return {name: torch.zeros_like(buffer[:tokens]) for name, buffer in expected.items()}, [], []

        for name, call in (("irecv_tensor_dict", receive), ("isend_tensor_dict", lambda *args, **kwargs: [])):
            change(get_pp_group(), name, call, "the pipeline's other stages are not there.")
        # This step reads the oldest answer of the last stage, which is that each request got one token.
        pending = getattr(getattr(self.model_runner, "pp_handler", None), "queue", None)
        if pending and pending[0]:
            with torch.inference_mode():
                pending[0].num_sampled.copy_(torch.from_numpy(pending[0].need_sampled_mask))
